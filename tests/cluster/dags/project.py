"""A function and a script of a project that the test writes, which needs another Python."""

import sys
from dataclasses import dataclass
from pathlib import Path

from airflow.sdk import DAG, task

from airflow_provider_kinetic.operators import KineticCommandOperator

PROJECT = "../../project"
OPTIONS = {
    # Absolute, as the file does not exist yet when the DAG is parsed.
    "requirements": str(Path(__file__).parents[2] / "project" / "uv.lock"),
    "container_image": "{{ params.image }}",
    # The tests' connection allows no index at all, not even the project's own.
    "env_vars": {"PIP_NO_INDEX": "0", "PIP_INDEX_URL": "{{ params.index }}"},
}


@dataclass
class Settings:
    steps: int


with DAG("project", params={"image": "", "index": ""}):

    @task.kinetic(**OPTIONS)
    def function(settings=Settings(3)):  # noqa: B008
        from acme.model import train

        return f"{sys.version_info.minor} {train(settings.steps)}"

    function()
    KineticCommandOperator(
        task_id="command", command=["python", f"{PROJECT}/train.py", "--steps", 4], **OPTIONS
    )
