"""The commands ``jobs result`` and ``jobs download``, which fetch what an ended job has left."""

from __future__ import annotations

import filecmp
import itertools
import json
import tempfile
import threading
from argparse import Namespace
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from airflow_provider_kinetic.cli import provenance
from airflow_provider_kinetic.cli.console import echo, find_job, settings, warn
from airflow_provider_kinetic.core import queries
from airflow_provider_kinetic.core.aio import run_blocking
from airflow_provider_kinetic.core.client import Client
from airflow_provider_kinetic.core.monitor import last_commit
from airflow_provider_kinetic.core.monitor.job import Job
from airflow_provider_kinetic.core.monitor.observer import FINAL_STATES
from airflow_provider_kinetic.core.provenance import documents
from airflow_provider_kinetic.core.reports import outputs
from airflow_provider_kinetic.core.reports.outputs import JobOutputs
from airflow_provider_kinetic.exceptions import ConfigurationError, KineticError
from airflow_provider_kinetic.runtime.contract import values
from airflow_provider_kinetic.runtime.contract.protocol import JobRecord, Result
from airflow_provider_kinetic.runtime.contract.store import Meter
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles
from airflow_provider_kinetic.runtime.outputs.manifests import format_names
from airflow_provider_kinetic.runtime.stores.attributes import (
    FolderRestorer,
    attributes_or_age,
    inner_link_above,
    set_on_file,
)
from airflow_provider_kinetic.runtime.stores.transfer import transfer

_MOST_LISTED = 10_000


def result(args: Namespace) -> None:
    """Print the function's return value as JSON, or fail with the job's error."""
    job, record = find_job(args)
    outcome = _outcome(job, record)
    if outcome.failure:
        raise outcome.failure.to_error()
    if outcome.value is None and job.files.find_value(record.attempt, record.hosts):
        warn(f"If the result is not JSON, read it with kinetic.attach({record.job_id!r}).result().")
    echo(json.dumps(values.plain(outcome.value), indent=2))


def download(args: Namespace) -> None:
    """Copy a job's outputs to a folder. A different file that is there is never replaced."""
    if args.code:
        provenance.download_code(args)
        return
    client = settings(args).connect()
    files = queries.stored_files(client, args.job_id)
    if not args.commit and files.latest_record() is None and _download_pruned(client, files, args):
        return
    job, record = run_blocking(queries.find(client, args.job_id))
    outcome = _outcome(job, record)
    if not job.backend.capabilities.may_open(record.output_uri):
        raise KineticError(f"The outputs are in {record.output_uri}, on the machine that ran it.")
    own = outputs.of_job(job.files, record, job.stores)
    commit = outputs.commit_set_aside(job.files, record, job.stores)
    if args.commit and outcome.failure:
        if not last_commit.exported(job.files, record):
            raise KineticError(f"{record.job_id} has no commit; leave out --commit.")
        own = commit or own
    if next(own.scan(), None) is None:
        raise KineticError(f"{record.job_id} has saved no files in {own.store.uri}.")
    folder = Path(args.folder or record.job_id).expanduser()
    count, gone, different = _fill(folder, own, outputs.folders(job.files, record))
    if outcome.failure:
        warn(f"The job did not succeed. {outputs.describe_unfinished(job.files, record, own)}")
        if commit and commit.store.uri != own.store.uri:
            warn("For its last commit, add --commit and choose another folder.")
    present = JobOutputs(own.store).scan()
    if own.published is not None and next(itertools.islice(present, count, None), None):
        warn(f"{own.store.uri} also has files that this job did not save in output_dir().")
    _raise_if_incomplete(gone, different, own, folder)


def _download_pruned(client: Client, files: JobFiles, args: Namespace) -> bool:
    """Copy a pruned job's own folder of the store, and return False if that has no files."""
    given = documents.read(files)
    producer = JobFiles(files.store, (given and given.cached_from) or files.job_id)
    own = JobOutputs(client.stores.open(producer.default_output_uri))
    if next(own.scan(), None) is None:
        return False
    folder = Path(args.folder or files.job_id).expanduser()
    _, gone, different = _fill(folder, own, ())
    if (ending := documents.read_ending(producer)) and ending.state != "success":
        warn("The job did not succeed, so a file may be half-written.")
    _raise_if_incomplete(gone, different, own, folder)
    return True


def _fill(
    folder: Path, own: JobOutputs, subfolders: Iterable[str]
) -> tuple[int, set[str], set[str]]:
    """Download the files, and make the folders that may have none.

    Return how many files the job has, those that are gone, and those that differ in the folder.
    """
    try:
        restorer = FolderRestorer(folder)
        count, size, gone, different = _copy(own, folder, restorer)
        for name in subfolders:
            (folder / name).mkdir(parents=True, exist_ok=True)
        restorer.finish()
    except OSError as error:
        raise ConfigurationError(
            f"Cannot write {error.filename or folder} ({error.strerror}); choose another folder."
        ) from None
    if copied := count - len(gone) - len(different):
        echo(f"{copied} file(s), {outputs.size_text(size)}, in {folder}")
    return count, gone, different


def _outcome(job: Job, record: JobRecord) -> Result:
    summary = run_blocking(job.observer.summarise(record))
    if summary.state not in FINAL_STATES or summary.outcome is None:
        raise KineticError(
            f"{record.job_id} has not ended: its state is {summary.state}. To wait for it, run: "
            f"airflow kinetic jobs logs {record.job_id} --follow"
        )
    return summary.outcome


def _copy(
    own: JobOutputs, folder: Path, restorer: FolderRestorer
) -> tuple[int, int, set[str], set[str]]:
    """Return the number of files, the bytes copied, and the files that are gone or differ."""
    gone, different = set(), set()
    bytes_by_thread: Counter[int] = Counter()

    def copy(name: str, meter: Meter) -> None:
        if (info := own.describe(name)) is None:
            gone.add(name)
            return
        target = folder / name
        if not target.exists() and inner_link_above(folder, name):  # It is another job's link.
            different.add(name)
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        # An interrupted download must leave no file that looks whole.
        with tempfile.TemporaryDirectory(dir=folder, prefix=".download-") as drafts:
            draft = Path(drafts, "file")
            own.store.download(name, draft, meter)
            if not target.exists():
                attributes = attributes_or_age(info)
                set_on_file(draft, attributes)
                draft.replace(target)
                restorer.add(name, attributes)
            elif not filecmp.cmp(draft, target, shallow=False):
                different.add(name)
                return
        bytes_by_thread[threading.get_ident()] += info.size

    files = own.scan()
    first = dict(itertools.islice(files, _MOST_LISTED))
    # Only with a whole listing can the progress say how much there is in all.
    is_whole = len(first) < _MOST_LISTED
    count = transfer(copy, first if is_whole else itertools.chain(first.items(), files), warn)
    return count, bytes_by_thread.total(), gone, different


def _raise_if_incomplete(
    gone: set[str], different: set[str], own: JobOutputs, folder: Path
) -> None:
    problems = []
    if gone:
        problems.append(
            f"{len(gone)} file(s) in {own.store.uri} were deleted or replaced after the job had "
            f"ended: {format_names(gone)}."
        )
    if different:
        problems.append(
            f"{folder} already has {len(different)} different file(s) of the same name, which were "
            f"kept: {format_names(different)}. Choose another folder."
        )
    if problems:
        raise KineticError(" ".join(problems))
