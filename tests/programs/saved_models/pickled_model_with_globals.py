"""A loaded model needs a base class, an enum, a helper and a value of the worker."""

import enum
import math
import os
import pickle
from pathlib import Path

from airflow.sdk import DAG, task

import airflow_provider_kinetic as kinetic

REGION = os.environ["WORKER_REGION"]


class Link(enum.Enum):
    LOG = "log"


def squash(x):
    return round(math.tanh(x), 3)


class Base:
    version = 1


Base.version = 2


class Model(Base):
    class Weights:
        slope = 0.5

    def __init__(self):
        self.link, self.weights, self.activation = Link.LOG, self.Weights(), squash

    def predict(self, x):
        return [self.activation(self.weights.slope * x), self.link.value, self.version, REGION]


@task.kinetic
def fit():
    (path := kinetic.output_dir() / "model.pickle").write_bytes(pickle.dumps(Model()))
    return path


@task.kinetic
def predict(path):
    return pickle.loads(Path(path).read_bytes()).predict(1)


with DAG("pickled_model_with_globals"):
    predict(kinetic.Data(fit()))
