"""Pickles and unpickles the result of a job that a script started, which may be any object.

Airflow tasks use JSON results only, and never load these pickles.
"""

from __future__ import annotations

import io
import marshal
import pickle
import sys
import types
import weakref
from importlib.util import MAGIC_NUMBER
from pathlib import PurePath
from typing import Any

from airflow_provider_kinetic.runtime.contract.scratch import Scratch
from airflow_provider_kinetic.runtime.definitions import generators, portable_classes
from airflow_provider_kinetic.runtime.definitions.rebuilt_module import PACKAGE, REBUILT
from airflow_provider_kinetic.runtime.user.report.returned_paths import ReturnedPaths

# In a script: its classes that went to a job by value. One that comes back must not change them.
classes_sent_by_value: weakref.WeakSet[type] = weakref.WeakSet()


def save(value: object, scratch: Scratch, paths: ReturnedPaths) -> None:
    """Pickle the result to ``scratch.value``.

    If it cannot be pickled, no file is left, and the script gets the JSON result if there is one.
    """
    import cloudpickle

    class ByValue(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, item: object) -> bytes | None:
            """Replace the path of a job's file with its URI, as in a task's result."""
            if isinstance(item, PurePath):
                text = paths.from_path(item)
                return text.encode() if text.startswith(paths.output_uri) else None
            if type(item) is not str or (text := paths.from_text(item)) == item:
                return None
            is_replaced = text.startswith(paths.output_uri) or paths.original_of(PurePath(item))
            return text.encode() if is_replaced else None

        def reducer_override(self, item: object) -> Any:
            if isinstance(item, PurePath) and (original := paths.original_of(item)):
                return type(item), (str(original),)
            if type(item) is types.CodeType:
                return load_code, (MAGIC_NUMBER, marshal.dumps(item))
            portable = portable_classes.reduce(item) if isinstance(item, type) else None
            return portable or super().reducer_override(item)

    class ByName(ByValue):
        def reducer_override(self, item: Any) -> Any:
            if not isinstance(item, type | types.FunctionType) or item.__module__ not in REBUILT:
                return super().reducer_override(item)
            module, name = item.__module__, item.__qualname__
            if _find(module, name) is not item:
                return super().reducer_override(item)
            copy = io.BytesIO()
            try:
                ByValue(copy).dump(item)
            except Exception:
                copy.truncate(0)
            return load_definition, (module, name, copy.getvalue())

    for module in REBUILT.values():
        cloudpickle.register_pickle_by_value(module.module)
    try:
        with scratch.value.open("wb") as file:
            ByName(file).dump(value)
            loaded = filter(sys.modules.__contains__, generators.SHARED)
            pickle.dump({name: generators.get_state(name) for name in loaded}, file)
    except Exception:
        scratch.value.unlink(missing_ok=True)


def load(data: bytes, *, takes_generators: bool = False) -> Any:
    """Unpickle a result that ``save`` wrote. Output paths come back as URI strings.

    :param takes_generators: Whether this process's seeded generators go on from the job's, as after
        a plain call. Otherwise the next job would draw the same numbers.
    """

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, uri: bytes) -> str:
            return uri.decode()

        def find_class(self, module: str, name: str) -> Any:
            found = super().find_class(module, name)
            if module.startswith("cloudpickle") and name == "_class_setstate":
                return lambda cls, state: cls if cls in classes_sent_by_value else found(cls, state)
            return found

    value = Unpickler(file := io.BytesIO(data)).load()
    if takes_generators and (rest := file.read()):
        for name, state in pickle.loads(rest).items():
            generators.set_state(name, state)
    return value


def load_definition(module: str, name: str, copy: bytes) -> object:
    """Return the script's own class or function. Another script that attaches gets a copy."""
    found = _find(module.removeprefix(f"{PACKAGE}."), name)
    if found is None and not copy:
        raise ImportError(f"{name} of the script that started the job is not defined here")
    return load(copy) if found is None else found


def load_code(magic_number: bytes, code: bytes) -> object:
    """Load bytecode, unless it is another Python's, which could crash this one."""
    if magic_number != MAGIC_NUMBER:
        raise pickle.UnpicklingError("it holds a function that another Python has compiled")
    return marshal.loads(code)


def _find(module: str, qualified_name: str) -> object:
    found: object = sys.modules.get(module)
    for name in qualified_name.split("."):
        found = getattr(found, name, None)
    return found
