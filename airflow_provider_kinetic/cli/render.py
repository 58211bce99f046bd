"""``render``."""

from __future__ import annotations

import json
from argparse import Namespace
from collections.abc import Iterator, Mapping
from typing import Any

import yaml
from airflow.providers.common.compat.sdk import AirflowException
from airflow.utils.cli import get_bagged_dag
from sqlalchemy.exc import SQLAlchemyError

from airflow_provider_kinetic.airflow_support.connections import DEFAULT_ID
from airflow_provider_kinetic.cli.console import echo
from airflow_provider_kinetic.core.config.connection import PLACE
from airflow_provider_kinetic.core.config.data import Data
from airflow_provider_kinetic.core.config.env_vars import SecretRef
from airflow_provider_kinetic.core.config.options import OPTION_NAMES, JobOptions
from airflow_provider_kinetic.core.submit import preview
from airflow_provider_kinetic.exceptions import ConfigurationError
from airflow_provider_kinetic.operators import KineticOperator, validation
from airflow_provider_kinetic.standalone import settings


def render(args: Namespace) -> None:
    dag, task = _find(args.dag_id, args.task_id)
    given = dict(getattr(task, "partial_kwargs", None) or vars(task))
    context = {"params": dag.params.dump()}
    for name in {"kinetic_conn_id", *validation.TEMPLATED_OPTIONS} - {
        "env_vars",
        "volumes",
        "output_dir",
    }:
        if given.get(name) is not None:
            try:
                given[name] = task.render_template(given[name], context)
            except Exception:
                raise ConfigurationError(
                    f"{name} is known only in a run, and render has only the DAG's params; give "
                    "it as a parameter."
                ) from None
    chosen = {name: given[name] for name in OPTION_NAMES if name in given and name != "output_dir"}
    if isinstance(
        variables := chosen.get("env_vars"), Mapping
    ):  # Only a cluster's Secret is named.
        chosen["env_vars"] = {k: v for k, v in variables.items() if isinstance(v, SecretRef)}
    options = JobOptions(**chosen)
    conn_id = given.get("kinetic_conn_id") or args.conn_id
    conn_id = args.conn_id if args.conn_id != DEFAULT_ID else conn_id
    place = {name: vars(args)[name] or given.get(name) for name in PLACE}
    profile = settings.load_settings(conn_id, place).profile
    limit = task.execution_timeout
    objects = preview.manifests(
        options,
        profile,
        inputs=list(_inputs([given.get("op_args"), given.get("op_kwargs")])),
        owner={"dag_id": dag.dag_id, "task_id": task.task_id},
        seconds=limit.total_seconds() if limit else None,
    )
    plain = json.loads(json.dumps(objects, default=str))
    as_yaml = yaml.safe_dump_all(plain, sort_keys=False, allow_unicode=True).rstrip()
    echo(json.dumps(plain, indent=2) if args.output == "json" else as_yaml)


def _find(dag_id: str, task_id: str) -> tuple[Any, Any]:
    settings.use_airflows_database()
    try:
        dag = get_bagged_dag(None, dag_id)
    except (AirflowException, SQLAlchemyError) as error:
        said = str(error).splitlines()[0].rstrip(".")
        raise ConfigurationError(f"{said}; see: airflow dags list") from None
    ours = {
        task.task_id: task
        for task in dag.tasks
        if issubclass(getattr(task, "operator_class", type(task)), KineticOperator)
    }
    if task_id not in ours:
        raise ConfigurationError(
            f"{dag_id} has no Kinetic task {task_id!r}; it has {sorted(ours)}."
        )
    return dag, ours[task_id]


def _inputs(value: object) -> Iterator[Data]:
    if isinstance(value, Data):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _inputs(item)
