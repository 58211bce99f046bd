"""The script's logger has a file handler, and a helper warns with the script's own category."""

import logging
import warnings

import airflow_provider_kinetic as kinetic

log = logging.getLogger("trainer")
log.addHandler(logging.FileHandler("run.log"))


class SmallBatch(UserWarning):
    pass


@kinetic.run()
def train():
    log.warning("training")
    with warnings.catch_warnings(record=True, action="always") as caught:
        warnings.warn("only 2 rows", SmallBatch, stacklevel=1)
    return log.name, [each.category for each in caught]


if __name__ == "__main__":
    result = train()
