"""A setting that the script changed in its module reaches the job."""

import settings

import airflow_provider_kinetic as kinetic

settings.EPOCHS = 50


@kinetic.run(accelerator="cpu")
def train():
    return settings.EPOCHS


if __name__ == "__main__":
    result = train()
