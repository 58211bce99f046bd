"""loguru's logger is used after the script gave it a file."""

from loguru import logger

import airflow_provider_kinetic as kinetic

logger.add("run.log")


@kinetic.run(accelerator="cpu")
def train():
    logger.info("training")
    return "done"


if __name__ == "__main__":
    result = train()
