"""A period's totals come from its own jobs alone, whichever release stored them."""

import asyncio
import json
import re
import time
import uuid

import pytest

from airflow_provider_kinetic.core.config.prices import Prices
from airflow_provider_kinetic.core.reports import cost
from airflow_provider_kinetic.core.reports.period import PeriodReader
from airflow_provider_kinetic.runtime.contract.protocol import TOLD_TO_STOP, Result
from airflow_provider_kinetic.runtime.contract.retry import AccessDenied
from airflow_provider_kinetic.runtime.stores.directory import DirectoryStore
from tests.retention import tables  # noqa: F401
from tests.stored_jobs import DAY, HOUR, store_job
from tests.testbed.request_log import request_log


@pytest.fixture
def store(tmp_path):
    return DirectoryStore(tmp_path)


def hours_since(store, since, warn=pytest.fail):
    totals = asyncio.run(cost.totals(store, Prices(), since, warn))
    return pytest.approx(sum(total.hours for total in totals.values()), abs=0.02)


def store_week(store, now, **how):
    """Store jobs that have 1, 2, 4 and 24 of their hours in the last day."""
    store_job(store, 1, now - 6 * DAY, now - 23 * HOUR, **how)
    store_job(store, 2, now - 9 * HOUR, now - 7 * HOUR, failure=TOLD_TO_STOP, **how)
    store_job(store, 2, now - 6 * HOUR, now - 2 * HOUR, attempt=2, **how)
    store_job(store, 3, now - 5 * DAY, **how)
    store_job(store, 4, now - 4 * DAY, now - 3 * DAY, **how)


@pytest.mark.parametrize("is_indexed", [True, False])
def test_usage_asks_a_bucket_only_for_the_periods_jobs(minio, kinetic_cli, monkeypatch, is_indexed):
    store, now = minio.stores().open(f"s3://jobs/{uuid.uuid4().hex}"), time.time()
    store_week(store, now, is_indexed=is_indexed)
    extra = {"target": "local", "store": store.uri}
    connection = json.dumps({"conn_type": "kinetic", "extra": extra})
    monkeypatch.setenv("AIRFLOW_CONN_KINETIC_DEFAULT", connection)
    with request_log(minio.url) as log:
        for name, value in (minio.env | {"AWS_ENDPOINT_URL": log.url}).items():
            monkeypatch.setenv(name, value)

        def requests():
            log.requests.clear()
            (row,) = kinetic_cli("usage --since 1 -o json")
            assert (row["jobs"], row["hours"]) == (3, pytest.approx(31, abs=0.02))
            return list(log.requests)

        requests()
        before = requests()
        for number in range(10, 20):
            store_job(store, number, now - number * DAY, now - number * DAY + HOUR)
        assert len(requests()) == len(before)
    assert set(re.findall(r"job-0+(\w+)", " ".join(before))) == {"1", "2", "3"}
    assert {request.split()[0] for request in before} == {"GET"}


def test_jobs_of_a_worker_that_is_upgraded_late_are_found(store, monkeypatch):
    now = time.time()
    running = store_job(store, 1, now - 2 * HOUR, is_indexed=False)
    assert hours_since(store, now - DAY) == 2
    store.write(running.outcome_key(1), Result(value=None, ended_at=now).to_json())
    store_job(store, 2, now - 3 * HOUR, now, is_indexed=False)
    monkeypatch.setattr(time, "time", lambda: now + 2 * HOUR)
    assert hours_since(store, now - DAY) == 5
    assert store.list("job-index/open") == {}


def test_job_that_died_unseen_is_not_read_for_ever(store, monkeypatch):
    now = time.time()
    store_job(store, 1, now - 2 * HOUR)
    monkeypatch.setattr(time, "time", lambda: now + 9 * DAY)
    for _ in range(2):  # It is paid for until two minutes after its last heartbeat.
        assert hours_since(store, now - DAY) == 2.03
    assert asyncio.run(PeriodReader(store, pytest.fail).read(now + DAY)) == []


def test_credentials_that_may_only_read_still_count_every_job(store):
    class ReadOnly(DirectoryStore):
        def write(self, key, data):
            raise AccessDenied("Writing is not allowed.")

    store_week(store, now := time.time(), is_indexed=False)
    warnings = []
    assert hours_since(ReadOnly(store.root), now - DAY, warnings.append) == 31
    assert warnings == ["Reading the 4 job(s) that the index lacks, too. Writing is not allowed."]
    # A reader that lasts, as the page's does, reads an ended job only once.
    reader = PeriodReader(ReadOnly(store.root), warnings.append)
    asyncio.run(reader.read(now - DAY))
    store.write(f"jobs/job-{4:016x}/attempts/000001.json", b"{")
    assert all(asyncio.run(reader.read(now - DAY)))


def test_reader_follows_a_retry_and_a_longer_period(store):
    reader, now = PeriodReader(store, pytest.fail), time.time()

    def attempts(since):
        return [[each.record.attempt for each in job] for job in asyncio.run(reader.read(since))]

    store_job(store, 1, now - 5 * DAY, now - 4 * DAY, failure=TOLD_TO_STOP)
    store_job(store, 1, now - 3 * DAY, now - 9 * HOUR, failure=TOLD_TO_STOP, attempt=2)
    assert attempts(now - DAY) == [[2]]
    assert attempts(now - 7 * DAY) == [[1, 2]]
    store_job(store, 1, now - HOUR, attempt=3)
    assert attempts(now - 7 * DAY) == [[1, 2, 3]]


@pytest.mark.parametrize("damage", [b"{", b'{"version": 1, "failure": null, "ended_at": Infinity}'])
def test_damaged_job_hides_no_other(store, damage):
    now, warnings = time.time(), []
    store_job(store, 1, now - HOUR, now, is_indexed=False)
    damaged = store_job(store, 2, now - HOUR, is_indexed=False)
    store.write(damaged.outcome_key(1), damage)
    store.delete(damaged.activity_key(1))
    assert hours_since(store, now - DAY, warnings.append) == 1
    assert [text.partition(":")[0] for text in warnings] == [f"Skipping {damaged.job_id}"]


@pytest.mark.slow
@pytest.mark.usefixtures("tables")
def test_prune_takes_its_jobs_out_of_the_index(store, kinetic_cli, monkeypatch):
    extra = {"target": "local", "store": store.uri}
    connection = json.dumps({"conn_type": "kinetic", "extra": extra})
    monkeypatch.setenv("AIRFLOW_CONN_KINETIC_DEFAULT", connection)
    now, script = time.time(), {"owner": {"script": "a.py"}}
    store_job(store, 1, now - 20 * DAY, now - 19 * DAY, **script)
    kept = store_job(store, 2, now - 3 * HOUR, now - HOUR, **script)
    assert hours_since(store, now - 30 * DAY) == 26
    kinetic_cli("jobs prune --older-than 7 --yes")
    assert re.findall(r"job-\d+", " ".join(store.list("job-index"))) == [kept.job_id]
    assert hours_since(store, now - 30 * DAY) == 2
