"""Retrain weekly and on new data, promote a better model if approved, and predict with it."""

from pathlib import Path
from typing import Any

from airflow.providers.standard.operators.hitl import ApprovalOperator
from airflow.sdk import Asset, Param, dag, task
from retrain.retries import RETRIES

import airflow_provider_kinetic as kinetic

try:
    from airflow.sdk import AssetOrTimeSchedule, CronTriggerTimetable
except ImportError:  # Airflow 3.1
    from airflow.timetables.assets import AssetOrTimeSchedule
    from airflow.timetables.trigger import CronTriggerTimetable

DATA = Asset("digits_data")
MODEL = Asset("digits_model")
FOLDS = {"train": [0, 1, 2], "validation": [3], "held-out": [4]}


def load(part: str) -> tuple[Any, Any]:
    """Return images and labels. An image never changes its part, however the data grows."""
    import numpy as np
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    chosen = np.isin(np.arange(len(labels)) % 5, FOLDS[part])
    return images[chosen] / 16, labels[chosen]


@task
def learning_rates(params: dict[str, Any]) -> list[float]:
    return params["learning_rates"]


@task.kinetic(
    accelerator=["{{ params.accelerator }}:spot", "{{ params.accelerator }}"],
    memory=["2Gi", "8Gi"],
    cache=True,
    multiple_outputs=False,
)
def train(learning_rate: float, epochs: int, start: str | None) -> dict[str, Any]:
    import keras

    from airflow_provider_kinetic.keras_callbacks import Checkpoint, Metrics

    keras.utils.set_random_seed(0)
    if start:
        model = keras.saving.load_model(start, compile=False)
    else:
        layers = [keras.layers.Dense(64, "relu"), keras.layers.Dense(10, "softmax")]
        model = keras.Sequential([keras.Input([64]), *layers])
    optimizer = keras.optimizers.Adam(learning_rate)
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    history = model.fit(
        *load("train"),
        epochs=int(epochs),
        validation_data=load("validation"),
        callbacks=[Metrics(), Checkpoint()],
    )
    model.save(model_file := kinetic.output_dir() / "model.keras")
    return {"model": model_file, "accuracy": history.history["val_accuracy"][-1]}


@task(inlets=[MODEL])
def promoted_model(inlet_events: Any) -> str | None:
    """Return the current model, if there is one. An event made by hand may name none."""
    models = [event.extra["value"] for event in inlet_events[MODEL] if "value" in event.extra]
    return models[-1] if models else None


@task
def pick_contenders(trained: list[dict[str, Any]], current: str | None) -> list[str]:
    """Return the best of the sweep, and then the current model if there is one."""
    best = max(trained, key=lambda each: each["accuracy"])
    return [best["model"], current] if current else [best["model"]]


@task.kinetic(accelerator="{{ params.accelerator }}", cache=True)
def evaluate(model_files: list[str]) -> list[float]:
    import keras

    models = map(keras.saving.load_model, model_files)
    return [model.evaluate(*load("held-out"), return_dict=True)["accuracy"] for model in models]


@task.short_circuit
def if_better(contenders: list[str], scores: list[float]) -> str | None:
    candidate, *current = scores
    return contenders[0] if all(candidate > score for score in current) else None


@task.kinetic(outlets=[MODEL], requirements=[])
def promote(model_file: str, scores: list[float]) -> Path:
    """Its asset event carries the returned path and the metric to whoever uses the model."""
    import shutil

    kinetic.log_metrics(held_out_accuracy=scores[0])
    return Path(shutil.copy(model_file, kinetic.output_dir()))


@dag(
    schedule=AssetOrTimeSchedule(
        timetable=CronTriggerTimetable("0 3 * * 1", timezone="UTC"), assets=[DATA]
    ),
    params={
        "accelerator": Param("cpu", type="string"),
        # Without the items' type, the trigger form would send each rate as text.
        "learning_rates": Param([0.001, 0.01], type="array", items={"type": "number"}, minItems=1),
        "epochs": Param(20, type="integer", minimum=1),
    },
    max_active_runs=1,  # So that no run is compared with a model that another is replacing.
    default_args=RETRIES,
    is_paused_upon_creation=True,
)
def retrain() -> None:
    current = promoted_model()
    sweep = train.partial(epochs="{{ params.epochs }}", start=kinetic.Data(current))
    contenders = pick_contenders(sweep.expand(learning_rate=learning_rates()), current)
    scores = evaluate(contenders.map(kinetic.Data))
    winner = if_better(contenders, scores)
    approve = ApprovalOperator(
        task_id="approve",
        subject="Promote the new model?",
        body="Held-out accuracy, with the new model first: {{ ti.xcom_pull('evaluate') }}",
    )
    winner >> approve >> promote(kinetic.Data(winner), scores)


@task.kinetic(accelerator="{{ params.accelerator }}", workers=2)
def predict(model_file: str, parts: kinetic.Shards) -> Path:
    import keras
    import numpy as np

    model = keras.saving.load_model(model_file)

    def predict_part(part: str, out: Path) -> str:
        images, _ = load(part)
        np.savetxt(out / "predictions.csv", model.predict(images).argmax(axis=1), fmt="%d")
        return part

    parts.map(predict_part)
    return kinetic.output_dir()


@dag(schedule=[MODEL], params={"accelerator": Param("cpu", type="string")}, default_args=RETRIES)
def batch_inference() -> None:
    predict(kinetic.Data(promoted_model()), kinetic.Shards(list(FOLDS)))


retrain()
batch_inference()
