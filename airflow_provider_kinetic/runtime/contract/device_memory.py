"""Recognises the errors with which frameworks say that an accelerator's memory is used up."""

import re

_ERRORS = re.compile(
    r"OutOfMemoryError|ResourceExhaustedError"
    r"|(XlaRuntime|JaxRuntime|Value)Error: .*RESOURCE_EXHAUSTED"
    r"|(Runtime|Accelerator)Error: .*CUDA error: out of memory",
    re.DOTALL,
)


def is_used_up(error: str) -> bool:
    """Return whether an exception, given as ``"Name: message"``, is one of those errors."""
    return bool(_ERRORS.match(error))
