"""Failing as Airflow expects."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from airflow_provider_kinetic.exceptions import KineticError


@contextmanager
def airflow_errors() -> Iterator[None]:
    """Make an error that no retry can cure one that Airflow does not retry, keeping its type."""
    try:
        yield
    except KineticError as error:
        if error.retryable:
            raise error from None
        from airflow.providers.common.compat.sdk import AirflowFailException

        kind = type(error)
        members = {"__module__": kind.__module__, "retryable": False}
        raise type(kind.__name__, (kind, AirflowFailException), members)(*error.args) from None
