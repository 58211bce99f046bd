"""Riding out a service that is down for a while."""

from __future__ import annotations

import math
import random
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from airflow_provider_kinetic.exceptions import ConfigurationError, KineticError

T = TypeVar("T")
# Tells the user something, as a line of a log or a terminal.
LogFn = Callable[[str], None]

MAX_BACKOFF = 10.0
# Under a running job, a refusal is more likely a key or a role that is being replaced than final.
REFUSAL_PATIENCE = 600.0
# What comes back from an outage may refuse everyone until it has loaded its roles.
WARM_UP_SECONDS = 60.0

_retry_deadline = math.inf


class Unavailable(KineticError):
    """The store or the cluster cannot be reached now, and may be soon."""


class AccessDenied(ConfigurationError):
    """The store or the cluster does not accept the credentials, or does not allow the request."""


def stop_retrying_at(moment: float) -> None:
    """End every retry loop of this process at a time, as a runner does when it must stop."""
    global _retry_deadline
    _retry_deadline = min(_retry_deadline, moment)


def may_retry() -> bool:
    return time.time() < _retry_deadline


def backoff_delays() -> Iterator[float]:
    """Yield growing pauses, spread so that many jobs do not all come back at once."""
    pause = 0.5
    while True:
        yield pause * random.uniform(0.5, 1)
        pause = min(2 * pause, MAX_BACKOFF)


class Patience:
    """How many seconds to bear each kind of trouble, from when it is first met."""

    def __init__(self, log: LogFn, outage: float, refusal: float) -> None:
        self._log = log
        self._seconds = {True: outage, False: refusal}
        self._since: dict[bool, float] = {}
        self._pauses = backoff_delays()

    def pause_after(self, error: Unavailable | AccessDenied) -> float:
        is_outage, now, is_first = isinstance(error, Unavailable), time.monotonic(), not self._since
        if is_outage:
            self._since.pop(False, None)
            self._seconds[False] = max(self._seconds[False], WARM_UP_SECONDS)
        if now - self._since.setdefault(is_outage, now) >= self._seconds[is_outage]:
            raise error
        if not may_retry():
            raise error
        if is_first:
            self._log(f"{error} Trying again until it is back.")
        return max(0, min(next(self._pauses), _retry_deadline - time.time()))


def keep_trying(action: Callable[[], T], log: LogFn, outage: float, refusal: float = 0) -> T:
    patience = Patience(log, outage, refusal)
    while True:
        try:
            return action()
        except (Unavailable, AccessDenied) as error:
            time.sleep(patience.pause_after(error))
