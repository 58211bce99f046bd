"""Jobs that keep, in their commits, a list of the hardware that they have had."""

import os
import time
from pathlib import Path

from airflow.sdk import DAG, task

import airflow_provider_kinetic as kinetic


def commit_entry(entry):
    history = kinetic.output_dir() / "history"
    with history.open("a") as file:
        print(entry, file=file)
    kinetic.commit()
    entries = history.read_text().split()
    print(f"entry {len(entries)}")
    return entries


def wait_for_label(name):
    while name not in Path("/labels/all").read_text():
        time.sleep(0.1)


SEES_LABELS = {
    "spec": {
        "containers": [{"volumeMounts": [{"name": "labels", "mountPath": "/labels"}]}],
        "volumes": [
            {
                "name": "labels",
                "downwardAPI": {
                    "items": [{"path": "all", "fieldRef": {"fieldPath": "metadata.labels"}}]
                },
            }
        ],
    }
}

with DAG("fallback"):

    @task.kinetic(
        accelerator=["gpu-a100:spot", "gpu-a100", "gpu-b200"], fallback_after=8, deferrable=True
    )
    def falls():
        entries = commit_entry(os.environ["KINETIC_ACCELERATOR"])
        if entries[-1] != "gpu-b200":
            time.sleep(600)
        return entries

    @task.kinetic(
        accelerator="gpu-b200",
        memory=["300Mi", "500Mi", "1Gi"],
        pod_override=SEES_LABELS,
        deferrable=True,
    )
    def grows():
        entries = commit_entry(os.environ["KINETIC_ATTEMPT"])
        if len(entries) == 1:
            wait_for_label("grow-now")
        size = len(b"x" * (600 << 20)) >> 20
        for number in range(300):  # Too many for the result to wait for their deletion.
            (kinetic.output_dir() / str(number)).write_text(str(number))
        kinetic.commit()
        return [entries, size]

    falls()
    grows()
