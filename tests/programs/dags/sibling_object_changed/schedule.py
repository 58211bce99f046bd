from dataclasses import dataclass


@dataclass
class Config:
    rate: float = 0.1
    steps: int = 3


config = Config()


def rates():
    return [config.rate / 2**step for step in range(config.steps)]
