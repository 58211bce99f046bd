"""Warns about files that a job left among its source files, which are not saved."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from airflow_provider_kinetic.runtime.contract import source_folder
from airflow_provider_kinetic.runtime.contract.retry import LogFn
from airflow_provider_kinetic.runtime.contract.scratch import Scratch

_NAMES_LOGGED = 10


def warn(scratch: Scratch, log: LogFn) -> None:
    """Log the new files of which ``output_dir()`` has neither a link nor a copy."""
    made = list(source_folder.new_files(scratch, scratch.source.resolve()))
    if not made:
        return
    saved = {_name_and_size(path) for path in _files_in(scratch.outputs)}
    work = scratch.work.resolve()
    # A link holds nothing of its own, and may well lead to an input.
    lost = [path for path in made if not path.is_symlink() and _name_and_size(path) not in saved]
    names = [os.path.relpath(path, work) for path in lost[:_NAMES_LOGGED]]
    if len(lost) > len(names):
        names.append(f"and {len(lost) - len(names)} more")
    remedy = "save it in kinetic.output_dir()"
    if scratch.outputs.is_symlink():  # It leads to a command's outputs.
        folder = os.path.relpath(scratch.outputs.resolve(), work)
        remedy = f"save it in {folder}/, or set outputs= to its folder"
    if names:
        log(
            "Warning: the job left files in its working directory, which is not saved: "
            f"{', '.join(names)}. To keep one, {remedy}."
        )


def _files_in(folder: Path) -> list[Path]:
    """Return the files under a folder, following each link once."""
    files: list[Path] = []
    visited = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in visited:
            folders.clear()
            continue
        visited.add(real)
        files += (Path(parent, name) for name in names)
    return files


def _name_and_size(path: Path) -> tuple[str, int] | None:
    with suppress(OSError):
        return Path(os.path.realpath(path)).name, path.stat().st_size
    return None
