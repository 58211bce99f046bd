"""Classes are made by a function, by `type` and by the standard library's factories."""

import collections
import dataclasses
import enum

from airflow.sdk import DAG, task


class Layer:
    def width(self):
        return self.units


def layer_of(count):
    class Sized(Layer):
        units = count

    return Sized


Wide = layer_of(64)
Narrow = type("Narrow", (Layer,), {"units": 2})
Shape = collections.namedtuple("Shape", "rows columns")
Config = dataclasses.make_dataclass("Config", [("rate", float, 0.1)])
Stage = enum.Enum("Stage", "FIT TEST")


class Wider(Wide):
    def width(self):
        return 2 * super().width()


@task.kinetic
def train():
    widths = [cls().width() for cls in (Wide, Narrow, Wider) if issubclass(cls, Layer)]
    return [widths, Shape(2, 3)._asdict(), Config().rate, Stage.TEST.value]


with DAG("class_factory"):
    train()
