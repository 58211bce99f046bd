import os
import time
from datetime import timedelta
from pathlib import Path

from airflow.sdk import DAG, task

import airflow_provider_kinetic as kinetic


def obey(folder):
    """Print each file that appears in the folder, and return at one named `end`."""
    (kinetic.output_dir() / "saved.txt").touch()
    kinetic.commit()
    Path(folder, "pid").write_text(str(os.getpid()))
    while not Path(folder, "end").exists():
        for order in Path(folder).glob("say *"):
            print(order.name.removeprefix("say "))
            order.unlink()
        time.sleep(0.02)
    return os.environ["KINETIC_OUTPUT_DIR"]


for mode in ("blocking", "deferred"):
    obedient = task.kinetic(obey, deferrable=mode == "deferred")
    with DAG(f"obedient_{mode}"):
        obedient("{{ params.folder }}")
    with DAG(f"timeout_{mode}"):
        obedient.override(execution_timeout=timedelta(seconds=15))("{{ params.folder }}")

with DAG("brief"):

    @task.kinetic(deferrable=True)
    def brief(number):
        time.sleep(number % 5)
        return number

    @task
    def numbers(params):
        return list(range(params["count"]))

    brief.expand(number=numbers())

with DAG("last_words"):

    @task.kinetic(deferrable=True)
    def talk(folder):
        for number in range(129):
            while number == 119 and not Path(folder, "end").exists():
                time.sleep(0.1)
            print(number, "x" * 15_000)

    talk("{{ params.folder }}")
