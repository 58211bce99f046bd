"""The function, a helper and a class are defined in the `with` block."""

import pickle

from airflow.sdk import DAG, task

with DAG("defined_inside_with_dag"):
    OFFSET = 2

    class Shift:
        def __call__(self, x):
            return x + OFFSET

    def reloaded(model):
        return pickle.loads(pickle.dumps(model))

    @task.kinetic
    def train(x):
        return reloaded(Shift())(x)

    train(40)
