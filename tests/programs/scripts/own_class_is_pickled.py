"""The job pickles an instance of the script's class."""

import pickle

import airflow_provider_kinetic as kinetic


class Net:
    width = 3


@kinetic.run(accelerator="cpu")
def train():
    return pickle.loads(pickle.dumps(Net())).width


if __name__ == "__main__":
    result = train()
