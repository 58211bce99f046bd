"""Reads Airflow's secrets: the value of a ``SecretRef``, and those that Airflow masks."""

from __future__ import annotations

import json
import re
from typing import Any

from airflow.sdk._shared.secrets_masker import _secrets_masker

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


def _masked_values() -> list[str]:
    # Airflow's public redact() hides a secret but cannot name it. The masker keeps each escaped.
    return [re.sub(r"(?s)\\(.)", r"\1", pattern) for pattern in _secrets_masker().patterns]


SECRET_READERS = SecretReaders(_read_variable, _read_connection, _masked_values)
