"""A function and a class replace earlier ones of their names, and still use them."""

from airflow.sdk import DAG, task


def normalise(x):
    return x / 255


unscaled = normalise


def normalise(x):
    return unscaled(x) - 0.5


class Model:
    def layers(self):
        return ["dense"]


class Model(Model):
    def layers(self):
        return [*super().layers(), "dropout"]


@task.kinetic
def train():
    return [normalise(51), unscaled(51), Model().layers()]


with DAG("name_bound_twice"):
    train()
