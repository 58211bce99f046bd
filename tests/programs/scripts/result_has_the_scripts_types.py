"""A result holds the script's own dataclass, enum member, class and function."""

import enum
from dataclasses import dataclass

import airflow_provider_kinetic as kinetic


class Verdict(enum.Enum):
    KEEP = 1


@dataclass
class Report:
    verdict: Verdict
    losses: tuple


def smooth(x):
    return x * FACTOR


FACTOR = 1


@kinetic.run()
def train():
    return Report(Verdict.KEEP, (0.5, b"raw", {1j})), Report, smooth


if __name__ == "__main__":
    report, cls, function = train()
    FACTOR = 5
    result = report, report.verdict is Verdict.KEEP, cls is Report, function(2)
