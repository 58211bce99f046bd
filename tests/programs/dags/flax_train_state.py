"""A Flax module is trained for a step through a `TrainState` subclass, which is then serialized."""

import flax.linen as nn
import jax
import numpy as np
import optax
from airflow.sdk import DAG, task
from flax import serialization, struct
from flax.training import train_state


@struct.dataclass
class Metrics:
    loss: float
    name: str = struct.field(pytree_node=False, default="train")


class State(train_state.TrainState):
    metrics: Metrics


class Line(nn.Module):
    features: int

    @nn.compact
    def __call__(self, x):
        return nn.Dense(self.features, use_bias=False)(x)


@jax.jit
def step(state, x):
    loss, grads = jax.value_and_grad(lambda p: (state.apply_fn(p, x) ** 2).sum())(state.params)
    return state.apply_gradients(grads=grads, metrics=Metrics(loss))


@task.kinetic
def train():
    params = {"params": {"Dense_0": {"kernel": np.ones((2, 1), "float32")}}}
    state = State.create(
        apply_fn=Line(1).apply, params=params, tx=optax.sgd(0.125), metrics=Metrics(0.0)
    )
    saved = serialization.to_bytes(step(state, np.ones((1, 2), "float32")))
    restored = serialization.from_bytes(state, saved)
    return [float(restored.metrics.loss), jax.tree.leaves(restored.params)[0].tolist()]


with DAG("flax_train_state"):
    train()
