"""The DAG file fills a table that it imported from a sibling module."""

from airflow.sdk import DAG, task
from catalogue import SIZES

SIZES["large"] = 1024
SIZES.update(small=32)


@task.kinetic
def train():
    return SIZES


with DAG("sibling_table_filled"):
    train()
