import os
from datetime import timedelta
from pathlib import Path

from airflow.sdk import DAG, task
from retrain.retries import RETRIES

import airflow_provider_kinetic as kinetic
from airflow_provider_kinetic.operators import KineticOperator


def whereabouts():
    return [os.environ["KINETIC_OUTPUT_DIR"], os.environ.get("XLA_FLAGS")]


with DAG("stale_path"):

    @task.kinetic
    def rewrite():
        Path("features.py").write_text("new")
        return "features.py"

    path = rewrite()
    KineticOperator(task_id="read", python_callable=open, op_args=[kinetic.Data(path)])
    KineticOperator(task_id="share", python_callable=print, op_args=[kinetic.Shards(path)])


with DAG("inputs"):

    @task.kinetic(output_dir="{{ params.out }}/{{ ti.map_index }}")
    def write(corpus, suffix):
        path = kinetic.output_dir() / "model.txt"
        path.write_text(Path(corpus, "text.txt").read_text() + suffix)
        return path

    @task.kinetic
    def read(model):
        return Path(model).read_text()

    @task.kinetic
    def read_all(models):
        return [Path(model).read_text() for model in models]

    written = write.partial(corpus=kinetic.Data("./{{ 'corpus' }}/")).expand(suffix=["!", "?"])
    read.expand(model=written.map(kinetic.Data))
    read_all(written.map(kinetic.Data))

with DAG("names"):
    for task_id in ("x" * 240 + "1", "x" * 240 + "2", "训练.模型", "训练.模形"):
        KineticOperator(task_id=task_id, python_callable=whereabouts)
    KineticOperator.partial(
        task_id="sweep", python_callable=whereabouts, kinetic_conn_id="rehearsal"
    ).expand(accelerator=["tpu-v5litepod-4", "gpu-a100x2"])

with DAG("secrets"):

    @task.kinetic(
        deferrable=True,
        capture_env_vars=["CAPTURED_*"],
        env_vars={
            "A": kinetic.SecretRef.variable("plain_name"),
            "B": kinetic.SecretRef.connection("kaggle", "login"),
            "C": kinetic.SecretRef.connection("kaggle", "region"),
            "RUN": "{{ run_id }}",
        },
    )
    def leak(text):
        print(text, len(text))
        values = [os.environ[name] for name in ("A", "B", "C", "CAPTURED_TOKEN", "RUN")]
        print(*values, sum(map(len, values[:4])))
        raise PermissionError(values[0])

    leak("with {{ var.value.hub_token }}")

with DAG("failures", default_args={"retries": 1, "retry_delay": timedelta(0)}):

    @task.kinetic(deferrable=True)
    def flaky():
        if os.environ["KINETIC_ATTEMPT"] == "1":
            raise ValueError("bad batch")
        return os.environ["KINETIC_OUTPUT_DIR"]

    @task.kinetic(deferrable=True)
    def unholdable():
        return object()

    @task.kinetic
    def echo(value=None):
        return value

    flaky()
    KineticOperator(task_id="not_worth_a_retry", python_callable=lambda: 1 / 0, **RETRIES)
    unholdable()
    echo.override(task_id="no_data")(kinetic.Data("./absent"))
    echo.override(task_id="no_connection", kinetic_conn_id="absent")()
    echo.override(task_id="no_accelerator", accelerator="gpu-l4")()
    echo.override(task_id="rendered_wrong", accelerator="{{ 'gpu-l5' }}")()
    echo.override(task_id="no_secret", env_vars={"A": kinetic.SecretRef.variable("absent")})()
    KineticOperator.partial(task_id="mapped_wrong", python_callable=int).expand(accelerator=["l5"])

with DAG("outage", default_args={"retries": 1, "retry_delay": timedelta(0)}):
    echo.override(task_id="default_connection")()
    echo.override(task_id="named_connection", kinetic_conn_id="in_the_vault")()
    for name, secret in {
        "variable": kinetic.SecretRef.variable("in_the_vault"),
        "password": kinetic.SecretRef.connection("in_the_vault", "password"),
    }.items():
        echo.override(task_id=name, kinetic_conn_id="rehearsal", env_vars={"A": secret})()

with DAG("environment"):

    @task.kinetic(kinetic_conn_id="edited")
    def variables():
        return [len(os.environ["HF_TOKEN"]), os.environ["LEVEL"]]

    variables()
