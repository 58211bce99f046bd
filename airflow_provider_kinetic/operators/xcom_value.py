"""Turns a job's stored value into what the task returns, which Airflow then puts in XCom."""

from __future__ import annotations

from datetime import date, datetime
from typing import TYPE_CHECKING, Any
from zoneinfo import ZoneInfo

import pendulum

from airflow_provider_kinetic.runtime.contract import values

try:
    from airflow.sdk.serde import deserialize, serialize
except ImportError:  # Airflow 3.1
    from airflow.serialization.serde import deserialize, serialize  # type: ignore[no-redef,import-not-found]

if TYPE_CHECKING:
    from airflow.sdk import BaseOperator


def of(stored: Any, operator: BaseOperator) -> Any:
    """Return the value with its own types where XCom keeps them, and as plain JSON elsewhere."""
    value = values.rebuild(stored, _adapt)
    if isinstance(value, set | frozenset) and list(operator.iter_mapped_dependants()):
        # Airflow maps only over what has an order. The job has sorted the members.
        return values.rebuild(stored["value"], _adapt)
    return value


def _adapt(value: Any, tag: values.Tag) -> Any:
    if isinstance(value, tuple | set | frozenset):
        return value
    try:
        if isinstance(value, date):
            value = _as_airflow_date(value, tag[values.TYPE_KEY])
        deserialize(serialize(value))
    except (TypeError, ValueError, OverflowError):  # As for datetime.min, which has no timestamp.
        return tag["value"]
    return value


def _as_airflow_date(value: date, type_name: str) -> date:
    if not isinstance(value, datetime):
        return pendulum.Date.fromordinal(value.toordinal()) if type_name == "Date" else value
    offset = value.utcoffset()
    if offset and not isinstance(value.tzinfo, ZoneInfo):
        # XCom stores the standard library's fixed offsets in a form that it cannot read.
        value = value.replace(tzinfo=pendulum.FixedTimezone(int(offset.total_seconds())))
    return pendulum.instance(value, tz=None) if type_name == "DateTime" else value
