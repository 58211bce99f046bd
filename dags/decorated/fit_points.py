"""A plain training script that has become a task."""

import json
import logging
import random
from pathlib import Path

from airflow.sdk import Param, dag, task

import airflow_provider_kinetic as kinetic

LEARNING_RATE = 0.05
random.seed(0)
log = logging.getLogger(__name__)


def read_points(file: str) -> list[list[float]]:
    rows = Path(file).read_text(encoding="utf-8-sig").split()[1:]
    return [[float(cell) for cell in row.split(",")] for row in rows]


@task.kinetic(accelerator="{{ params.accelerator }}")
def main(data: str, epochs: int) -> Path:
    points, slope, bias = read_points(data), 0.0, 0.0
    for _ in range(epochs):
        for x, y in random.sample(points, len(points)):
            error = slope * x + bias - y
            slope, bias = slope - LEARNING_RATE * error * x, bias - LEARNING_RATE * error
    log.info("y = %.4f x + %.4f", slope, bias)
    Path("model.json").write_text(json.dumps([slope, bias]))
    return Path("model.json")


@dag(
    schedule=None,
    params={"accelerator": Param(type="string"), "epochs": Param(type="integer", minimum=1)},
)
def fit_points(accelerator: str = "cpu", epochs: int = 50) -> None:
    main(kinetic.Data("points.csv"), epochs)


fit_points()
