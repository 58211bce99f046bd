"""A seeded Keras fit that pauses at the given steps until it is preempted."""

import hashlib
import os
import time

from airflow.sdk import DAG, task

import airflow_provider_kinetic as kinetic


@task.kinetic
def fit(pauses):
    import keras
    import numpy as np

    from airflow_provider_kinetic.keras_callbacks import Checkpoint

    attempt = int(os.environ["KINETIC_ATTEMPT"])

    class Pause(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            self.epoch = epoch

        def on_train_batch_begin(self, batch, logs=None):
            if pauses[attempt - 1 : attempt] == [[self.epoch, batch]]:
                # In one write, or the progress bar's thread may erase it before its end.
                print(f"\npausing in attempt {attempt}\n", end="")
                while not kinetic.preempted():
                    time.sleep(0.05)

    keras.utils.set_random_seed(0)
    inputs = np.random.rand(320, 8).astype("float32")
    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input((8,)),
            layers.Dense(16),
            layers.BatchNormalization(),
            layers.Dropout(0.3),
            layers.Dense(1),
        ]
    )
    model.compile(optimizer="adam", loss="mse")
    model.fit(inputs, inputs.sum(axis=1), epochs=4, callbacks=[Pause(), Checkpoint()])
    return [attempt, hashlib.sha256(b"".join(w.tobytes() for w in model.get_weights())).hexdigest()]


with DAG("fit"):
    fit.override(task_id="alone")([])
    fit.override(task_id="evicted")([[0, 6], [2, 3]])
