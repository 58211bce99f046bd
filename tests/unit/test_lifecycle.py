"""The state machine, against a simulated cluster whose events repeat, go missing and reorder."""

import asyncio
import itertools
import math
import random
import time
from contextlib import suppress
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_provider_kinetic.core.backends.base import Phase, Status
from airflow_provider_kinetic.core.monitor.job import Job
from airflow_provider_kinetic.core.monitor.listener import Listener
from airflow_provider_kinetic.core.monitor.log_relay import LogRelay
from airflow_provider_kinetic.core.monitor.outcome import decide_outcome
from airflow_provider_kinetic.runtime.contract import retry
from airflow_provider_kinetic.runtime.contract.protocol import Cause, Failure, Result
from airflow_provider_kinetic.runtime.contract.retry import AccessDenied, Unavailable
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles
from airflow_provider_kinetic.runtime.stores import Stores
from airflow_provider_kinetic.runtime.stores.transfer import transfer
from tests.contracts.backends import FOREVER, remains
from tests.jobs import new_record

EVICTED = Failure(Cause.PREEMPTED, "evicted")
SIGTERM = Failure(Cause.PREEMPTED, "signalled")
RAISED = Failure(Cause.REMOTE, "raised")
VICTIM = Failure(Cause.REMOTE, "RuntimeError: Connection reset by peer")
CRASHED = Failure(Cause.LOST, "crashed")
OOM = Failure(Cause.MEMORY, "memory")
# Each way for an attempt to end: what its runner writes, and what the cluster shows.
FATES = {
    "succeeds": (Result(value=1), None),
    "succeeds as it is evicted": (Result(value=1), EVICTED),
    "raises": (Result(failure=RAISED), CRASHED),
    "exits 0 with no result": (None, None),
    "is evicted": (Result(failure=SIGTERM), EVICTED),
    "loses its node": (None, EVICTED),
}
NOISE = [Status(Phase.WAITING, "why"), Status(Phase.RUNNING), Status(Phase.UNKNOWN, "down")]


class SimulatedCluster:
    def __init__(self, files, fates, chance):
        self.files, self.fates, self.chance = files, fates, chance
        self.jobs = {1: None}  # Each attempt that exists, and its last status once it has ended.
        self.started = [1]

    async def jitter(self):
        await asyncio.sleep(self.chance.random() / 2000)
        if self.chance.random() < 0.15:
            raise Unavailable("down")

    async def restart(self, record):
        await self.jitter()
        if record.attempt - 1 in self.jobs:
            if record.attempt not in self.jobs:
                assert all(self.jobs.values()), "Two attempts would run at once."
                self.jobs[record.attempt] = None
                self.started.append(record.attempt)
            await self.jitter()
            self.jobs.pop(record.attempt - 1, None)

    async def watch(self, record):
        for _ in range(self.chance.randrange(5)):
            yield self.chance.choice(NOISE)
            await asyncio.sleep(self.chance.random() / 1000)
        if self.jobs.get(record.attempt, "gone") is None:
            result, seen = FATES[self.fates[record.attempt - 1]]
            if result:
                self.files.write_result(record.attempt, 0, result)
            self.jobs[record.attempt] = Status(Phase.ENDED, failure=seen, can_restart=bool(seen))
        yield self.jobs.get(record.attempt, Status(Phase.ENDED, failure=CRASHED))

    async def logs(self, record, host):
        yield b""

    async def cancel(self, record):
        for attempt in (record.attempt - 1, record.attempt):
            await self.jitter()
            self.jobs.pop(attempt, None)

    async def cancel_all(self, job_id):
        await self.jitter()
        self.jobs.clear()

    async def output_uri(self, job_id):
        return None


def expected(fates, max_preemptions):
    for attempt, fate in enumerate(fates, 1):
        if fate.startswith("succeeds"):
            return attempt, None
        if fate in ("raises", "exits 0 with no result"):
            return attempt, Cause.REMOTE if fate == "raises" else Cause.LOST
        if attempt > max_preemptions:
            return attempt, Cause.PREEMPTED
    raise AssertionError


@pytest.fixture(scope="module", autouse=True)
def _no_pauses():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(retry, "backoff_delays", lambda: itertools.repeat(0))
        yield


@pytest.mark.slow
@settings(max_examples=300)
@given(
    fates=st.lists(st.sampled_from(["is evicted", "loses its node"]), max_size=3),
    last=st.lists(st.sampled_from(list(FATES)), min_size=4, max_size=4),
    max_preemptions=st.integers(0, 3),
    watchers=st.integers(1, 3),
    stopped=st.booleans(),
    seed=st.integers(),
)
def test_watchers_that_come_and_go_agree_and_leave_nothing(
    tmp_path_factory, fates, last, max_preemptions, watchers, stopped, seed
):
    chance = random.Random(seed)
    files = JobFiles(Stores().open(str(tmp_path_factory.mktemp("store"))), "job-1")
    files.write_record(new_record(max_preemptions=max_preemptions))
    cluster = SimulatedCluster(files, fates + last, chance)
    job = Job(files, cluster)

    async def watcher():
        for _ in range(chance.randrange(4)):
            with suppress(TimeoutError):
                await asyncio.wait_for(job.wait(Listener(), "test"), chance.random() / 200)
        return await job.wait(Listener(), "test")

    async def user():
        if stopped:
            await asyncio.sleep(chance.random() / 100)
            await job.stop()

    async def everyone():
        return await asyncio.gather(user(), *(watcher() for _ in range(watchers)))

    _, first, *others = asyncio.run(everyone())
    attempts, cause = expected(fates + last, max_preemptions)
    assert all(other == first for other in others)
    assert cluster.jobs == {}
    assert cluster.started == list(range(1, len(cluster.started) + 1))
    found = first.failure and first.failure.cause
    if not (stopped and found is Cause.STOPPED):
        assert (len(cluster.started), found) == (attempts, cause)


def ended(failure, at):
    return Result(failure=failure, ended_at=at)


@pytest.mark.parametrize(
    ("results", "seen", "can_restart", "blamed"),
    [
        ([Result(value=1), None], None, False, Cause.LOST),
        ([ended(SIGTERM, 2), ended(RAISED, 1)], CRASHED, True, Cause.REMOTE),
        ([ended(SIGTERM, 1), ended(RAISED, 2)], CRASHED, True, Cause.PREEMPTED),
        ([None, ended(RAISED, 2)], EVICTED, True, Cause.PREEMPTED),
        ([None, ended(RAISED, 2)], OOM, True, Cause.MEMORY),
        ([None, ended(RAISED, 2)], CRASHED, True, Cause.REMOTE),
        ([ended(SIGTERM, 1), None], CRASHED, True, Cause.LOST),
        ([ended(VICTIM, 1), ended(OOM, 2)], CRASHED, True, Cause.MEMORY),
        ([ended(VICTIM, 1), ended(SIGTERM, 2)], CRASHED, True, Cause.REMOTE),
        ([ended(SIGTERM, 1), ended(SIGTERM, 1)], CRASHED, False, Cause.LOST),
    ],
)
def test_first_cause_is_blamed_and_not_what_it_provoked(results, seen, can_restart, blamed):
    status = Status(Phase.ENDED, failure=seen, can_restart=can_restart)
    assert decide_outcome(new_record(hosts=2), results, status).failure.cause is blamed


class Refusing:
    """Passes calls on, but for the first few of one name."""

    def __init__(self, real, name, times):
        self.real, self.name, self.refusals = real, name, iter(range(times))

    def __getattr__(self, name):
        if name == self.name and next(self.refusals, None) is not None:
            return self.refuse
        return getattr(self.real, name)

    def refuse(self, *_):
        raise AccessDenied("No.")


@pytest.mark.slow
def test_result_survives_a_passing_refusal_of_the_store(jobs):
    job = jobs.start("def main(): return 7")
    files = JobFiles(Refusing(job.files.store, "read", 3), job.files.job_id)
    assert jobs.result(Job(files, job.backend)) == 7


@pytest.mark.slow
def test_result_survives_a_refusal_to_tidy_up(jobs, monkeypatch):
    monkeypatch.setattr(retry, "RELEASE_POLICY", retry.RetryPolicy(0))
    job = jobs.start("def main(): return 7")
    assert jobs.result(Job(job.files, Refusing(job.backend, "cancel", 99))) == 7
    assert "tidying up after it failed: No." in jobs.notes[-1]


@pytest.mark.slow
def test_job_is_stopped_though_the_store_refuses_to_record_it(jobs):
    job = jobs.start(FOREVER)
    files = JobFiles(Refusing(job.files.store, "list", 99), job.files.job_id)
    with pytest.raises(AccessDenied):
        asyncio.run(Job(files, job.backend).stop())
    assert remains(job) == set()


def test_refusal_is_final_unless_it_follows_an_outage():
    backoff = retry.Backoff(retry.RetryPolicy(600), print)
    with pytest.raises(AccessDenied):
        backoff.delay_after(AccessDenied("No."))
    backoff.delay_after(Unavailable("Down."))
    assert backoff.delay_after(AccessDenied("Not yet.")) >= 0


def test_transfer_takes_the_timeout_of_the_retry_around_it_and_ends_both(monkeypatch):
    clock = itertools.count(1000, 100)
    monkeypatch.setattr(
        retry, "time", SimpleNamespace(**vars(time) | {"monotonic": clock.__next__})
    )
    passes, calls = [], []

    def move(name, _):
        calls.append(name)
        if name == "late":
            raise Unavailable("Down.")

    def save():
        passes.append(1)
        transfer(move, {"early": 0, "late": 0}, print)

    with pytest.raises(Unavailable):
        retry.retry(save, print, retry.RetryPolicy(outage_timeout=1000))
    # One call at the start, and one every 100 s for 1,000 s.
    assert (len(passes), calls.count("early"), calls.count("late")) == (1, 1, 11)


@pytest.mark.slow
def test_observing_an_ended_job_changes_nothing(jobs):
    job = jobs.start("def main(): return 7")
    record, observer = job.files.latest_record(), job.observer
    relay = LogRelay(job.backend, job.files, record, None, jobs.lines.append)

    async def observe():
        status = await observer.wait_until_ended(record, time.time(), relay, print, math.inf)
        await relay.close()
        return await observer.expected_outcome(record, status)

    assert asyncio.run(observe()).value == 7
    assert (job.files.outcome(1), remains(job)) == (None, {record.job_id})
