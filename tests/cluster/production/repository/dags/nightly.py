"""A task whose runs go well, fail on a wrong option, or need a second try."""

import os

from airflow.sdk import dag, task

import airflow_provider_kinetic as kinetic


@task.kinetic(
    kinetic_conn_id="pods",
    requirements=[],
    accelerator="{{ params.accelerator }}",
    retries=1,
    retry_delay=0,
)
def train(params, run_id):
    if params["is_flaky"] and os.environ["KINETIC_ATTEMPT"] == "1":
        raise OSError("<img src=x onerror=alert(1)>")
    for step in range(1, 21):
        kinetic.log_metrics(step, loss=1 / step, accuracy=step / 40)


@dag(schedule=None, params={"accelerator": "cpu", "is_flaky": False})
def nightly():
    train()


@dag(schedule=None)
def misconfigured():
    train.override(kinetic_conn_id="typed_in", accelerator="cpu")()


nightly()
misconfigured()
