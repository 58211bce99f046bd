"""`load_dotenv` reads a hidden file, which stays behind."""

import os
from pathlib import Path

from airflow.sdk import DAG, task
from dotenv import load_dotenv

load_dotenv(Path(__file__).with_name(".env.training"))


@task.kinetic
def train():
    return os.environ["MODEL_SIZE"]


with DAG("dotenv_file"):
    train()
