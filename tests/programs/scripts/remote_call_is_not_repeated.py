"""Earlier calls of a remote function are not made again, also inside a call of a library."""

from pathlib import Path

import numpy as np

import airflow_provider_kinetic as kinetic

LOG = Path("../calls.txt").absolute()


@kinetic.run()
def train(name):
    with LOG.open("a") as file:
        print(name, file=file)
    return int(np.sum([1]))


np.testing.assert_equal(train("first"), 1)
train("second")
result = LOG.read_text()
