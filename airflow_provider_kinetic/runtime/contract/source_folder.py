"""A job's copy of the files that were shipped, and what the job has added to it."""

from __future__ import annotations

import functools
import glob
import itertools
import json
import os
import stat
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from airflow_provider_kinetic.runtime.contract import left_behind
from airflow_provider_kinetic.runtime.contract.scratch import Scratch

# The folder of the outputs that gets what the job made in its working directory.
WORK_FOLDER = "working-directory"

# Stands for "..", in the name of a file that was saved beside the working directory or above it.
PARENT_FOLDER = "_parent_"


def work_name(scratch: Scratch, path: Path) -> str:
    """Return the name under ``WORK_FOLDER`` of a file in the source folder."""
    parts = os.path.relpath(path, scratch.work.resolve()).split("/")
    return "/".join(PARENT_FOLDER if part == ".." else part for part in parts)


def free_name(name: str, is_taken: Callable[[str], bool]) -> str:
    """Return a name for the provider to use in the outputs, with a number if the job has it."""
    numbered = (f"{name}-{number}" for number in itertools.count(2))
    return next(each for each in itertools.chain([name], numbered) if not is_taken(each))


def extract(scratch: Scratch, working_dir: str) -> None:
    """Fill the source folder from its zip, and point ``scratch.work`` at the working directory."""
    with zipfile.ZipFile(scratch.source_zip) as archive:
        for entry in archive.infolist():
            if entry.filename == left_behind.TABLE:
                left_behind.make_links(scratch, json.loads(archive.read(entry)))
                continue
            path = Path(archive.extract(entry, scratch.source))
            if entry.external_attr >> 16 & stat.S_IXUSR:
                path.chmod(0o755)
    (scratch.source / working_dir).mkdir(parents=True, exist_ok=True)
    scratch.work.unlink(missing_ok=True)
    scratch.work.symlink_to(scratch.source.absolute() / working_dir)


def new_files(scratch: Scratch, folder: Path) -> Iterator[Path]:
    """Yield the files that the job has made or changed in a folder, given by its real path."""
    for parent, folders, names, _ in os.fwalk(folder):  # os.walk fails at a folder left behind.
        folders[:] = sorted(name for name in folders if name != "__pycache__")
        paths = (Path(parent, name) for name in sorted(names))
        yield from (path for path in paths if not is_as_shipped(scratch, path))


def imported_modules(scratch: Scratch) -> list[str]:
    """Return the path of each module in the source folder that Python has compiled."""
    return [
        str(cache.parent.parent.relative_to(scratch.source) / f"{cache.name.partition('.')[0]}.py")
        for cache in scratch.source.glob("**/__pycache__/*.pyc")
    ]


def imported_among(scratch: Scratch, names: Iterable[str]) -> list[str]:
    """Return those of some modules' paths that Python has compiled. It walks no other folder."""
    paths = {name: scratch.source / name for name in names}
    return [
        n for n, p in paths.items() if any(p.parent.glob(f"__pycache__/{glob.escape(p.stem)}.*"))
    ]


def is_as_shipped(scratch: Scratch, path: Path) -> bool:
    """Return whether a file or a folder came with the job's source, and has not changed."""
    source = scratch.source.resolve()
    if source not in path.parents:
        return False
    files, folders = _shipped(scratch.source_zip)
    name = path.relative_to(source)
    if path.is_dir():
        return name in folders and not any(new_files(scratch, path))
    if left_behind.is_dangling(scratch, path):
        return True
    with suppress(OSError):
        if (entry := files.get(name)) and path.stat().st_size == entry.file_size:
            return zlib.crc32(path.read_bytes()) == entry.CRC
    return False


@functools.cache
def _shipped(source_zip: Path) -> tuple[dict[Path, zipfile.ZipInfo], set[Path]]:
    """Return the zip's files, and the folders that hold them."""
    with zipfile.ZipFile(source_zip) as archive:
        files = {Path(entry.filename): entry for entry in archive.infolist() if not entry.is_dir()}
        table = files.pop(Path(left_behind.TABLE), None)
        links = json.loads(archive.read(table)) if table else {}
    linked = (name for name, reason in links.items() if left_behind.has_link(reason))
    names = [*files, *(Path(name, left_behind.MARKER) for name in linked)]
    return files, {folder for name in names for folder in name.parents}
