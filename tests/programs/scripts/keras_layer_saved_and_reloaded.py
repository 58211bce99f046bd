"""A registered Keras layer is trained with the script's loss and callback, saved and reloaded."""

import keras
import numpy as np

import airflow_provider_kinetic as kinetic


@keras.saving.register_keras_serializable()
class Gain(keras.layers.Layer):
    def build(self, shape):
        self.gain = self.add_weight(shape=(), initializer="ones")

    def call(self, x):
        return x * self.gain


@keras.saving.register_keras_serializable()
def squared(expected, predicted):
    return (expected - predicted) ** 2


class Losses(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs):
        self.last = logs["loss"]


@kinetic.run()
def train():
    model, losses, x = keras.Sequential([keras.Input([1]), Gain()]), Losses(), np.ones((1, 1))
    model.compile(keras.optimizers.SGD(0.25), squared)
    model.fit(x, 3 * x, callbacks=[losses], verbose=0)
    model.save(path := kinetic.output_dir() / "model.keras")
    [layer] = keras.saving.load_model(path).layers
    return losses.last, float(layer.gain.numpy()), type(layer) is Gain


if __name__ == "__main__":
    result = train()
