"""A decorated method uses its instance's state and `super()`."""

import airflow_provider_kinetic as kinetic


class Trainer:
    def __init__(self, rate):
        self.rate = rate

    def fit(self, epochs):
        return [self.rate**epoch for epoch in range(epochs)]


class Tuner(Trainer):
    @kinetic.run()
    def fit(self, epochs):
        return type(self).__name__, super().fit(epochs)


if __name__ == "__main__":
    result = Tuner(0.5).fit(epochs=2)
