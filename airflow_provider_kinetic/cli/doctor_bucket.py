"""The checks that ``doctor`` makes of the store's bucket."""

from __future__ import annotations

from airflow_provider_kinetic.cli.doctor_job import Finding
from airflow_provider_kinetic.core.config.connection import Site
from airflow_provider_kinetic.exceptions import KineticError
from airflow_provider_kinetic.runtime.contract.retry import AccessDenied
from airflow_provider_kinetic.runtime.contract.store import Store
from airflow_provider_kinetic.runtime.stores import lifecycle, parse_bucket_uri
from airflow_provider_kinetic.standalone.settings import TerminalCredentials

# The store's folders that no rule should reach, with what a rule would delete there.
_FOLDERS = {
    "outputs": "outputs",
    "jobs": "the commits and records of a job that still runs",
    "sources": "the code of a job that still runs",
    "data": "the inputs of a job that still runs",
}


def check_settings(site: Site) -> Finding:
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


def check_lifecycle(store: Store) -> Finding:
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
