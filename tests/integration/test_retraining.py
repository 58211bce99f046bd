"""The retraining pipeline in dags/, under a real scheduler."""

import json
import time
from pathlib import Path

import pytest

from dev.runs import Run
from dev.stack import wait_for

WEAK = {"learning_rates": [0.0001], "epochs": 1}
# Such a run ends with the weights that it starts from.
STILL = {"learning_rates": [0.0], "epochs": 1}


def runs_of(airflow, dag_id):
    found = airflow.request("GET", f"/dags/{dag_id}/dagRuns", order_by="id")["dag_runs"]
    return [Run(airflow, dag_id, run["dag_run_id"]) for run in found]


def approve(run):
    """Wait until the run asks, approve, and return the text that the person would read."""
    asked = wait_for(
        "the question",
        lambda: run.stack.request("GET", f"{run.path}/hitlDetails")["hitl_details"],
        timeout=600,
    )
    wait_for("the task to wait", lambda: run.task("approve")["state"] != "running")
    # Airflow fails a task that resumes before its first worker's exit is reported.
    time.sleep(8)
    path = f"{run.path}/taskInstances/approve/-1/hitlDetails"
    run.stack.request("PATCH", path, {"chosen_options": ["Approve"]})
    return asked[0]["body"]


@pytest.mark.full_size
@pytest.mark.usefixtures("tiny_models")
def test_better_model_is_promoted_and_starts_inference_and_an_equal_one_does_neither(airflow):
    first = Run.trigger(airflow, "retrain", **WEAK)
    assert airflow.request("PATCH", "/dags/retrain", {"is_paused": False})["timetable_summary"]
    approve(first)
    assert first.wait(timeout=600) == "success", first.error("train", map_index=0)

    assets = {asset["name"]: asset["id"] for asset in airflow.request("GET", "/assets")["assets"]}
    airflow.request("POST", "/assets/events", {"asset_id": assets["digits_data"]})
    (better,) = wait_for("the run for new data", lambda: runs_of(airflow, "retrain")[1:])
    asked = approve(better)
    assert better.wait(timeout=600) == "success"
    new, old = better.xcom("evaluate")
    assert asked.endswith(str([new, old]))
    assert (new > 0.9, old) == (True, first.xcom("evaluate")[0])
    swept = [better.xcom("train", map_index=index) for index in range(2)]
    assert better.xcom("pick_contenders")[0] == max(swept, key=lambda run: run["accuracy"])["model"]
    assert "val_accuracy 0.9" in " ".join(better.summary("train", map_index=1))
    assert "the argument `start` changed" in " ".join(better.job_lines("train", map_index=0))
    log = [entry["event"] for entry in better.log("train", map_index=1)]
    assert log[log.index("::group::Set-up") + 1].startswith("Using the cached environment")

    same = Run.trigger(airflow, "retrain", **STILL)
    assert same.wait(timeout=600) == "success"
    assert (same.xcom("evaluate"), same.task("promote")["state"]) == ([new, new], "skipped")
    again = Run.trigger(airflow, "retrain", **STILL)
    assert again.wait(timeout=600) == "success"
    assert again.xcom("train", map_index=0) == same.xcom("train", map_index=0)
    assert any(line.startswith("Cache hit") for line in again.job_lines("evaluate"))

    query = {"asset_id": assets["digits_model"], "order_by": "timestamp"}
    events = airflow.request("GET", "/assets/events", **query)["asset_events"]
    assert [event["source_run_id"] for event in events] == [first.run_id, better.run_id]
    assert events[1]["extra"]["metrics"] == {"held_out_accuracy": new}
    _, inference = runs_of(airflow, "batch_inference")
    assert inference.wait(timeout=600) == "success"
    assert inference.xcom("promoted_model") == better.xcom("promote")
    outputs = Path(inference.xcom("predict"))
    index = map(json.loads, (outputs / "_index.jsonl").read_text().splitlines())
    predicted = {
        line["value"]: (outputs / line["name"] / "predictions.csv").read_text().split()
        for line in index
    }
    assert [len(predicted[part]) for part in ("train", "validation", "held-out")] == [
        1079,
        359,
        359,
    ]
    # The data set begins with the digits in order, three times.
    found = predicted["train"][:18] + predicted["validation"][:6] + predicted["held-out"][:6]
    assert sum(map(str.__eq__, found, "012567" * 3 + "38" * 3 + "49" * 3)) >= 27
