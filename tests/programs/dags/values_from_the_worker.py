"""Globals hold what the worker computed."""

import os
from pathlib import PurePosixPath

from airflow.sdk import DAG, task

REGION = os.environ["WORKER_REGION"]
CONTINENT, ZONE = REGION.split("-")
PREFIXES = {split: PurePosixPath(REGION, split) for split in ("train", "test")}
if (letters := len(REGION)) > 5:
    CONTINENT = CONTINENT.title()


@task.kinetic
def train():
    return [CONTINENT, ZONE, letters, {split: str(path) for split, path in PREFIXES.items()}]


with DAG("values_from_the_worker"):
    train()
