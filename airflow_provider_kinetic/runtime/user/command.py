"""The function that a command's job calls: it runs the program as a child process."""

from __future__ import annotations

import errno
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from airflow_provider_kinetic.exceptions import ConfigurationError, Preempted

DEFAULT_OUTPUTS = "out"
# The program names that stand for the job's Python.
_PYTHON_NAMES = ("python", "python3")


def run(words: Sequence[str], outputs: str | None) -> str:
    """Run a program with the folder ``outputs`` as ``output_dir()``, and return that one's URI.

    With None it is the default folder, which is left for the program to make.
    """
    # Imported here, as a DAG file that declares a command imports this module at every parse.
    from airflow_provider_kinetic.runtime.contract import protocol
    from airflow_provider_kinetic.runtime.contract.scratch import Scratch

    scratch = Scratch.own()
    folder = Path(outputs or DEFAULT_OUTPUTS).absolute()
    with scratch.once("outputs") as is_first:
        if is_first:
            _move_outputs(scratch.outputs, folder, must_exist=outputs is not None)
    program = _start(words)
    # The runner sends SIGTERM to the program itself, and this process must outlive its handler.
    signal.signal(signal.SIGTERM, lambda *_: None)
    code = program.wait()
    if scratch.preempted.exists():
        # A handler that saves a checkpoint usually exits with 0, though the work is not done.
        scratch.preemption_seen.touch()
        print("The command ended after SIGTERM. A restart gets its last commit.")
        raise Preempted("The command was told to stop.")
    if code != 0:
        # The runner words the failure, as only it has the last lines and sees a lack of memory.
        scratch.reserve.unlink(missing_ok=True)
        scratch.own_process.command_exit.write_text(str(code))
        os._exit(1)
    if outputs and folder.is_file():
        raise ConfigurationError(
            f"The command made a file of {outputs!r}, and only a folder is saved; have it write "
            "that file inside the folder."
        )
    return os.environ[protocol.OUTPUT_URI_VARIABLE]


def _move_outputs(output_dir: Path, folder: Path, *, must_exist: bool) -> None:
    """Move ``output_dir()``, with what was restored, to ``folder``, and leave a link in its place.

    With a link the other way, a program that deletes the folder and makes it again would save its
    files where nothing collects them.
    """
    if must_exist or any(output_dir.iterdir()):
        folder.parent.mkdir(parents=True, exist_ok=True)
        for empty, _, _ in os.walk(folder, topdown=False):  # Folders are sent even without files.
            Path(empty).rmdir()
        output_dir.rename(folder)
    else:
        output_dir.rmdir()
    output_dir.symlink_to(folder)


def _start(words: Sequence[str]) -> subprocess.Popen[bytes]:
    name, *arguments = words
    try:
        return subprocess.Popen([sys.executable if name in _PYTHON_NAMES else name, *arguments])
    except OSError as error:
        if error.errno in (errno.ENOMEM, errno.EAGAIN):  # These may pass, so the task is retried.
            raise
        raise ConfigurationError(
            f"The command's program {name!r} cannot be started: {_explain(name, error)}."
        ) from None


def _explain(name: str, error: OSError) -> str:
    """Return why a program did not start, and the remedy."""
    if error.errno == errno.E2BIG:
        return "its arguments are too long; save the long ones to a file, and pass it as Data"
    if error.errno == errno.ENOEXEC:
        return f"it does not begin with '#!'; add that line, or write ['bash', {name!r}]"
    if error.errno == errno.EACCES:
        return f"it is not an executable file; name its interpreter, as in ['bash', {name!r}]"
    if not Path(name).is_file():
        return (
            "the job does not have it; add its package to the requirements or to the image, and "
            "run a module of your own project as ['python', '-m', NAME]"
        )
    if "/" not in name:
        return f"it is not on the PATH; write './{name}' for the file in the working directory"
    with Path(name).open("rb") as file:
        first_line = file.readline(200).removesuffix(b"\n").decode(errors="replace")
    if first_line.endswith("\r"):
        return "it has Windows line endings; save it with LF"
    return f"the job lacks the interpreter that its first line names, {first_line!r}"
