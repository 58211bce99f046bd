"""The connection's ``prices``: what an hour of each accelerator costs."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from airflow_provider_kinetic.core.config import accelerators
from airflow_provider_kinetic.core.config.accelerators import Accelerator
from airflow_provider_kinetic.exceptions import ConfigurationError

_EXAMPLE = '{"gpu-l4": 0.7, "gpu-l4:spot": 0.3, "currency": "EUR"}'


@dataclass(frozen=True)
class Prices:
    """The price of an hour of each listed accelerator, with all of its chips."""

    per_hour: dict[Accelerator, float] = field(default_factory=dict)
    currency: str = "USD"
    # Why the field could not be read. Prices feed only an estimate, so a typo must stop no job.
    problem: str = ""

    @classmethod
    def parse(cls, given: object) -> Prices:
        try:
            return cls._parse(given)
        except (ValueError, ConfigurationError) as error:
            return cls(problem=f"The connection's prices cannot be used: {error}")

    @classmethod
    def _parse(cls, given: object) -> Prices:
        if not isinstance(given, dict):
            raise ValueError(f"write them like {_EXAMPLE}")
        listed = dict(given)
        currency = listed.pop("currency", cls.currency)
        if not (isinstance(currency, str) and 0 < len(currency) <= 8 and currency.isprintable()):
            raise ValueError("give a short name such as 'EUR' as the currency")
        per_hour = {}
        for name, price in listed.items():
            hardware = accelerators.parse(name)
            if type(price) not in (int, float) or not 0 <= price < math.inf:
                raise ValueError(
                    f"{name} has {repr(price)[:40]}; give a number from 0 up, without quotes"
                )
            if hardware in per_hour:
                raise ValueError(f"{hardware.name} has two; keep one")
            per_hour[hardware] = float(price)
        return cls(per_hour, currency)

    def per_unit_hour(self, name: str, *, is_spot: bool) -> float | None:
        """Return the price of one chip, or of one CPU host. None means that none is listed.

        Another size of the same model will do, and so will the on-demand price for spot nodes.
        """
        try:
            wanted = accelerators.parse(name)
        except ConfigurationError:  # A later release stored the name.
            return None
        usable = [
            listed
            for listed in self.per_hour
            if (listed.kind, listed.model) == (wanted.kind, wanted.model) and listed.spot <= is_spot
        ]
        if not usable:
            return None
        best = min(usable, key=lambda each: (each.spot != is_spot, each.name != wanted.name))
        return self.per_hour[best] / max(1, best.chips)
