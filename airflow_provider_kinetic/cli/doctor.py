"""The ``doctor`` command, which checks what jobs need and suggests a fix for each problem."""

from __future__ import annotations

import functools
import signal
import socket
import sys
import tempfile
import time
import uuid
from argparse import Namespace
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

from airflow_provider_kinetic.airflow_support import connections, executor, switches
from airflow_provider_kinetic.airflow_support.secrets import SECRET_READERS
from airflow_provider_kinetic.cli import airflow_pools
from airflow_provider_kinetic.cli.console import confirm, database, echo, settings, show
from airflow_provider_kinetic.cli.inspection import capacity
from airflow_provider_kinetic.core.aio import run_blocking
from airflow_provider_kinetic.core.backends.kubernetes import node_labels
from airflow_provider_kinetic.core.backends.kubernetes.node_labels import Offer
from airflow_provider_kinetic.core.backends.registry import capabilities
from airflow_provider_kinetic.core.config import accelerators
from airflow_provider_kinetic.core.config.accelerators import Accelerator
from airflow_provider_kinetic.core.config.connection import ConnectionConfig, Site
from airflow_provider_kinetic.core.config.identity import Identity
from airflow_provider_kinetic.core.config.node_selectors import key_of
from airflow_provider_kinetic.core.config.options import JobOptions
from airflow_provider_kinetic.core.gcp.errors import api_errors
from airflow_provider_kinetic.core.gcp.provision import pools
from airflow_provider_kinetic.core.images.choice import PYTHON, default_image, python_in_name
from airflow_provider_kinetic.core.monitor.job import Job
from airflow_provider_kinetic.core.monitor.listener import Listener
from airflow_provider_kinetic.core.monitor.outcome import CANCELLED
from airflow_provider_kinetic.core.payload.call.packing import FunctionCall
from airflow_provider_kinetic.core.payload.request import Request
from airflow_provider_kinetic.exceptions import KineticError
from airflow_provider_kinetic.runtime.contract.protocol import Cause, Failure, Result
from airflow_provider_kinetic.runtime.contract.retry import AccessDenied, LogFn
from airflow_provider_kinetic.runtime.contract.store import Store
from airflow_provider_kinetic.runtime.install import installer
from airflow_provider_kinetic.runtime.install.probe import probe
from airflow_provider_kinetic.runtime.runner import devices
from airflow_provider_kinetic.runtime.stores import (
    cache_volume,
    is_bucket_uri,
    lifecycle,
    parse_bucket_uri,
)
from airflow_provider_kinetic.standalone.settings import Settings, TerminalCredentials

_ListPools = Callable[[], list[Offer]]

# The store's folders that no rule should reach, with what a rule would delete there.
_FOLDERS = {
    "outputs": "outputs",
    "jobs": "the commits and records of a job that still runs",
    "provenance": "the provenance of outputs",
    "producers": "the provenance of outputs",
    "sources": "the code of running jobs and of outputs",
    "data": "the inputs of running jobs and of outputs",
}

# A check's result ("ok", "warning", "failed" or "unknown") and its detail text.
Finding = tuple[str, str]
NOT_CHECKED = "unknown", "Mend what failed above first."
_OTHER_MACHINES = (
    "Only the connections and the access of {} were tested; run this on a worker, a triggerer and "
    "the API server too."
)

# With --run, the longest wait for a node, and for the whole job.
CAPACITY_TIMEOUT = timedelta(minutes=20)
JOB_TIMEOUT = timedelta(minutes=40)
# The checks of that job, in the order in which it reaches them.
_JOB_CHECKS = ("job: node", "job: image", "job: store", "job: device", "job: index")
_NODE, _IMAGE, _STORE, _DEVICE, _INDEX = _JOB_CHECKS


def doctor(args: Namespace) -> None:
    """Run the checks, print one row for each, and exit with 1 if any failed."""
    config = settings(args)
    site = config.conn.site
    requested = accelerators.parse(args.accelerator) if args.accelerator else None
    # Cached, as both the pools check and the trial job need the list.
    list_pools = functools.cache(lambda: _matching_pools(config.conn, requested))
    has_nodes = capabilities(site).has_nodes
    findings = {"credentials": _run_check(lambda: _check_credentials(site))} if has_nodes else {}
    if config.conn.is_embedded and executor.is_production_airflow():
        findings["connection"] = "failed", connections.missing(args.conn_id)
    if not _has_failure(findings):
        for name, problem in run_blocking(config.connect().check()).items():
            findings[name] = ("failed", problem) if problem else ("ok", "")
    if has_nodes:
        if findings.get("cluster", NOT_CHECKED)[0] == "ok":
            findings["pools"] = _run_check(lambda: _check_pools(config.conn, requested, list_pools))
        for name in ("cluster", "permissions", "store", "pools"):
            findings.setdefault(name, NOT_CHECKED)
        findings["python"] = _check_python(config.conn)
        if problem := airflow_pools.problem():
            findings["airflow pools"] = "warning", problem
    is_on_google = site.store.startswith("gs://")
    is_real_bucket = is_bucket_uri(site.store) and not (is_on_google and site.storage_emulator)
    if is_real_bucket and findings.get("credentials", NOT_CHECKED)[0] != "failed":
        if is_on_google and site.target == "gke":
            findings["bucket"] = _run_check(lambda: _check_bucket(site))
        store = config.connect().store
        if not is_on_google:
            findings["bucket"] = _check_versioning(store)
        findings["lifecycle"] = _check_lifecycle(store)
    findings["sweeper"] = _check_sweeper()
    findings["other machines"] = "unknown", _OTHER_MACHINES.format(socket.gethostname())
    if args.run:
        if not requested and findings.get("pools", NOT_CHECKED)[0] == "failed":
            findings["pools"] = "warning", findings["pools"][1]  # A CPU job needs no pool.
        if _has_failure(findings):
            findings["job"] = NOT_CHECKED
        else:
            findings |= _run_trial_job(config, args, list_pools)
    rows = [
        {"check": name, "result": result, "detail": detail}
        for name, (result, detail) in findings.items()
    ]
    show(rows, args.output)
    if _has_failure(findings):
        sys.exit(1)


def _has_failure(findings: dict[str, Finding]) -> bool:
    return any(result == "failed" for result, _ in findings.values())


def _run_trial_job(config: Settings, args: Namespace, list_pools: _ListPools) -> dict[str, Finding]:
    """Ask for confirmation, run the job of ``--run``, and return its findings."""
    options = {"accelerator": args.accelerator or "cpu"}
    if args.accelerator and capabilities(config.conn.site).has_nodes:
        with suppress(AccessDenied):
            if matching := list_pools():
                options |= matching[0].options
    trial = DoctorJob(config, options)
    with redirect_stdout(sys.stderr):  # Only the report goes to stdout, as it may be JSON.
        if confirm([trial.description], args):
            trial.run(echo)
    return trial.findings


def _run_check(check: Callable[[], Finding]) -> Finding:
    """Return a check's finding, or a failed finding if the check raises ``KineticError``."""
    try:
        return check()
    except KineticError as error:
        return "failed", str(error)


def _check_credentials(site: Site) -> Finding:
    credentials = TerminalCredentials()
    if site.target == "kubernetes":
        credentials.cluster(site)
    if (google := credentials.google(site)) is not None:
        from google.auth.transport.requests import Request

        with api_errors("issue a token", "a working key"):
            google.refresh(Request())
    return "ok", getattr(google, "service_account_email", "")


def _matching_pools(conn: ConnectionConfig, requested: Accelerator | None) -> list[Offer]:
    """Return the pools that can run the accelerator, sorted by how many task options they need."""
    matching = capacity(conn)
    if requested:
        matching = [pool for pool in matching if requested.runs_on(pool.hardware)]
        if requested.spot:
            matching = [pool for pool in matching if pool.options.get("spot")]
    return sorted(matching, key=lambda pool: len(pool.options))


def _check_pools(
    conn: ConnectionConfig, requested: Accelerator | None, list_pools: _ListPools
) -> Finding:
    """Check that a pool has the requested accelerator, or any accelerator if none is requested."""
    site, labels = conn.site, node_labels.of_connection(conn)
    if requested:
        labels.request(JobOptions(accelerator=requested.name, spot=requested.spot))
    if site.target == "gke" and TerminalCredentials().cluster(site).is_autopilot:
        return "warning", "Autopilot makes its own nodes, and has never been tried; set disk=."
    try:
        matching = list_pools()
    except AccessDenied as error:
        return "unknown", str(error)
    if requested and matching and matching[0].options and not requested.spot:
        options = ", ".join(f"{name}={value!r}" for name, value in matching[0].options.items())
        return "warning", f"Only a task with {options} can use the pool {matching[0].name}."
    if matching or (requested and requested.kind == "cpu"):
        return "ok", ", ".join(sorted({pool.hardware.name for pool in matching}))
    name = key_of(requested) if requested else None
    if labels.has_nodes_on_demand:
        return "unknown", "Nodes are added when a job needs one; --run tries that."
    add_pool = f"run: airflow kinetic pool add --accelerator {name or 'NAME'}"
    if requested and not requested.spot and not pools.is_sold_on_demand(requested):
        add_pool += " --spot (or --flex-start, or --reservation NAME)"
    if requested and not pools.machine_type(requested):
        add_pool = "add one for an accelerator with a machine type in: airflow kinetic accelerators"
    add_nodes = f"add such nodes, or correct node_labels, which is {labels.setting}."
    remedy = add_pool if site.target == "gke" else add_nodes
    return "failed", f"No pool has {name or 'an accelerator'}; {remedy}"


def _check_python(conn: ConnectionConfig) -> Finding:
    """Compare Airflow's Python version with the version in the default image's name."""
    image = default_image(conn)
    if not (version := python_in_name(image)):
        detail = f"The name {image} does not say; a job checks that it has Python {PYTHON}."
        return "unknown", detail
    if version != PYTHON:
        remedy = f"change base_image, or give every task python={version!r}"
        return "failed", f"{image} has Python {version} and Airflow has {PYTHON}; {remedy}."
    return "ok", PYTHON


def _check_bucket(site: Site) -> Finding:
    """Check a bucket of Google's for uniform bucket-level access, soft delete and an old rule."""
    from airflow_provider_kinetic.core.gcp.provision.bucket import Bucket, has_old_rule

    bucket = Bucket(site, TerminalCredentials().google(site))
    update = f"gcloud storage buckets update {bucket.uri}"
    try:
        settings = bucket.describe() or {}
    except AccessDenied:
        return "unknown", "These credentials may not read the bucket's settings."
    if has_old_rule(settings):
        return "warning", "An earlier init made it delete outputs; run: airflow kinetic init"
    access = settings.get("iamConfiguration", {}).get("uniformBucketLevelAccess", {})
    if not access.get("enabled"):
        problem = "Pods cannot use it through a Workload Identity principal"
        return "warning", f"{problem}; run: {update} --uniform-bucket-level-access"
    if int(settings.get("softDeletePolicy", {}).get("retentionDurationSeconds", 0)):
        problem = "Soft delete bills every pruned commit"
        return "warning", f"{problem}; run: {update} --clear-soft-delete"
    return "ok", ""


def _check_versioning(store: Store) -> Finding:
    try:
        if not lifecycle.keeps_deleted_objects(store):
            return "ok", ""
    except AccessDenied:
        return "unknown", "Its versioning cannot be read without s3:GetBucketVersioning."
    except KineticError as error:
        return "unknown", str(error)
    remedy = "use a bucket without it, or add a lifecycle rule with NoncurrentVersionExpiration"
    return "warning", f"Versioning keeps and bills every pruned commit; {remedy}."


def _check_lifecycle(store: Store) -> Finding:
    """Name each lifecycle rule that would delete outputs, or what a running job needs."""
    location = parse_bucket_uri(store.uri)
    assert location is not None
    try:
        rules = lifecycle.delete_rules(store)
    except AccessDenied:
        right = "s3:GetLifecycleConfiguration" if location.scheme == "s3" else "storage.buckets.get"
        return "unknown", f"The rules, which may delete outputs, cannot be read without {right}."
    except KineticError as error:
        return "unknown", str(error)
    root, problems = f"{location.name}/" if location.name else "", []
    for rule in rules:
        if lost := [what for folder, what in _FOLDERS.items() if rule.reaches(f"{root}{folder}/")]:
            problems.append(f"The rule ({rule.text}) would delete {lost[0]}.")
    if not problems:
        return "ok", ""
    remedy = (
        f"Change the lifecycle of {location.scheme}://{location.bucket}, or use another store; "
        "`jobs prune --older-than DAYS` removes old jobs safely."
    )
    return "warning", " ".join([*problems, remedy])


def _check_sweeper() -> Finding:
    """Check that a sweeper has lately written to Airflow's database."""
    without = "without one, stop abandoned jobs with: airflow kinetic jobs prune"
    if not switches.is_on("sweeper"):
        return "warning", f"[kinetic] sweeper is off here; {without}"
    try:
        from airflow_provider_kinetic.sweeper import last_sweep

        with database():
            last = last_sweep.read()
    except (ImportError, KineticError) as error:
        return "unknown", str(error)
    if last and (age := time.time() - last.swept_at) < 3 * last_sweep.SAVE_INTERVAL:
        return "ok", f"One ran on {last.host} {max(age, 0):.0f} s ago."
    needs = "a triggerer with this provider, Airflow's database and [kinetic] sweeper on"
    return "warning", f"None is running. It needs {needs}; {without}"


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
            deadline=time.time() + JOB_TIMEOUT.total_seconds(),
        )

    def _findings_from(self, job: Job, outcome: Result) -> dict[str, Finding]:
        detected = [line.partition("Found ")[2] for line in self._lines if "] Found " in line]
        findings: dict[str, Finding] = dict.fromkeys(_JOB_CHECKS, ("ok", ""))
        findings[_DEVICE] = "ok", detected[0] if detected else "No accelerator was used."
        if outcome.failure is None:
            if outcome.value:
                findings[_INDEX] = "failed", str(outcome.value)
            conn = self._settings.conn
            if conn.cache_volume and capabilities(conn.site).has_nodes:
                problems = [line for line in self._lines if cache_volume.SUBJECT in line]
                findings["job: cache volume"] = ("warning", problems[0]) if problems else ("ok", "")
            return findings
        failed = _failed_check(job, outcome.failure)
        for later in _JOB_CHECKS[_JOB_CHECKS.index(failed) :]:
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
        return _INDEX if installer.NOT_INSTALLED in failure.message else _IMAGE
    record = job.files.latest_record()
    if record is None or failure.cause is Cause.PREEMPTED:
        return _NODE
    scheduling = job.files.scheduling_status(record.attempt)
    if failure.cause is Cause.CAPACITY:
        return _IMAGE if scheduling.placed_at else _NODE
    return _STORE if scheduling.placed_at or scheduling.running_at else _NODE
