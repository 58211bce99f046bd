"""When an attempt's wait for a node ends: at ``capacity_timeout``, or to try another choice."""

from __future__ import annotations

import math
import time

from airflow_provider_kinetic.core.backends.base import Outlook, Phase, Status
from airflow_provider_kinetic.core.monitor import fallback
from airflow_provider_kinetic.core.monitor.outcome import capacity_failure
from airflow_provider_kinetic.runtime.contract.protocol import TIMED_OUT, Cause, Failure, JobRecord

# A watcher that has just started may see a pod before the event that says its node is coming.
EVENT_DELAY = 3.0


class WaitLimits:
    """Follows one attempt's statuses, and says by when it must have left each.

    :param since: When the attempt began to wait for a node.
    :param has_run: Whether the attempt has had its nodes before, as one that a queue suspended has.
    """

    def __init__(self, record: JobRecord, since: float, deadline: float, has_run: bool) -> None:
        self._record = record
        self._since = since
        self._deadline = deadline
        self._has_run = has_run
        self._started_at = time.time()
        # The last status that said why the attempt waits.
        self._explained = Status(Phase.WAITING)

    def limit(self, status: Status) -> tuple[float, Failure]:
        """Return when to end the attempt if its status stays the same, and with which failure."""
        record = self._record
        self._has_run |= status.phase is Phase.RUNNING
        limits = [(self._deadline, TIMED_OUT)]
        if status.phase is Phase.WAITING:
            if status.reason:
                self._explained = status
            since = max(self._since, status.since)
            whole_wait_since = since if self._has_run else record.waiting_since or since
            timeout_at = whole_wait_since + record.capacity_timeout
            limits.insert(0, (timeout_at, capacity_failure(record, self._explained)))
            passed_over = _passed_over(self._explained.reason)
            limits.append((self._fallback_time(status.outlook, since), passed_over))
        return min(limits, key=lambda limit: limit[0])

    def _fallback_time(self, outlook: Outlook, since: float) -> float:
        record = self._record
        if outlook is Outlook.COMING or not fallback.has_alternative(record):
            return math.inf
        # Once every choice has been refused, going round at once would only flood the cluster.
        is_first_round = record.passed_over < len(fallback.open_choices(record))
        if outlook is Outlook.REFUSED and is_first_round:
            return time.time()
        return max(since + record.fallback_after, self._started_at + EVENT_DELAY)


def _passed_over(reason: str) -> Failure:
    return Failure(Cause.PASSED_OVER, reason[:1].lower() + reason[1:])
