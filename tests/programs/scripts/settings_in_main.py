"""The script's `main` makes settings from its locals, and changes one between two calls."""

import decimal
import os
import random

import airflow_provider_kinetic as kinetic

os.environ["KERAS_BACKEND"] = "torch"


@kinetic.run()
def train():
    return os.environ["KERAS_BACKEND"], os.environ["STAGE"], random.random(), decimal.Decimal(1) / 3


def main(digits):
    os.environ["STAGE"] = "fit"
    decimal.getcontext().prec = digits
    for seed in (1, 2):
        random.seed(seed)
        yield train()


if __name__ == "__main__":
    result = list(main(4))
