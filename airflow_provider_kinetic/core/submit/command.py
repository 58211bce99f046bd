"""Checks a command against the files that are sent with it, before an accelerator is taken."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from airflow_provider_kinetic.core.packaging.call import CommandCall
from airflow_provider_kinetic.exceptions import ConfigurationError
from airflow_provider_kinetic.runtime.user.command import DEFAULT_OUTPUTS

_INTERPRETER = re.compile(r"python[\d.]*|bash|sh")
# An interpreter's options that take no value, so that the script can still be the next word.
_FLAGS = re.compile(r"-[uBOIEex]+")


def check(call: CommandCall, working_dir: str, shipped: Mapping[str, Path]) -> None:
    """Raise ``ConfigurationError`` if a command's script is not sent, or its outputs would be.

    :param working_dir: The job's working directory, relative to its source folder.
    :param shipped: The files that are sent, by their paths in that folder.
    """

    def in_source(path: str) -> str:
        return posixpath.normpath(posixpath.join(working_dir, path))

    shipped = {name: path for name, path in shipped.items() if not path.is_dir()}
    program = call.command[0]
    if len(program.split()) > 1 and not (call.base_dir / program).exists():
        raise ConfigurationError(
            f"There is no program {program[:80]!r}; give each word of the command as an item of "
            "its own."
        )
    if (script := _script(call.command)) and in_source(script) not in shipped:
        _refuse_unless_runnable_folder(script, call.base_dir / script)
    elif script == program and not os.access(shipped[in_source(script)], os.X_OK):
        raise ConfigurationError(
            f"The command's program {script} is not executable; run chmod +x on it, or name its "
            f"interpreter, as in ['bash', {script!r}]."
        )
    folder = call.outputs or DEFAULT_OUTPUTS
    outputs = in_source(folder)
    for name in shipped:
        if f"{name}/".startswith(f"{outputs}/") or outputs.startswith(f"{name}/"):
            raise ConfigurationError(
                f"outputs={folder!r} must start empty, but {name} is sent with the job; "
                "choose another folder or, if a run on this machine left it, list it in a "
                ".kineticignore file."
            )


def _script(words: Sequence[str]) -> str | None:
    """Return the relative path of the file that a command runs, if its words make that certain."""
    script = words[0] if "/" in words[0] else None
    if _INTERPRETER.fullmatch(words[0]):
        script = next((word for word in words[1:] if not _FLAGS.fullmatch(word)), None)
    return None if not script or script.startswith(("/", "-")) else script


def _refuse_unless_runnable_folder(script: str, path: Path) -> None:
    if (path / "__main__.py").is_file():
        return
    if path.is_file():
        raise ConfigurationError(
            f"The command runs {script}, which is not sent with the job; check that it can be "
            "read, that no .kineticignore lists it, and that it holds no credentials."
        )
    raise ConfigurationError(
        f"The command runs {script}, and there is no file {os.path.normpath(path)}; correct the "
        "path, which is relative to the DAG file. A file of the image needs an absolute path."
    )
