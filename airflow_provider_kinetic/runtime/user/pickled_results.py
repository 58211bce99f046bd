"""A script's result, which may be any object. Airflow never reads one."""

from __future__ import annotations

import io
import pickle
from pathlib import PurePath
from typing import Any

from airflow_provider_kinetic.runtime.contract.scratch import Scratch
from airflow_provider_kinetic.runtime.user.results import to_json_value


def save(value: object, scratch: Scratch, output_uri: str) -> None:
    """Leave no file for what cannot be pickled; its JSON form may still serve."""
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, item: object) -> bytes | None:
            """A path among the outputs becomes its URI, as in a task."""
            if isinstance(item, PurePath) or (
                type(item) is str and item.startswith(str(scratch.root))
            ):
                stored = to_json_value(item, scratch, output_uri)
                return stored.encode() if stored.startswith(output_uri) else None
            return None

    try:
        with scratch.value.open("wb") as file:
            Pickler(file).dump(value)
    except Exception:
        scratch.value.unlink(missing_ok=True)


def load(data: bytes) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, uri: bytes) -> str:
            return uri.decode()

    return Unpickler(io.BytesIO(data)).load()
