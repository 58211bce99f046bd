"""Tasks for the tab, and for all else that is told of a job."""

import os
import random
import time
from datetime import timedelta
from pathlib import Path

from airflow.providers.common.compat.sdk import get_hook_lineage_collector
from airflow.sdk import DAG, Asset, task

import airflow_provider_kinetic as kinetic

MARKUP = "<img src=x onerror=alert(1)>"


def save_lineage(context):
    found = get_hook_lineage_collector().collected_assets
    uris = [[each.asset.uri for each in side] for side in (found.inputs, found.outputs)]
    context["ti"].xcom_push("lineage", uris)


with DAG("watched", default_args={"retries": 1, "retry_delay": timedelta(0)}):

    @task.kinetic(deferrable=True)
    def train(folder, password, title=MARKUP):
        """Train up to the step that a file names, until another says how the attempt ends."""
        print("wandb: View run at https://wandb.example/team/project/runs/abc123")
        attempt, step = os.environ["KINETIC_ATTEMPT"], 0
        if (saved := kinetic.output_dir() / f"{MARKUP}.txt").exists():
            step = int(saved.read_text())
        while not Path(folder, f"end-{attempt}").exists():
            if not Path(folder, f"{attempt}-{step // 10 * 10 + 10}").exists():
                time.sleep(0.05)
                continue
            step += 1
            kinetic.log_metrics(step, loss=1 / step, **{MARKUP: int(attempt)})
            print("trained step", step)
            if step == 10:
                saved.write_text(str(step))
                kinetic.commit()
        if attempt == "1":
            raise ValueError(f"{MARKUP} {password}")

    train("{{ params.folder }}", "{{ var.value.watched_password }}")

with DAG("swept"):

    @task.kinetic(
        deferrable=True,
        outlets=[Asset("swept")],
        post_execute=lambda context, _: save_lineage(context),
    )
    def fit(rate, corpus):
        kinetic.log_metrics(loss=1)
        kinetic.log_metrics(loss=rate, **{"::group::": float("nan")})
        (kinetic.output_dir() / "model.bin").write_bytes(bytes(2000))
        return "x" * 10**rate

    @task
    def ordinary():
        pass

    fit.partial(corpus=kinetic.Data("./corpus")).expand(rate=[1, 4])
    ordinary()

with DAG("compared"):

    @task.kinetic(multiple_outputs=False)
    def tune(rate, width, api_key):
        for step in range(1, 41):
            kinetic.log_metrics(step, loss=rate * 100 + width / step)
        kinetic.log_metrics(accuracy=0.999969, parameters=width)
        (kinetic.output_dir() / "model.bin").write_bytes(random.Random(width).randbytes(999_970))
        (kinetic.output_dir() / "report page.html").write_text("<script>alert(1)</script>")

    tune.partial(api_key="hunter-0123").expand(rate=[0.04, 0.01], width=[8, 16])

with DAG("misplaced"):

    @task.kinetic(kinetic_conn_id="misplaced", accelerator="tpu-v5litepod-4")
    def rehearse(corpus):
        kinetic.log_metrics(loss=1)

    rehearse(kinetic.Data("{{ params.corpus }}"))

with DAG("spoiled"):

    @task.kinetic
    def overwrite():
        (kinetic.output_dir() / "model.bin").write_text("whole")
        kinetic.commit()
        (kinetic.output_dir() / "model.bin").write_text("ha")
        raise OSError("In the middle of a save.")

    overwrite()

with DAG("batched"):

    @task.kinetic(workers=2, output_dir="{{ params.out }}")
    def shout(words, signal):
        def shout_one(word, out):
            while word == "last" and not Path(signal).exists():
                time.sleep(0.05)
            print("shouted", word)
            (out / "loud.txt").write_text({"one": "ONE", "two": "TWO", "last": "LAST"}[word])

        words.map(shout_one, max_failed=1)

    shout(kinetic.Shards(["one", "unknown", "two", "last"]), "{{ params.signal }}")
