"""A `TrainState` subclass with a field of its own passes through `jax.jit`."""

import jax
import optax
from flax.training import train_state

import airflow_provider_kinetic as kinetic


class State(train_state.TrainState):
    batch_stats: dict


@kinetic.run(accelerator="cpu")
def train():
    state = State.create(apply_fn=None, params=jax.numpy.ones(2), tx=optax.sgd(0.1), batch_stats={})
    return float(jax.jit(lambda s: s.params.sum())(state))


if __name__ == "__main__":
    result = train()
