"""``doctor``."""

from __future__ import annotations

import re
import sys
from argparse import Namespace
from collections.abc import Callable
from contextlib import redirect_stdout, suppress

from airflow_provider_kinetic.cli.console import confirm, echo, settings, show
from airflow_provider_kinetic.cli.doctor_job import NOT_CHECKED, DoctorJob, Finding
from airflow_provider_kinetic.cli.inspection import Capacity, capacity
from airflow_provider_kinetic.core.aio import run_blocking
from airflow_provider_kinetic.core.backends.registry import capabilities
from airflow_provider_kinetic.core.config import accelerators
from airflow_provider_kinetic.core.config.accelerators import Accelerator
from airflow_provider_kinetic.core.config.connection import ConnectionConfig, Site
from airflow_provider_kinetic.core.gcp.provision import machines, pools
from airflow_provider_kinetic.core.images.choice import PYTHON, default_image
from airflow_provider_kinetic.exceptions import KineticError
from airflow_provider_kinetic.runtime.contract.retry import AccessDenied
from airflow_provider_kinetic.standalone.settings import Settings, TerminalCredentials


def doctor(args: Namespace) -> None:
    found = settings(args)
    site, wanted = found.profile.site, args.accelerator and accelerators.parse(args.accelerator)
    has_nodes = capabilities(site).has_nodes
    findings = {"credentials": _attempt(lambda: _credentials(site))} if has_nodes else {}
    if findings.get("credentials", ("ok",))[0] == "ok":
        for name, problem in run_blocking(found.connect().check()).items():
            findings[name] = ("failed", problem) if problem else ("ok", "")
    if has_nodes:
        if findings.get("cluster", ("failed",))[0] == "ok":
            findings["pools"] = _attempt(lambda: _pools(site, wanted))
        for name in ("cluster", "permissions", "store", "pools"):
            findings.setdefault(name, NOT_CHECKED)
        is_on_google = site.target == "gke" and not site.storage_emulator
        if is_on_google and findings["credentials"][0] == "ok":
            findings["bucket"] = _attempt(lambda: _bucket(site))
        findings["python"] = _python(found.profile)
    if args.run:
        if not wanted and findings.get("pools", NOT_CHECKED)[0] == "failed":
            findings["pools"] = "warning", findings["pools"][1]  # The job needs none.
        findings |= _trial(found, args, wanted, findings)
    rows = [
        {"check": n, "result": result, "detail": said} for n, (result, said) in findings.items()
    ]
    show(rows, args.output)
    if any(result == "failed" for result, _ in findings.values()):
        sys.exit(1)


def _trial(
    found: Settings, args: Namespace, wanted: Accelerator | None, findings: dict[str, Finding]
) -> dict[str, Finding]:
    if any(result == "failed" for result, _ in findings.values()):
        return {"job": NOT_CHECKED}
    options = {"accelerator": args.accelerator or "cpu"}
    if wanted and capabilities(found.profile.site).has_nodes:
        with suppress(AccessDenied):
            if fitting := _fitting(found.profile.site, wanted):
                options |= fitting[0].options
    trial = DoctorJob(found, options)
    with redirect_stdout(sys.stderr):  # The report alone goes there, as it may be JSON.
        if confirm([trial.description], args):
            trial.run(echo)
    return trial.findings


def _attempt(check: Callable[[], Finding]) -> Finding:
    try:
        return check()
    except KineticError as error:
        return "failed", str(error)


def _credentials(site: Site) -> Finding:
    credentials = TerminalCredentials()
    if site.target == "kubernetes":
        credentials.cluster(site)
    if (google := credentials.google(site)) is not None:
        from google.auth.transport.requests import Request

        from airflow_provider_kinetic.core.gcp.clients import api_errors

        with api_errors("issue a token", "a working key"):
            google.refresh(Request())
    return "ok", getattr(google, "service_account_email", "")


def _fitting(site: Site, wanted: Accelerator | None) -> list[Capacity]:
    """Return the pools that can run it, those that need no option first."""
    fitting = [c for c in capacity(site) if not wanted or machines.can_run(c.hardware, wanted)]
    if wanted and wanted.spot:
        fitting = [each for each in fitting if each.options.get("spot")]
    return sorted(fitting, key=lambda each: len(each.options))


def _pools(site: Site, wanted: Accelerator | None) -> Finding:
    if site.target == "gke" and TerminalCredentials().cluster(site).is_autopilot:
        return "warning", "Autopilot makes its own nodes, and has never been tried; set disk=."
    try:
        fitting = _fitting(site, wanted)
    except AccessDenied as error:
        return "unknown", str(error)
    if wanted and fitting and fitting[0].options and not wanted.spot:
        options = ", ".join(f"{name}={value!r}" for name, value in fitting[0].options.items())
        return "warning", f"Only a task with {options} can use the pool {fitting[0].name}."
    if fitting or (wanted and wanted.kind == "cpu"):
        return "ok", ", ".join(sorted({each.hardware.name for each in fitting}))
    name = f"{wanted.name}{':spot' if wanted.spot else ''}" if wanted else None
    adding = f"run: airflow kinetic pool add --accelerator {name or 'NAME'}"
    if wanted and not wanted.spot and not pools.is_sold_on_demand(wanted):
        adding += " --spot (or --flex-start, or --reservation NAME)"
    remedy = adding if site.target == "gke" else "add nodes with GKE's labels for it."
    return "failed", f"No pool has {name or 'an accelerator'}; {remedy}"


def _bucket(site: Site) -> Finding:
    from airflow_provider_kinetic.core.gcp.provision.project import Project

    project = Project(site, TerminalCredentials().google(site))
    update = f"gcloud storage buckets update gs://{project.bucket}"
    try:
        bucket = project.describe_bucket() or {}
    except AccessDenied:
        return "unknown", "These credentials may not read the bucket's settings."
    access = bucket.get("iamConfiguration", {}).get("uniformBucketLevelAccess", {})
    if not access.get("enabled"):
        return "warning", (
            "Pods cannot use it through a Workload Identity principal; run: "
            f"{update} --uniform-bucket-level-access"
        )
    if int(bucket.get("softDeletePolicy", {}).get("retentionDurationSeconds", 0)):
        return (
            "warning",
            f"Soft delete bills every pruned commit; run: {update} --clear-soft-delete",
        )
    return "ok", ""


def _python(profile: ConnectionConfig) -> Finding:
    image = default_image(profile)
    if not (named := re.search(r"python[:-]?(3\.\d+)", image)):
        return (
            "unknown",
            f"The name {image} does not say; a job checks that it has Python {PYTHON}.",
        )
    if named[1] != PYTHON:
        return (
            "failed",
            f"{image} has Python {named[1]} and Airflow has {PYTHON}; change base_image.",
        )
    return "ok", PYTHON
