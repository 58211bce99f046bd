"""Reading and writing dataclasses as versioned JSON."""

import dataclasses
import functools
import json
import re
import typing
from collections.abc import Callable
from dataclasses import dataclass
from types import UnionType
from typing import Annotated, Any, ClassVar, Self

from airflow_provider_kinetic import exceptions


class UnreadableDocument(exceptions.KineticError):
    """A stored document is damaged, or of a newer format."""


class NewerFormatVersion(UnreadableDocument, exceptions.ConfigurationError):
    """A stored document was written by a later release."""


@dataclass(frozen=True, kw_only=True)
class Document:
    """A dataclass that is stored as JSON with a format version.

    Its fields are read by their type hints. ``Annotated[T, function]`` reads one with a function.
    """

    VERSION: ClassVar[int] = 1

    def to_dict(self) -> dict[str, Any]:
        return {"version": self.VERSION, **dataclasses.asdict(self)}

    def to_json(self) -> bytes:
        return json.dumps(self.to_dict(), allow_nan=False).encode()

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Self:
        if (version := fields.get("version")) != cls.VERSION:
            raise NewerFormatVersion(
                f"A stored {cls.__name__} has format version {version!r} and this installation "
                f"reads version {cls.VERSION}; upgrade airflow-provider-kinetic on every "
                "worker and triggerer."
            )
        document: Self = _reader(cls)(fields)
        return document

    @classmethod
    def from_json(cls, data: bytes | str, uri: str = "") -> Self:
        try:
            return cls.from_dict(json.loads(data))
        except NewerFormatVersion as error:
            raise NewerFormatVersion(f"{uri}: {error}" if uri else str(error)) from None
        except (ValueError, TypeError, AttributeError, KeyError, OverflowError) as error:
            name = uri or f"A stored {cls.__name__}"
            raise UnreadableDocument(
                f"{name} is damaged ({error}); clear the task to start a new job."
            ) from None


def matching(pattern: str) -> Callable[[str], str]:
    """Return the reader of a text that must match a pattern, as a job can write to the store."""

    def read(value: str) -> str:
        if not re.fullmatch(pattern, value):
            raise ValueError(f"it has {value[:80]!r}")
        return value

    return read


def _reader(kind: Any) -> Callable[[Any], Any]:
    """Return the function that converts a JSON value to a type, and raises if it does not fit."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is Annotated:  # Its metadata is the function.
        return typing.cast(Callable[[Any], Any], arguments[1])
    if dataclasses.is_dataclass(kind):
        return _dataclass_reader(typing.cast(Any, kind))
    if origin is dict:
        read_key, read_value = map(_reader, arguments)
        return lambda value: {read_key(key): read_value(item) for key, item in value.items()}
    if origin is list or Ellipsis in arguments:
        read_item = _reader(arguments[0])
        return lambda value: origin(map(read_item, value))
    if origin is tuple:
        readers = [_reader(argument) for argument in arguments]
        return lambda value: tuple(read(item) for read, item in zip(readers, value, strict=True))
    if type(None) in arguments:
        read = _reader(arguments[0])
        return lambda value: None if value is None else read(value)
    if kind is Any or origin is UnionType:
        return lambda value: value
    return typing.cast(Callable[[Any], Any], kind)  # int, float, str, bool or an enum


@functools.cache
def _dataclass_reader(kind: Any) -> Callable[[Any], Any]:
    hints = typing.get_type_hints(kind, include_extras=True)
    readers = {field.name: _reader(hints[field.name]) for field in dataclasses.fields(kind)}

    def read(value: dict[str, Any]) -> Any:
        # Unknown fields are ignored, so adding an optional one needs no new version.
        return kind(**{name: readers[name](value[name]) for name in readers.keys() & value.keys()})

    return read
