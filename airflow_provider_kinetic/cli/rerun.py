"""The command ``jobs rerun``, which runs a stored job again as a new one."""

from __future__ import annotations

import json
import os
from argparse import Namespace
from collections.abc import Iterator, Mapping

from airflow_provider_kinetic.airflow_support.secrets import SECRET_READERS
from airflow_provider_kinetic.cli.console import confirm, echo, printable, settings, warn
from airflow_provider_kinetic.core import queries
from airflow_provider_kinetic.core.aio import run_blocking
from airflow_provider_kinetic.core.monitor.listener import Listener
from airflow_provider_kinetic.core.rerun import Rerun
from airflow_provider_kinetic.exceptions import ConfigurationError, KineticError
from airflow_provider_kinetic.runtime.contract.pins import ImagePin


def rerun(args: Namespace) -> None:
    """Check that a job can run as it did, show what it gets, then run it and print its log."""
    loaded = settings(args)
    client = loaded.connect()
    plan = Rerun.of(client, queries.stored_files(client, args.job_id))
    given = _given_values(args.env or [], plan)
    variables, seed = plan.variables(given, SECRET_READERS), None
    problems = list(filter(None, plan.problems(variables)))
    try:
        seed = plan.find_seed(warn)
    except ConfigurationError as error:
        problems.append(str(error))
    access = list(map(printable, _access(plan, given)))
    if problems:
        lines = [f"{plan.original.job_id} cannot run again as it did:", *map(printable, problems)]
        message = "\n  - ".join(lines)
        if access:
            message += "\n  - ".join(["\nIt will also ask you to agree to this:", *access])
        raise ConfigurationError(message)
    if access and args.yes and not args.dry_run:
        lines = ["Jobs can rewrite the store, so a person must agree to this; leave out --yes:"]
        raise ConfigurationError("\n  - ".join([*lines, *access]))
    if not confirm([*map(printable, [*_description(plan), *plan.differences()]), *access], args):
        return
    job = run_blocking(plan.start(loaded.conn, variables, seed, warn))
    try:
        outcome = run_blocking(job.wait(Listener(note=warn, line=echo), None))
    except KeyboardInterrupt:
        follow = f"airflow kinetic jobs logs {job.files.job_id} --follow"
        raise KineticError(f"The job goes on; to wait for it, run: {follow}") from None
    if outcome.failure:
        raise outcome.failure.to_error()
    echo(f"{job.files.job_id} has succeeded; outputs: {job.files.default_output_uri}")


def _given_values(flags: list[str], plan: Rerun) -> dict[str, str]:
    """Return the value of each ``--env NAME`` and ``--env NAME=VALUE``."""
    given, wanted = {}, {*plan.stored.withheld, *plan.stored.references}
    for name, has_value, value in (flag.partition("=") for flag in flags):
        if name not in wanted:
            takes = printable(", ".join(sorted(wanted))) or "none"
            raise ConfigurationError(f"--env is only for values that the store lacks: {takes}.")
        if not has_value and name not in os.environ:
            raise ConfigurationError(f"--env {name} names no variable of this shell; export it.")
        given[name] = value if has_value else os.environ[name]
    return given


def _description(plan: Rerun) -> Iterator[str]:
    stored, provenance = plan.stored, plan.provenance
    what = provenance.function or " ".join(provenance.command)
    yield f"Run {plan.original.job_id} ({what}) again in {plan.client.site.place}, as a new job"
    options = {name: value for name, value in stored.options.items() if name != "pod_override"}
    yield "With " + ", ".join(f"{name}={value}" for name, value in options.items() if value)
    if stored.launch.has_container:
        pin = ImagePin.latest(plan.original)
        yield f"In the image {stored.images[0]}, at {(pin and pin.digest) or 'its present digest'}"
    yield from (f"With the input {each.source}" for each in stored.launch.inputs)
    if shards := stored.launch.shards:
        yield f"On all {shards.count:,} shard(s) that it had of {shards.source}"
    if provenance.resumed_from:
        yield f"Starting from {provenance.resumed_from}"


def _access(plan: Rerun, given: Mapping[str, str]) -> Iterator[str]:
    """Yield what the store asks for beyond what any job at the connection gets."""
    for name, reference in plan.stored.secret_refs.items():
        if name not in given:
            yield f"It gets {name} from {reference!r}"
    if pod := plan.stored.options.get("pod_override"):
        yield f"It gets the pod_override {json.dumps(pod)}"
