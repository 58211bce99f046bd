"""Hits and misses of real local jobs. Each run of the function adds a line to a file."""

import asyncio
import dataclasses
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest

from airflow_provider_kinetic import Data
from airflow_provider_kinetic.core.cache import lease, lookup
from airflow_provider_kinetic.core.cache.lease import Leases
from airflow_provider_kinetic.exceptions import ConfigurationError, RemoteError
from tests.jobs import new_identity

pytestmark = pytest.mark.slow

TRAIN = """
    import os, time
    import airflow_provider_kinetic as kinetic
    def tokenize(text): return text.{method}()
    def main(runs, text, gate=None):
        with open(runs, "a") as file:
            file.write("run\\n")
        (model := kinetic.output_dir() / "model").write_text(tokenize(text))
        kinetic.commit()
        while gate and not os.path.exists(gate):
            time.sleep(0.05)
        assert not os.path.exists(runs + ".fails")
        kinetic.log_metrics(loss=0.5)
        return model
"""


class Trainer:
    def __init__(self, jobs):
        self.jobs, self.file = jobs, jobs.folder / "runs"

    @property
    def runs(self):
        return len(self.file.read_text().split())

    @property
    def note(self):
        return [note for note in self.jobs.notes if note.startswith("Cache ")][-1]

    def start(self, *args, method="upper", cache=True, **options):
        source = TRAIN.format(method=method)
        return self.jobs.start(source, str(self.file), "Text", *args, cache=cache, **options)

    def run(self, *args, **options):
        return self.jobs.result(self.start(*args, **options))


@pytest.fixture
def trainer(jobs):
    return Trainer(jobs)


def test_hit_gives_the_same_result_and_metrics_and_a_miss_says_why(trainer, jobs):
    first = trainer.start(identity=new_identity(owner={"dag_id": "d", "run_id": "monday"}))
    model = jobs.result(first)
    assert trainer.note == "Cache miss; the cache has no earlier call of this task"
    second = trainer.start(identity=new_identity(owner={"dag_id": "d", "run_id": "tuesday"}))
    assert (jobs.result(second), trainer.runs) == (model, 1)
    assert f"reused the result of {first.files.job_id}" in trainer.note
    assert "in the run monday" in trainer.note
    report = jobs.report(second)
    assert (report.last_values, report.last.final_summary.outputs) == ({"loss": 0.5}, {"model": 4})

    changed = trainer.run(method="lower", identity=new_identity(owner={"dag_id": "d"}))
    assert trainer.note == "Cache miss; ran again: `tokenize` changed"
    assert (Path(changed).read_text(), trainer.run(), trainer.runs) == ("text", model, 2)


@pytest.mark.parametrize(
    ("damage", "expected"),
    [(Path.unlink, "is gone"), (lambda path: path.write_text("same"), "was overwritten")],
)
def test_outputs_that_changed_are_a_miss(trainer, jobs, damage, expected):
    first = trainer.start()
    damage(Path(jobs.result(first)))
    jobs.result(first)  # A late watcher must not enter the damaged files.
    assert (Path(trainer.run()).read_text(), trainer.runs) == ("TEXT", 2)
    assert trainer.note.endswith(f"model of {first.files.job_id}'s outputs {expected}")


def test_module_that_only_a_loaded_model_names_counts(jobs, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    source = """
        import pickle
        def main(path):
            with open(path, "rb") as file:
                return pickle.load(file)()
    """
    (model := tmp_path / "model").write_bytes(b"cnetworks\npredict\n.")

    def run(prediction):
        jobs.write("networks.py", f"def predict(): return {prediction}")
        return jobs.result(jobs.start(source, Data(model), cache=True)), Trainer(jobs).note

    assert run(1)[0] == 1
    jobs.write("unrelated.py", "A = 1")
    assert run(1)[1].startswith("Cache hit")
    assert run(2) == (2, "Cache miss; ran again: the module networks.py changed")


def test_old_entry_is_a_miss_and_a_refresh_replaces_it(trainer, jobs, monkeypatch):
    trainer.run()
    second = trainer.run(cache=timedelta(milliseconds=1))
    assert "is older than 0:00:00.001" in trainer.note
    assert trainer.run(cache=timedelta(hours=1)) == second
    with monkeypatch.context() as patch:
        plain = jobs.request
        patch.setattr(
            jobs,
            "request",
            lambda *a, **k: dataclasses.replace(plain(*a, **k), refreshes_cache=True),
        )
        third = trainer.run()
    assert trainer.note.endswith("the task was cleared")
    assert (trainer.run(), third != second, trainer.runs) == (third, True, 3)


@pytest.mark.parametrize("first_fails", [False, True])
def test_identical_calls_at_the_same_time_run_once(trainer, jobs, tmp_path, first_fails):
    gate, client = str(tmp_path / "gate"), jobs.client
    source = TRAIN.format(method="upper")
    requests = [jobs.request(source, str(trainer.file), "Text", gate, cache=True) for _ in range(4)]
    handles = [client.job(request.identity.job_id()) for request in requests]
    jobs.started += handles

    async def start_all():
        starts = (
            lookup.start(client, *pair, print) for pair in zip(handles, requests, strict=True)
        )
        return await asyncio.gather(*starts)

    async def follow(job, request):
        while isinstance(
            duplicate := await lookup.start(client, job, request, print), lookup.DuplicateCall
        ):
            await Leases(client, duplicate.key).wait_until_free()
        return (await job.wait(jobs.listener, None)).value

    started = asyncio.run(start_all())
    (leader,) = (n for n, each in enumerate(started) if not isinstance(each, lookup.DuplicateCall))
    others = [n for n in range(4) if n != leader]
    assert {started[n].job_id for n in others} == {handles[leader].files.job_id}
    if first_fails:
        while not trainer.file.exists():
            time.sleep(0.05)
        asyncio.run(handles[leader].stop())
    Path(gate).touch()
    with ThreadPoolExecutor(1) as pool:  # Nobody watches the first job.
        values = list(pool.map(lambda n: asyncio.run(follow(handles[n], requests[n])), others))
    assert (len(set(values)), trainer.runs) == (1, 2 if first_fails else 1)
    assert Path(values[0]).read_text() == "TEXT"


def test_call_that_cannot_be_submitted_holds_up_no_other(trainer, jobs, tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "SUBMIT_SECONDS", 3600)
    for _ in range(2):
        with pytest.raises(ConfigurationError, match="cannot write to"):
            trainer.start(output_dir="ftp://host/models")
    assert not any(note.startswith("Waiting") for note in jobs.notes)


def test_failure_is_not_cached_nor_a_result_from_other_codes_checkpoint(trainer, jobs):
    (fails := Path(f"{trainer.file}.fails")).touch()
    task = new_identity()
    with pytest.raises(RemoteError):
        trainer.run(identity=task)
    fails.unlink()
    trainer.run(method="lower", identity=dataclasses.replace(task, try_number=2))
    assert trainer.note.endswith("it resumes another call's checkpoint, so it is not cached")
    trainer.run(method="lower")
    assert (trainer.note.endswith("left no result"), trainer.runs) == (True, 3)


def test_call_without_a_key_runs_and_says_why(jobs):
    request = jobs.request("def main(data): pass", Data("hf://a/b"), cache=True)
    notes, job = [], jobs.client.job(request.identity.job_id())

    class Submitted(Exception):
        pass

    class Client(type(jobs.client)):
        async def submit(self, *_, **fields):
            raise Submitted(fields["cache_key"])

    with pytest.raises(Submitted, match="None"):
        asyncio.run(lookup.start(Client(**vars(jobs.client)), job, request, notes.append))
    assert "Cache miss; ran again: hf://a/b may change" in notes[-1]
