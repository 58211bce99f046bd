"""Make a node pool for one run, fit a line on it, and remove it whatever happens."""

from airflow.sdk import Param, dag, task

from airflow_provider_kinetic.operators import (
    KineticCreateNodePoolOperator,
    KineticDeleteNodePoolOperator,
)

PLACE = {"accelerator": "{{ params.accelerator }}"}


@task.kinetic(**PLACE)
def fit(steps: int) -> float:
    """Learn the slope of y = 3x. Put your own training in its place."""
    slope = 0.0
    for step in range(steps):
        x = step % 10 / 10
        slope -= (slope * x - 3 * x) * x
    return slope


@dag(
    schedule=None,
    params={
        "accelerator": Param(type="string"),
        "steps": Param(type="integer", minimum=1),
    },
)
def pool(accelerator: str = "gpu-l4", steps: int = 100) -> None:
    create = KineticCreateNodePoolOperator(task_id="create_pool", **PLACE)
    delete = KineticDeleteNodePoolOperator(task_id="delete_pool", **PLACE)
    create >> fit(steps) >> delete.as_teardown(setups=create)


pool()
