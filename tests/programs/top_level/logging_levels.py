"""Loggers get levels, directly and from a function."""

import logging

from airflow.sdk import DAG, task

log = logging.getLogger("trainer")
log.setLevel(logging.DEBUG)


def quieten(name):
    logging.getLogger(name).setLevel(logging.ERROR)


quieten("loader")


@task.kinetic
def train():
    return [log.level, logging.getLogger("loader").level]


with DAG("logging_levels"):
    train()
