"""Fit a line to some points in one job, and use the model in another."""

import csv
import json
from pathlib import Path

from airflow.sdk import dag, task

import airflow_provider_kinetic as kinetic


@task.kinetic
def train(points_file: str) -> Path:
    with Path(points_file).open(newline="", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    if not rows or not {"x", "y"} <= rows[0].keys():
        raise ValueError("points.csv needs the header x,y and then points, separated by commas")
    points = [(float(row["x"]), float(row["y"])) for row in rows]
    slope = 0.0
    for step in range(1, 101):
        slope -= 0.002 * sum((slope * x - y) * x for x, y in points)
        kinetic.log_metrics(step, loss=sum((slope * x - y) ** 2 for x, y in points))
    print(f"The slope is {slope:.2f}")

    model_file = kinetic.output_dir() / "model.json"
    model_file.write_text(json.dumps({"slope": slope}))
    return model_file


@task.kinetic
def predict(model_file: str, x: float) -> float:
    return round(json.loads(Path(model_file).read_text())["slope"] * x, 1)


@dag(schedule=None)
def first() -> None:
    model = train(kinetic.Data("points.csv"))
    predict(kinetic.Data(model), x=10)


first()
