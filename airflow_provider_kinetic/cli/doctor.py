"""The ``doctor`` command, which checks what jobs need and suggests a fix for each problem."""

from __future__ import annotations

import functools
import sys
from argparse import Namespace
from collections.abc import Callable
from contextlib import redirect_stdout, suppress

from airflow_provider_kinetic.cli import doctor_bucket
from airflow_provider_kinetic.cli.console import confirm, echo, settings, show
from airflow_provider_kinetic.cli.doctor_job import NOT_CHECKED, DoctorJob, Finding
from airflow_provider_kinetic.cli.inspection import capacity
from airflow_provider_kinetic.core.aio import run_blocking
from airflow_provider_kinetic.core.backends.kubernetes import node_labels
from airflow_provider_kinetic.core.backends.kubernetes.node_labels import Offer
from airflow_provider_kinetic.core.backends.registry import capabilities
from airflow_provider_kinetic.core.config import accelerators
from airflow_provider_kinetic.core.config.accelerators import Accelerator
from airflow_provider_kinetic.core.config.connection import ConnectionConfig, Site
from airflow_provider_kinetic.core.config.node_selectors import key_of
from airflow_provider_kinetic.core.config.options import JobOptions
from airflow_provider_kinetic.core.gcp.errors import api_errors
from airflow_provider_kinetic.core.gcp.provision import pools
from airflow_provider_kinetic.core.images.choice import PYTHON, default_image, python_in_name
from airflow_provider_kinetic.exceptions import KineticError
from airflow_provider_kinetic.runtime.contract.retry import AccessDenied
from airflow_provider_kinetic.runtime.stores import is_bucket_uri
from airflow_provider_kinetic.standalone.settings import Settings, TerminalCredentials

_ListPools = Callable[[], list[Offer]]


def doctor(args: Namespace) -> None:
    """Run the checks, print one row for each, and exit with 1 if any failed."""
    config = settings(args)
    site = config.conn.site
    requested = accelerators.parse(args.accelerator) if args.accelerator else None
    # Cached, as both the pools check and the trial job need the list.
    list_pools = functools.cache(lambda: _matching_pools(config.conn, requested))
    has_nodes = capabilities(site).has_nodes
    findings = {"credentials": _run_check(lambda: _check_credentials(site))} if has_nodes else {}
    if not _has_failure(findings):
        for name, problem in run_blocking(config.connect().check()).items():
            findings[name] = ("failed", problem) if problem else ("ok", "")
    if has_nodes:
        if findings.get("cluster", NOT_CHECKED)[0] == "ok":
            findings["pools"] = _run_check(lambda: _check_pools(config.conn, requested, list_pools))
        for name in ("cluster", "permissions", "store", "pools"):
            findings.setdefault(name, NOT_CHECKED)
        findings["python"] = _check_python(config.conn)
    is_on_google = site.store.startswith("gs://")
    is_real_bucket = is_bucket_uri(site.store) and not (is_on_google and site.storage_emulator)
    if is_real_bucket and findings.get("credentials", NOT_CHECKED)[0] != "failed":
        if is_on_google and site.target == "gke":
            findings["bucket"] = _run_check(lambda: doctor_bucket.check_settings(site))
        findings["lifecycle"] = doctor_bucket.check_lifecycle(config.connect().store)
    if args.run:
        if not requested and findings.get("pools", NOT_CHECKED)[0] == "failed":
            findings["pools"] = "warning", findings["pools"][1]  # A CPU job needs no pool.
        if _has_failure(findings):
            findings["job"] = NOT_CHECKED
        else:
            findings |= _run_trial_job(config, args, list_pools)
    rows = []
    for name, (result, detail) in findings.items():
        rows.append({"check": name, "result": result, "detail": detail})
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
