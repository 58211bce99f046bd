"""The file starts programs and saves an array, directly and through a module that the job uses."""

import subprocess
from pathlib import Path

import numpy as np
import tools
from airflow.sdk import DAG, task

LOG = Path("runs.txt").absolute()
subprocess.run(["sh", "-c", f"echo direct >> {LOG}"], check=True)
tools.prepare(LOG)
np.savetxt(LOG.open("a"), [1])


@task.kinetic
def train():
    return [tools.lines(LOG), np.pi]


with DAG("programs_are_not_repeated"):
    train()
