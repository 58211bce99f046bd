"""The commands ``jobs stack``, ``exec`` and ``debug``, which look into a running job.

``exec`` and ``debug`` reach a pod through kubectl, and so with the person's own rights.
"""

from __future__ import annotations

import json
import shlex
import subprocess
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from airflow_provider_kinetic.airflow_support.moved_names import conf
from airflow_provider_kinetic.cli.console import echo, find_job, job_state, printable, warn
from airflow_provider_kinetic.core.aio import run_blocking
from airflow_provider_kinetic.core.monitor import progress
from airflow_provider_kinetic.core.monitor.job import Job
from airflow_provider_kinetic.core.monitor.observer import FINAL_STATES
from airflow_provider_kinetic.core.reports import stacks
from airflow_provider_kinetic.exceptions import ConfigurationError, KineticError
from airflow_provider_kinetic.runtime.contract.protocol import JobRecord
from airflow_provider_kinetic.runtime.debugging.listen import LOOPBACK, DebuggerStatus, free_port

_POLL_INTERVAL = 2.0
_OWN_RIGHTS = (
    "kubectl uses your own credentials and current context, which must be the job's cluster"
)


def stack(args: Namespace) -> None:
    """Print where each of a running job's processes is."""
    job, record = _find_running(args)
    for line in stacks.ask(job.files, record):
        echo(printable(line))


def execute(args: Namespace) -> None:
    """Run a command on one of a running job's hosts, and exit with its status."""
    job, record = _find_running(args)
    hosts = run_blocking(progress.live_hosts(job.files, record))
    if (host := hosts[0] if args.host is None else args.host) not in hosts:
        numbers = f"of {hosts}" if record.shards else f"from 0 to {record.hosts - 1}"
        raise ConfigurationError(f"--host takes a number {numbers} for this job.")
    is_terminal = sys.stdin.isatty() and sys.stdout.isatty()
    command = run_blocking(job.backend.exec_command(record, host, args.words, is_terminal))
    with _started(command) as process:
        while process.returncode is None:
            with suppress(KeyboardInterrupt):  # It is meant for the command, which gets it too.
                process.wait()
    if process.returncode:
        sys.exit(process.returncode)


def debug(args: Namespace) -> None:
    """Wait until a job's debugger listens, bring it to this machine, and say how to attach."""
    job, record, status = _wait_for_debugger(args)
    port = free_port()
    forward = run_blocking(job.backend.forward_command(record, port, status.port))
    if forward is None:
        _explain_attaching(status, status.port)
        return
    with _started(forward, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        try:
            if not process.stdout.readline():  # It prints a line once it listens.
                raise KineticError(f"This failed: {shlex.join(forward)}\n{_OWN_RIGHTS}.")
            _explain_attaching(status, port)
            warn("Leave this running while you debug. Ctrl-C ends it, and the job goes on.")
            with suppress(KeyboardInterrupt):
                while process.poll() is None and job_state(job, record) == "running":
                    time.sleep(_POLL_INTERVAL)
        finally:
            process.terminate()


def _find_running(args: Namespace) -> tuple[Job, JobRecord]:
    job, record = find_job(args)
    if (state := job_state(job, record)) != "running":
        raise KineticError(
            f"This needs a running job, and the state of {record.job_id} is {state}."
        )
    return job, record


def _wait_for_debugger(args: Namespace) -> tuple[Job, JobRecord, DebuggerStatus]:
    job, record = find_job(args)
    if not record.debug:
        raise ConfigurationError(
            f"{record.job_id} has no debugger; give its task debug=True and run it again. For its "
            f"stacks, run: airflow kinetic jobs stack {record.job_id}"
        )
    has_warned = False
    while (state := job_state(job, record)) not in FINAL_STATES:
        status = job.files.read(DebuggerStatus, job.files.debugger_key(record.attempt))
        if status and state == "running":
            return job, record, status
        if not has_warned:
            has_warned = True
            warn("Waiting for the job to get its node, install its packages and listen...")
        time.sleep(_POLL_INTERVAL)
        record = job.files.latest_record() or record
    raise KineticError(f"{record.job_id} has ended: {state}.")


def _explain_attaching(status: DebuggerStatus, port: int) -> None:
    """Print a VS Code configuration on stdout, and all else on stderr."""
    folder = _own_copy_of(status.files)
    if folder is None:
        warn("The job's files were not found near this folder, so correct localRoot below.")
    doing = "waits for a debugger" if status.is_waiting else "runs, and a debugger can attach"
    warn(f'The job {doing} at {LOOPBACK}:{port}. Add this to "configurations" in launch.json:')
    configuration = {
        "name": "Kinetic",
        "type": "debugpy",
        "request": "attach",
        "connect": {"host": LOOPBACK, "port": port},
        "pathMappings": [{"localRoot": str(folder or Path.cwd()), "remoteRoot": status.source}],
    }
    echo(json.dumps(configuration, indent=2))


def _own_copy_of(files: list[str]) -> Path | None:
    """Return the folder that has most of the job's files: near this one, or Airflow's DAGs."""

    def count(folder: Path) -> int:
        with suppress(OSError):
            return sum((folder / name).is_file() for name in files)
        return 0

    here, dags = Path.cwd(), Path(conf.get("core", "dags_folder")).expanduser()
    best = max([here, *here.parents, *here.glob("*/"), *here.glob("*/*/"), dags], key=count)
    return best if count(best) else None


@contextmanager
def _started(command: list[str], stdout: int | None = None) -> Iterator[subprocess.Popen[bytes]]:
    try:
        process = subprocess.Popen(command, stdout=stdout)
    except FileNotFoundError:
        raise ConfigurationError(f"This needs {command[0]}; install it on the PATH.") from None
    with process:
        yield process
