"""Changes that are shown before they are made."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from airflow_provider_kinetic.exceptions import KineticError
from airflow_provider_kinetic.runtime.contract.retry import (
    REQUEST_POLICY,
    AccessDenied,
    LogFn,
    Unavailable,
    retry,
)

# What init makes carries this, and down removes nothing without it.
MADE_BY_INIT = {"made-by": "airflow-kinetic-init"}
MADE_BY_INIT_TEXT = "Made by airflow kinetic init"
POLL_SECONDS = 2.0
# An upgrade of a large cluster takes hours, and a stuck operation much longer.
BUSY_TIMEOUT = 6 * 3600.0
_PROGRESS_SECONDS = 30.0


class ApiDisabled(AccessDenied):
    """An API is not enabled in the project, or was enabled only minutes ago."""


class Busy(Unavailable):
    """A cluster takes no change until another has ended."""

    def __init__(self, operation: str) -> None:
        super().__init__(f"The cluster is busy with another change ({operation}).")
        self.operation = operation


@dataclass(frozen=True)
class Step:
    """A plan holds only what is still to do, so one made after a failure goes on from there."""

    description: str
    apply: Callable[[LogFn], object]
    enables_apis: bool = False


def is_made_by_init(labels: Mapping[str, str]) -> bool:
    return MADE_BY_INIT.items() <= dict(labels).items()


def carry_out(steps: Iterable[Step], log: LogFn) -> None:
    steps, apis_ready_at = list(steps), 0.0

    def apply(step: Step) -> None:
        try:
            step.apply(log)
        except ApiDisabled:
            if time.monotonic() > apis_ready_at:
                raise
            raise Unavailable("An API that was just enabled does not answer yet.") from None

    for number, step in enumerate(steps, 1):
        log(f"[{number}/{len(steps)}] {step.description}")
        retry(functools.partial(apply, step), log, REQUEST_POLICY)
        if step.enables_apis:
            apis_ready_at = time.monotonic() + REQUEST_POLICY.outage_timeout


def wait_until(is_done: Callable[[], object], log: LogFn, timeout: float = math.inf) -> None:
    began = reported = time.monotonic()
    while not retry(is_done, log, REQUEST_POLICY):
        if time.monotonic() - began > timeout:
            raise KineticError(f"It has not ended within {timeout:g} s; run this again later.")
        time.sleep(POLL_SECONDS)
        if time.monotonic() - reported > _PROGRESS_SECONDS:
            reported = time.monotonic()
            log(f"      Still at it after {reported - began:.0f} s")
