"""Keras has a seed and a mixed-precision policy."""

import keras
from airflow.sdk import DAG, task

keras.utils.set_random_seed(812)
keras.mixed_precision.set_global_policy("mixed_float16")


@task.kinetic
def train():
    layer = keras.layers.Dense(1)
    layer.build([2])
    return [layer.compute_dtype, layer.kernel.numpy().tolist()]


with DAG("keras_seed_and_policy"):
    train()
