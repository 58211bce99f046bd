"""Limits and tables of the standard library are changed."""

import csv
import sys

from airflow.sdk import DAG, task

DEPTH = 4321
sys.setrecursionlimit(DEPTH)
csv.field_size_limit(10**7)
csv.register_dialect("pipes", delimiter="|")


@task.kinetic
def train():
    return [sys.getrecursionlimit(), csv.field_size_limit(), *csv.reader(["a|b"], "pipes")]


with DAG("process_limits"):
    train()
