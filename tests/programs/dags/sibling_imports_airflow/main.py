"""Helpers come from a module that also imports Airflow."""

from airflow.sdk import DAG, task
from common import DEFAULT_ARGS, Split, scale


@task.kinetic
def train(split):
    return [scale(split.rows), isinstance(split, Split)]


with DAG("sibling_imports_airflow", default_args=DEFAULT_ARGS):
    train(Split(rows=5))
