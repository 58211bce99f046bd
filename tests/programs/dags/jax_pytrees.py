"""Classes become pytrees by a decorator and by a call, and a helper has its own gradient."""

import dataclasses

import jax
from airflow.sdk import DAG, task


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Params:
    weight: float


class Scaled:
    def __init__(self, value):
        self.value = value


jax.tree_util.register_pytree_node(
    Scaled, lambda s: ([s.value], None), lambda _, leaves: Scaled(*leaves)
)


@jax.custom_jvp
def straight_through(x):
    return jax.numpy.round(x)


@straight_through.defjvp
def _(primals, tangents):
    return straight_through(*primals), tangents[0]


@jax.jit
@jax.grad
def gradient(params, scaled):
    return straight_through(params.weight) * scaled.value


@task.kinetic
def train():
    return float(gradient(Params(1.2), Scaled(3.0)).weight)


with DAG("jax_pytrees"):
    train()
