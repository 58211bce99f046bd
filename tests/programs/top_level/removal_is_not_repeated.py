"""The file empties a folder and then fills it, also from a helper that sets a seed."""

import random
import shutil
from pathlib import Path

from airflow.sdk import DAG, task

FOLDER = Path("prepared").absolute()


def reset():
    random.seed(1)
    shutil.rmtree(FOLDER, ignore_errors=True)


shutil.rmtree(FOLDER, ignore_errors=True)
reset()
FOLDER.mkdir()
(FOLDER / "rows.txt").write_text("1 2 3")


@task.kinetic
def train():
    return [(FOLDER / "rows.txt").read_text(), random.random()]


with DAG("removal_is_not_repeated"):
    train()
