"""Driving Airflow's jobs, above all those of dags/obedient.py."""

import json
import re
from contextlib import contextmanager

from dev.runs import Run
from dev.stack import wait_for


@contextmanager
def default_connection_changed(airflow, **changes):
    path = "/connections/kinetic_default"
    before = airflow.request("GET", path)
    usual = {name: before[name] for name in ("connection_id", "conn_type", "extra")}
    airflow.request(
        "PATCH", path, usual | {"extra": json.dumps(json.loads(usual["extra"]) | changes)}
    )
    try:
        yield
    finally:
        airflow.request("PATCH", path, usual)


def job_id_of(run, task_id, try_number=1):
    def announced():
        said = " ".join(run.job_lines(task_id, try_number))
        return re.search(r"(?:Starting|Attaching to) (job-[0-9a-f]{16})", said)

    return wait_for("the job's id", announced).group(1)


class Obedient:
    def __init__(self, airflow, storage, variant="deferred", **params):
        self.run = Run.trigger(airflow, variant, **params)
        self._bucket = storage.bucket

    def job_id(self, try_number=1):
        return job_id_of(self.run, "obey", try_number)

    def lines(self, try_number=1):
        return self.run.job_lines("obey", try_number)

    def await_line(self, text, try_number=1, timeout=180):
        def seen():
            return any(line.startswith(text) for line in self.lines(try_number))

        wait_for(f"the line {text!r}", seen, timeout)
        return self

    def ready(self, try_number=1):
        return self.await_line("ready", try_number)

    def tell(self, order):
        self._bucket.write(self.run.run_id, order.encode())

    def commit(self, text):
        self.tell(f"commit {text}")
        return self.await_line("Commit 1 is stored")

    def result(self, try_number=1):
        assert self.run.wait() == "success", self.run.error("obey")
        assert self.run.task("obey")["try_number"] == try_number
        return self.run.xcom("obey")

    def end(self, try_number=1):
        self.tell("end")
        return self.result(try_number)

    def link(self, name):
        links = self.run.stack.request("GET", f"{self.run.path}/taskInstances/obey/links")
        return links["extra_links"][name]

    def tab(self):
        return self.run.tab("obey")
