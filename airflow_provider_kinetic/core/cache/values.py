"""Digests of Python values that are the same in every process, which a pickle's bytes are not."""

from __future__ import annotations

import dis
import hashlib
import io
import os
import pickle
import re
import types
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

from airflow_provider_kinetic.core.cache.inputs import Inputs, NoReliableKey
from airflow_provider_kinetic.core.config.data import Data
from airflow_provider_kinetic.core.payload.build import Payload
from airflow_provider_kinetic.core.payload.call.pickler import JobPickler
from airflow_provider_kinetic.core.payload.call.source_modules import SourceModule
from airflow_provider_kinetic.runtime.definitions.rebuilt_module import RebuiltModule
from airflow_provider_kinetic.runtime.definitions.source_file import DAG_FILE_PREFIX
from airflow_provider_kinetic.runtime.user.shards import Shards

_NUMBERS = {type(None), bool, int, float}
# Airflow's name for a DAG file holds a hash of its path.
_PATH_HASH = re.compile(rf"{DAG_FILE_PREFIX}[0-9a-f]+")
# cloudpickle gives a class that it sends by value a random id of this form.
_CLASS_ID = re.compile(r"[0-9a-f]{32}")


class ValueHasher:
    """Digests values by what the job's pickler would send of them."""

    def __init__(self, payload: Payload, inputs: Inputs) -> None:
        self._pickler = JobPickler(io.BytesIO(), payload.packed.context)
        self._bundle = str(payload.sources.root)
        self._inputs = inputs
        self._secrets = [each.encode() for each in payload.stored_call.variables.values()]
        # It makes the digest of a secret differ from that in another store.
        self._salt = payload.request.conn.site.store
        # By id, where each object was first met. It is kept, so that its id is not used again.
        self._seen: dict[int, tuple[str, object]] = {}
        self._part, self._count = "", 0
        self._is_argument = self._is_private = self._is_item = False

    def digest(
        self, part: str, value: object, *, is_argument: bool = False, is_private: bool = False
    ) -> str:
        """Return a value's digest. An object that an earlier part holds too counts as shared.

        :param is_argument: Whether what a path or a bucket's URI in the value names counts too.
        :param is_private: Whether the store does not get the value, which may be a short secret.
            Each guess at it from its digest then costs as much as one at a stored password.
        """
        self._part, self._count = part, 0
        self._is_argument, self._is_private = is_argument, is_private
        try:
            found = self._digest(value)
        except RecursionError:
            raise NoReliableKey(f"{part} is nested too deeply to be compared") from None
        finally:
            self._pickler.dump(None)  # This undoes what reducing has registered with cloudpickle.
        if self._is_private:
            found = hashlib.scrypt(found, salt=f"{self._salt} {part}".encode(), n=2**14, r=8, p=1)
        return found[:32].hex()

    def of_items(self, items: list[Any], *, is_argument: bool = False) -> Iterator[str | None]:
        """Yield the digest of each item of ``Shards`` by itself, or None if it has no sure one."""
        for item in items:
            self._seen.clear()
            self._is_item = True
            try:
                yield self.digest("an item", item, is_argument=is_argument)
            except NoReliableKey:
                yield None

    def _digest(self, value: object) -> bytes:
        hasher = hashlib.sha256()
        for piece in self._pieces(value):
            data = piece.encode(errors="surrogatepass") if isinstance(piece, str) else piece
            if not isinstance(data, memoryview) and any(each in data for each in self._secrets):
                self._is_private = True
            hasher.update(len(data).to_bytes(8))
            hasher.update(data)
        return hasher.digest()

    def _pieces(self, value: Any) -> Iterator[str | bytes | memoryview]:
        kind = type(value)
        yield kind.__qualname__
        if kind in _NUMBERS:
            yield pickle.dumps(value, 5)
        elif kind is str or isinstance(value, PurePath):
            yield from self._text_and_input(str(value))
        elif kind in (bytes, bytearray):
            yield value
        elif kind is pickle.PickleBuffer:
            yield value.raw()
        elif kind is Data:
            yield self._inputs.of_data(value)
        elif kind is Shards:
            pass  # They are a part of their own.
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

    def _text_and_input(self, text: str) -> Iterator[str]:
        yield _PATH_HASH.sub("", text.replace(self._bundle, "<bundle>"))
        # By such a path, a local job can read a file of the bundle that is not sent.
        is_in_bundle = text.startswith(self._bundle + os.sep) and not text.endswith(".py")
        is_input = self._is_argument or (is_in_bundle and os.path.isfile(text))  # noqa: PTH113
        if is_input and (version := self._inputs.of_text(text)):
            # The file may hold a password, unless it is one of so many.
            self._is_private |= not self._is_item
            yield version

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
            arguments = tuple(
                a for a in arguments if not (type(a) is str and _CLASS_ID.fullmatch(a))
            )
            if isinstance(state, tuple):
                state = _without(state[0], "__firstlineno__"), state[1]
        elif is_definition and isinstance(state, tuple):
            state = state[0], _without(state[1], "_cloudpickle_submodules")
        return make, arguments, state, list(items or ()), list(pairs or ())

    def _instructions(self, code: types.CodeType) -> tuple[object, ...]:
        """Return what code does, without its file and its line numbers."""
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
        return signature, variables, code.co_exceptiontable, *steps


def _without(mapping: dict[str, Any], key: str) -> dict[str, Any]:
    return {name: value for name, value in mapping.items() if name != key}
