"""What the Kinetic page asks of its stores and of the API server, and who gets which part."""

import json
import re
import socket
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import httpx
import pytest

from airflow_provider_kinetic.runtime.diagnostics.usage import Reading, Recorder, Usage
from airflow_provider_kinetic.runtime.stores.directory import DirectoryStore
from dev.runs import Run
from dev.stack import wait_for
from tests.sizes import IS_FULL_SIZE
from tests.stored_jobs import DAY, HOUR, SET_UP, store_job
from tests.testbed.minio import Minio
from tests.testbed.request_log import request_log

LIVE, OLD = (200, 10_000) if IS_FULL_SIZE else (4, 30)
VIEWERS = 10


class Parked:
    """A run whose tasks wait for ever, and so stand for tasks that wait for their jobs."""

    def __init__(self, airflow, dag_id, count):
        self.airflow, self.run = airflow, Run.trigger(airflow, dag_id)
        self._tasks = f"{self.run.path}/taskInstances"

        def scheduled():
            return airflow.request("GET", self._tasks, state="scheduled")["total_entries"]

        wait_for("the tasks to be scheduled", lambda: scheduled() == count)

    def owner(self, index):
        run = {"dag_id": self.run.dag_id, "run_id": self.run.run_id}
        return run | {"task_id": "train", "map_index": str(index)}

    def claim(self, index, conn_id, number):
        pointer = {
            "version": 1,
            "conn_id": conn_id,
            "overrides": {},
            "job_id": f"job-{number:016x}",
        }
        body = {"key": "_kinetic_job", "map_index": index, "value": pointer}
        self.airflow.request("POST", f"{self._tasks}/train/xcomEntries", body)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.airflow.request("PATCH", self.run.path, {"state": "failed"})


@pytest.fixture(scope="module", autouse=True)
def parking(airflow):
    airflow.request("POST", "/pools", {"name": "parking", "slots": 0})


@pytest.fixture(scope="module")
def minio(tmp_path_factory):
    with Minio(tmp_path_factory.mktemp("minio")) as running:
        yield running


def set_connection(airflow, conn_id, conn_type="kinetic", extra=None, **fields):
    listed = airflow.request("GET", "/connections")["connections"]
    exists = any(each["connection_id"] == conn_id for each in listed)
    body = {"connection_id": conn_id, "conn_type": conn_type, "extra": json.dumps(extra), **fields}
    request = ("PATCH", f"/connections/{conn_id}") if exists else ("POST", "/connections")
    airflow.request(*request, body)


def viewer(airflow, user="admin"):
    headers = {"Authorization": f"Bearer {airflow.token(user)}"} if user else {}
    base_url = f"{airflow.url}/kinetic/jobs/"
    return httpx.Client(base_url=base_url, headers=headers, timeout=120, trust_env=False)


def of_dag(rows, dag_id):
    return [row for row in rows if row["dag_id"] == dag_id]


def test_each_store_shows_by_itself_and_only_to_those_who_may_see_it(airflow, minio, tmp_path):
    store, zone = DirectoryStore(tmp_path), ZoneInfo("Asia/Kathmandu")
    today = datetime.now(zone).replace(hour=0, minute=0, second=0, microsecond=0)
    midnight = (today - timedelta(days=2)).timestamp()
    extra = {"target": "local", "store": store.uri, "prices": {"gpu-l4": 2, "currency": "EUR"}}
    set_connection(airflow, "sound", extra=extra)
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        Parked(airflow, "parked_too", 5) as parked,
        viewer(airflow) as admin,
    ):
        address = f"http://127.0.0.1:{silent.getsockname()[1]}"
        set_connection(airflow, "silent_s3", **minio.connection(endpoint_url=address))
        extra = {"target": "local", "store": "s3://jobs/silent", "aws_conn_id": "silent_s3"}
        set_connection(airflow, "silent", extra=extra)
        stalled = store_job(store, 1, time.time() - HOUR, owner=parked.owner(0), accelerator="cpu")
        store.write(stalled.usage_key(1, 0), Usage(progress_at=time.time() - 700).to_json())
        # A job of an earlier release, with an hour before a midnight and three after it.
        span = midnight - HOUR, midnight + 3 * HOUR
        store_job(store, 2, *span, owner=parked.owner(9), is_indexed=False)
        # An edited XCom names another DAG's job. That DAG has never used this store.
        store_job(store, 3, time.time() - HOUR, owner=parked.owner(1) | {"dag_id": "swept"})
        claims = [("sound", 1), ("sound", 3), ("silent", 4), ("deleted", 5), ("sound", 6)]
        for index, (conn_id, number) in enumerate(claims):
            parked.claim(index, conn_id, number)
        store.write(f"jobs/job-{6:016x}/attempts/000001.json", b"{")

        def is_read():
            view = admin.get("view", params={"days": 7, "zone": zone.key}).json()
            is_waiting = "silent" in view["pending"] + view["failed"]
            has_all = is_waiting and "deleted" in view["failed"] and "sound" not in view["pending"]
            return has_all and view

        view = wait_for("the sound store", is_read)
        (job,) = of_dag(view["jobs"], "parked_too")
        assert (job["map_index"], job["state"], job["cost"]) == (0, "stalled", None)
        assert [row for row in view["jobs"] + view["usage"] if row["dag_id"] == "swept"] == []
        priced = [row for row in of_dag(view["usage"], "parked_too") if row["cost"]]
        assert {view["days"][row["day"]]: row["cost"] for row in priced} == pytest.approx(
            {f"{today - timedelta(days=3):%F}": 2, f"{today - timedelta(days=2):%F}": 6}
        )
        assert sum(row["parts"]["useful"] for row in priced) == pytest.approx(4 * HOUR - SET_UP)
        for user in ("guest", "clerk"):  # One may see another DAG, and one no logs.
            with viewer(airflow, user) as other:
                answer = other.get("view").raise_for_status().text
            assert not re.search("parked|sound|silent|deleted|EUR", answer)
        with viewer(airflow, None) as nobody:
            assert [nobody.get(path).status_code for path in ("", "view")] == [401, 401]
        assert admin.get("view?zone=../etc").status_code == 400
        assert admin.get("view?days=91").status_code == 422


@contextmanager
def polling(airflow):
    """Have several viewers ask once a second, five times as often as the page does."""
    done = threading.Event()

    def poll(client):
        with client:
            while not done.wait(1):
                client.get("view").raise_for_status()

    with ThreadPoolExecutor(VIEWERS) as pool:
        polls = [pool.submit(poll, viewer(airflow)) for _ in range(VIEWERS)]
        try:
            yield
        finally:
            done.set()
    for each in polls:
        each.result()


@pytest.fixture(scope="module")
def crowd(airflow, minio):
    """Yield a function that shows the same live jobs in a new store, among some old ones."""
    recorder, now = Recorder(), time.time()
    recorder.add(HOUR, {name: Reading(50, 100) for name in ("utilisation/0", "cpu", "memory")})
    usage = Usage(device="gpu", period=recorder.period, series=recorder.series(), progress_at=now)

    def fill(old_jobs):
        store = minio.stores().open(f"s3://jobs/with-{old_jobs}")

        def add(number):
            if number < LIVE:
                files = store_job(store, number, now - HOUR, owner=parked.owner(number))
                store.write(files.usage_key(1, 0), usage.to_json())
            else:
                ended = now - (9 + number % 300) * DAY
                store_job(store, number, ended - HOUR, ended, owner=parked.owner(0))

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(add, range(LIVE + old_jobs)))
        check = {"version": 1, "checked_at": now, "lacked_at": now - 30 * DAY}
        store.write("job-index/checked.json", json.dumps(check).encode())
        extra = {"target": "local", "store": store.uri, "aws_conn_id": "counted"}
        set_connection(airflow, "crowded", extra=extra | {"prices": {"gpu-l4": old_jobs + 1}})
        return log.requests

    with request_log(minio.url) as log, Parked(airflow, "parked", LIVE) as parked:
        set_connection(airflow, "counted", **minio.connection(endpoint_url=log.url))
        for number in range(LIVE):
            parked.claim(number, "crowded", number)
        yield fill


def first_reading(airflow, crowd, old_jobs):
    """Return the requests that show a store's jobs, with the store's own name left out."""
    requests, name = crowd(old_jobs), f"with-{old_jobs}/"

    def is_read():
        view = airflow.request("GET", "/kinetic/jobs/view")
        costs = [job["cost"] > old_jobs for job in of_dag(view["jobs"], "parked")]
        return costs == [True] * LIVE and "crowded" not in view["pending"]

    began = time.monotonic()
    with polling(airflow):
        wait_for("the live jobs", is_read, timeout=300)
    seconds = time.monotonic() - began
    own = [request.replace(name, "") for request in requests[:] if name in request]
    print(f"With {old_jobs} old jobs: {len(own)} requests, {len(set(own))} kinds, {seconds:.0f} s")
    # The viewers share each reading, and the next one comes two seconds later at the earliest.
    assert sum(f"job-{0:016x}/attempt-1/usage" in request for request in own) <= 1 + seconds / 2
    return set(own)


@pytest.mark.timeout(1800)  # At full size, writing the old jobs takes minutes.
def test_requests_to_the_store_do_not_grow_with_its_old_jobs(airflow, crowd):
    without = first_reading(airflow, crowd, 0)
    assert first_reading(airflow, crowd, OLD) == without
    assert LIVE < len(without) <= 7 * LIVE + 6


@pytest.mark.full_size
def test_polling_does_not_slow_a_tasks_heartbeats(airflow, crowd):
    from airflow.api_fastapi.auth.tokens import JWTGenerator

    requests, run = crowd(1), Run.trigger(airflow, "beating")
    task = wait_for("the task", lambda: (found := run.task("sleep"))["pid"] and found)
    secret = airflow.env["AIRFLOW__API_AUTH__JWT_SECRET"]
    signer = JWTGenerator(secret_key=secret, valid_for=HOUR, audience="urn:airflow.apache.org:task")
    headers = {"Authorization": f"Bearer {signer.generate({'sub': task['id']})}"}
    url = f"{airflow.url}/execution/task-instances/{task['id']}/heartbeat"

    def heartbeats(seconds):
        """Send the task's heartbeat as its worker does, and return each one's milliseconds."""
        body, times = {"hostname": task["hostname"], "pid": task["pid"]}, []
        until = time.monotonic() + seconds
        with httpx.Client(headers=headers, trust_env=False, timeout=60) as worker:
            while time.monotonic() < until:
                times.append(worker.put(url, json=body).raise_for_status().elapsed)
                time.sleep(0.1)
        return [each.total_seconds() * 1000 for each in times]

    quiet = heartbeats(20)
    requests.clear()
    with polling(airflow):
        busy = heartbeats(40)
    airflow.request("PATCH", run.path, {"state": "failed"})
    for name, times in (("Without", quiet), ("With", busy)):
        cuts = statistics.quantiles(times, n=20)
        print(f"{name} viewers: median {cuts[9]:.0f} ms, 95% {cuts[18]:.0f}, most {max(times):.0f}")
    assert len(requests) > 7 * LIVE
    assert statistics.median(busy) < 2 * statistics.median(quiet)
    # A worker gives a heartbeat five seconds.
    assert max(busy) < 2000
