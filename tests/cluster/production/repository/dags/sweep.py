"""A sweep that repeats two calls of another DAG, diverges once, and lacks an input once."""

from dataclasses import dataclass

from airflow.sdk import dag, task

import airflow_provider_kinetic as kinetic
from airflow_provider_kinetic.operators import KineticCommandOperator


@dataclass
class Config:
    optimizer: dict
    layers: list


def setting(rate, last_layer):
    optimizer = {"name": "adam", "schedule": {"peak": {"rate": rate}}, "api_key": f"hunter-{rate}"}
    return {"config": Config(optimizer, [64] * 49 + [last_layer])}


@task.kinetic(kinetic_conn_id="pods", requirements=[], cache=True)
def fit(config):
    rate = config.optimizer["schedule"]["peak"]["rate"]
    for step in range(1, 13):
        loss = 10.0**step if rate > 1 else config.layers[-1] * rate + 12 / step
        kinetic.log_metrics(step, loss=loss)


KNOWN = [setting(0.1, 10), setting(0.1, 20)]


@dag(schedule=None)
def baseline():
    fit.expand_kwargs(KNOWN)


@dag(schedule=None)
def sweep():
    fit.expand_kwargs([*KNOWN, setting(3, 10), {"config": kinetic.Data("./missing")}])
    KineticCommandOperator.partial(task_id="scale", command=["true"]).expand(hosts=[0])


baseline()
sweep()
