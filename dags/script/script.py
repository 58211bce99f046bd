"""Run a script as it is, and then once more from the model that it saved."""

from airflow.sdk import DAG, Param

import airflow_provider_kinetic as kinetic
from airflow_provider_kinetic.operators import KineticCommandOperator

PARAMS = {"accelerator": Param("cpu", type="string"), "steps": Param(20, type="integer", minimum=1)}

with DAG("script", schedule=None, params=PARAMS):
    train = KineticCommandOperator(
        task_id="train",
        command=["python", "fit_line.py", "--steps", "{{ params.steps }}"],
        accelerator="{{ params.accelerator }}",
    )
    KineticCommandOperator(
        task_id="train_more",
        command=["python", "fit_line.py", "--steps", 100, "--start", kinetic.Data(train.output)],
        accelerator="{{ params.accelerator }}",
    )
