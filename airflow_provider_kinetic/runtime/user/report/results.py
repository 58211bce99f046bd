"""Converts the function's return value to JSON, so that Airflow never has to unpickle it."""

from __future__ import annotations

import dataclasses
import datetime
import enum
import json
import math
import os
import sys
from collections.abc import Mapping, Set
from decimal import Decimal
from typing import Any, Protocol
from uuid import UUID

from airflow_provider_kinetic.exceptions import PackagingError
from airflow_provider_kinetic.runtime.contract import values
from airflow_provider_kinetic.runtime.contract.curves import to_json_number

MAX_RESULT_BYTES = 1024 * 1024
_MAX_DEPTH = 100
# The classes of single values that XCom keeps, by package and name. It refuses their subclasses.
_TAGGED_CLASSES = {
    "datetime": ("date", "datetime", "timedelta"),
    "decimal": ("Decimal",),
    "pendulum": ("Date", "DateTime"),
    "uuid": ("UUID",),
}
_REMEDY = "save it under kinetic.output_dir() and return its path"


class Paths(Protocol):
    """Says what stands for a path in a result."""

    def from_path(self, given: os.PathLike[str]) -> str: ...

    def from_text(self, text: str) -> str: ...


def to_json_value(value: object, paths: Paths) -> Any:
    """Return the value as tagged JSON, with the paths of the job's files replaced by URIs.

    :raises PackagingError: If the value cannot be converted, or is too large for XCom.
    """
    converted = _Converter(paths).convert(value, "result", 0)
    text = json.dumps(values.plain(converted), ensure_ascii=False, separators=(",", ":"))
    if len(text.encode()) > MAX_RESULT_BYTES:
        raise _too_large("The result")
    return converted


def _too_large(what: str) -> PackagingError:
    return PackagingError(f"{what} is past the limit of 1 MiB of JSON for XCom; {_REMEDY}.")


def _is_labelled_series(value: Any) -> bool:
    """Return whether the value is a pandas Series whose index is not the default 0, 1, 2..."""
    pandas = sys.modules.get("pandas")
    if pandas is None or not isinstance(value, pandas.Series):
        return False
    index = value.index
    return not (isinstance(index, pandas.RangeIndex) and (index.start, index.step) == (0, 1))


def _is_pandas_null(value: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and (value is pandas.NA or value is pandas.NaT)


def _with_type(value: Any, converted: Any) -> Any:
    """Return what a value was converted to, in a tag if XCom keeps the value's type."""
    name, package = type(value).__name__, type(value).__module__.partition(".")[0]
    if isinstance(value, set | frozenset):
        name = "set" if isinstance(value, set) else "frozenset"
    elif name not in _TAGGED_CLASSES.get(package, ()):
        return converted
    tagged = values.tag(name, converted, _zone_name(getattr(value, "tzinfo", None)))
    try:
        values.rebuild(tagged)
    except ValueError:  # As for Decimal("NaN"), or a set of dataclasses, which are now dicts.
        return converted
    return tagged


def _zone_name(zone: datetime.tzinfo | None) -> str | None:
    """Return the name of a time zone of zoneinfo, pendulum or pytz."""
    return getattr(zone, "key", None) or getattr(zone, "zone", None)


def _key_text(key: Any, *, is_in_dict: bool) -> str:
    """Return a converted key as text. XCom applies ``str`` to the keys of a dict."""
    if is_in_dict:
        return str(values.rebuild(key))
    plain = values.plain(key)
    return plain if isinstance(plain, str) else json.dumps(plain)


@dataclasses.dataclass
class _Converter:
    """Converts one result recursively.

    The methods' ``where`` names the current part for error messages, as in ``result['loss'][0]``.
    """

    paths: Paths
    # A lower bound on the JSON's size so far, to reject a huge result before it is fully built.
    min_bytes: int = 0

    def convert(self, value: Any, where: str, depth: int) -> Any:
        self.min_bytes += 1 + (len(value) if isinstance(value, str) else 0)
        if self.min_bytes > 2 * MAX_RESULT_BYTES:
            raise _too_large("The result")
        if depth > _MAX_DEPTH:
            raise PackagingError(
                f"The result contains itself or is nested over {_MAX_DEPTH} deep; {_REMEDY}."
            )
        if isinstance(value, enum.Enum):
            return self.convert(value.value, where, depth + 1)
        if _is_pandas_null(value):
            return None
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, int):
            return self._integer(value, where)
        if isinstance(value, float):
            return to_json_number(float(value))
        if isinstance(value, str):
            return self.paths.from_text(self._text(str(value), where))
        if isinstance(value, os.PathLike):
            self._text(os.fsdecode(value), where)
            return self.paths.from_path(value)
        if isinstance(value, Mapping) or _is_labelled_series(value):
            return self._mapping(value, where, depth)
        if isinstance(value, list | tuple | range):
            items = [self.convert(each, f"{where}[{i}]", depth + 1) for i, each in enumerate(value)]
            return values.tag("tuple", items) if isinstance(value, tuple) else items
        converted = self.convert(self._simplify(value, where), where, depth + 1)
        if getattr(getattr(value, "dtype", None), "kind", None) in ("M", "m"):
            return values.plain(converted)  # NumPy's times, whose type here depends on their unit.
        return _with_type(value, converted)

    def _simplify(self, value: Any, where: str) -> object:
        """Convert a non-JSON type to a simpler value, which may need further conversion."""
        if isinstance(value, datetime.date | datetime.time):
            return value.isoformat()
        if isinstance(value, datetime.timedelta):
            return value.total_seconds()
        if isinstance(value, Decimal | UUID):
            return str(value)
        if isinstance(value, Set):
            try:
                return sorted(value)
            except TypeError:
                return sorted(value, key=repr)
        if not isinstance(value, type):
            if dataclasses.is_dataclass(value):
                return {f.name: getattr(value, f.name) for f in dataclasses.fields(value)}
            if hasattr(value, "model_dump"):  # pydantic
                return value.model_dump()
            if hasattr(value, "shape") and (hasattr(value, "tolist") or hasattr(value, "numpy")):
                return self._array(value, where)
        kind = type(value).__qualname__
        raise PackagingError(f"{where} is of type {kind}, which JSON cannot hold; {_REMEDY}.")

    def _array(self, array: Any, where: str) -> object:
        if math.prod(array.shape) > MAX_RESULT_BYTES // 2:
            raise _too_large(f"{where}, an array of shape {tuple(array.shape)},")
        if getattr(getattr(array, "dtype", None), "kind", None) == "M":
            array = array.astype("datetime64[us]")  # A finer unit would become a bare integer.
        plain = (array if hasattr(array, "tolist") else array.numpy()).tolist()
        if type(plain) is type(array):
            return float(plain)  # NumPy's long double has no Python equivalent.
        return plain

    def _integer(self, value: int, where: str) -> int:
        if int(value) not in values.INTEGERS:
            raise PackagingError(f"{where} is too large an integer for XCom; return it as text.")
        return int(value)

    def _text(self, text: str, where: str) -> str:
        """Return the text, or raise if XCom cannot store it."""
        try:
            text.encode()
        except UnicodeEncodeError:
            raise PackagingError(f"{where} is not valid Unicode text; {_REMEDY}.") from None
        if "\0" in text:
            raise PackagingError(
                f"{where} holds a NUL character, which XCom on PostgreSQL refuses; remove it, or "
                f"{_REMEDY}."
            )
        return text

    def _mapping(self, mapping: Mapping[Any, Any], where: str, depth: int) -> dict[str, Any]:
        converted: dict[str, Any] = {}
        for key, item in mapping.items():
            converted_key = self.convert(key, f"A key of {where}", depth + 1)
            name = _key_text(converted_key, is_in_dict=isinstance(mapping, dict))
            if name in converted or name in values.RESERVED_KEYS:
                problem = "twice once keys are text" if name in converted else "that XCom reserves"
                raise PackagingError(f"{where} has the key {name!r} {problem}; rename it.")
            converted[name] = self.convert(item, f"{where}[{key!r}]", depth + 1)
        return converted
