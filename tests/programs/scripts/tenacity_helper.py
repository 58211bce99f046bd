"""A helper is under tenacity's decorator."""

import tenacity

import airflow_provider_kinetic as kinetic


@tenacity.retry(stop=tenacity.stop_after_attempt(3))
def fetch():
    return "fetched"


@kinetic.run(accelerator="cpu")
def train():
    return fetch()


if __name__ == "__main__":
    result = train()
