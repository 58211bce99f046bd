"""Converts the provider's errors so that Airflow retries only the retryable ones."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from airflow_provider_kinetic.exceptions import KineticError


@contextmanager
def airflow_errors() -> Iterator[None]:
    """Re-raise a non-retryable ``KineticError`` so that Airflow fails the task without a retry.

    The new exception subclasses both the original class and ``AirflowFailException``.
    """
    try:
        yield
    except KineticError as error:
        if error.retryable:
            raise error from None
        from airflow.providers.common.compat.sdk import AirflowFailException

        original = type(error)
        bases = (original, AirflowFailException)
        members = {"__module__": original.__module__, "retryable": False}
        raise type(original.__name__, bases, members)(*error.args) from None
