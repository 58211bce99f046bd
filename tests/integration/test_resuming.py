"""Each example is preempted in its only epoch, and ends as a run of its DAG that was left alone."""

import asyncio
import re
from pathlib import Path

import pytest

from airflow_provider_kinetic import Data
from dev.runs import Run
from dev.stack import wait_for
from tests.examples import BUILD_PRESET, DAGS
from tests.jobs import Jobs
from tests.resuming import IN_MID_EPOCH, SLOWED, example_function
from tests.sizes import TINY_MODEL_ENV

CORPUS = DAGS / "trainer" / "timetable.txt"
TWO_BY_TWO = {"accelerator": "gpu-l4x2", "hosts": 2, "processes": "auto"}


def options(example):
    return {"requirements": DAGS / example / "requirements.txt", "env_vars": TINY_MODEL_ENV}


@pytest.fixture(scope="module")
def tiny_llama(tmp_path_factory):
    inputs = Data(DAGS.parent / "tests" / "tiny_llama.py"), Data(CORPUS)
    with Jobs(tmp_path_factory.mktemp("llama")) as builder:
        return builder.run(BUILD_PRESET, *inputs, **options("trainer"))


@pytest.fixture
def left_alone(airflow, tiny_models):
    def run(dag_id, task_id, **params):
        run = Run.trigger(airflow, dag_id, **params)
        assert run.wait(timeout=800) == "success", run.error(task_id)
        return run.xcom(task_id)

    return run


def preempted(jobs, *arguments, **options):
    """Return the result and the report of a job that is preempted once, with the step it saved."""
    job = jobs.start(SLOWED, *arguments, **options)
    with jobs.watching(job) as result:
        wait_for("the fifth step", lambda: any(IN_MID_EPOCH in t for t in jobs.lines), timeout=600)
        assert asyncio.run(job.backend.preempt(job.files.latest_record()))
        value = result()
    assert job.files.latest_record().preemptions == 1
    assert "Restored output_dir() from commit" in "".join(jobs.lines)
    assert not [line for line in jobs.lines if re.search(r"Warning: .*(differ|afresh)", line)]
    return value, job.files.activity(2)


def files_in(folder):
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def test_trainer(jobs, left_alone, tiny_llama):
    expected = left_alone("trainer_lora", "fine_tune", model_name=tiny_llama)
    function = example_function("trainer/trainer_lora.py", "fine_tune")
    arguments = "pytorch", function, tiny_llama, Data(CORPUS), 1
    value, activity = preempted(jobs, *arguments, **TWO_BY_TWO, **options("trainer"))
    adapters = [Path(each["adapter"], "adapter_model.safetensors") for each in (value, expected)]
    assert adapters[0].read_bytes() == adapters[1].read_bytes()
    assert value["eval_loss"] == expected["eval_loss"]
    # 198 lines, in batches of 2 on each of 4 ranks, are 25 steps.
    assert 5 <= activity.restored["loss"] < 25
    assert activity.curves["eval_loss"] == [(25, value["eval_loss"])]
    [checkpoint] = Path(value["adapter"]).with_name("checkpoints").iterdir()
    assert len(list(checkpoint.glob("rng_state_*"))) == 4


def test_lightning(jobs, left_alone):
    expected = left_alone("lightning_digits", "train", width=32)
    function = example_function("lightning_ddp/lightning_digits.py", "train")
    value, activity = preempted(
        jobs, "pytorch", function, 32, 1, **TWO_BY_TWO, **options("lightning_ddp")
    )
    assert Path(value["weights"]).read_bytes() == Path(expected["weights"]).read_bytes()
    assert value["accuracy"] == expected["accuracy"] > 0.7
    # 1,438 images, in batches of 8 on each of 4 ranks, are 45 steps.
    assert 5 <= activity.restored["loss"] < 45
    assert activity.curves["loss"][-1][0] == 45


def test_orbax(jobs, left_alone):
    expected = left_alone("orbax_digits", "train", width=32, accelerator="tpu-v6e-8")
    function = example_function("orbax_slice/orbax_digits.py", "train")
    value, activity = preempted(
        jobs, "orbax", function, 32, 1, accelerator="tpu-v6e-8", **options("orbax_slice")
    )
    ours, theirs = files_in(value["checkpoint"]), files_in(expected["checkpoint"])
    del ours["_CHECKPOINT_METADATA"], theirs["_CHECKPOINT_METADATA"]  # It has the time.
    assert ours == theirs
    assert sum(name.startswith("default/weights.0/") and name[-1] == "0" for name in ours) >= 8
    assert value["loss"] == expected["loss"] < 1
    assert 5 <= activity.restored["loss"] < 25
