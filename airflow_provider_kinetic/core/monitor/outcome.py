"""How an attempt ended, and what follows from it."""

from __future__ import annotations

import dataclasses
import re
import time
from collections.abc import Sequence

from airflow_provider_kinetic.core.backends.base import Status
from airflow_provider_kinetic.runtime.contract.protocol import Cause, Failure, JobRecord, Result

STOPPED = Failure(Cause.STOPPED, "The job was stopped because its task no longer waits for it.")
CANCELLED = Failure(Cause.STOPPED, "The job was cancelled.")
_NO_RESULT = Failure(Cause.LOST, "The job ended without a result; see the log above.")
# These take a host before it can write anything, and the other hosts' errors follow from them.
_SILENT_CAUSES = (Cause.PREEMPTED, Cause.MEMORY)
_SAME_MOMENT = 10.0
_PROVOKED = re.compile(
    r"Connection (closed|reset) by|gloo|NCCL|Dist(Backend|Network|Store)Error|Collective ops"
    r"|coordination service|UnavailableError|killed by signal 6",
    re.IGNORECASE,
)


def decide_outcome(record: JobRecord, results: Sequence[Result | None], status: Status) -> Result:
    """Decide an attempt by its hosts' results and, only for lack of them, by what was seen."""
    written = [result for result in results if result is not None]
    if len(written) == len(results) and not any(result.failure for result in written):
        return written[0]
    failure = _first_cause(results, status)
    if failure.cause is Cause.PREEMPTED and record.preemptions >= record.max_preemptions:
        failure = Failure(
            Cause.PREEMPTED,
            f"The job was preempted ({failure.message}) and has used its {record.max_preemptions} "
            "restart(s); raise max_preemptions, or use capacity that is not spot.",
        )
    return Result(failure=failure, ended_at=time.time())


def _first_cause(results: Sequence[Result | None], status: Status) -> Failure:
    seen = status.failure or _NO_RESULT
    # A runner cannot tell who sent SIGTERM; it was preemption only if the job can go on.
    told = [
        (result.ended_at, _naming(host, result.failure, len(results)))
        for host, result in enumerate(results)
        if result and result.failure
        if status.can_restart or result.failure.cause is not Cause.PREEMPTED
    ]
    if not told:
        return seen
    told.sort(key=lambda pair: pair[0])
    (began_at, first), one_is_silent = told[0], None in results
    if first.cause is Cause.PREEMPTED:  # It may only have been stopped for the silent one.
        return seen if one_is_silent or seen.cause is Cause.PREEMPTED else first
    # A host that dies, or leaves its group as it fails, may be heard of after its victims.
    soon = [failure for at, failure in told if at - began_at < _SAME_MOMENT]
    own = [f for f in soon if f.cause is not Cause.PREEMPTED and not _PROVOKED.search(f.message)]
    if one_is_silent and seen.cause in _SILENT_CAUSES and not (own and status.is_guess):
        return seen
    return own[0] if own else first


def _naming(host: int, failure: Failure, hosts: int) -> Failure:
    if hosts == 1 or failure.cause is Cause.PREEMPTED:
        return failure
    return dataclasses.replace(
        failure, traceback=f"On host {host} of {hosts}.\n{failure.traceback}"
    )


def restarts(record: JobRecord, outcome: Result) -> bool:
    preempted = outcome.failure is not None and outcome.failure.cause is Cause.PREEMPTED
    return preempted and record.preemptions < record.max_preemptions


def state_of(record: JobRecord, outcome: Result) -> str:
    if outcome.failure is None:
        return "success"
    if restarts(record, outcome):
        return "preempted"
    return "stopped" if outcome.failure.cause is Cause.STOPPED else "failed"


def no_capacity(record: JobRecord, reason: str) -> Failure:
    why = f" ({reason[0].lower()}{reason[1:]})" if reason else ""
    remedy = f"add a node pool for {record.accelerator}"
    if record.accelerator == "cpu":
        remedy = "add nodes to the cluster"
    if "scaling up failed" in reason:
        remedy = "ask Google for more quota" if "quota" in reason else "try another zone"
    elif "max node group size" in reason:
        remedy = "let the pool have more nodes"
    return Failure(
        Cause.CAPACITY,
        f"The job did not start within {record.capacity_timeout:g} s{why}; {remedy}, or raise "
        "capacity_timeout.",
    )
