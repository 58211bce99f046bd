"""A Hydra config has one of Hydra's own interpolations."""

import hydra

import airflow_provider_kinetic as kinetic

NAMES = []


@kinetic.run(accelerator="cpu")
def train(config):
    return config.name


@hydra.main(config_path="conf", config_name="base", version_base=None)
def main(config):
    NAMES.append(train(config))


if __name__ == "__main__":
    main()
    result = NAMES
