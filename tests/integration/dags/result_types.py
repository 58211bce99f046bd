"""Typed results, from @task and from @task.kinetic, as the next task gets them."""

from collections import namedtuple
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from zoneinfo import ZoneInfo

from airflow.sdk import DAG, Asset, task

Point = namedtuple("Point", "x y")


def typed_values():
    return {
        "costs": [Decimal("9.5"), Decimal("10.25"), Decimal(3)],
        "day": date(2026, 1, 2),
        "naive": datetime(2026, 1, 2, 3, 4, 5, 6),
        "utc": datetime(2026, 1, 2, 3, 4, tzinfo=UTC),
        "repeated_hour": datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris")),
        "took": timedelta(days=1, microseconds=5),
        "point": Point(1, 2),
        "nested": ({1, 2}, [frozenset({(3, date(2026, 1, 2))})], {"empty": ()}),
        "keys": {1: 0, None: 0, False: 0, (1, "a"): 0, datetime(2026, 1, 2): 0},
        "like_a_tag": {"type": "tuple", "value": [1], "zone": "UTC"},
    }


def pairs():
    return (Decimal("0.1"), date(2026, 1, 2)), (Decimal("0.2"), date(2026, 1, 3))


@task
def show(value):
    return repr(value)


for mode, decorator in {"plain": task, "kinetic": task.kinetic}.items():
    with DAG(f"types_{mode}"):
        typed = decorator(multiple_outputs=True, outlets=[Asset(f"types_{mode}")])(typed_values)()
        show([typed, typed["costs"], typed["nested"]])
        show.override(task_id="show_each").expand(value=decorator(pairs)())

with DAG("types_that_xcom_refuses"):

    @task.kinetic
    def awkward():
        offset = timezone(timedelta(hours=5, minutes=30))
        at = datetime(2026, 1, 2, tzinfo=offset)
        return {at, time(3, 4), Decimal("NaN"), datetime.min}

    @task
    def as_text(value):
        return [type(value).__name__, str(value)]

    as_text.expand(value=awkward())
