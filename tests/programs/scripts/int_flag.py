"""An `IntFlag`'s members have several bits."""

import enum

import airflow_provider_kinetic as kinetic


class Split(enum.IntFlag):
    FIRST = 3
    SECOND = 12


@kinetic.run
def train(split):
    return int(split)


if __name__ == "__main__":
    result = train(Split.SECOND)
