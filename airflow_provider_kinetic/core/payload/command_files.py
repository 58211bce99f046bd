"""The files that a command names: finding them, and checking them before a job starts."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

from airflow_provider_kinetic.exceptions import ConfigurationError

_MODULE = re.compile(r"[^\W\d]\w*(\.\w+)*")
_PYTHON = re.compile(rb"#!.*\b(python|uv run)")
_INTERPRETER = re.compile(r"python[\d.]*|bash|sh")
# An interpreter's options that take no value, so that the script can still be the next word.
_FLAGS = re.compile(r"-[uBOIEex]+")


@dataclass
class CommandFiles:
    """What a command needs from the worker."""

    files: list[Path] = field(default_factory=list)
    # Those of the files that are programs, and those of the programs that are in Python.
    scripts: list[Path] = field(default_factory=list)
    python_files: list[Path] = field(default_factory=list)
    # The modules that it runs with -m.
    modules: list[str] = field(default_factory=list)
    # The folders in which its Python programs find modules.
    import_roots: list[Path] = field(default_factory=list)


def find(command: Sequence[str], working_dir: Path) -> CommandFiles:
    """Return what a command names by relative paths. An absolute path is the job's machine's."""
    found = CommandFiles()
    for before, word in pairwise(["", *command]):
        if before == "-m" and _MODULE.fullmatch(word):
            found.modules += [word, f"{word}.__main__"]
            found.import_roots.append(working_dir)
        # As in --config=small.yaml, or @arguments.txt for argparse.
        for path in {word, word.partition("=")[2], word.removeprefix("@")}:
            file = Path(os.path.normpath(working_dir / path))
            # Unlike Path.is_file, this accepts any text, however long.
            if path[:1] != "/" and os.path.isfile(file) and os.access(file, os.R_OK):  # noqa: PTH113
                found.files.append(file)
    for file in found.files:
        with file.open("rb") as opened:
            first_line = opened.readline(200)
        if file.suffix in (".py", ".sh") or first_line.startswith(b"#!"):
            found.scripts.append(file)
        if file.suffix == ".py" or _PYTHON.match(first_line):
            found.python_files.append(file)
            found.import_roots.append(file.parent)
    return found


def check(command: Sequence[str], outputs: str, working_dir: Path, sent: Collection[Path]) -> None:
    """Raise ``ConfigurationError`` if a command's script is not sent, or its outputs would be."""
    program = command[0]
    if len(program.split()) > 1 and not (working_dir / program).exists():
        raise ConfigurationError(
            f"There is no program {program[:80]!r}; give each word of the command as an item of "
            "its own."
        )
    script = program if "/" in program else None
    if _INTERPRETER.fullmatch(program):
        script = next((word for word in command[1:] if not _FLAGS.fullmatch(word)), None)
    if script and not script.startswith(("/", "-")):
        path = Path(os.path.normpath(working_dir / script))
        _check_script(script, path, is_program=script == program, is_sent=path in sent)
    folder = Path(os.path.normpath(working_dir / outputs))
    for file in filter(Path.is_file, sent):
        if file.is_relative_to(folder) or folder.is_relative_to(file):
            raise ConfigurationError(
                f"outputs={outputs!r} must start empty, but {os.path.relpath(file, working_dir)} "
                "is sent with the job; choose another folder."
            )


def _check_script(script: str, path: Path, *, is_program: bool, is_sent: bool) -> None:
    if (path / "__main__.py").is_file():
        return
    if not path.is_file():
        raise ConfigurationError(
            f"The command runs {script}, and there is no file {path}; correct the path, which is "
            "relative to the DAG file. A file of the image needs an absolute path."
        )
    if not is_sent:
        raise ConfigurationError(
            f"The command runs {script}, which is not sent with the job; check that it can be "
            "read, that no .kineticignore lists it, and that it holds no credentials."
        )
    if is_program and not os.access(path, os.X_OK):
        raise ConfigurationError(
            f"The command's program {script} is not executable; run chmod +x on it, or name its "
            f"interpreter, as in ['bash', {script!r}]."
        )
