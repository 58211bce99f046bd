"""A module's logger gets a handler and a filter of the file's own."""

import logging

from airflow.sdk import DAG, task

log = logging.getLogger(__name__)


class Collect(logging.Handler):
    def __init__(self):
        super().__init__()
        self.lines = []

    def emit(self, record):
        self.lines.append(f"{record.levelname} {record.funcName} {record.getMessage()}")


def evaluate():
    log.warning("loss is %.1f", 0.25)
    logging.getLogger(__name__).error("by name")


@task.kinetic
def train():
    log.addHandler(handler := Collect())
    evaluate()
    return handler.lines


with DAG("logging_handler"):
    train()
