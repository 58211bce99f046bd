"""A descriptor, slots, a private name and a property work on an argument."""

from airflow.sdk import DAG, task


class Positive:
    def __set_name__(self, owner, name):
        self.slot = f"_{name}"

    def __get__(self, instance, owner):
        return self if instance is None else getattr(instance, self.slot)

    def __set__(self, instance, value):
        if value <= 0:
            raise ValueError(f"{self.slot} must be positive")
        setattr(instance, self.slot, value)


class Rates:
    __slots__ = ("__decay", "_base")
    base = Positive()

    def __init__(self, base):
        self.base, self.__decay = base, 0.5

    @property
    def final(self):
        return self.base * self.__decay


@task.kinetic
def train(rates):
    try:
        rates.base = -1
    except ValueError as error:
        return [str(error), rates.final, hasattr(rates, "__dict__")]


with DAG("descriptors_and_slots"):
    train(Rates(0.5))
