"""What a release stored, every later one must read. Never edit the fixture; add one per version."""

import asyncio
import json
import shutil
from pathlib import Path

import pytest

from airflow_provider_kinetic.airflow_support.job_pointer import JobPointer
from airflow_provider_kinetic.core.monitor import last_commit
from airflow_provider_kinetic.core.reports.report import report
from airflow_provider_kinetic.exceptions import ConfigurationError, KineticError, RemoteError
from airflow_provider_kinetic.runtime.contract.protocol import JobRecord, Points
from airflow_provider_kinetic.triggers.job import KineticJobTrigger
from tests.hosts import Host, contents

FIXTURE = Path(__file__).parents[1] / "fixtures" / "format-1"
FIXTURE_2 = FIXTURE.with_name("format-2")
SHARDS = {"shard-0": "host 0, step 200", "shard-1": "host 1, step 200"}


@pytest.fixture
def old(jobs):
    for fixture in (FIXTURE, FIXTURE_2):
        shutil.copytree(fixture / "store", jobs.folder / "store", dirs_exist_ok=True)
    for path in jobs.folder.glob("store/**/*.json"):
        path.write_text(path.read_text().replace('"/store/', f'"{jobs.folder}/store/'))
    return jobs


def test_job_deferred_before_an_upgrade_is_collected_after_it(old):
    arguments = json.loads((FIXTURE / "trigger.json").read_text())
    arguments["site"]["store"] = str(old.folder / "store")
    trigger = KineticJobTrigger(**arguments)
    assert trigger.serialize()[0] == "airflow_provider_kinetic.triggers.KineticJobTrigger"

    async def fire():
        return [event.payload async for event in trigger.run()]

    (event,) = asyncio.run(fire())
    assert old.result(old.client.job(event["job_id"])) == {"accuracy": 0.97}


def test_log_goes_on_from_a_stored_cursor(old):
    old.result(old.client.job("job-00000000000000a1"), reader="try-1")
    assert old.lines == ["epoch 2"]


def test_failure_and_commit_are_read(old, tmp_path):
    job = old.client.job("job-00000000000000b2")
    with pytest.raises(RemoteError, match=r"^ValueError: bad batch"):
        old.result(job)
    host = Host(job.files.store, tmp_path / "outputs", attempt=2, job_id=job.files.job_id)
    assert contents(host.restore().path) == {"step.txt": "7"}


@pytest.mark.parametrize("host", [0, 1])
def test_version_1_commit_that_lists_stale_copies_is_restored_whole(old, tmp_path, host):
    place = {"attempt": 3, "host": host, "hosts": 2, "job_id": "job-00000000000000c3"}
    assert contents(Host(old.client.store, tmp_path / "outputs", **place).restore().path) == SHARDS


def test_version_1_commit_of_a_job_that_is_stopped_reaches_its_outputs(old):
    asyncio.run(old.client.job("job-00000000000000c3").stop())
    assert contents(old.folder / "store/outputs/job-00000000000000c3") == SHARDS


def test_version_2_commit_is_restored_with_its_links_and_times(old, tmp_path):
    place = {"attempt": 3, "host": 1, "hosts": 2, "job_id": "job-00000000000000d4"}
    host = Host(old.client.store, tmp_path / "outputs", **place)
    assert host.commits.restore().values == {"loss": 0.5}
    assert contents(host.path) == SHARDS | {"latest": "host 0, step 200"}
    assert (host.path / "latest").readlink() == Path("shard-0")
    assert (host.path / "shard-1").stat().st_mtime == 1798000000
    assert (host.path / "empty").is_dir()


def test_location_pointer_and_published_files_are_read(old, tmp_path):
    pointer = JobPointer.from_json((FIXTURE_2 / "pointer.json").read_text())
    files = old.client.job(pointer.job_id).files
    record = files.latest_record()
    assert (pointer.generation, record.location.target) == (2, "local")
    assert last_commit.exported(files, record).number == 2

    # A copy has lost the times by which the job knows its own files.
    for path in (old.folder / "store" / files.published_prefix).iterdir():
        fields = json.loads(path.read_text())
        fields["files"] = {name: upload[:3] for name, upload in fields["files"].items()}
        path.write_text(json.dumps(fields))
    Host(files.store, tmp_path / "outputs", 3, job_id=files.job_id).write(model="final").succeed()
    assert contents(files.default_output_uri) == {"model": "final"}


def test_metrics_and_timeline_are_read(old):
    pointer = JobPointer.from_json((FIXTURE / "pointer.json").read_text())
    files = old.client.job(pointer.job_id).files
    story = asyncio.run(report(files, files.latest_record()))
    assert [span.seconds for span in story.last.spans] == pytest.approx([3, 2, 1, 1, 10])
    assert (story.last_values, story.last.final_summary.outputs) == (
        {"loss": 0.25},
        {"model.keras": 2000},
    )
    points = Points.from_json(files.store.read(files.points_key(1, 0)))
    assert [row[:2] for row in points.metrics["loss"]] == [(1, 0.5), (2, "NaN"), (3, 0.25)]


def test_unknown_field_is_passed_over_and_another_version_is_refused():
    fields = json.loads(next(FIXTURE.glob("store/jobs/*/attempts/*")).read_text())
    assert JobRecord.from_dict({**fields, "added_later": 1}) == JobRecord.from_dict(fields)
    with pytest.raises(ConfigurationError, match=r"format version 2 .* upgrade"):
        JobRecord.from_json(json.dumps({**fields, "version": 2}))
    with pytest.raises(KineticError, match="damaged"):
        JobRecord.from_json(b"[")
