"""Retrying requests to the store, the cluster and Google's APIs, with exponential backoff.

The policies below say how long each kind of work is retried. A policy applies once: a retry that
runs inside another, as each file of a transfer does, takes the outer one's timeout, and ends both
when it runs out.
"""

from __future__ import annotations

import math
import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

from airflow_provider_kinetic.exceptions import ConfigurationError, KineticError

T = TypeVar("T")

# Shows a message to the user, in a log or a terminal.
LogFn = Callable[[str], None]

MAX_BACKOFF = 10.0
# A service that is back from an outage may deny every request until it has loaded its roles.
WARM_UP_SECONDS = 60.0


class Unavailable(KineticError):
    """The store or the cluster cannot be reached now, and may be soon."""

    retries_exhausted = False


class AccessDenied(ConfigurationError):
    """The store or the cluster does not accept the credentials, or does not allow the request."""


@dataclass(frozen=True)
class RetryPolicy:
    """Retry timeouts for outages and permission errors, in seconds from the first such error."""

    outage_timeout: float
    denied_timeout: float = 0.0


# Under a running job, a permission error is more likely a key that is being rotated than final.
KEY_ROTATION_TIMEOUT = 600.0

# Airflow's side: starting or stopping a job, and changing a cluster.
REQUEST_POLICY = RetryPolicy(600)
# Waiting for a job, which an outage never ends.
WATCH_POLICY = RetryPolicy(math.inf, KEY_ROTATION_TIMEOUT)
# Waiting for an operation of GKE, or looking for a job whose trigger failed.
LOOKUP_POLICY = RetryPolicy(math.inf)
# Reading the rest of an ended job's log, and tidying its files in the store.
CLEANUP_POLICY = RetryPolicy(math.inf, 30)
# Deleting the objects of a job that has ended by itself. Its result waits for this.
RELEASE_POLICY = RetryPolicy(5, 5)
# Deleting the objects of a job that its watcher has ended, and that may still run.
CUT_SHORT_POLICY = RetryPolicy(600, 30)
# Copying a failed job's last commit.
EXPORT_POLICY = RetryPolicy(600, 30)
# Stopping the job of a task that was cleared, which nobody would try again.
ABANDONED_POLICY = RetryPolicy(600, KEY_ROTATION_TIMEOUT)
# Asking Airflow for a task's state, from a worker or a triggerer that may be shutting down.
WORKER_STATE_POLICY = RetryPolicy(2)
TRIGGER_STATE_POLICY = RetryPolicy(60)

# The runner's side, where each retry holds the accelerator.
# A store that a job has never reached is more likely misconfigured than down.
FIRST_CONTACT_POLICY = RetryPolicy(300)
# Fetching code and inputs. A permission error here is a role that was never granted.
SET_UP_POLICY = RetryPolicy(1800)
# Restoring a commit and waiting for the other hosts.
RESTORE_POLICY = RetryPolicy(1800, KEY_ROTATION_TIMEOUT)
# After this long, training on is worth more than one checkpoint.
COMMIT_POLICY = RetryPolicy(300, 300)
# Saving the outputs and the result.
SAVE_POLICY = RetryPolicy(6 * 3600, KEY_ROTATION_TIMEOUT)

# The default is for a transfer that runs outside any retry.
_outage_timeout = ContextVar("outage_timeout", default=300.0)
_retry_deadline = math.inf


def retry(action: Callable[[], T], log: LogFn, policy: RetryPolicy) -> T:
    """Call ``action`` until it succeeds or the policy's timeout runs out."""
    with retrying(policy, log) as backoff:
        while True:
            try:
                return action()
            except (Unavailable, AccessDenied) as error:
                time.sleep(backoff.delay_after(error))


@contextmanager
def retrying(policy: RetryPolicy, log: LogFn) -> Iterator[Backoff]:
    """Yield the state for a retry loop, and make its policy the one that inner retries inherit."""
    token = _outage_timeout.set(policy.outage_timeout)
    try:
        yield Backoff(policy, log)
    finally:
        _outage_timeout.reset(token)


def inherited_policy() -> RetryPolicy:
    """Return the policy for one step of a larger action. Permission errors are the caller's."""
    return RetryPolicy(_outage_timeout.get())


class Backoff:
    """The state of one retry loop: when its errors began, and its next delay."""

    def __init__(self, policy: RetryPolicy, log: LogFn) -> None:
        self._policy = policy
        self._log = log
        self._delays = backoff_delays()
        self._outage_began: float | None = None
        self._denial_began: float | None = None

    def delay_after(self, error: Unavailable | AccessDenied) -> float:
        """Return how many seconds to wait before the next call, or raise the error if none is."""
        now = time.monotonic()
        is_first_error = self._outage_began is None and self._denial_began is None
        if isinstance(error, Unavailable):
            self._outage_began = self._outage_began or now
            self._denial_began = None
            if now - self._outage_began >= self._policy.outage_timeout:
                error.retries_exhausted = True
            is_final = error.retries_exhausted
        else:
            self._denial_began = self._denial_began or now
            warm_up = WARM_UP_SECONDS if self._outage_began else 0
            is_final = now - self._denial_began >= max(self._policy.denied_timeout, warm_up)
        if is_final or not may_retry():
            raise error
        if is_first_error:
            self._log(f"{error} Trying again until it is back.")
        return max(0, min(next(self._delays), _retry_deadline - time.time()))


def backoff_delays() -> Iterator[float]:
    """Yield growing delays, with jitter so that many jobs do not all retry at once."""
    delay = 0.5
    while True:
        yield delay * random.uniform(0.5, 1)
        delay = min(2 * delay, MAX_BACKOFF)


def stop_retrying_at(deadline: float) -> None:
    """End every retry of this process at a time, as a runner does when it must stop."""
    global _retry_deadline
    _retry_deadline = min(_retry_deadline, deadline)


def may_retry() -> bool:
    """Return whether the deadline of ``stop_retrying_at`` is still ahead."""
    return time.time() < _retry_deadline
