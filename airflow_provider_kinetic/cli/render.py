"""The ``render`` command, which prints a task's Kubernetes manifests without running it."""

from __future__ import annotations

import json
from argparse import Namespace
from collections.abc import Mapping
from typing import Any

import yaml
from airflow.utils.cli import get_bagged_dag
from sqlalchemy.exc import SQLAlchemyError

from airflow_provider_kinetic.airflow_support.connections import DEFAULT_ID
from airflow_provider_kinetic.airflow_support.moved_names import AirflowException
from airflow_provider_kinetic.airflow_support.secrets import use_airflows_database
from airflow_provider_kinetic.cli.console import echo
from airflow_provider_kinetic.core.config.connection import OVERRIDABLE_FIELDS
from airflow_provider_kinetic.core.config.data import Data
from airflow_provider_kinetic.core.config.env_vars import SecretRef
from airflow_provider_kinetic.core.config.options import OPTION_NAMES, TEMPLATED_OPTIONS, JobOptions
from airflow_provider_kinetic.core.submit import preview
from airflow_provider_kinetic.exceptions import ConfigurationError
from airflow_provider_kinetic.execution.upstream_paths import leaves
from airflow_provider_kinetic.operators import KineticOperator
from airflow_provider_kinetic.runtime.user.shards import Shards
from airflow_provider_kinetic.standalone import settings


def render(args: Namespace) -> None:
    """Print the task's Job and Service, with templates filled from the DAG's default params."""
    dag, task = _find_task(args.dag_id, args.task_id)
    given = dict(getattr(task, "partial_kwargs", None) or vars(task))
    context = {"params": dag.params.dump()}
    not_rendered = {"env_vars", "volumes", "output_dir"}
    for name in {"kinetic_conn_id", *TEMPLATED_OPTIONS} - not_rendered:
        if given.get(name) is not None:
            try:
                given[name] = task.render_template(given[name], context)
            except Exception:
                raise ConfigurationError(
                    f"{name} is known only in a run, and render has only the DAG's params; give "
                    "it as a parameter."
                ) from None
    chosen = {name: given[name] for name in OPTION_NAMES if name in given and name != "output_dir"}
    variables = chosen.get("env_vars")
    if isinstance(variables, Mapping):
        # Plain values never appear in a manifest; only references to Kubernetes Secrets do.
        chosen["env_vars"] = {k: v for k, v in variables.items() if isinstance(v, SecretRef)}
    options = JobOptions(**chosen)
    conn_id = args.conn_id
    if conn_id == DEFAULT_ID:  # Any other --conn-id overrides the task's connection.
        conn_id = given.get("kinetic_conn_id") or DEFAULT_ID
    overrides = {name: vars(args)[name] or given.get(name) for name in OVERRIDABLE_FIELDS}
    conn = settings.load_settings(conn_id, overrides).conn
    timeout = task.execution_timeout
    arguments = list(leaves([given.get(name) for name in ("op_args", "op_kwargs", "command")]))
    objects = preview.manifests(
        options,
        conn,
        inputs=[leaf for leaf in arguments if isinstance(leaf, Data)],
        has_shards=any(isinstance(leaf, Shards) for leaf in arguments),
        owner={"dag_id": dag.dag_id, "task_id": task.task_id},
        seconds=timeout.total_seconds() if timeout else None,
    )
    plain = json.loads(json.dumps(objects, default=str))
    as_yaml = yaml.safe_dump_all(plain, sort_keys=False, allow_unicode=True).rstrip()
    echo(json.dumps(plain, indent=2) if args.output == "json" else as_yaml)


def _find_task(dag_id: str, task_id: str) -> tuple[Any, Any]:
    """Return the DAG and its Kinetic task with this id."""
    use_airflows_database()
    try:
        dag = get_bagged_dag(None, dag_id)
    except (AirflowException, SQLAlchemyError) as error:
        first_line = str(error).splitlines()[0].rstrip(".")
        raise ConfigurationError(f"{first_line}; see: airflow dags list") from None
    tasks = {
        task.task_id: task
        for task in dag.tasks
        if issubclass(getattr(task, "operator_class", type(task)), KineticOperator)
    }
    if task_id not in tasks:
        task_ids = sorted(tasks)
        raise ConfigurationError(f"{dag_id} has no Kinetic task {task_id!r}; it has {task_ids}.")
    return dag, tasks[task_id]
