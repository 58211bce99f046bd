"""Train a model whose making can be traced, repeated and continued."""

import json
from pathlib import Path
from statistics import fmean

from airflow.sdk import Param, dag, task

import airflow_provider_kinetic as kinetic


@task.kinetic(resume_from="{{ params.resume_from }}")
def train(readings: str, rate: float, steps: int) -> Path:
    target = fmean(map(float, Path(readings).read_text(encoding="utf-8-sig").split()))
    model = kinetic.output_dir() / "model.json"
    done, weight = json.loads(model.read_text()) if model.exists() else (0, 0.0)
    for _ in range(done, steps):
        weight += rate * (target - weight)
    model.write_text(json.dumps([max(done, steps), weight]))
    print(f"From step {done} to {steps}: the weight is {weight:.4f}")
    return model


@dag(
    schedule=None,
    params={
        "rate": Param(type="number"),
        "steps": Param(type="integer", minimum=1),
        "resume_from": Param(type="string"),
    },
)
def traced(rate: float = 0.1, steps: int = 10, resume_from: str = "None") -> None:
    train(kinetic.Data("readings.txt"), rate, steps)


traced()
