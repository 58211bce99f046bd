"""Access to Airflow's metadata database, for the commands that need it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from airflow.utils.session import create_session
from sqlalchemy.exc import SQLAlchemyError

from airflow_provider_kinetic.exceptions import ConfigurationError


@contextmanager
def database() -> Iterator[Any]:
    """Yield a SQLAlchemy session, and turn database errors into ``ConfigurationError``."""
    try:
        with create_session() as session:
            yield session
    except SQLAlchemyError as error:
        raise ConfigurationError(
            f"Airflow's database cannot be used ({type(error).__name__}); run this where the "
            "scheduler runs or, for a new Airflow, first run: airflow db migrate"
        ) from None
