"""Finding the files and modules that a job's command names, also through its shell scripts."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

from airflow_provider_kinetic.core.packaging.selection import MAX_DATA_FILE_BYTES, SHELL_SUFFIXES

_MODULE = re.compile(r"[^\W\d]\w*(\.\w+)*")
_SHELL = re.compile(rb"#!.*\b(ba|da|z|k)?sh\b")
_PYTHON = re.compile(rb"#!.*\b(python|uv run)")
_SHELL_SEPARATORS = re.compile(r"""[\s"'`;|&<>()]+""")
# The start of a path from a folder that only the shell knows, as in $HERE/env.sh.
_UNKNOWN_FOLDER = re.compile(r"^(\$[^/]*)?/")


@dataclass
class CommandFiles:
    """What a command needs from the worker."""

    files: list[Path] = field(default_factory=list)
    python_files: list[Path] = field(default_factory=list)
    # The modules that it runs with -m.
    modules: list[str] = field(default_factory=list)
    # The folders of its scripts, and those in which its Python programs find modules.
    script_folders: set[Path] = field(default_factory=set)
    import_roots: list[Path] = field(default_factory=list)

    @property
    def folders(self) -> list[Path]:
        return [file.parent for file in self.files]


def find(command: Sequence[str], working_dir: Path, bundle: Path) -> CommandFiles:
    """Return what a command names by relative paths. An absolute path is one of the job's machine.

    Its own words may name any file. Those of a shell script are a guess, so they count only for a
    small file in the bundle or in the script's own folder.
    """
    found = CommandFiles()

    def add(file: Path) -> None:
        if file in found.files:
            return
        found.files.append(file)
        with file.open("rb") as opened:
            first_line = opened.readline(200)
        if file.suffix == ".py" or _PYTHON.match(first_line):
            found.python_files.append(file)
            found.import_roots.append(file.parent)
        elif file.suffix in SHELL_SUFFIXES or _SHELL.match(first_line):
            found.script_folders.add(file.parent)
            add_from_script(file.read_text(errors="replace"), file.parent)

    def add_from_script(text: str, folder: Path) -> None:
        words = _SHELL_SEPARATORS.split(re.sub(r"(?m)(^|\s)#.*", " ", text))
        add_modules(words)
        for word in words:
            path = _UNKNOWN_FOLDER.sub("", word.rpartition("=")[2])
            for file in _existing([working_dir, folder], [path], bundle):
                is_near = bundle in file.parents or folder in file.parents
                if is_near and file.stat().st_size <= MAX_DATA_FILE_BYTES:
                    add(file)

    def add_modules(words: Sequence[str]) -> None:
        for option, name in pairwise(words):
            if option == "-m" and _MODULE.fullmatch(name):
                found.modules += [name, f"{name}.__main__"]
                found.import_roots.append(working_dir)

    add_modules(command)
    for before, word in pairwise(["", *command]):
        # As in --config=small.yaml, or @arguments.txt for argparse.
        paths = [word, word.partition("=")[2], word.removeprefix("@")]
        for file in _existing([working_dir], paths, bundle):
            add(file)
        if re.fullmatch(r"-[a-z]*c", before):
            add_from_script(word, working_dir)
    return found


def _existing(folders: Sequence[Path], paths: Sequence[str], bundle: Path) -> list[Path]:
    """Return the readable files that the relative ones among ``paths`` name."""
    files = []
    for folder in folders:
        for path in paths:
            if not path or path.startswith("/"):
                continue
            file = Path(os.path.normpath(folder / path))
            if bundle not in file.parents:  # If the bundle is a link, ".." is its target's parent.
                file = Path(os.path.normpath(folder.resolve() / path))
            # Unlike Path.is_file, this accepts any text, however long.
            if os.path.isfile(file) and os.access(file, os.R_OK):  # noqa: PTH113
                files.append(file)
    return files
