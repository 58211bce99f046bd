"""Helpers that the commands share: loading settings, printing, and asking for confirmation."""

from __future__ import annotations

import json
import os
import signal
import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import yaml
from rich.console import Console
from rich.table import Table
from rich.text import Text
from sqlalchemy.exc import SQLAlchemyError

from airflow_provider_kinetic.airflow_support import server_names
from airflow_provider_kinetic.core import queries
from airflow_provider_kinetic.core.aio import run_blocking
from airflow_provider_kinetic.core.gcp.provision import plan
from airflow_provider_kinetic.core.monitor.job import Job
from airflow_provider_kinetic.exceptions import ConfigurationError
from airflow_provider_kinetic.runtime.contract.protocol import JobRecord
from airflow_provider_kinetic.standalone.settings import Settings, load_settings


def settings(args: Namespace) -> Settings:
    """Load the connection's settings, overridden by environment variables and flags."""
    loaded = load_settings(args.conn_id, vars(args))
    if loaded.conn.is_embedded:
        warn(f"There is no connection {args.conn_id!r}, so this is about local jobs only.")
    return loaded


def find_job(args: Namespace) -> tuple[Job, JobRecord]:
    """Return the job that the command names, and its latest record."""
    return run_blocking(queries.find(settings(args).connect(), args.job_id))


def job_state(job: Job, record: JobRecord) -> str:
    return run_blocking(job.observer.summarise(record)).state


@contextmanager
def database() -> Iterator[Any]:
    """Yield a SQLAlchemy session, and turn database errors into ``ConfigurationError``."""
    try:
        with server_names.create_session() as session:
            yield session
    except SQLAlchemyError as error:
        raise ConfigurationError(
            f"Airflow's database cannot be used ({type(error).__name__}); run this where the "
            "scheduler runs or, for a new Airflow, first run: airflow db migrate"
        ) from None


def printable(text: str) -> str:
    """Return text without the characters that a terminal would take for commands."""
    return "".join(char if char.isprintable() else " " for char in text)


def echo(text: str) -> None:
    try:
        print(text, flush=True)
    except BrokenPipeError:  # The reader, such as head, has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes at exit.
        sys.exit(128 + signal.SIGPIPE)


def warn(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def show(rows: Sequence[Mapping[str, Any]], output: str, when_empty: str = "") -> None:
    """Print rows in the format ``output``: 'json', 'yaml' or 'table'."""
    if output == "json":
        echo(json.dumps(rows, indent=2))
    elif output == "yaml":
        echo(yaml.safe_dump(list(rows), sort_keys=False, allow_unicode=True).rstrip())
    elif not rows:
        echo(when_empty)
    else:
        table = Table(box=None, pad_edge=False)
        for name in rows[0]:
            table.add_column(name, overflow="fold", no_wrap=name == "job_id")
        for row in rows:
            table.add_row(*(_cell(value) for value in row.values()))
        Console(width=None if sys.stdout.isatty() else 1000).print(table)


def _cell(value: object) -> Text:
    """Return a table cell as plain text, so a name is never read as markup or escape codes."""
    return Text("" if value is None else printable(str(value)))


def confirm(descriptions: Sequence[str], args: Namespace) -> bool:
    """Print a plan and ask to go ahead. Return False for a dry run, and raise if declined."""
    echo("\n".join(["The plan:", *(f"  - {description}" for description in descriptions)]))
    if args.dry_run:
        return False
    try:
        agreed = args.yes or input("Go ahead? [y/N] ").strip().lower() in ("y", "yes")
    except EOFError:
        raise ConfigurationError("\nNothing was changed, as nobody answered; add --yes.") from None
    except KeyboardInterrupt:
        agreed = False
    if not agreed:
        raise ConfigurationError("Nothing was changed.")
    return True


def confirm_and_carry_out(steps: Sequence[plan.Step], args: Namespace, nothing_to_do: str) -> bool:
    """Ask for confirmation, run the steps, and return whether anything was changed."""
    if not steps:
        echo(nothing_to_do)
        return False
    if not confirm([step.description for step in steps], args):
        return False
    plan.apply_steps(steps, echo)
    echo("Done.")
    return True
