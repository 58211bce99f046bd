"""The times, execute bits and links that objects stand for, and how files on a disk get them."""

# Paths are strings here: over many small files, making a Path takes longer than the work.
# ruff: noqa: PTH101, PTH116

from __future__ import annotations

import os
import re
import shutil
import stat
import threading
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, unquote

from airflow_provider_kinetic.runtime.contract.same_files import is_same, link_text
from airflow_provider_kinetic.runtime.contract.store import Attributes, ObjectInfo

# The name prefix of temporary files, which listings skip.
TEMP_PREFIX = ".kinetic-draft-"
_TIMES, _LINKS, _EXECUTABLE = "kinetic-times", "kinetic-links", "kinetic-executable"
_NUMBERS = re.compile(r"-?[0-9]{1,19}(,-?[0-9]{1,19})*")
# S3 allows an object 2 KB of metadata.
_MAX_TIMES, _MAX_LINK_BYTES = 32, 1200


def to_metadata(attributes: Attributes | None) -> dict[str, str]:
    """Return attributes as the custom metadata of an object in a bucket."""
    if attributes is None:
        return {}
    links = ",".join(quote(os.fsencode(text)) for text in attributes.links).rstrip(",")
    metadata = {
        _TIMES: ",".join(map(str, attributes.times[:_MAX_TIMES])),
        _LINKS: links if len(links) <= _MAX_LINK_BYTES else "",
        _EXECUTABLE: "true" if attributes.is_executable else "",
    }
    return {name: value for name, value in metadata.items() if value}


def from_metadata(metadata: Mapping[str, str] | None) -> Attributes:
    """Read an object's metadata. Anyone may have written it, so what is malformed is ignored."""
    fields = {name.lower(): value for name, value in (metadata or {}).items()}
    times, links = fields.get(_TIMES, ""), fields.get(_LINKS, "")
    return Attributes(
        times=tuple(map(int, times.split(","))) if _NUMBERS.fullmatch(times) else (),
        links=tuple(map(unquote, links.split(","))) if links else (),
        is_executable=fields.get(_EXECUTABLE) == "true",
    )


def attributes_or_age(info: ObjectInfo, downloaded: Attributes | None = None) -> Attributes:
    """Return an object's attributes. One that has no time gets that of its upload."""
    found = downloaded or info.attributes or Attributes()
    return found if found.times else found._replace(times=(int(info.created_at * 1e9),))


def read(root: Path, name: str) -> Attributes:
    """Return the attributes of the file or folder ``name`` under ``root``."""
    times, links, is_executable = [], [], False
    while name:
        path = f"{root}/{name}"
        status = os.lstat(path)
        if stat.S_ISLNK(status.st_mode):
            links.append(link_text(path))
            status = os.stat(path)
        else:
            links.append("")
        times.append(status.st_mtime_ns)
        is_executable |= stat.S_ISREG(status.st_mode) and bool(status.st_mode & stat.S_IXUSR)
        name = name.rpartition("/")[0]
    return Attributes(tuple(times), tuple(links), is_executable)


def set_on_file(path: Path, attributes: Attributes) -> None:
    """Give a file its time and execute bits, as far as its file system has them."""
    if attributes.is_executable:
        with suppress(OSError):
            mode = stat.S_IMODE(os.stat(path).st_mode)
            os.chmod(path, mode | (mode & 0o444) >> 2)  # Whoever may read it may run it.
    if attributes.times:
        _set_time(path, attributes.times[0])


def inner_link_above(root: Path, name: str) -> Path | None:
    """Return the outermost folder of ``name`` that is a link to another place under ``root``."""
    for parent in reversed(Path(name).parents[:-1]):
        if is_inner_link(root, root / parent):
            return root / parent
    return None


def is_inner_link(root: Path, path: Path) -> bool:
    """Return whether a path is a symbolic link that leads to a place under ``root``."""
    return path.is_symlink() and Path(os.path.realpath(path)).is_relative_to(root.resolve())


class FolderRestorer:
    """Gives a folder of copied objects the links and the folders' times that they stand for."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._times: dict[str, int] = {}
        self._links: dict[str, str] = {}
        self._lock = threading.Lock()

    def add(self, name: str, attributes: Attributes, *, is_folder: bool = False) -> None:
        """Note what an object says of itself and of its folders. Any thread may call this."""
        parts = [part for part in name.split("/") if part not in ("", ".")]
        names = ["/".join(parts[:length]) for length in range(len(parts), 0, -1)]
        times = list(zip([*names, ""], attributes.times, strict=False))
        with self._lock:
            for folder, time in times if is_folder else times[1:]:
                self._times[folder] = max(time, self._times.get(folder, time))
            for link, text in zip(names, attributes.links, strict=False):
                if text:
                    self._links[link] = text

    def finish(self) -> None:
        """Make the links and set the times, once every file is in place."""
        root = self._root.resolve()
        for name, text in sorted(self._links.items()):  # A folder comes before what is in it.
            with suppress(OSError, ValueError):  # The copy stays.
                _replace_with_link(root, root / name, text)
        for name, time in self._times.items():
            if os.path.realpath(root / name) == str(root / name):
                _set_time(root / name, time)


def _replace_with_link(root: Path, copy: Path, text: str) -> None:
    """Put a link in place of a copy, if it stays under ``root`` and leads to the same content."""
    target = Path(os.path.normpath(copy.parent / text))
    if os.path.realpath(copy) != str(copy) or root not in target.parents:
        return
    aside = copy.rename(copy.with_name(f"{TEMP_PREFIX}{uuid.uuid4().hex}"))
    is_linked = False
    try:
        # In this form ".." only climbs real folders, so no chain of such links can lead out.
        copy.symlink_to(os.path.relpath(target, copy.parent))
        real = Path(os.path.realpath(copy, strict=True))
        is_linked = root in real.parents and is_same(aside, real)
    finally:
        if not is_linked:
            copy.unlink(missing_ok=True)
            aside.rename(copy)
        elif aside.is_dir():
            shutil.rmtree(aside)
        else:
            aside.unlink()


def _set_time(path: Path, time: int) -> None:
    with suppress(OSError, OverflowError):
        os.utime(path, ns=(time, time))
