"""What the job pickled loads in the script, as the script's own class."""

import pickle

import airflow_provider_kinetic as kinetic


class Net:
    def __init__(self, activation):
        self.activation = activation


def relu(x):
    return max(x, 0)


@kinetic.run()
def train():
    return pickle.dumps(Net(relu))


if __name__ == "__main__":
    net = pickle.loads(train())
    result = type(net) is Net, net.activation is relu
