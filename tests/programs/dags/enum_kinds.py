"""Enums with flags, aliases, their own `__new__` and `_missing_` arrive as the same members."""

import enum

from airflow.sdk import DAG, task


class Precision(enum.StrEnum):
    HALF = "bfloat16"
    BF16 = "bfloat16"
    FULL = "float32"

    @classmethod
    def _missing_(cls, value):
        return cls.FULL


class Augment(enum.Flag):
    FLIP = enum.auto()
    CROP = enum.auto()
    ALL = FLIP | CROP


class Size(enum.Enum):
    SMALL = ("s", 6)
    LARGE = ("l", 24)

    def __new__(cls, code, layers):
        member = object.__new__(cls)
        member._value_, member.layers = code, layers
        return member


@task.kinetic
def train(precision, augment, size):
    same = [precision is Precision.BF16, augment is Augment.ALL, size is Size("l")]
    return [same, size.layers, Precision("other").name, list(Precision.__members__)]


with DAG("enum_kinds"):
    train(Precision.HALF, Augment.FLIP | Augment.CROP, Size.LARGE)
