"""The DAGs that ask for accelerators, rehearsed at a tiny size under a real Airflow."""

import re
from pathlib import Path

import pytest

from airflow_provider_kinetic import Data
from dev.runs import Run
from tests.examples import BUILD_PRESET, DAGS, TAUGHT, TINY_GEMMA_PARAMS
from tests.jobs import Jobs

KAGGLE = {"conn_type": "generic", "login": "nobody", "password": "not-a-key"}


@pytest.fixture
def rehearse(airflow, tiny_models):
    def rehearse(dag_id, **params):
        run = Run.trigger(airflow, dag_id, **params)
        state, tasks = run.wait(timeout=800), airflow.request("GET", f"{run.path}/taskInstances")
        assert state == "success", [run.error(each["task_id"]) for each in tasks["task_instances"]]
        return run

    airflow.request("POST", "/connections", {"connection_id": "kaggle_default", **KAGGLE})
    yield rehearse
    airflow.request("DELETE", "/connections/kaggle_default")


@pytest.fixture(scope="module")
def tiny_bert(tmp_path_factory):
    inputs = Data(DAGS.parent / "tests" / "tiny_bert.py"), Data(DAGS / "bert" / "reviews")
    options = {"requirements": DAGS / "bert/requirements.txt"}
    with Jobs(tmp_path_factory.mktemp("bert")) as builder:
        preset = builder.run(
            BUILD_PRESET, *inputs, **options, env_vars={"KERAS_BACKEND": "tensorflow"}
        )
    return {"preset": preset, "epochs": 30, "learning_rate": 0.005}


def assert_different_data_and_equal_weights(lines):
    def said(pattern):
        return dict(re.findall(rf"^\[host (\d)\] {pattern}: (.+)$", "\n".join(lines), re.MULTILINE))

    data, weights = said(r"First \w+ here"), said("Weights")
    assert data["0"] != data["1"]
    assert weights["0"] == weights["1"]


@pytest.mark.full_size
def test_gemma4_is_sharded_eight_ways_and_reproduces_the_taught_sentence(rehearse, tiny_gemma):
    run = rehearse("gemma4", preset=tiny_gemma, sequence_length=48, rank=8, **TINY_GEMMA_PARAMS)
    assert run.xcom("infer") == TAUGHT
    for task_id in ("fine_tune", "infer"):
        share = re.search(r"Each of 8 chips holds ([\d.]+)%", " ".join(run.job_lines(task_id)))
        assert 12.5 <= float(share[1]) < 16


@pytest.mark.full_size
def test_keras_on_two_hosts(rehearse, tiny_gemma):
    small = {"accelerator": "tpu-v6e-8", "sequence_length": 48, "epochs": 40, "learning_rate": 0.02}
    run = rehearse("gemma_multi_host", preset=tiny_gemma, **small)
    losses = run.xcom("fine_tune", "losses")
    assert losses[-1] < losses[0] / 4
    assert Path(run.xcom("fine_tune", "adapter")).is_file()
    assert_different_data_and_equal_weights(run.job_lines("fine_tune"))


@pytest.mark.parametrize(
    ("dag_id", "task_id"),
    [
        pytest.param("pytorch_one_gpu", "train", marks=pytest.mark.full_size),
        pytest.param("pytorch_data_parallel", "train_on_spot_gpus", marks=pytest.mark.full_size),
        ("pytorch_two_hosts", "train_on_two_hosts"),
    ],
)
def test_pytorch(rehearse, dag_id, task_id):
    run = rehearse(dag_id, width=32, epochs=8)
    assert run.xcom(task_id)["accuracy"] > 0.9
    assert Path(run.xcom(task_id)["weights"]).is_file()
    if dag_id.endswith("hosts"):
        assert_different_data_and_equal_weights(run.job_lines(task_id))


@pytest.mark.full_size
def test_bert_mirrored_over_two_devices(rehearse, tiny_bert):
    run = rehearse("bert_mirrored", **tiny_bert)
    assert "Replicas: 2" in run.job_lines("train_mirrored")
    assert run.xcom("evaluate") > 0.9


@pytest.mark.full_size
def test_bert_on_two_hosts(rehearse, tiny_bert):
    run = rehearse("bert_two_hosts", **tiny_bert)
    assert run.xcom("evaluate") > 0.9
    assert_different_data_and_equal_weights(run.job_lines("train_on_two_hosts"))
