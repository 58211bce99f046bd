"""Returning an instance does not cut the script's class off from its globals."""

import airflow_provider_kinetic as kinetic

THRESHOLD = 0.5


class Model:
    def accepts(self, p):
        return p > THRESHOLD


@kinetic.run(accelerator="cpu")
def train():
    return Model()


if __name__ == "__main__":
    train()
    THRESHOLD = 0.9
    result = Model().accepts(0.7)
