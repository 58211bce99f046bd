"""A module takes its settings from a `.env` file, and from variables that it never names whole."""

import config

import airflow_provider_kinetic as kinetic


@kinetic.run()
def train():
    return config.settings.rate, config.settings.epochs, config.ZONE, dict(config.RAW)


result = train()
assert result[:3] == (0.5, 7, "europe-west4")
