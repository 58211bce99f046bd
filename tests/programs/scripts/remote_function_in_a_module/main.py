"""A job calls a decorated function of another module."""

from evaluation import evaluate

import airflow_provider_kinetic as kinetic


@kinetic.run()
def train(x):
    return evaluate(x * 10)


if __name__ == "__main__":
    result = train(2)
