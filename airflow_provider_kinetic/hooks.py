"""The Airflow hook for ``kinetic`` connections."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from airflow.sdk import BaseHook

from airflow_provider_kinetic.airflow_support import connections, executor, secrets
from airflow_provider_kinetic.airflow_support.credentials import connect
from airflow_provider_kinetic.exceptions import KineticError
from airflow_provider_kinetic.provider_info import (
    CONNECTION_FIELDS,
    HIDDEN_FIELDS,
    OBJECT_FIELDS,
    TARGETS,
)

if TYPE_CHECKING:
    from airflow_provider_kinetic.core.client import Client

__all__ = ["KineticHook"]


class KineticHook(BaseHook):
    """The hook for a ``kinetic`` connection, which sets where jobs run and keep their files.

    Tasks only need ``kinetic_conn_id``. Use the hook directly to test a connection:

    .. code-block:: python

        from airflow_provider_kinetic.hooks import KineticHook

        ok, message = KineticHook("kinetic_default").test_connection()

    :param kinetic_conn_id: The connection's id, by default ``kinetic_default``. If no connection
        has that default id, CPU jobs run on the local machine and keep their files in
        ``$AIRFLOW_HOME/kinetic``, and a GPU or TPU job is refused. A task in a pod, or under any
        executor but LocalExecutor, needs the connection. Any other id must exist.
    """

    conn_name_attr = "kinetic_conn_id"
    default_conn_name = connections.DEFAULT_ID
    conn_type = "kinetic"
    hook_name = "Kinetic"

    def __init__(self, kinetic_conn_id: str = default_conn_name) -> None:
        super().__init__()
        self.kinetic_conn_id = kinetic_conn_id

    @classmethod
    def get_connection_form_widgets(cls) -> dict[str, Any]:
        """Return the connection form's fields for Airflow 3.1, which ignores the provider info's.

        That form has no widget for a JSON object, so such fields are edited in "Extra Fields JSON".
        """
        from wtforms import StringField
        from wtforms.validators import any_of

        validators = {"target": [any_of(list(TARGETS))]}
        return {
            name: StringField(label, description=text, validators=validators.get(name, []))
            for name, (label, text) in CONNECTION_FIELDS.items()
            if name not in OBJECT_FIELDS
        }

    @classmethod
    def get_ui_field_behaviour(cls) -> dict[str, Any]:
        """Return the standard fields to hide in the connection form."""
        return {"hidden_fields": HIDDEN_FIELDS, "relabeling": {}}

    def get_conn(self) -> Client:
        """Return the client that runs jobs on the connection's target. Its API is internal."""
        return connect(connections.read(self.kinetic_conn_id).site)

    def test_connection(self) -> tuple[bool, str]:
        """Check the cluster, Airflow's permissions in it, and the store.

        Return whether all checks passed, and a message with the result of each. The permissions of
        the pods' own service account are not checked.
        """
        from airflow_provider_kinetic.core.aio import run_blocking

        secrets.use_airflows_database()  # Or a script would not find a stored connection.
        try:
            conn = connections.read(self.kinetic_conn_id)
            if conn.is_embedded and executor.is_production_airflow():
                return False, connections.missing(self.kinetic_conn_id)
            findings = run_blocking(connect(conn.site).check())
        except KineticError as error:
            return False, str(error)
        report = [f"{name.capitalize()}: {problem or 'OK.'}" for name, problem in findings.items()]
        if conn.is_embedded:
            report.insert(0, f"There is no {self.kinetic_conn_id!r}, so CPU jobs run locally.")
        return not any(findings.values()), " ".join(report)
