"""Runs the trial job of ``doctor --run``, and turns its outcome into a finding per check."""

from __future__ import annotations

import signal
import tempfile
import time
import uuid
from datetime import timedelta
from pathlib import Path
from typing import Any

from airflow_provider_kinetic.airflow_support.secrets import SECRET_READERS
from airflow_provider_kinetic.core.aio import run_blocking
from airflow_provider_kinetic.core.backends.registry import capabilities
from airflow_provider_kinetic.core.config.identity import Identity
from airflow_provider_kinetic.core.config.options import JobOptions
from airflow_provider_kinetic.core.monitor.job import Job
from airflow_provider_kinetic.core.monitor.listener import Listener
from airflow_provider_kinetic.core.monitor.outcome import CANCELLED
from airflow_provider_kinetic.core.packaging.call import FunctionCall
from airflow_provider_kinetic.core.submit.request import Request
from airflow_provider_kinetic.exceptions import KineticError
from airflow_provider_kinetic.runtime.contract.protocol import Cause, Failure, Result
from airflow_provider_kinetic.runtime.contract.retry import LogFn
from airflow_provider_kinetic.runtime.install.probe import probe
from airflow_provider_kinetic.runtime.runner import devices
from airflow_provider_kinetic.standalone.settings import Settings

# A check's result ("ok", "warning", "failed" or "unknown") and its detail text.
Finding = tuple[str, str]
NOT_CHECKED = "unknown", "Mend what failed above first."

# The longest wait for a node, and for the whole job.
CAPACITY_TIMEOUT = timedelta(minutes=20)
TIMEOUT = timedelta(minutes=40)
# The checks, in the order in which a job reaches them.
_CHECKS = ("job: node", "job: image", "job: store", "job: device", "job: index")
_NODE, _IMAGE, _STORE, _DEVICE, _INDEX = _CHECKS


class DoctorJob:
    """A short job that tests a connection with its own image, service account and variables."""

    def __init__(self, settings: Settings, options: dict[str, Any]) -> None:
        self._settings = settings
        self._options = JobOptions(**options, requirements=[], capacity_timeout=CAPACITY_TIMEOUT)
        self._lines: list[str] = []
        self.findings: dict[str, Finding] = {}

    @property
    def description(self) -> str:
        """The line that describes this job in the plan that the user confirms."""
        options, site = self._options, self._settings.conn.site
        capacity_types = {
            "spot": options.hardware.spot,
            "flex-start": options.flex_start,
            "reserved": options.reservation,
        }
        words = [name for name, is_used in capacity_types.items() if is_used]
        hardware = " ".join([*words, str(options.hardware)])
        cost = ""
        if capabilities(site).has_nodes:
            cost = ": a node that starts for it costs money until it has scaled down"
        return f"Run a job of a few seconds on {hardware} in {site.place}{cost}"

    def run(self, log: LogFn) -> None:
        """Run the job and fill ``findings``. The job is stopped however this method ends."""
        client = self._settings.connect()
        identity = Identity(slot=uuid.uuid4().hex, owner={"script": "doctor", "function": "probe"})
        job = client.job(identity.job_id())

        def on_line(line: str) -> None:
            self._lines.append(line)
            log(line)

        listener = Listener(note=log, line=on_line)
        # Treat SIGTERM like Ctrl-C, or the job would keep waiting for a node that costs money.
        previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            with tempfile.TemporaryDirectory() as folder:
                request = self._request(identity, Path(folder))
                run_blocking(client.start(job, request, log))
            outcome = run_blocking(job.wait(listener, "doctor", request.deadline))
        except KeyboardInterrupt:
            raise KineticError(f"Interrupted, so {job.files.job_id} was stopped.") from None
        except KineticError as error:
            self.findings = {"job": ("failed", str(error))}
        else:
            self.findings = self._findings_from(job, outcome)
        finally:
            signal.signal(signal.SIGTERM, previous_handler)
            run_blocking(job.stop(CANCELLED))

    def _request(self, identity: Identity, folder: Path) -> Request:
        return Request(
            call=FunctionCall(function=probe, bundle_root=folder, base_dir=folder),
            options=self._options,
            conn=self._settings.conn,
            identity=identity,
            secrets=SECRET_READERS,
            deadline=time.time() + TIMEOUT.total_seconds(),
        )

    def _findings_from(self, job: Job, outcome: Result) -> dict[str, Finding]:
        detected = [line.partition("Found ")[2] for line in self._lines if "] Found " in line]
        findings: dict[str, Finding] = dict.fromkeys(_CHECKS, ("ok", ""))
        findings[_DEVICE] = "ok", detected[0] if detected else "No accelerator was used."
        if outcome.failure is None:
            if outcome.value:
                findings[_INDEX] = "failed", str(outcome.value)
            return findings
        failed = _failed_check(job, outcome.failure)
        for later in _CHECKS[_CHECKS.index(failed) :]:
            findings[later] = NOT_CHECKED
        if failed == _INDEX:  # The store was never reached.
            findings[_STORE] = "unknown", "The job needs the index to install the storage client."
        findings[failed] = "failed", outcome.failure.message
        return findings


def _failed_check(job: Job, failure: Failure) -> str:
    """Return the name of the check at which the job failed."""
    if failure.message.startswith(devices.NO_DEVICE):
        return _DEVICE
    if failure.cause is Cause.ENVIRONMENT:
        return _INDEX if "requirements cannot be installed" in failure.message else _IMAGE
    record = job.files.latest_record()
    if record is None or failure.cause is Cause.PREEMPTED:
        return _NODE
    scheduling = job.files.scheduling_status(record.attempt)
    if failure.cause is Cause.CAPACITY:
        return _IMAGE if scheduling.placed_at else _NODE
    return _STORE if scheduling.placed_at or scheduling.running_at else _NODE
