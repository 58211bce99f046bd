"""Reading Airflow's connections and Variables, and telling one that is absent from an outage.

Airflow takes a secrets backend that raises for one that has no such entry, so before an absence is
believed, each backend is asked again.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from airflow.providers.common.compat.sdk import AirflowNotFoundException
from airflow.sdk import BaseHook, Connection, Variable

from airflow_provider_kinetic.exceptions import KineticError


def connection(conn_id: str) -> Connection | None:
    """Return the connection, or None if every secrets backend says that there is none."""
    from airflow.sdk.execution_time.comms import GetConnection

    with suppress(AirflowNotFoundException):
        return BaseHook.get_connection(conn_id)
    what, request = f"The connection {conn_id!r}", GetConnection(conn_id=conn_id)
    _confirm_absence(what, lambda backend: backend.get_connection(conn_id=conn_id), request)
    return None


def variable(key: str) -> str | None:
    """Return the Variable, or None if every secrets backend says that there is none."""
    from airflow.sdk.execution_time.comms import GetVariable

    if (value := Variable.get(key, default=None)) is not None:
        return str(value)
    what, request = f"The Variable {key!r}", GetVariable(key=key)
    _confirm_absence(what, lambda backend: backend.get_variable(key=key), request)
    return None


def _confirm_absence(what: str, ask: Callable[[Any], object], request: Any) -> None:
    from airflow.sdk.execution_time.supervisor import ensure_secrets_backend_loaded

    for backend in ensure_secrets_backend_loaded():
        name = type(backend).__name__
        try:
            # This one hides the API server's errors itself.
            found = _ask_api(request) if name == "ExecutionAPISecretsBackend" else ask(backend)
        except Exception as error:
            # A script needs no Airflow database.
            if name == "MetastoreBackend" and "no such table" in str(error):
                continue
            # Only its type, as the message of a secrets backend may quote a secret.
            problem = f"{name} raised {type(error).__name__}"
        else:
            if found is None:
                continue
            problem = f"{name} did not answer at first"
        raise KineticError(f"{what} cannot be read ({problem}); check the secrets backend.")


def _ask_api(request: Any) -> object:
    from airflow.sdk.exceptions import AirflowRuntimeError
    from airflow.sdk.execution_time import task_runner
    from airflow.sdk.execution_time.comms import ErrorResponse

    if (comms := getattr(task_runner, "SUPERVISOR_COMMS", None)) is None:
        return None
    try:
        answer = comms.send(request)
    except AirflowRuntimeError as error:
        answer = error.error
    if not isinstance(answer, ErrorResponse):
        return answer
    if answer.error.name.endswith("_NOT_FOUND"):
        return None
    raise AirflowRuntimeError(answer)
