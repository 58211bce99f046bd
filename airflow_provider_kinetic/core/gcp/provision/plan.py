"""Plans: lists of provisioning steps that are shown to the user and then applied."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from airflow_provider_kinetic.core.gcp.errors import ApiDisabled
from airflow_provider_kinetic.exceptions import KineticError
from airflow_provider_kinetic.runtime.contract.retry import (
    REQUEST_POLICY,
    LogFn,
    Unavailable,
    retry,
)

# The label on resources that `init` creates. `down` deletes only resources that have it.
MADE_BY_INIT = {"made-by": "airflow-kinetic-init"}
# The same marker as a description, for things that have no labels.
MADE_BY_INIT_TEXT = "Made by airflow kinetic init"
POLL_SECONDS = 2.0
# Seconds to wait for another operation. A large upgrade takes hours; a stuck one, far longer.
BUSY_TIMEOUT = 6 * 3600.0
_PROGRESS_SECONDS = 30.0


class Busy(Unavailable):
    """The cluster rejects changes until another operation has ended."""

    def __init__(self, operation: str) -> None:
        super().__init__(f"The cluster is busy with another change ({operation}).")
        self.operation = operation


@dataclass(frozen=True)
class Step:
    """One change in a plan, with its description for the user.

    A plan has only the steps that remain, so planning again after a failure resumes the work.
    """

    description: str
    apply: Callable[[LogFn], object]
    enables_apis: bool = False


def is_made_by_init(labels: Mapping[str, str]) -> bool:
    return MADE_BY_INIT.items() <= dict(labels).items()


def apply_steps(steps: Iterable[Step], log: LogFn) -> None:
    """Apply the steps in order, retrying each through outages."""
    steps = list(steps)
    # A newly enabled API takes a while to respond, so ApiDisabled is retried until this time.
    apis_ready_at = 0.0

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
    """Poll ``is_done`` until it is true, logging progress. ``timeout`` is in seconds."""
    began = reported = time.monotonic()
    while not retry(is_done, log, REQUEST_POLICY):
        if time.monotonic() - began > timeout:
            raise KineticError(f"It has not ended within {timeout:g} s; run this again later.")
        time.sleep(POLL_SECONDS)
        if time.monotonic() - reported > _PROGRESS_SECONDS:
            reported = time.monotonic()
            log(f"      Still at it after {reported - began:.0f} s")
