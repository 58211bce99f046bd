"""A job stops when its task is cleared or marked, at whatever moment and whoever watches."""

import itertools
import json
import os
import random
import signal
import sqlite3
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import version

from dev.runs import Run
from dev.stack import wait_for
from tests.cluster.obedient import Obedient
from tests.contracts.backends import FOREVER
from tests.jobs import new_identity
from tests.sizes import IS_FULL_SIZE

# The longest random delay after each moment, in seconds.
MOMENTS = {"submitting": 1.5, "deferring": 0, "waiting": 6, "resuming": 2}
ACTIONS = ("clear", "failed", "success")
# So many tasks get a request, and so many more are marked by the database.
REQUESTED, MARKED = (40, 4) if IS_FULL_SIZE else (len(MOMENTS) * len(ACTIONS), 2)
if version("apache-airflow").startswith(("3.1.", "3.2.", "3.3.")):
    INDEX, XCOM = "map_index", "xcom USING (dag_id, run_id, task_id, map_index)"
else:
    INDEX, XCOM = "region_index", "xcom_v2 AS xcom ON xcom.task_instance_id = ti.id"
TASKS = f"""
    SELECT ti.{INDEX}, ti.state, ti.next_method, xcom.value, trigger.created_date
    FROM task_instance AS ti
    JOIN {XCOM}
    LEFT JOIN trigger ON trigger.id = ti.trigger_id
    WHERE ti.run_id = ? AND xcom.key = '_kinetic_job'
"""
# No request can be timed this well: it marks the task in the transaction in which that defers.
MARK_AS_IT_DEFERS = f"""
    CREATE TRIGGER mark_as_it_defers AFTER UPDATE OF state ON task_instance
    WHEN NEW.state = 'deferred' AND NEW.dag_id = 'interrupted' AND NEW.{INDEX} >= {REQUESTED}
    BEGIN UPDATE task_instance SET state = 'failed' WHERE id = NEW.id; END
"""


@dataclass
class Victim:
    index: int
    moment: str
    action: str | None
    delay: float
    job_id: str = ""
    hit_at: float = 0.0
    deferred_at: float = 0.0

    def is_due(self, state, next_method):
        if self.action is None:
            return state == "failed"
        if self.moment == "resuming":
            return state == "success" or (next_method is not None and state != "deferred")
        return self.moment == "submitting" or next_method is not None

    def hit(self, run):
        time.sleep(self.delay)
        self.hit_at = time.time()
        if self.action == "clear":
            tasks = {"dag_run_id": run.run_id, "task_ids": [["victim", self.index]]}
            body = {"dry_run": False, "only_failed": False, **tasks}
            run.stack.request("POST", f"/dags/{run.dag_id}/clearTaskInstances", body)
        elif self.action:
            path = f"{run.path}/taskInstances/victim/{self.index}"
            run.stack.request("PATCH", path, {"new_state": self.action})


def choose_cases(chance):
    """Yield moments with their actions: every pair once, or at full size a random draw."""
    if IS_FULL_SIZE:
        moments = ["deferring"] * 16 + ["submitting"] * 12 + ["waiting"] * 6 + ["resuming"] * 6
        chance.shuffle(moments)
        for moment in moments:
            yield moment, chance.choice(["clear", "failed", "failed", "success"])
    else:
        yield from chance.sample(list(itertools.product(MOMENTS, ACTIONS)), REQUESTED)


def choose_victims(chance):
    victims = [
        Victim(index, moment, action, chance.uniform(0, MOMENTS[moment]))
        for index, (moment, action) in enumerate(choose_cases(chance))
    ]
    return victims + [Victim(REQUESTED + index, "deferring", None, 0) for index in range(MARKED)]


@contextmanager
def database_that_marks(airflow):
    with closing(sqlite3.connect(airflow.home / "airflow.db", timeout=60)) as database:
        database.execute(MARK_AS_IT_DEFERS)
        try:
            yield database
        finally:
            database.execute("DROP TRIGGER mark_as_it_defers")


def hit_each_at_its_moment(run, victims, database):
    give_up_at, hits = time.monotonic() + 700, []
    with ThreadPoolExecutor(8) as pool:
        while len(hits) < len(victims):
            assert time.monotonic() < give_up_at, [each for each in victims if not each.job_id]
            rows = database.execute(TASKS, [run.run_id]).fetchall()
            for index, state, next_method, pointer, deferred_at in rows:
                victim = victims[index]
                if not victim.job_id and victim.is_due(state, next_method):
                    victim.job_id = json.loads(json.loads(pointer))["job_id"]
                    if deferred_at:
                        moment = datetime.fromisoformat(deferred_at).replace(tzinfo=UTC)
                        victim.deferred_at = moment.timestamp()
                    hits.append(pool.submit(victim.hit, run))
            time.sleep(0.02)
    for hit in hits:
        hit.result()


def repeat_lost_marks(run, victims):
    """SQLite locks no rows, so Airflow can write a task's deferral over a mark of that moment."""
    for task in run.tasks("victim"):
        if (task["state"], task["try_number"]) == ("deferred", 1):
            print("Airflow lost the mark of", victims[task["map_index"]])
            victims[task["map_index"]].hit(run)


@contextmanager
def last_sightings(namespace):
    """Yield a dict that has, for each job, when any object of it was last seen."""
    seen, is_over = {}, False

    def look():
        while not is_over:
            for item in namespace.get("jobs,pods,secrets", labels="job-id"):
                seen[item["metadata"]["labels"]["job-id"]] = time.time()
            time.sleep(3)

    with ThreadPoolExecutor(1) as pool:
        looking = pool.submit(look)
        try:
            yield seen
        finally:
            is_over = True
        looking.result()


def test_tasks_cleared_and_marked_at_random_moments_leave_no_pod(airflow, namespace, on_minio):
    victims = choose_victims(random.Random(os.environ.get("SOAK_SEED", "1")))
    seconds = [0 if victim.moment == "resuming" else 3600 for victim in victims]
    with last_sightings(namespace) as seen, database_that_marks(airflow) as database:
        run = Run.trigger(airflow, "interrupted", seconds=seconds)
        hit_each_at_its_moment(run, victims, database)
        repeat_lost_marks(run, victims)
        run.wait()
        namespace.await_empty(120)
    lasted = [seen.get(victim.job_id, 0) - victim.hit_at for victim in victims]
    requested = victims[:REQUESTED]
    sent = [each.hit_at - each.deferred_at for each in requested if each.moment == "deferring"]
    print(Counter((victim.moment, victim.action) for victim in victims))
    print("Seconds from deferring to the request:", [round(delay, 3) for delay in sorted(sent)])
    print("Seconds until the job was gone:", [round(max(0, each)) for each in sorted(lasted)])
    assert max(lasted) < 120
    states = {task["map_index"]: task["state"] for task in run.tasks("victim")}
    assert {states[each.index] for each in victims if each.action == "clear"} == {"success"}


def test_triggerer_that_returns_stops_only_the_jobs_that_its_own_airflow_gave_up(
    airflow, storage, namespace, jobs
):
    airflow.stop("triggerer")
    wanted, marked = Obedient(airflow, storage), Obedient(airflow, storage)
    cleared = Obedient(airflow, storage, "paused")
    orphaned = Obedient(airflow, storage, "blocking").ready()
    for job in (wanted, marked, cleared):
        wait_for("it to defer", lambda job=job: job.run.task("obey")["state"] == "deferred")
    # Another Airflow's task, with the names of one that this Airflow gives up.
    owner = {"dag_id": "deferred", "task_id": "obey", "run_id": marked.run.run_id}
    foreign = jobs.start(FOREVER, identity=new_identity(owner=owner | {"map_index": "-1"}))
    survivors = {wanted.job_id(), foreign.files.job_id}

    os.kill(orphaned.run.task("obey")["pid"], signal.SIGKILL)
    airflow.request("PATCH", f"{marked.run.path}/taskInstances/obey", {"new_state": "failed"})
    # No next try comes to stop the job of a paused DAG.
    airflow.request("PATCH", f"/dags/{cleared.run.dag_id}", {"is_paused": True})
    cleared.run.clear()
    airflow.start("triggerer")

    def running():
        return {pod["metadata"]["labels"]["job-id"] for pod in namespace.get("pods")}

    wait_for("the three jobs to go", lambda: running() == survivors)
    assert wanted.end()["attempt"] == 1
    assert foreign.files.job_id in running()
    jobs.stop_all()
