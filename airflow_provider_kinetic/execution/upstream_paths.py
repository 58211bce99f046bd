"""Rejects a path of the worker's that an upstream job returned from a cluster.

Otherwise code on the cluster could choose which of the worker's files the next task reads. From a
local job, it rejects a relative path that meant a file of the job's own.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Mapping, Sequence, Set
from pathlib import PurePosixPath
from typing import Any

from airflow.sdk import BaseOperator, Context

from airflow_provider_kinetic import links
from airflow_provider_kinetic.airflow_support import connections
from airflow_provider_kinetic.airflow_support.credentials import connect
from airflow_provider_kinetic.airflow_support.job_pointer import POINTER_KEY, JobPointer
from airflow_provider_kinetic.core.backends.registry import capabilities
from airflow_provider_kinetic.core.config.connection import Site
from airflow_provider_kinetic.core.config.data import Data, location_text
from airflow_provider_kinetic.exceptions import ConfigurationError
from airflow_provider_kinetic.runtime.contract.source_folder import PARENT_FOLDER, WORK_FOLDER
from airflow_provider_kinetic.runtime.user.shards import Shards

# The operator's arguments that can contain a Data.
_DATA_ARGUMENTS = ("op_args", "op_kwargs", "command", "volumes")
# These are tuples, but no containers.
_MARKERS = Data | Shards
# A ".." in a path, also after an option's "=" or in a line for a shell.
_PARENT_FOLDER = re.compile(r"(?<![\w.])\.\.(/|$)")


def check(operator: BaseOperator, context: Context, job_operator: type) -> None:
    """Raise ``ConfigurationError`` if ``Data`` or ``Shards`` has a local path from a cluster's job.

    The same goes for a command's word with ``..`` in it, as the files that words name are sent.
    From a local job, a relative path is refused if the job wrote a file of that name.

    Paths are compared by value, as a result can arrive through a template, a mapping or another
    task. Paths written in the DAG file or given in the run's params are allowed.

    :param job_operator: The class of the tasks that run jobs.
    """
    declared = context["dag"].get_task(operator.task_id)
    written, params = _declared_arguments(declared), set(_strings(dict(context["params"])))
    sources = _data_sources([getattr(operator, name, None) for name in _DATA_ARGUMENTS])
    paths = {source for source in sources if _is_worker_path(source)} - params
    paths -= set(_data_sources(written))
    words = set(filter(_PARENT_FOLDER.search, _strings(getattr(operator, "command", None))))
    words -= {*_strings(written), *params}
    if not paths and not words:
        return
    for task in declared.get_flat_relatives(upstream=True):
        if not issubclass(getattr(task, "operator_class", type(task)), job_operator):
            continue
        returned = set(_strings(context["ti"].xcom_pull(task_ids=task.task_id)))
        chosen = [sources[path] for path in paths if _comes_from(path, returned)]
        for text in filter(_PARENT_FOLDER.search, returned):
            chosen += [f"The command's word {word[:200]!r}" for word in words if text in word]
        if not chosen:
            continue
        jobs = _jobs_of(task.task_id, context)
        if not jobs or not all(capabilities(site).shares_worker_files for site in jobs.values()):
            raise ConfigurationError(
                f"{chosen[0]} comes from {task.task_id}, whose job ran on a cluster, so it is no "
                "path of this worker's; make that task save its files under kinetic.output_dir() "
                "and return their path there."
            )
        for path in paths & returned:
            if any(_has_saved(job_id, site, path) for job_id, site in jobs.items()):
                raise ConfigurationError(
                    f"{sources[path]} would be read on the worker, while {task.task_id} wrote "
                    "that file in its job; make that task return it as a pathlib.Path."
                )


def _declared_arguments(task: Any) -> list[Any]:
    """Return the arguments as the DAG file has them, before any template or XCom is resolved."""
    arguments = getattr(task, "partial_kwargs", None) or vars(task)
    values = [arguments.get(name) for name in _DATA_ARGUMENTS]
    for name in ("expand_input", "op_kwargs_expand_input"):
        if (mapped := getattr(task, name, None)) is not None:
            values.append(mapped.value)
    return values


def _is_worker_path(source: str) -> bool:
    return "://" not in source.removeprefix("file://")


def _comes_from(path: str, returned: set[str]) -> bool:
    """Return whether the path was returned, or is inside a folder that was returned.

    The second case covers a template that appends a file name to the folder.
    """
    folders = (text for text in returned if text.startswith(("/", "~", ".", "file://")))
    return path in returned or any(path.startswith(f"{text.rstrip('/')}/") for text in folders)


def _jobs_of(task_id: str, context: Context) -> dict[str, Site]:
    """Return where each job of a task ran, by its id."""
    team = connections.team_in(context)
    read = functools.cache(lambda conn, fields: connections.read(conn, dict(fields), team).site)
    pointers = map(JobPointer.from_xcom, links.saved_by(context["ti"], task_id, POINTER_KEY))
    return {each.job_id: read(each.conn_id, tuple(each.overrides.items())) for each in pointers}


def _has_saved(job_id: str, site: Site, path: str) -> bool:
    """Return whether a job made or changed what a relative path names in its working directory."""
    if path.startswith(("/", "~", "file://")):
        return False
    client = connect(site)
    if (record := client.job(job_id).files.latest_record()) is None:
        return False
    parts = (PARENT_FOLDER if part == ".." else part for part in PurePosixPath(path).parts)
    name, outputs = "/".join([WORK_FOLDER, *parts]), client.stores.open(record.output_uri)
    return outputs.exists(name) or bool(outputs.list(name, 1))


def _data_sources(value: object) -> dict[str, str]:
    """Return a label for every ``Data`` and ``Shards`` in a nested value, by its path or URI."""
    return {
        text: f"{type(leaf).__name__}({text[:200]!r})"
        for leaf in leaves(value)
        if isinstance(leaf, _MARKERS) and (text := location_text(leaf.source))
    }


def _strings(value: object) -> Iterator[str]:
    """Yield every string and path in a nested value. XCom can hold an ``ObjectStoragePath``."""
    return filter(None, map(location_text, leaves(value)))


def leaves(value: object) -> Iterator[object]:
    """Yield every item of nested mappings, sequences and sets that is not itself a container."""
    if isinstance(value, Mapping):
        yield from leaves(list(value.values()))
    elif isinstance(value, Sequence | Set) and not isinstance(
        value, str | bytes | range | _MARKERS
    ):
        for child in value:
            yield from leaves(child)
    else:
        yield value
