"""A decorated method gets `self`."""

import airflow_provider_kinetic as kinetic


class Trainer:
    @kinetic.run(accelerator="cpu")
    def fit(self, epochs=1):
        return epochs


if __name__ == "__main__":
    result = Trainer().fit(30)
