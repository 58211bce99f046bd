"""Train on spot capacity, and resume from a checkpoint after each preemption."""

import json
import time
from pathlib import Path

from airflow.sdk import Param, dag, task

import airflow_provider_kinetic as kinetic


@task.kinetic(accelerator="{{ params.accelerator }}", spot=True, retries=2)
def train(steps: int) -> Path:
    checkpoint = kinetic.output_dir() / "checkpoint.json"
    state = {"step": 0, "weight": 0.0}
    if checkpoint.exists():  # After a restart, output_dir() is as it was at the last commit.
        state = json.loads(checkpoint.read_text())
    print(f"Starting at step {state['step']}")

    while state["step"] < steps:
        time.sleep(0.1)  # Your training step goes here.
        state = {"step": state["step"] + 1, "weight": 0.99 * state["weight"] + 0.03}
        kinetic.log_metrics(state["step"], loss=(3 - state["weight"]) ** 2)

        must_stop = kinetic.preempted()
        if must_stop or state["step"] % 100 == 0 or state["step"] == steps:
            checkpoint.write_text(json.dumps(state))
            kinetic.commit()
        if must_stop:
            break
    return checkpoint


@dag(
    schedule=None,
    params={"accelerator": Param(type="string"), "steps": Param(type="integer", minimum=1)},
)
def spot(accelerator: str = "cpu", steps: int = 600) -> None:
    train(steps)


spot()
