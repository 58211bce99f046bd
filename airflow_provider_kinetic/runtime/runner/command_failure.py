"""Describes the failure of a command's program, from its exit code and last lines of output."""

from __future__ import annotations

import json
import re

from airflow_provider_kinetic.runtime.contract import device_memory
from airflow_provider_kinetic.runtime.contract.protocol import (
    OWN_PACKAGES_VARIABLE,
    Cause,
    Failure,
    Launch,
)
from airflow_provider_kinetic.runtime.contract.scratch import ProcessFiles
from airflow_provider_kinetic.runtime.process.supervisor import ExitStatus

# The line that ends a Python traceback, perhaps after the rank that PyTorch puts before it.
_EXCEPTION = re.compile(r"(?:\[rank\d+\]: )?(?:\w+\.)*(\w*(?:Error|Exception)(?:: .*)?)")
# Shells report a child that a signal killed with codes above this.
_SIGNAL_CODES = 128


def exit_code(files: ProcessFiles) -> int | None:
    """Return the exit code of the job's program, or None unless the job is a failed command."""
    text = files.command_exit.read_text() if files.command_exit.exists() else ""
    return int(text) if text else None


def gave_up(files: ProcessFiles) -> bool:
    """Return whether the job's program failed by its own choice, and not through a signal."""
    code = exit_code(files)
    return code is not None and 0 < code < _SIGNAL_CODES


def describe(code: int, last_lines: list[str], launch: Launch) -> Failure:
    """Return the failure of a program, whose message has its last exception, if any."""
    status = f"The command {ExitStatus(code, last_lines)}"
    if not last_lines:
        return Failure(Cause.REMOTE, f"{status} and printed nothing.")
    output = "\n".join(["Its last lines:", *last_lines])
    raised = [match[1] for line in last_lines if (match := _EXCEPTION.fullmatch(line))]
    if not raised:
        return Failure(Cause.REMOTE, f"{status}.", output)
    message = f"{status}: {raised[-1]}"
    # A library may print an import error that it has caught, so only the very last line counts.
    if last_lines[-1].startswith("ModuleNotFoundError: "):
        remedy = f"unless the module is your own, add its package to {launch.requirements_origin}"
        if module := re.search(r"No module named '(\w+)", last_lines[-1]):
            own = json.loads(launch.function_env.get(OWN_PACKAGES_VARIABLE, "{}"))
            remedy = own.get(module[1], remedy)
        return Failure(Cause.ENVIRONMENT, f"{message}; {remedy}.", output, retryable=False)
    # A launcher such as torchrun raises an error of its own after that of its process.
    is_launcher = raised[-1].startswith(("ChildFailedError", "CalledProcessError"))
    if any(map(device_memory.is_used_up, raised if is_launcher else raised[-1:])):
        return Failure(Cause.MEMORY, message, output, is_on_device=True)
    cause = Cause.MEMORY if re.match(r"\w*MemoryError", raised[-1]) else Cause.REMOTE
    return Failure(cause, message, output)
