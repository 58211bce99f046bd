"""A config names the script's class as `__main__.Adam`."""

from hydra.utils import instantiate
from omegaconf import OmegaConf

import airflow_provider_kinetic as kinetic


class Adam:
    def __init__(self, rate):
        self.rate = rate


@kinetic.run()
def train(config):
    return vars(instantiate(config.optimizer))


if __name__ == "__main__":
    optimizer = {
        "_target_": "__main__.Adam",
        "rate": "${rate}",
    }
    result = train(OmegaConf.create({"rate": 0.5, "optimizer": optimizer}))
