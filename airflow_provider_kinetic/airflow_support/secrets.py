"""Resolves a ``SecretRef`` to the value of an Airflow Variable or a connection's field."""

from __future__ import annotations

import json
from typing import Any

from airflow_provider_kinetic.airflow_support import secret_lookup
from airflow_provider_kinetic.core.config.env_vars import SecretReaders
from airflow_provider_kinetic.exceptions import ConfigurationError

_CONNECTION_FIELDS = ("password", "login", "host", "port", "schema", "extra")


def _read_variable(key: str) -> str:
    if (value := secret_lookup.variable(key)) is None:
        raise ConfigurationError(
            f"SecretRef.variable({key!r}) names no Variable; create it with: "
            f"airflow variables set {key} VALUE"
        )
    return value


def _read_connection(conn_id: str, field: str) -> str:
    reference = f"SecretRef.connection({conn_id!r}, {field!r})"
    if (connection := secret_lookup.connection(conn_id)) is None:
        raise ConfigurationError(f"{reference} names no connection; create it.")
    value: Any
    if field in _CONNECTION_FIELDS:
        value = getattr(connection, field)
    else:
        value = connection.extra_dejson.get(field.removeprefix("extra."))
    if value in (None, ""):
        raise ConfigurationError(
            f"{reference} is empty; set it, or name one of {', '.join(_CONNECTION_FIELDS)} or a "
            "key of the extra."
        )
    return value if isinstance(value, str) else json.dumps(value)


SECRET_READERS = SecretReaders(_read_variable, _read_connection)
