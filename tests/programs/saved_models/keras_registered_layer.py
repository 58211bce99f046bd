"""A saved Keras model has a registered layer and activation, which the loading task never names."""

import keras
import numpy as np
from airflow.sdk import DAG, task

import airflow_provider_kinetic as kinetic


@keras.saving.register_keras_serializable(package="demo")
def shifted(x):
    return x + 1


@keras.saving.register_keras_serializable(package="demo")
class Scale(keras.layers.Layer):
    def __init__(self, factor, **options):
        super().__init__(**options)
        self.factor = factor

    def call(self, x):
        return x * self.factor

    def get_config(self):
        return {**super().get_config(), "factor": self.factor}


@task.kinetic
def fit():
    model = keras.Sequential([keras.Input([2]), Scale(3.0), keras.layers.Activation(shifted)])
    model.save(path := kinetic.output_dir() / "model.keras")
    return path


@task.kinetic
def predict(path):
    return keras.saving.load_model(path)(np.ones((1, 2))).tolist()


with DAG("keras_registered_layer"):
    predict(kinetic.Data(fit()))
