"""A job calls another decorated function."""

import airflow_provider_kinetic as kinetic


@kinetic.run(accelerator="cpu")
def evaluate(x):
    return x + 1


@kinetic.run(accelerator="cpu")
def train():
    return evaluate(1)


if __name__ == "__main__":
    result = train()
