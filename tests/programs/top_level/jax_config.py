"""JAX computes with 64 bits and refuses to promote ranks."""

import jax
from airflow.sdk import DAG, task

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_numpy_rank_promotion", "raise")


@task.kinetic
def train():
    return [str(jax.numpy.ones(1).dtype), jax.config.jax_numpy_rank_promotion]


with DAG("jax_config"):
    train()
