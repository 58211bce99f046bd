"""Defines the commands and their flags. Every ``airflow`` command imports this; keep it light."""

from __future__ import annotations

import argparse
import importlib
import logging
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import structlog
from airflow.cli.cli_config import ActionCommand, Arg, GroupCommand

from airflow_provider_kinetic.core.extras import missing_extra
from airflow_provider_kinetic.exceptions import KineticError


def _flag(*names: str, **settings: Any) -> Arg:
    return Arg(names, **settings)


_CONNECTION_FLAGS = (
    _flag("--conn-id", default="kinetic_default", help="The connection (default: kinetic_default)"),
    _flag("--team-name", help="The team whose connections to use, under [core] multi_team"),
    *(
        _flag(f"--{name}", help=f"Overrides KINETIC_{name.upper()} and the connection's {name}")
        for name in ("project", "zone", "cluster", "namespace")
    ),
)
_OUTPUT = _flag(
    "-o", "--output", choices=("table", "json", "yaml"), default="table", help="The format"
)
_CONFIRM = (
    _flag("-y", "--yes", action="store_true", help="Do not ask for confirmation"),
    _flag("--dry-run", action="store_true", help="Show the plan and change nothing"),
)
_JOB_ID = _flag("job_id", help="The job's id, as shown in the task's log or by `jobs list`")
_POOL_NAME = _flag("name", help="The pool's name, as shown by `pool list`")


@contextmanager
def _logging_silenced() -> Iterator[None]:
    """Suppress logging and warnings. Airflow logs to stdout, which would corrupt JSON output."""

    def drop(*_: object) -> NoReturn:
        raise structlog.DropEvent

    processors = structlog.get_config()["processors"]
    processors.insert(0, drop)
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)
        processors.remove(drop)


def _command(name: str, handler: str, summary: str, *flags: Arg) -> ActionCommand:
    """Define a command. ``handler`` is 'module.function', imported only when the command runs."""

    def run(args: argparse.Namespace) -> None:
        module, _, function = handler.partition(".")
        try:
            with _logging_silenced():
                getattr(importlib.import_module(f"{__package__}.{module}"), function)(args)
        except ModuleNotFoundError as error:
            if not (error.name or "").startswith("google"):
                raise
            sys.exit(str(missing_extra("gke", "This command")))
        except KineticError as error:
            sys.exit(str(error))
        except KeyboardInterrupt:
            message = "Interrupted. What was started goes on; run this again to go on with it."
            print(message, file=sys.stderr)
            sys.exit(130)

    return ActionCommand(name, summary, run, (*flags, *_CONNECTION_FLAGS))


_JOBS = (
    _command(
        "list",
        "jobs.list_jobs",
        "List the live jobs",
        _flag("--all", action="store_true", help="Also list the finished jobs in the store"),
        _OUTPUT,
    ),
    _command(
        "status", "jobs.status", "Show a job's state, and why it waits or failed", _JOB_ID, _OUTPUT
    ),
    _command(
        "logs",
        "jobs.logs",
        "Print a job's log",
        _JOB_ID,
        _flag("-f", "--follow", action="store_true", help="Stream the log until the job ends"),
        _flag("--tail", type=int, metavar="N", help="Start at each host's last N lines"),
    ),
    _command("result", "job_files.result", "Print a job's return value as JSON", _JOB_ID),
    _command(
        "download",
        "job_files.download",
        "Copy a job's outputs to this machine",
        _JOB_ID,
        _flag("folder", nargs="?", metavar="DIR", help="Default: a folder named after the job"),
        _flag("--commit", action="store_true", help="Take a failed job's last commit"),
        _flag("--code", action="store_true", help="Take its source and locked requirements"),
    ),
    _command("provenance", "provenance.provenance", "Show what made a job", _JOB_ID, _OUTPUT),
    _command(
        "diff",
        "provenance.diff",
        "Show what differs between two jobs",
        _flag("a", metavar="A", help="A job's id"),
        _flag("b", metavar="B", help="Another job's id"),
        _OUTPUT,
    ),
    _command("stack", "job_access.stack", "Show where a running job's processes are", _JOB_ID),
    _command(
        "exec",
        "job_access.execute",
        "Run a command in a running job, with your own Kubernetes rights",
        _JOB_ID,
        _flag("words", nargs="+", metavar="CMD", help="The command, after --"),
        _flag("--host", type=int, help="The host's or worker's number (default: the first)"),
    ),
    _command(
        "debug",
        "job_access.debug",
        "Attach a debugger to a job with debug=True, with your own Kubernetes rights",
        _JOB_ID,
    ),
    _command("cancel", "jobs.cancel", "Stop a job; its log and outputs are kept", _JOB_ID),
    _command("preempt", "jobs.preempt", "Preempt a running job, to test how it resumes", _JOB_ID),
    _command(
        "rerun",
        "rerun.rerun",
        "Run a stored job again as a new one, with the same code, packages and inputs",
        _JOB_ID,
        _flag(
            "--env",
            action="append",
            metavar="NAME[=VALUE]",
            help="Give a value that the store lacks; by default, this shell's variable",
        ),
        *_CONFIRM,
    ),
    _command(
        "keep",
        "retention.keep",
        "Have prune leave a job, and what it was made from",
        _JOB_ID,
        _flag("--undo", action="store_true", help="Remove the mark"),
    ),
    _command(
        "prune",
        "prune.prune",
        "Stop jobs whose task no longer waits for them, and remove old ones",
        _flag(
            "--older-than",
            type=float,
            metavar="DAYS",
            help="Also remove finished jobs' logs and records",
        ),
        _flag(
            "--outputs",
            action="store_true",
            help="Also delete their last commits, and their outputs in the store unless needed",
        ),
        _flag(
            "--include-unknown",
            action="store_true",
            help="Also prune jobs of runs that this Airflow does not have",
        ),
        *_CONFIRM,
    ),
)
_POOL = (
    _command(
        "add",
        "pools.add",
        "Add a node pool, which scales to zero when idle",
        _flag("--accelerator", required=True, help="Such as gpu-l4 or tpu-v5litepod-8"),
        _flag("--hosts", type=int, help="Number of hosts, for a TPU that comes in two layouts"),
        _flag("--min-nodes", type=int, default=0, help="Idle nodes kept and paid for (default: 0)"),
        _flag("--max-nodes", type=int, help="Maximum size (default: 4, or one whole TPU slice)"),
        _flag("--spot", action="store_true", help="Use spot VMs"),
        _flag("--reservation", help="Use this reservation, given by its name or its path"),
        _flag("--flex-start", action="store_true", help="Use flex-start VMs"),
        _flag("--disk-size", type=int, metavar="GB", help="Each node's disk (default: 300)"),
        _flag("--node-zone", help="Default: a zone of the cluster's region that has the machine"),
        *_CONFIRM,
    ),
    _command("list", "pools.list_pools", "List the node pools", _OUTPUT),
    _command("remove", "pools.remove", "Delete a node pool", _POOL_NAME, *_CONFIRM),
)
_COMMANDS = (
    GroupCommand("jobs", "See, debug, stop and tidy up jobs", _JOBS),
    GroupCommand("pool", "Manage a GKE cluster's node pools", _POOL),
    _command(
        "init", "setup.init", "Create or join a GKE cluster, and add its connection", *_CONFIRM
    ),
    _command(
        "down",
        "setup.down",
        "Delete what init made, but keep a bucket that has outputs",
        _flag(
            "--delete-outputs",
            action="store_true",
            help="Delete the bucket with every job's outputs",
        ),
        *_CONFIRM,
    ),
    _command(
        "accelerators",
        "inspection.list_accelerators",
        "List the accelerator names",
        _flag("--live", action="store_true", help="List only those in the cluster, and where"),
        _OUTPUT,
    ),
    _command(
        "usage",
        "usage.usage",
        "Total the paid time, chip-hours and cost by DAG, task and accelerator",
        _flag("--since", type=float, default=30, metavar="DAYS", help="The period (default: 30)"),
        _OUTPUT,
    ),
    _command("config", "inspection.config", "Show each setting and where it comes from", _OUTPUT),
    _command(
        "doctor",
        "doctor.doctor",
        "Check everything that a job needs, and suggest a fix for each problem",
        _flag("--accelerator", help="Check that there is a node pool for this accelerator"),
        _flag(
            "--run", action="store_true", help="Also run a tiny job, on that accelerator if given"
        ),
        *_CONFIRM,
        _OUTPUT,
    ),
    _command(
        "render",
        "render.render",
        "Print a task's Kubernetes manifest, without secrets",
        _flag("dag_id", help="The DAG"),
        _flag("task_id", help="The task"),
        _flag("-o", "--output", choices=("yaml", "json"), default="yaml", help="The format"),
    ),
)
_SUMMARY = "Run and manage Kinetic jobs and clusters"


def get_commands() -> list[GroupCommand]:
    """Return the ``airflow kinetic`` command group. Airflow finds this in the provider info."""
    return [GroupCommand("kinetic", _SUMMARY, _COMMANDS)]


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the same commands as ``python -m airflow_provider_kinetic``."""
    parser = argparse.ArgumentParser("python -m airflow_provider_kinetic", description=_SUMMARY)
    _register(_COMMANDS, parser)
    args = parser.parse_args(arguments)
    args.func(args)


def _register(
    commands: Iterable[ActionCommand | GroupCommand], parser: argparse.ArgumentParser
) -> None:
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)
    for command in commands:
        subparser = subparsers.add_parser(command.name, help=command.help, description=command.help)
        if isinstance(command, GroupCommand):
            _register(command.subcommands, subparser)
            continue
        for flag in command.args:
            flag.add_to_parser(subparser)
        subparser.set_defaults(func=command.func)
