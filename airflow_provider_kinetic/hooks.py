"""From an Airflow connection to a client that runs jobs."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from airflow.sdk import BaseHook

from airflow_provider_kinetic.airflow_support import connections
from airflow_provider_kinetic.airflow_support.credentials import ConnectionCredentials
from airflow_provider_kinetic.exceptions import KineticError
from airflow_provider_kinetic.provider_info import CONNECTION_FIELDS, HIDDEN_FIELDS, OBJECT_FIELDS

if TYPE_CHECKING:
    from airflow_provider_kinetic.core.client import Client

__all__ = ["KineticHook"]


class KineticHook(BaseHook):
    """Reads a ``kinetic`` connection, which says where jobs run and where their files are kept.

    :param kinetic_conn_id: The connection. Without a ``kinetic_default``, that name stands for
        this machine, with the store in ``$AIRFLOW_HOME/kinetic``.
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
        """Describe the form to Airflow 3.1, which does not read it from the provider's info.

        It has no field for an object, so those are edited in its "Extra Fields JSON".
        """
        from wtforms import StringField

        return {
            name: StringField(label, description=text)
            for name, (label, text) in CONNECTION_FIELDS.items()
            if name not in OBJECT_FIELDS
        }

    @classmethod
    def get_ui_field_behaviour(cls) -> dict[str, Any]:
        return {"hidden_fields": HIDDEN_FIELDS, "relabeling": {}}

    def get_conn(self) -> Client:
        from airflow_provider_kinetic.core.client import Client

        return Client.connect(connections.read(self.kinetic_conn_id).site, ConnectionCredentials())

    def test_connection(self) -> tuple[bool, str]:
        """Check the cluster, Airflow's permissions in it and the store, and say which failed."""
        from airflow_provider_kinetic.core.aio import run_blocking

        try:
            findings = run_blocking(self.get_conn().check())
        except KineticError as error:
            return False, str(error)
        report = (f"{name.capitalize()}: {problem or 'OK.'}" for name, problem in findings.items())
        return not any(findings.values()), " ".join(report)
