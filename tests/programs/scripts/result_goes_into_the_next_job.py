"""One job's result is the next one's argument, and a global changes between them."""

from dataclasses import dataclass

import airflow_provider_kinetic as kinetic

RATE = 1


@dataclass
class State:
    weight: int


@kinetic.run()
def train(state):
    return State(state.weight + RATE)


if __name__ == "__main__":
    first = train(State(0))
    RATE = 10
    result = first, train(first)
