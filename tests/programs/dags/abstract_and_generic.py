"""Abstract classes, a virtual subclass, a protocol and a generic keep their checks."""

import abc
from typing import Generic, Protocol, TypeVar, runtime_checkable

from airflow.sdk import DAG, task

T = TypeVar("T")


class Source(abc.ABC, Generic[T]):
    @abc.abstractmethod
    def read(self) -> T: ...


class Numbers(Source[int]):
    def read(self):
        return 4


class Legacy:
    pass


Source.register(Legacy)


@runtime_checkable
class Readable(Protocol):
    def read(self): ...


@task.kinetic
def train():
    checks = [isinstance(Legacy(), Source), isinstance(Numbers(), Readable)]
    return [checks, sorted(Source.__abstractmethods__), Numbers().read()]


with DAG("abstract_and_generic"):
    train()
