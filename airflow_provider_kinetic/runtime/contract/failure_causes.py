"""Reading causes from errors: which of several failures came first, and what failed on a device."""

from __future__ import annotations

import re
from collections.abc import Sequence

from airflow_provider_kinetic.runtime.contract.protocol import Cause, Failure

# Any failure within this many seconds of the first one may be the root cause.
_SIMULTANEOUS_SECONDS = 10.0
# The message of a process that was killed because another of its host had failed.
STOPPED_WITH_ITS_GROUP = "The process was stopped with the others of its host"
# Errors that a process typically gets because another one has failed.
_PEER_ERROR = re.compile(
    r"Connection (closed|reset) by|gloo|NCCL|Dist(Backend|Network|Store)Error|Collective ops"
    r"|coordination service|UnavailableError|killed by signal 6"
    rf"|{STOPPED_WITH_ITS_GROUP}",
    re.IGNORECASE,
)
# The errors with which frameworks say that an accelerator's memory is used up.
_DEVICE_MEMORY_ERROR = re.compile(
    r"OutOfMemoryError|ResourceExhaustedError"
    r"|(XlaRuntime|JaxRuntime|Value)Error: .*RESOURCE_EXHAUSTED"
    r"|(Runtime|Accelerator)Error: .*CUDA error: out of memory",
    re.DOTALL,
)
# The errors with which frameworks report that a computation on an accelerator has failed.
_DEVICE_ERROR = re.compile(r"(XlaRuntime|JaxRuntime|Accelerator)Error|RuntimeError: CUDA error")


def root_cause(failures: Sequence[tuple[float, Failure]]) -> Failure | None:
    """Return the earliest failure that no other provoked, given each with its time, in order.

    A process that dies, or leaves its group while failing, may report later than those it broke.
    """
    first_at = failures[0][0]
    simultaneous = (failure for at, failure in failures if at - first_at < _SIMULTANEOUS_SECONDS)
    return next(filter(_is_own_error, simultaneous), None)


def _is_own_error(failure: Failure) -> bool:
    """Return whether a process failed by itself, not through preemption or another's failure."""
    if failure.cause is Cause.STALLED:  # Its message may name a collective.
        return True
    return failure.cause is not Cause.PREEMPTED and not _PEER_ERROR.search(failure.message)


def breaks_device(error: str) -> bool:
    """Return whether an exception may have left its process unable to use the GPU again."""
    return bool(re.search("CUDA error|CUDA_ERROR", error)) and not is_out_of_device_memory(error)


def is_from_device(error: str) -> bool:
    """Return whether an exception, given as ``"Name: message"``, is a failure on a device."""
    return bool(_DEVICE_ERROR.match(error)) or is_out_of_device_memory(error)


def is_out_of_device_memory(error: str) -> bool:
    """Return whether an exception, given as ``"Name: message"``, says that a device is full."""
    return bool(_DEVICE_MEMORY_ERROR.match(error))
