"""What the commands, the summary and the tab's reports make of a job with Shards."""

import asyncio
import re
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from airflow_provider_kinetic import Shards
from airflow_provider_kinetic.core.config.prices import Prices
from airflow_provider_kinetic.core.monitor import progress
from airflow_provider_kinetic.core.provenance import arguments
from airflow_provider_kinetic.core.reports import cost, resources
from airflow_provider_kinetic.core.reports.report import report
from airflow_provider_kinetic.exceptions import RemoteError
from airflow_provider_kinetic.execution import log_tail, summary
from airflow_provider_kinetic.runtime.contract.protocol import Result, SchedulingStatus
from airflow_provider_kinetic.runtime.contract.shards import WorkerState, worker_key
from airflow_provider_kinetic.runtime.diagnostics.usage import Series, Usage
from dev.stack import wait_for
from tests.jobs import new_record
from tests.retention import connect, tables  # noqa: F401

SHOUT = """
    import os, pathlib, time
    import airflow_provider_kinetic as kinetic
    def main(documents):
        def shout(file, out):
            text = file.read_text() if isinstance(file, pathlib.Path) else file
            print("shouting", text, "in", os.getpid())
            while text.startswith("/") and not os.path.exists(text): time.sleep(0.1)
            if text == "bad":
                time.sleep(0.5)
                raise ValueError("no good")
            (out / "loud.txt").write_text(text.upper())
        documents.map(shout)
        return kinetic.output_dir()
"""
JOB_ID = "job-0123456789abcdef"
PRICES = Prices.parse({"gpu-l4": 3.0})


@pytest.fixture(autouse=True)
def _connection(jobs, monkeypatch, tmp_path):
    connect(jobs, monkeypatch)
    monkeypatch.chdir(tmp_path)


def stored_job(jobs, start, ended):
    """Store a job of 4 workers. 0 never had a node, 1 left, and 6 replaced 2, which vanished."""
    job = jobs.client.job(JOB_ID)
    hardware = {"accelerator": "gpu-l4", "hosts": 4, "chips": 4, "place": "a cluster"}
    record = new_record(job_id=JOB_ID, shards=100, submitted_at=start - 60, **hardware)
    job.files.write_record(record)
    job.files.write_scheduling_status(1, SchedulingStatus(placed_at=start, running_at=start))
    # Its start, its call of map, its last heartbeat, its time in the function and its shards.
    for number, (began, ready, last, busy, done) in {
        1: (0, 100, 1800, 1600, 30),
        2: (0, 100, 600, 400, 10),
        6: (1200, 1400, 3600, 2000, 20),
    }.items():
        state = WorkerState(
            started_at=start + began,
            ready_at=start + ready,
            saved_at=start + last,
            busy_seconds=busy,
            done=done,
            is_mapping=number != 1,
            has_ended=number == 1,
        )
        job.files.store.write(worker_key(job.files, 1, number), state.to_json())
        job.files.write_log(1, number, 1, f"first of {number}\nlast of {number}\n".encode())
        cpu = Series(
            values=[number] * 2, peak=number, mean=number, limit=None, seconds=120, idle_seconds=0
        )
        usage = Usage(period=60, series={"cpu": cpu}, progress_at=start + last)
        job.files.store.write(job.files.usage_key(1, number), usage.to_json())
    if ended:
        job.files.settle(1, Result(ended_at=start + 3600))
    return job, record


def test_only_the_workers_own_lifetimes_are_paid_for(jobs):
    job, record = stored_job(jobs, time.time() - 7200, ended=True)
    story = asyncio.run(report(job.files, record))
    used = asyncio.run(resources.read(job.files, [record]))
    # 1,800 + 600 + 2,400 s on one GPU each, of which 4,000 s were in the function.
    assert list(summary.lines(story, used, PRICES))[:5] == [
        f"Job {JOB_ID}: success on gpu-l4, 1 attempt(s), 1.333 chip-hours, estimated cost 4.00 USD",
        "Shards: 60 of 100 done (0 reused), 0 failed",
        "Time: queue 1 min 0 s, image 0.0 s, install 1 min 40 s, run 58 min 20 s",
        "Paid time per worker of 20 min 0 s: set-up 1 min 40 s (8%), restoring 0.0 s (0%), blocked "
        "in saves 0.0 s (0%), between shards or on unfinished ones 1 min 40 s (8%), lost to "
        "preemptions 0.0 s (0%), useful work 16 min 40 s (83%)",
        "Peak use: CPU 6.0 cores",
    ]
    (total,) = asyncio.run(cost.totals(job.files.store, PRICES, 0, print)).values()
    assert (total.chip_hours, total.cost) == pytest.approx((4800 / 3600, 4.0))
    lines = used.chart("cpu").lines
    assert list(lines) == ["worker 1", "worker 2", "worker 6"]
    assert lines["worker 6"] == [None] * 20 + [6, 6]


def test_job_runs_while_any_worker_does(jobs):
    job, record = stored_job(jobs, start := time.time() - 3601, ended=False)
    story = asyncio.run(report(job.files, record))
    assert (story.last.state, story.shards.workers) == ("running", 1)
    assert story.shards.seconds_left == pytest.approx(40 * 2200 / 20)
    assert asyncio.run(progress.live_hosts(job.files, record)) == [6]
    assert asyncio.run(resources.read(job.files, [record])).progress(record).at == start + 3600

    stored_job(jobs, start - 600, ended=False)
    story = asyncio.run(report(job.files, record))
    assert (story.last.state, story.shards.seconds_left) == ("waiting", None)
    assert story.chip_hours == pytest.approx(4800 / 3600)


@pytest.mark.slow
def test_logs_have_every_worker_that_ran(jobs, kinetic_cli):
    job, record = stored_job(jobs, time.time() - 7200, ended=True)
    last = [f"[worker {number}] last of {number}" for number in (1, 2, 6)]
    assert kinetic_cli(f"jobs logs {JOB_ID}").splitlines()[1::2] == last
    assert kinetic_cli(f"jobs logs {JOB_ID} --tail 1 --follow").splitlines() == last
    said = []
    log_tail.log(SimpleNamespace(info=lambda text, *args: said.append(text % args)), job, record)
    assert said[0].endswith("/log-1")
    assert said[3:-1:2] == last


def test_argument_is_named_by_its_files_or_items():
    given = {"documents": Shards("s3://corpus/docs/", "*.txt"), "prompts": Shards(["a", "b"])}
    texts = {}
    for name, value in given.items():
        texts |= arguments.describe(name, arguments.flatten(name, value, {}), str)
    assert texts == {
        "documents": 'Shards("s3://corpus/docs/", "*.txt")',
        "prompts": "Shards([…])",
        "prompts[0]": '"a"',
        "prompts[1]": '"b"',
    }


def files_in(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and path.name != "_index.jsonl")
    return {str(path.relative_to(folder)): path.read_text() for path in paths}


def shouted(texts):
    return {f"{name}/loud.txt": text.upper() for name, text in texts.items()}


def write(folder, texts):
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.mark.slow
def test_worker_that_stays_is_looked_into_and_the_jobs_own_files_fetched(
    jobs, kinetic_cli, tmp_path
):
    write(shared := tmp_path / "shared", {"neighbour.txt": "", "000001/stale.txt": ""})
    # More than one block of the ledger.
    items = [f"item {number}" for number in range(259)] + [str(signal := tmp_path / "go")]
    job = jobs.start(SHOUT, Shards(items), workers=2, output_dir=shared)
    job_id = job.files.job_id

    def status():
        return kinetic_cli(f"jobs status {job_id} -o json")[0]

    with jobs.watching(job) as result:
        wait_for("all other shards", lambda: status()["shards"]["done"] == 259)
        (left,) = wait_for("one to leave", lambda: [x for x in jobs.lines if "leaves" in x])
        gone = int(re.match(r"\[worker (\d)\]", left)[1])
        record = job.files.latest_record()
        wait_for("its end", lambda: gone not in asyncio.run(progress.live_hosts(job.files, record)))
        assert status()["state"] == "running"
        stack = kinetic_cli(f"jobs stack {job_id}").splitlines()[0]
        assert re.search(rf"ago: host {1 - gone} (is|waits in `exists`) at dag_file.py:8.$", stack)
        assert f"of [{1 - gone}]" in kinetic_cli(f"jobs exec {job_id} --host {gone} -- ls", True)
        kinetic_cli(f"jobs exec {job_id} -- touch {signal}")
        result()
    assert "260 of 260 done (0 reused), 0 failed" in kinetic_cli(f"jobs status {job_id}")
    expected = shouted({f"{number:06}": item for number, item in enumerate(items)})
    assert kinetic_cli(f"jobs download {job_id} copy").startswith("261 file(s)")
    assert files_in(tmp_path / "copy") == expected
    (shared / "000007/loud.txt").unlink()
    assert "had ended: 000007/loud.txt." in kinetic_cli(f"jobs download {job_id}", fails=True)
    assert re.search(r"documents +a list; 260 shard", kinetic_cli(f"jobs provenance {job_id}"))

    failed = jobs.start(SHOUT, Shards(["one", "two", "bad"]), output_dir=shared)
    with pytest.raises(RemoteError):
        jobs.result(failed)
    kinetic_cli(f"jobs download {failed.files.job_id} partly")
    assert files_in(tmp_path / "partly") == shouted({"000000": "one", "000001": "two"})
    assert "commit" not in kinetic_cli(f"jobs status {failed.files.job_id} -o json")[0]["reason"]


@pytest.mark.slow
@pytest.mark.usefixtures("tables")
def test_weekly_runs_are_compared_run_again_and_pruned(jobs, kinetic_cli, tmp_path):
    def run():
        jobs.lines.clear()
        job = jobs.start(SHOUT, Shards(corpus, "*.txt"), workers=2, cache=True)
        return job.files.job_id, Path(jobs.result(job))

    def prune():
        return kinetic_cli("jobs prune --older-than 0 --outputs --yes")

    def cached(folder):
        return {path.stem for path in jobs.folder.glob(f"store/cache/*/{folder}/*.json")}

    maker = jobs.start("""
        import airflow_provider_kinetic as kinetic
        def main():
            (kinetic.output_dir() / "a.txt").write_text("a")
            return kinetic.output_dir()
    """)
    write(corpus := Path(jobs.result(maker)), {"b.txt": "b", "c.txt": "c"})
    first, _ = run()
    (corpus / "c.txt").unlink()
    write(corpus, texts := {"b.txt": "other", "d/e.txt": "e"})
    second, outputs = run()

    (given,) = kinetic_cli(f"jobs provenance {second} -o json")[0]["inputs"]
    assert (given["source"], given["names"]) == (str(corpus), ["documents"])
    assert (given["shards"]["pattern"], given["shards"]["count"]) == ("*.txt", 3)
    assert given["made_by"] == [maker.files.job_id]
    (difference,) = kinetic_cli(f"jobs diff {first} {second} -o json")
    assert difference["details"] == ["changed: b.txt", "removed: c.txt", "added: d/e.txt"]

    lists = (
        "import os, airflow_provider_kinetic as k\ndef main(): return os.listdir(k.output_dir())"
    )
    assert set(jobs.run(lists, resume_from=second)) == {"_index.jsonl", "a.txt", "b.txt", "d"}

    kinetic_cli(f"jobs keep {second}")
    assert len(cached("shards")) == 5
    prune()
    # The first job's outputs are gone, and it still vouches for the one shard that was reused.
    assert (len(cached("shards")), cached("jobs")) == (3, {first, second})

    write(corpus, {"later.txt": "later"})
    said = kinetic_cli(f"jobs rerun {second} --yes")
    assert sorted(re.findall(r"\[worker \d\] shouting (\w+)", said)) == ["a", "e", "other"]
    again = Path(said.rpartition("outputs: ")[2].strip())
    assert files_in(again) == files_in(outputs) == shouted(texts | {"a.txt": "a"})
    write(corpus, {"d/e.txt": "changed"})
    assert "d/e.txt has changed or is gone" in kinetic_cli(f"jobs rerun {second} --yes", True)
    run()
    assert sorted(re.findall(r"shouting (\w+)", "\n".join(jobs.lines))) == ["changed", "later"]

    kinetic_cli(f"jobs keep {second} --undo")
    prune()
    assert cached("shards") == cached("jobs") == set()
