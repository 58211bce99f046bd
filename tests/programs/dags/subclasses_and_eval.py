"""Classes that are found through their base, and a function that only a string names."""

from airflow.sdk import DAG, task


class Model:
    pass


class Linear(Model):
    pass


class Tree(Model):
    pass


def warm_up():
    return 10


with DAG("program"):

    @task.kinetic
    def sweep():
        return [kind.__name__ for kind in Model.__subclasses__()]

    @task.kinetic
    def schedule(kinds):
        return kinds, eval("warm_up")()

    schedule(sweep())
