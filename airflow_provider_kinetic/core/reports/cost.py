"""What attempts cost at the connection's prices, and the totals of a period."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from airflow_provider_kinetic.core.config.prices import Prices
from airflow_provider_kinetic.core.reports import account
from airflow_provider_kinetic.core.reports.period import PeriodReader
from airflow_provider_kinetic.core.reports.report import Attempt
from airflow_provider_kinetic.runtime.contract.protocol import JobRecord
from airflow_provider_kinetic.runtime.contract.retry import LogFn
from airflow_provider_kinetic.runtime.contract.store import Store


class Estimate(NamedTuple):
    """An amount of money. It is too low if some of the hardware has no price."""

    amount: float
    currency: str
    unpriced: list[str]

    def __str__(self) -> str:
        amount = f"{self.amount:,.2f}" if not 0 < self.amount < 0.005 else "under 0.01"
        without = f" (without {', '.join(self.unpriced)})" if self.unpriced else ""
        return f"{amount} {self.currency}{without}"


class Spender(NamedTuple):
    """What the totals are kept by. A script's job has the script and the function."""

    dag: str
    task: str
    accelerator: str


@dataclass
class Total:
    """One spender's use of a cluster. ``cost`` is None if its hardware has no price."""

    job_ids: set[str] = field(default_factory=set)
    hours: float = 0.0
    chip_hours: float = 0.0
    cost: float | None = None
    parts: account.Account = field(default_factory=dict)

    def add(
        self,
        attempt: Attempt,
        parts: account.Account,
        prices: Prices,
        since: float,
        until: float = math.inf,
    ) -> None:
        """Add the share of an attempt, and of each of its parts, that is between two times."""
        record = attempt.record
        seconds = min(attempt.held_until, until) - max(attempt.held_from, since)
        if seconds <= 0 or not attempt.held_hours:
            return
        share = seconds / (attempt.held_until - attempt.held_from)
        hours = share * attempt.held_hours
        self.job_ids.add(record.job_id)
        self.hours += hours
        self.chip_hours += hours * record.chips
        self.parts = account.total([self.parts, {part: parts[part] * share for part in parts}])
        if (price := _price_per_hour(record, prices)) is not None:
            self.cost = (self.cost or 0) + hours * price


def estimate(attempts: Iterable[Attempt], prices: Prices) -> Estimate | None:
    """Return what the attempts cost, or None if none of them held hardware with a price."""
    amounts, unpriced = [], set()
    for attempt in attempts:
        if attempt.held_hours:
            if (price := _price_per_hour(attempt.record, prices)) is None:
                unpriced.add(attempt.record.accelerator)
            else:
                amounts.append(price * attempt.held_hours)
    return Estimate(sum(amounts), prices.currency, sorted(unpriced)) if amounts else None


async def totals(store: Store, prices: Prices, since: float, warn: LogFn) -> dict[Spender, Total]:
    """Return what the store's jobs have used since a time, in seconds since the epoch."""
    by_spender: dict[Spender, Total] = defaultdict(Total)
    for attempts in await PeriodReader(store, warn).read(since):
        for attempt, parts in zip(attempts, account.of_each(attempts), strict=True):
            by_spender[spender(attempt.record)].add(attempt, parts, prices, since)
    return {each: total for each, total in by_spender.items() if total.hours}


def _price_per_hour(record: JobRecord, prices: Prices) -> float | None:
    price = prices.per_unit_hour(record.accelerator, is_spot=record.is_spot)
    return None if price is None else price * (record.chips or record.hosts)


def spender(record: JobRecord) -> Spender:
    owner = record.owner
    return Spender(
        owner.get("dag_id") or owner.get("script", ""),
        owner.get("task_id") or owner.get("function", ""),
        f"{record.accelerator}:spot" if record.is_spot else record.accelerator,
    )
