"""`kinetic.testing`, on loops that need only Python."""

import functools
import json
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import airflow_provider_kinetic as kinetic
from airflow_provider_kinetic.exceptions import ConfigurationError, RemoteError
from tests.examples import DAGS

LOOP = """
    import json, os, random, time
    from airflow.sdk import task
    import airflow_provider_kinetic as kinetic

    def main(*habits):
        file, state = kinetic.output_dir() / "state.json", {"step": 0, "w": 1.0, "v": 0.0}
        if file.exists() and "starts over" not in habits:
            assert "cannot load" not in habits, "a key is missing"
            state = json.loads(file.read_text()) | ({"v": 0.0} if "forgets" in habits else {})
        if "unseeded" in habits and not state["step"]:
            with open("COUNTER", "a") as counter:  # Each run starts from another weight.
                counter.write("x")
                state["w"] += counter.tell()
        began, seen = time.time(), []
        while state["step"] < 12:
            v = 0.9 * state["v"] + 0.01 * state["w"]
            v += random.SystemRandom().gauss(0, 1e-7) if "jitters" in habits else 0
            state = {"step": state["step"] + 1, "w": state["w"] - v, "v": v}
            seen.append(state["step"])
            kinetic.log_metrics(state["step"], loss=state["w"], lr=0.01)
            if "times" in habits:
                kinetic.log_metrics(state["step"], elapsed=time.time() - began)
                (kinetic.output_dir() / "when.txt").write_text(str(time.time()))
            must_stop = "no polls" not in habits and kinetic.preempted()
            is_saver = "solo" not in habits or kinetic.host_index() == 0
            if (must_stop or state["step"] % 3 == 0) and is_saver and "no commits" not in habits:
                file.write_text(json.dumps(state))
                kinetic.commit(all_hosts="solo" not in habits, wait=False)
            if must_stop and "goes on" not in habits:
                return
        if "writes a set" in habits:
            (kinetic.output_dir() / "names.txt").write_text(str(set("abcdefghijklmnop")))
            with open("COUNTER", "a") as orders:
                print(set("abcdefghijklmnop"), file=orders)
        for name in (habit for habit in habits if "/" in habit):
            (kinetic.output_dir() / name).parent.mkdir(exist_ok=True)
            (kinetic.output_dir() / name).write_text(str(seen))
        if "lists" in habits:
            (kinetic.output_dir() / "seen.txt").write_text(str(seen))
        return {"file": file, "w": state["w"]}
"""
slow = pytest.mark.slow
full_size = functools.partial(pytest.param, marks=pytest.mark.full_size)
exact = pytest.mark.filterwarnings("error:check_resume passed")


@slow
@exact
def test_task_runs_here_whatever_its_connection_and_leaves_nothing(jobs, tmp_path, capsys):
    elsewhere = {"kinetic_conn_id": "missing", "output_dir": str(tmp_path / "real"), "cache": True}
    task = kinetic.kinetic_task(accelerator="{{ params.a }}", **elsewhere)(jobs.load(LOOP))
    kinetic.testing.check_resume(task)
    assert "Restored output_dir() from commit 3" in capsys.readouterr().out  # Steps 3, 6 and 7.
    assert not (tmp_path / "real").exists()
    assert not Path(os.environ["AIRFLOW_HOME"], "kinetic", "cache").exists()


@slow
@exact
@pytest.mark.parametrize("habits", [[], ["no polls"], full_size(["no polls", "solo"])], ids=str)
def test_every_host_stops_at_one_step(jobs, habits, capsys):
    kinetic.testing.check_resume(kinetic.run(hosts=2)(jobs.load(LOOP)), *habits)
    assert "Restored output_dir() from commit 3" in capsys.readouterr().out


@slow
@pytest.mark.parametrize(
    ("habits", "expected"),
    [
        (["forgets", "no polls"], r"after commit 3.*loss at step 10 is.*result\['w'\].*state.json"),
        full_size(["forgets", "jitters", "times"], "alone:\n  loss at step 8 is"),
        (["lists"], "alone:\n  These differ: seen.txt\n"),
        (["starts over"], "started over"),
        (["no commits", "no polls"], "never committed"),
        full_size(["no commits"], "never committed"),
        full_size(["cannot load"], "the task failed: AssertionError: a key is missing"),
        full_size(["goes on"], "nothing left to do"),
        (["unseeded"], "alone differ too, in loss.*Seed the task"),
    ],
    ids=lambda value: ", ".join(value) if isinstance(value, list) else "",
)
def test_fault_is_named(jobs, habits, expected):
    source = LOOP.replace('"file": file, ', "") if "no commits" in habits else LOOP
    source = source.replace("COUNTER", str(jobs.folder / "counter"))
    with pytest.raises(AssertionError, match=f"(?s){expected}"):
        kinetic.testing.check_resume(jobs.load(source), *habits)


@slow
def test_noise_passes_and_is_listed(jobs):
    with pytest.warns(UserWarning, match="check_resume passed") as caught:
        kinetic.testing.check_resume(jobs.load(LOOP), "jitters", "times")
    assert all(name in str(caught[0].message) for name in ("loss", "elapsed", "when.txt"))


@slow
def test_model_in_a_folder_of_checkpoints_counts_and_their_records_do_not(jobs):
    models = "checkpoint-12/model.safetensors", "checkpoints/final.pt"
    records = "checkpoint-12/state.json", "checkpoints/last.ckpt", "logs/train.log"
    with pytest.raises(AssertionError, match=f"These differ: {', '.join(models)}\n"):
        kinetic.testing.check_resume(jobs.load(LOOP), *models, *records)


@slow
def test_order_of_a_set_in_a_file_is_noise_and_never_by_luck(jobs):
    source = LOOP.replace("COUNTER", str(orders := jobs.folder / "orders"))
    with pytest.warns(UserWarning, match="left alone: names.txt"):
        kinetic.testing.check_resume(jobs.load(source), "writes a set")
    alone, resumed, again = orders.read_text().splitlines()
    assert alone != resumed == again


NUMBERS_BY_A_SET = """
    import json
    import airflow_provider_kinetic as kinetic
    def main():
        numbers = {label: n for n, label in enumerate(set(map(str, range(100))))}
        file = kinetic.output_dir() / "state.json"
        done, learned = json.loads(file.read_text()) if file.exists() else (0, numbers)
        for step in range(done + 1, 13):
            kinetic.log_metrics(step, loss=1 / step + (learned != numbers))
            if kinetic.preempted():
                file.write_text(json.dumps([step, learned]))
                return kinetic.commit()
"""


@slow
def test_labels_that_a_set_numbers_anew_after_the_restart_are_caught(jobs):
    with pytest.raises(AssertionError, match=r"loss at step 8 is 1\.125, and 0\.125"):
        kinetic.testing.check_resume(jobs.load(NUMBERS_BY_A_SET))


@slow
def test_error_of_a_run_that_is_left_alone_is_the_tasks_own(jobs):
    with pytest.raises(RemoteError, match="ZeroDivisionError"):
        kinetic.testing.check_resume(jobs.load("def main(): 1 / 0"))


def test_what_cannot_be_checked_is_refused(jobs):
    function = jobs.load("def main(steps): pass")
    with pytest.raises(ConfigurationError, match="takes the task itself"):
        kinetic.testing.check_resume(function(3))
    with pytest.raises(TypeError, match="steps"):
        kinetic.testing.check_resume(function)
    with pytest.raises(ConfigurationError, match=r"task.override\(env_vars="):
        kinetic.testing.check_resume(kinetic.kinetic_task(env_vars={"A": "{{ ds }}"})(function), 3)
    with pytest.raises(ConfigurationError, match="Shards"):
        kinetic.testing.check_resume(function, kinetic.Shards([1]))


def test_job_records_a_function_and_preempts_it(jobs):
    with kinetic.testing.job() as job:
        job.preempt(after=3)
        assert jobs.load(LOOP)() is None
        assert json.loads((job.output_dir / "state.json").read_text())["step"] == 4
    assert job.metrics["lr"] == {1: 0.01, 2: 0.01, 3: 0.01, 4: 0.01}
    assert job.commits == 2
    assert not job.output_dir.exists()
    assert not kinetic.preempted()
    assert kinetic.output_dir() != job.output_dir


def test_nothing_leaks_from_one_job_to_the_next():
    for letter in "ab":
        with kinetic.testing.job() as job:
            assert not kinetic.preempted()
            assert not list(kinetic.output_dir().iterdir())
            (kinetic.output_dir() / letter).touch()
            for value in (5, 6):
                kinetic.log_metrics(**{f"{letter}{number}": value for number in range(200)})
            assert job.metrics[f"{letter}7"] == {0: 5, 1: 6}
            job.preempt()
            assert kinetic.preempted()


def test_job_takes_shards():
    with kinetic.testing.job() as job:
        kinetic.Shards(["a", "bc"]).map(lambda item, out: (out / "text").write_text(item))
        index = (job.output_dir / "_index.jsonl").read_text().splitlines()
        assert [json.loads(line)["value"] for line in index] == [1, 2]
        assert (job.output_dir / "000001" / "text").read_text() == "bc"


@slow
def test_guide_shows_what_pytest_prints(tmp_path):
    guide = (DAGS.parent / "docs/guides/testing.md").read_text()
    for name, text in re.findall(r'(?s)```python title="(.+?)"\n(.*?)```', guide):
        (tmp_path / name).write_text(text)
    mended = (tmp_path / "fit.py").read_text()
    for old, new in re.findall(r"(?m)^-(.+)\n\+(.+)$", guide):
        mended = mended.replace(old, new)
    (tmp_path / "mended.py").write_text(mended)
    tests = (tmp_path / "test_fit.py").read_text()
    (tmp_path / "test_mended.py").write_text(tests.replace("from fit ", "from mended "))
    env = os.environ | {"AIRFLOW_HOME": str(tmp_path / ".airflow")}
    command = [sys.executable, "-m", "pytest", "-q"]
    printed = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True).stdout
    assert "1 failed, 3 passed" in printed
    assert "FAILED test_fit.py::test_resumes" in printed
    for line in re.search(r"(?s)```text\n(.*?)```", guide)[1].splitlines():
        assert line.removeprefix("E").strip() in printed
    assert not list(tmp_path.rglob("airflow.db"))


DECLARED = """
    from pathlib import Path
    from airflow.sdk import DAG, task
    from airflow_provider_kinetic.operators import KineticCommandOperator, KineticOperator
    def work(n): pass
    with DAG("declared") as main:
        {}
"""


@pytest.mark.parametrize(
    "statement",
    [
        "task.kinetic(requirements='gpu.txt')(work)(1)",
        "task.kinetic(requirements=Path(__file__).with_name('gpu.txt'))(work)(1)",
        "task.kinetic(work).override(requirements='gpu.txt').expand(n=[1])",
        "task.kinetic(requirements='gpu.txt')(work).expand_kwargs([{'n': 1}])",
        "KineticOperator.partial(task_id='t', python_callable=work, requirements='gpu.txt')"
        ".expand(op_args=[[1]])",
        "KineticCommandOperator(task_id='t', command=['true'], requirements='gpu.txt')",
    ],
)
def test_missing_requirements_file_fails_the_parse(jobs, statement):
    with pytest.raises(ConfigurationError, match=r"gpu.txt' names no file"):
        jobs.load(DECLARED.format(statement))
    jobs.write("gpu.txt", "")
    assert len(jobs.load(DECLARED.format(statement)).tasks) == 1


def test_requirements_file_is_found_where_the_worker_will_look(jobs, monkeypatch):
    jobs.write("team/gpu.txt", "")
    statement = "task.kinetic(requirements='gpu.txt')(work).expand(n=[1])"
    source = DECLARED.format(statement).replace("\n    ", "\n")
    jobs.write("factory.py", "def build():" + source.replace("\n", "\n  ") + "\n  return main")
    [mapped] = jobs.load("import factory\nmain = factory.build()", "team/dag.py").tasks
    # On the worker, a mapped task is constructed when its DAG file is no longer on the stack.
    assert mapped.unmap({"op_kwargs": {"n": 1}}).requirements == "gpu.txt"

    with zipfile.ZipFile(jobs.folder / "dags.zip", "w") as archive:
        archive.writestr("zipped_dag.py", source)
        archive.writestr("gpu.txt", "")
    monkeypatch.syspath_prepend(jobs.folder / "dags.zip")
    assert __import__("zipped_dag").main.tasks
    assert jobs.load(DECLARED.format("task.kinetic(requirements='/on/workers.txt')(work)(1)")).tasks
