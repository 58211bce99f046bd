"""Train a Keras classifier on handwritten digits in one job, and score it in another."""

from pathlib import Path
from typing import Any

from airflow.sdk import dag, task

import airflow_provider_kinetic as kinetic

SEED = 0


def load_split() -> list[Any]:
    """Return training images, test images, training labels and test labels."""
    # Imports go inside functions: the job has these packages, and the Airflow worker does not.
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    images, labels = load_digits(return_X_y=True)
    # The fixed seed makes both jobs hold out the same images.
    return train_test_split(images, labels, test_size=0.2, stratify=labels, random_state=SEED)


@task.kinetic
def train(epochs: int) -> Path:
    import keras

    from airflow_provider_kinetic.keras_callbacks import Metrics

    keras.utils.set_random_seed(SEED)
    images, _, labels, _ = load_split()
    model = keras.Sequential(
        [
            keras.Input(shape=(64,)),
            keras.layers.Rescaling(1 / 16),  # Pixels run from 0 to 16.
            keras.layers.Dense(64, activation="relu"),
            keras.layers.Dense(10, activation="softmax"),
        ]
    )
    model.compile(
        optimizer=keras.optimizers.Adam(0.01),
        loss="sparse_categorical_crossentropy",
        metrics=["accuracy"],
    )
    model.fit(images, labels, epochs=epochs, callbacks=[Metrics()])

    model_file = kinetic.output_dir() / "model.keras"
    model.save(model_file)
    return model_file  # Reaches XCom as the URI of the stored copy.


@task.kinetic
def evaluate(model_file: str) -> float:
    import keras

    _, images, _, labels = load_split()
    model = keras.saving.load_model(model_file)
    return model.evaluate(images, labels, return_dict=True)["accuracy"]


@dag(schedule=None)
def digits() -> None:
    # Data turns the URI from `train` into a path inside the second job.
    evaluate(kinetic.Data(train(epochs=10)))


digits()
