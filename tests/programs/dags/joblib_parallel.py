"""joblib's worker processes run a helper and return the file's class."""

from dataclasses import dataclass

from airflow.sdk import DAG, task
from joblib import Parallel, delayed


@dataclass
class Fold:
    score: float


def evaluate(number):
    return Fold(number / 4)


@task.kinetic
def train():
    folds = Parallel(n_jobs=2)(delayed(evaluate)(number) for number in range(3))
    return [[fold.score, isinstance(fold, Fold)] for fold in folds]


with DAG("joblib_parallel"):
    train()
