"""A job's return value as JSON, with tags for the few other types that XCom keeps.

A tag is a dict such as ``{"__type": "Decimal", "value": "9.5"}``, whose ``value`` is the plain JSON
form. No result has ever been allowed the key ``__type``, so a user's dict is never taken for one.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from decimal import Decimal
from typing import Any, ClassVar, Self
from uuid import UUID
from zoneinfo import ZoneInfo

from airflow_provider_kinetic.runtime.contract.documents import Document

TYPE_KEY = "__type"
# Airflow's XCom deserializer treats a dict with one of these keys as a serialized object.
RESERVED_KEYS = frozenset({"__classname__", "__id__", TYPE_KEY})
# The integers that XCom can carry.
INTEGERS = range(-(2**63), 2**64)

Tag = dict[str, Any]


def _decimal(text: str) -> Decimal:
    """Read a ``Decimal`` that XCom can carry, which it does as an integer or a finite float."""
    number = Decimal(text)
    if not math.isfinite(number):
        raise ValueError("it is not finite")
    if int(number.as_tuple().exponent) >= 0 and int(number) not in INTEGERS:
        raise ValueError("it is too large")
    return number


# All that a result can make its reader build: the type of each tag's value, and its constructor.
_TYPES: dict[str, tuple[type, Callable[[Any], Any]]] = {
    "tuple": (list, tuple),
    "set": (list, set),
    "frozenset": (list, frozenset),
    "Decimal": (str, _decimal),
    "UUID": (str, UUID),
    "timedelta": (float, lambda seconds: timedelta(seconds=seconds)),
    "date": (str, date.fromisoformat),
    "datetime": (str, datetime.fromisoformat),
    # pendulum's classes. Where Airflow is not the reader, they become the standard ones.
    "Date": (str, date.fromisoformat),
    "DateTime": (str, datetime.fromisoformat),
}


def tag(name: str, value: Any, zone: str | None = None) -> Tag:
    """Return the tag of a type. ``zone`` is the name of a datetime's time zone."""
    return {TYPE_KEY: name, "value": value} | ({"zone": zone} if zone else {})


def plain(value: Any) -> Any:
    """Return a value without its tags, for a reader that wants ordinary JSON."""
    if isinstance(value, list):
        return [plain(item) for item in value]
    if not isinstance(value, dict):
        return value
    if TYPE_KEY in value:
        return plain(value["value"])
    return {key: plain(item) for key, item in value.items()}


def rebuild(value: Any, adapt: Callable[[Any, Tag], Any] = lambda built, _: built) -> Any:
    """Return a value with each tag replaced by the object that it stands for.

    :param adapt: Gets each such object with its tag, and returns what to use in its place.
    :raises ValueError: If a tag is forged or damaged.
    """
    if isinstance(value, list):
        return [rebuild(item, adapt) for item in value]
    if not isinstance(value, dict):
        return value
    if RESERVED_KEYS.isdisjoint(value):
        return {key: rebuild(item, adapt) for key, item in value.items()}
    name = value.get(TYPE_KEY)
    if not isinstance(name, str) or name not in _TYPES:
        raise ValueError(f"the value has a type that no job may return: {value!r:.100}")
    json_type, construct = _TYPES[name]
    contents = rebuild(value.get("value"), adapt)
    invalid = f"the value has an invalid {name}"
    if not isinstance(contents, json_type) or value.keys() - {TYPE_KEY, "value", "zone"}:
        raise ValueError(f"{invalid}: {value!r:.100}")
    try:
        built = construct(contents)
    except (ValueError, TypeError, ArithmeticError):
        raise ValueError(f"{invalid}: {value!r:.100}") from None
    if isinstance(built, datetime) and built.tzinfo and "zone" in value:
        # If this machine does not know the zone, the offset still gives the right instant.
        with suppress(LookupError, ValueError, TypeError, OSError, OverflowError):
            built = built.astimezone(ZoneInfo(value["zone"]))
    return adapt(built, value)


@dataclass(frozen=True, kw_only=True)
class ValueDocument(Document):
    """A document with a job's return value, whose tags are checked when it is read.

    It has version 2 only if the value has a tag, which a reader of version 1 would take for a dict.
    """

    VERSION: ClassVar[int] = 2

    value: Any = None

    def to_dict(self) -> dict[str, Any]:
        has_tags = plain(self.value) != self.value
        return super().to_dict() | {"version": self.VERSION if has_tags else 1}

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Self:
        if fields.get("version") == 1:
            fields = fields | {"version": cls.VERSION}
        document = super().from_dict(fields)
        try:
            rebuild(document.value)
        except RecursionError:
            raise ValueError("the value is nested too deeply") from None
        return document
