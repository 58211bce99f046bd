"""The files that stayed on the worker, for which a job has dangling links.

A link leads to ``left-behind/REASON/NAME`` in the scratch directory. That file's folder exists, so
reading the link fails and writing to it works. The module ``user.startup`` knows this layout too.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from enum import Enum
from pathlib import Path

from airflow_provider_kinetic.runtime.contract.scratch import Scratch

# The entry of the source zip that gives the reason for each name. A name that ends with a slash is
# that of a folder which was not looked into.
TABLE = ".left-behind.json"
# The only link in such a folder.
MARKER = "FILES-NOT-SENT"

_ADD_LINE = "add the line !{name} to a .kineticignore file"
_MISSING_HIDDEN_FILE = re.compile(r"""(?m)^(?=.*No such file).*[\s'"](?:\S*/)?\.\w""")


class Reason(Enum):
    """Why a file is not sent, and the remedy."""

    OVER_LIMIT = "the job's files would be over the limit of 100 MiB; pass it as Data"
    CROWDED = "it has too many files; pass it as Data, and use the path that the job gets"
    ELSEWHERE = (
        "it is not in the folder of this DAG, of a package that the job imports, or in a shared "
        f"conf folder; move it there, or {_ADD_LINE}"
    )
    NO_PROJECT = f"its folder is a home, or no project; pass it as Data, or {_ADD_LINE}"
    DATA = "the call passes it as Data; use the path that the job gets for it"
    IGNORED = "a .kineticignore file lists it; remove that line, or pass it as Data"
    AIRFLOW_IGNORED = "an .airflowignore file lists it; repeat that line after ! in .kineticignore"
    CREDENTIALS = f"it may hold credentials; pass a secret in env_vars, or {_ADD_LINE}"
    UNREADABLE = "the worker cannot read it, or its name is not UTF-8; correct that"

    def describe(self, name: str) -> str:
        """Return a sentence about a file, or about a folder whose name ends with a slash."""
        name = name.encode(errors="surrogateescape").decode(errors="backslashreplace")
        last_part = name[name.rstrip("/").rfind("/") + 1 :]
        return f"{name} is not sent with the job, as {self.value.format(name=last_part)}."


def has_link(reason: str) -> bool:
    """Return False for the reason that the user has asked for a file to be absent."""
    return reason != Reason.IGNORED.name


def make_links(scratch: Scratch, table: Mapping[str, str]) -> None:
    """Put a link in the source folder for each name of a table, which has the reasons' names."""
    scratch.left_behind.mkdir(parents=True, exist_ok=True)
    linked = {name: reason for name, reason in table.items() if has_link(reason)}
    for name, reason in linked.items():
        name += MARKER if name.endswith("/") else ""
        link, target = scratch.source / name, scratch.left_behind.absolute() / reason / name
        for path in (link, target):
            path.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(target)
    (scratch.left_behind / TABLE).write_text(json.dumps(table))
    if linked:
        (scratch.left_behind / "has-links").touch()
    if any(name.endswith("/") for name in linked):
        (scratch.left_behind / "has-unlisted").touch()


def is_link(scratch: Scratch, path: Path) -> bool:
    """Return whether a path is one of these links. The job may since have written through it."""
    return path.is_symlink() and path.readlink().is_relative_to(scratch.left_behind.absolute())


def is_dangling(scratch: Scratch, path: Path) -> bool:
    """Return whether a path is one of these links, and the job has not written to it."""
    return is_link(scratch, path) and not os.access(path, os.F_OK)


def explain(scratch: Scratch, error: str) -> str:
    """Return ``Reason.describe`` for the file that an error's text names, or "" if it names none.

    Only the text can tell, as each library and program has its own error for a missing file.
    """
    source, file = scratch.source.resolve(), scratch.left_behind / TABLE
    table = json.loads(file.read_bytes()) if file.exists() else {}
    named = {}
    for name in table:
        path = source / name
        link = path / MARKER if name.endswith("/") else path
        is_missing = is_dangling(scratch, link) if has_link(table[name]) else not path.exists()
        if path.name in error and is_missing and (parts := _named(path, error)):
            shown = os.path.relpath(path, scratch.work.resolve()) + "/" * name.endswith("/")
            named[parts, -len(shown)] = Reason[table[name]].describe(shown)
    if named:
        return named[max(named)]
    if _MISSING_HIDDEN_FILE.search(error.replace(str(source), "")):
        return "A hidden file is sent only if a line of a .kineticignore file names it, after a !."
    return ""


def _named(path: Path, text: str) -> int:
    """Return how many of a path's last parts a text has as a path. A bare word is not one."""
    end = r"(?![\w-]|\.\w)" if path.suffix else r"""(?=['"/:])"""
    for count in range(len(path.parts) - 1, 0, -1):
        if re.search(rf"(?<![\w.-]){re.escape('/'.join(path.parts[-count:]))}{end}", text):
            return count
    return 0
