"""Pickles and unpickles the result of a job that a script started, which may be any object.

Airflow tasks use JSON results only, and never load these pickles.
"""

from __future__ import annotations

import io
import pickle
from pathlib import PurePath
from typing import Any

from airflow_provider_kinetic.runtime.contract.scratch import Scratch
from airflow_provider_kinetic.runtime.user.results import to_json_value


def save(value: object, scratch: Scratch, output_uri: str) -> None:
    """Pickle the result to ``scratch.value``.

    If it cannot be pickled, no file is left, and the script gets the JSON result if there is one.
    """
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, item: object) -> bytes | None:
            """Replace a path inside ``output_dir()`` with its URI, as in a task's result."""
            is_scratch_path = type(item) is str and item.startswith(str(scratch.root))
            if is_scratch_path or isinstance(item, PurePath):
                stored = to_json_value(item, scratch, output_uri)
                return stored.encode() if stored.startswith(output_uri) else None
            return None

    try:
        with scratch.value.open("wb") as file:
            Pickler(file).dump(value)
    except Exception:
        scratch.value.unlink(missing_ok=True)


def load(data: bytes) -> Any:
    """Unpickle a result that ``save`` wrote. Output paths come back as URI strings."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, uri: bytes) -> str:
            return uri.decode()

    return Unpickler(io.BytesIO(data)).load()
