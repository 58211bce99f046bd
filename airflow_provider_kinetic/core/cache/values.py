"""Digests of Python values that are the same in every process, which a pickle's bytes are not."""

from __future__ import annotations

import dis
import hashlib
import io
import os
import pickle
import re
import types
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath
from typing import Any

from airflow_provider_kinetic.core.cache.mentions import Mentions
from airflow_provider_kinetic.core.config.data import Data
from airflow_provider_kinetic.core.packaging.pickling.pickler import JobContext, JobPickler
from airflow_provider_kinetic.core.packaging.pickling.source_modules import SourceModule
from airflow_provider_kinetic.runtime.definitions.rebuilt_module import RebuiltModule
from airflow_provider_kinetic.runtime.definitions.source_file import DAG_FILE_PREFIX
from airflow_provider_kinetic.runtime.stores.local_files import digest_of

_NUMBERS = {type(None), bool, int, float}
# Airflow's name for a DAG file holds a hash of its path.
_PATH_HASH = re.compile(rf"{DAG_FILE_PREFIX}[0-9a-f]+")
# cloudpickle gives a class that it sends by value a random id of this form.
_CLASS_ID = re.compile(r"[0-9a-f]{32}")


class NoReliableKey(Exception):
    """Something that a call depends on cannot be compared with what it was. The text says what."""


class ValueHasher:
    """Digests values by what the job's pickler would send of them.

    :param describe_data: Returns the version of an input.
    """

    def __init__(self, context: JobContext, describe_data: Callable[[Data], str]) -> None:
        # The names and strings in all that has been digested.
        self.mentions = Mentions()
        self._pickler = JobPickler(io.BytesIO(), context)
        self._bundle = str(context.modules.sources.root)
        self._describe_data = describe_data
        # By id, where each object was first met. It is kept, so that its id is not used again.
        self._seen: dict[int, tuple[str, object]] = {}
        self._part, self._count = "", 0

    def digest(self, part: str, value: object) -> str:
        """Return a value's digest. An object that an earlier part holds too counts as shared."""
        self._part, self._count = part, 0
        try:
            return self._digest(value).hex()
        except RecursionError:
            raise NoReliableKey(f"{part} is nested too deeply to be compared") from None
        finally:
            self._pickler.dump(None)  # This undoes what reducing has registered with cloudpickle.

    def _digest(self, value: object) -> bytes:
        hasher = hashlib.sha256()
        for piece in self._pieces(value):
            data = piece.encode(errors="surrogatepass") if isinstance(piece, str) else piece
            hasher.update(len(data).to_bytes(8))
            hasher.update(data)
        return hasher.digest()

    def _pieces(self, value: Any) -> Iterator[str | bytes | memoryview]:
        kind = type(value)
        yield kind.__qualname__
        if kind in _NUMBERS:
            yield pickle.dumps(value, 5)
        elif kind is str or isinstance(value, PurePath):
            self.mentions.add_text(str(value))
            yield _PATH_HASH.sub("", str(value).replace(self._bundle, "<bundle>"))
            if self._is_data_file_in_bundle(str(value)):
                yield digest_of(Path(value))
        elif kind in (bytes, bytearray):
            yield memoryview(value)
        elif kind is pickle.PickleBuffer:
            yield value.raw()
        elif kind is Data:
            yield self._describe_data(value)
        elif kind is SourceModule:
            yield value.job_name
        elif kind is types.CodeType:
            yield self._digest(self._instructions(value))
        elif kind is tuple:
            yield from self._items(value)
        elif id(value) in self._seen:
            yield self._seen[id(value)][0]
        else:
            self._count += 1
            self._seen[id(value)] = f"{self._part} {self._count}", value
            yield from self._contents(value)

    def _is_data_file_in_bundle(self, text: str) -> bool:
        """Return whether a text is a path at which a local job can read a file that is not sent."""
        is_in_bundle = text.startswith(self._bundle + os.sep)
        # Path.is_file() raises for a text that is too long to be a name.
        return is_in_bundle and not text.endswith(".py") and os.path.isfile(text)  # noqa: PTH113

    def _contents(self, value: Any) -> Iterator[str | bytes]:
        kind = type(value)
        if kind is list:
            yield from self._items(value)
        elif kind is dict:
            yield from self._items([each for item in value.items() for each in item])
        elif kind in (set, frozenset):
            yield from sorted(map(self._digest_alone, value))
        else:
            yield self._digest(self._reduce(value))

    def _items(self, items: list[Any] | tuple[Any, ...]) -> Iterator[bytes]:
        if len(items) > 100 and set(map(type, items)) <= _NUMBERS:
            yield pickle.dumps(list(items), 5)
        else:
            yield from map(self._digest, items)

    def _digest_alone(self, member: object) -> bytes:
        """Return the digest of a set's member, whichever members came before it."""
        known, count = len(self._seen), self._count
        digest = self._digest(member)
        while len(self._seen) > known:
            self._seen.popitem()
        self._count = count
        return digest

    def _reduce(self, value: Any) -> object:
        """Return what pickle would save of an object, without what differs between processes."""
        reduced = self._pickler.reducer_override(value)
        is_definition = isinstance(value, type | types.FunctionType)
        if reduced is NotImplemented:
            if is_definition:
                return value.__module__, value.__qualname__
            reducer = self._pickler.dispatch_table.get(type(value))
            reduced = reducer(value) if reducer else value.__reduce_ex__(5)
        if isinstance(reduced, str):
            return getattr(value, "__module__", None), reduced
        make, arguments, *optional = reduced
        state, items, pairs = (*optional, None, None, None)[:3]
        if make is RebuiltModule.product:  # A statement's index changes with unrelated code.
            module, index, path = arguments
            arguments = module, sorted(module.source.statements[index].names), path
        elif isinstance(value, type):
            arguments = tuple(a for a in arguments if not _CLASS_ID.fullmatch(_text(a)))
            if isinstance(state, tuple):
                state = _without(state[0], "__firstlineno__"), state[1]
        elif is_definition and isinstance(state, tuple):
            state = state[0], _without(state[1], "_cloudpickle_submodules")
        return make, arguments, state, list(items or ()), list(pairs or ())

    def _instructions(self, code: types.CodeType) -> tuple[object, ...]:
        """Return what code does, without its file and its line numbers."""
        self.mentions.names.update(code.co_names)
        steps: list[object] = []
        for each in dis.get_instructions(code):
            if (each.opname, each.argval) == ("STORE_NAME", "__firstlineno__"):
                steps.pop()  # From Python 3.13, a class stores its line number.
            elif each.opcode in dis.hasconst:
                steps.append((each.opname, code.co_consts[each.arg or 0]))
            else:
                steps.append(f"{each.opname} {each.argval!r}")
        signature = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
        variables = " ".join((code.co_name, *code.co_varnames, *code.co_freevars))
        return signature, variables.encode(), code.co_exceptiontable, *map(_unmentioned, steps)


def _unmentioned(step: object) -> object:
    """Return an instruction's name as bytes, so that only the code's own strings are mentions."""
    if isinstance(step, tuple):
        return step[0].encode(), step[1]
    return str(step).encode(errors="surrogatepass")


def _text(value: object) -> str:
    return value if isinstance(value, str) else ""


def _without(mapping: dict[str, Any], key: str) -> dict[str, Any]:
    return {name: value for name, value in mapping.items() if name != key}
