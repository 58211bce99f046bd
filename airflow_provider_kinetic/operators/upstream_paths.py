"""Keeping a job on a cluster from choosing which of the worker's files the next task reads."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from typing import Any

from airflow.sdk import BaseOperator, Context

from airflow_provider_kinetic.airflow_support import connections
from airflow_provider_kinetic.airflow_support.job_pointer import POINTER_KEY, JobPointer
from airflow_provider_kinetic.core.backends.registry import capabilities
from airflow_provider_kinetic.core.config.data import Data
from airflow_provider_kinetic.exceptions import ConfigurationError

_ARGUMENTS = ("op_args", "op_kwargs", "volumes")


def check(operator: BaseOperator, context: Context, job_operator: type) -> None:
    """Refuse a ``Data`` whose local path an upstream job returned from a cluster.

    It goes by the value, as a result can arrive through a template, a mapping or another task.

    :param job_operator: The class of the tasks that run jobs.
    """
    declared = context["dag"].get_task(operator.task_id)
    authors_own = {*_sources(_as_declared(declared)), *_texts(dict(context["params"]))}
    given = _sources([getattr(operator, name) for name in _ARGUMENTS])
    paths = {source for source in given if _is_worker_path(source)} - authors_own
    if not paths:
        return
    for task in declared.get_flat_relatives(upstream=True):
        if not issubclass(getattr(task, "operator_class", type(task)), job_operator):
            continue
        returned = set(_texts(context["ti"].xcom_pull(task_ids=task.task_id)))
        for path in paths:
            if _comes_from(path, returned) and _ran_on_a_cluster(task.task_id, context):
                raise ConfigurationError(
                    f"Data({path[:200]!r}) comes from {task.task_id}, whose job ran on a cluster, "
                    "so it is no path of this worker's; make that task save its files under "
                    "kinetic.output_dir() and return their path there."
                )


def _as_declared(task: Any) -> list[Any]:
    """Return the arguments as the DAG file has them, before any template or XCom is resolved."""
    given = getattr(task, "partial_kwargs", None) or vars(task)
    mapped = (getattr(task, name, None) for name in ("expand_input", "op_kwargs_expand_input"))
    return [*map(given.get, _ARGUMENTS), *(each.value for each in mapped if each is not None)]


def _is_worker_path(source: str) -> bool:
    return "://" not in source.removeprefix("file://")


def _comes_from(path: str, returned: set[str]) -> bool:
    """A template may have added a name to a folder that was returned."""
    folders = (text for text in returned if text.startswith(("/", "~", ".", "file://")))
    return path in returned or any(path.startswith(f"{text.rstrip('/')}/") for text in folders)


def _ran_on_a_cluster(task_id: str, context: Context) -> bool:
    saved = context["ti"].xcom_pull(task_ids=task_id, key=POINTER_KEY)
    if saved is None:
        return True
    pointers = map(JobPointer.from_xcom, [saved] if isinstance(saved, dict | str) else saved)
    places = {(each.conn_id, tuple(each.overrides.items())) for each in pointers}
    sites = (connections.read(conn_id, dict(overrides)).site for conn_id, overrides in places)
    return not all(capabilities(site).shares_worker_files for site in sites)


def _sources(value: object) -> Iterator[str]:
    for leaf in _leaves(value):
        if isinstance(leaf, Data) and isinstance(leaf.source, str | os.PathLike):
            yield str(leaf.source)


def _texts(value: object) -> Iterator[str]:
    return (leaf for leaf in _leaves(value) if isinstance(leaf, str))


def _leaves(value: object) -> Iterator[object]:
    children: Iterable[object]
    if isinstance(value, Mapping):
        children = value.values()
    elif isinstance(value, Sequence | Set) and not isinstance(value, str | bytes | range | Data):
        children = value
    else:
        yield value
        return
    for child in children:
        yield from _leaves(child)
