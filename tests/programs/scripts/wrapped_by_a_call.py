"""A bound method and a callable object are made remote by a call."""

import airflow_provider_kinetic as kinetic


class Scorer:
    def __init__(self, weight):
        self.weight = weight

    def score(self, x):
        return self.weight * x

    def __call__(self, x):
        return -self.score(x)


if __name__ == "__main__":
    result = kinetic.run()(Scorer(2).score)(5), kinetic.run()(Scorer(3))(5)
