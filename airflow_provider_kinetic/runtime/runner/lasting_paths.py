"""Paths that mean the same files in every job, so that one which a model has recorded still works.

An input's path depends only on its source, and an earlier job's ``output_dir()`` leads to the
inputs that came from it. A pod has its disk to itself. Local jobs share theirs, so for them these
paths are links in one folder. A job that finds one in use mounts a folder of its own over that.
Where it cannot, it gets its copy's real path, and takes the link over when the other job ends.
"""

from __future__ import annotations

import fcntl
import hashlib
import os
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from airflow_provider_kinetic.runtime.contract import mounts
from airflow_provider_kinetic.runtime.contract.input_pins import folder_names
from airflow_provider_kinetic.runtime.contract.protocol import Input, Launch
from airflow_provider_kinetic.runtime.contract.scratch import (
    LocalInputs,
    Scratch,
    local_scratch_name,
    pod_outputs_name,
)

_POLL_SECONDS = 0.05
_UNUSED_SECONDS = 30 * 24 * 3600


class LastingPaths:
    """One host's links from such paths to its own files."""

    def __init__(self, launch: Launch, scratch: Scratch) -> None:
        self._launch, self._scratch = launch, scratch
        self._shared = scratch.shared_inputs
        names = folder_names(launch.inputs).items()
        targets = {name: scratch.inputs / name for source, name in names if not source.volume}
        # The folder that stands for each host's scratch directory of the earlier local jobs.
        self._earlier = {
            local_scratch_name(each.job_id, host): scratch.root / "earlier" / each.job_id
            for each in launch.earlier_outputs
            for host in range(each.hosts)
        }
        targets |= self._earlier
        self._links = _SharedLinks(self._shared, {} if launch.has_container else targets)

    def claim(self) -> None:
        """Reserve a local job's links. Call this before any thread starts."""
        # No other job could follow a link into an overlay.
        folders = (*self._scratch.inputs.glob("*"), *self._scratch.inputs.glob("*/*"))
        has_overlay = any(map(os.path.ismount, folders))
        is_free = self._links.claim()
        if self._links.targets and (has_overlay or not is_free) and mounts.cover(self._shared):
            self._links.release()
            self._links.claim()

    def link(self, inputs: LocalInputs, paths: Mapping[Input, Path]) -> LocalInputs:
        """Make the links, and return the inputs with the paths that the function gets."""
        self._link_earlier_outputs({source.source: path for source, path in paths.items()})
        if not self._links.targets:
            return inputs
        for name, folder in self._earlier.items():
            # That job may have had its copies' real paths.
            (copies := folder / self._scratch.inputs.name).mkdir(exist_ok=True)
            _add_missing(copies, self._scratch.inputs)
            self._lead_to_shared_folder(name)
        own, given = self._links.point(self._add_to_holders_folder), []
        for path in map(Path, inputs.paths):
            is_in_folder = path.is_relative_to(self._scratch.inputs)
            inner = path.relative_to(self._scratch.inputs) if is_in_folder else path
            given.append(str(self._shared / inner if inner.parts[0] in own else path))
        return replace(inputs, paths=given)

    def release(self) -> None:
        self._links.release()

    def _add_to_holders_folder(self, name: str) -> None:
        """The job that holds a link to an earlier job's files may have only a part of them."""
        if name in self._earlier:
            with suppress(OSError):
                _add_missing((self._shared / name).readlink(), self._earlier[name])

    def _link_earlier_outputs(self, paths: Mapping[str, Path]) -> None:
        scratch = self._scratch
        if self._launch.has_container:  # Its name in the commits of earlier releases.
            (scratch.root / "outputs").symlink_to(scratch.outputs)
        for each in sorted(self._launch.earlier_outputs, key=lambda e: (not e.source, len(e.name))):
            top = scratch.root / pod_outputs_name(each.job_id)
            if not self._launch.has_container:
                top = scratch.root / "earlier" / each.job_id / scratch.outputs.name
            link, target = top / each.name, paths[each.source] if each.source else scratch.outputs
            places = [place for place in (link, *link.parents) if place.is_relative_to(top)]
            if not link.exists() and not any(map(Path.is_symlink, places)):  # Inputs may overlap.
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(target / each.inner)

    def _lead_to_shared_folder(self, name: str) -> None:
        """Put a link where an ended job's scratch directory was. It is the same for all jobs."""
        path = self._shared.parent / name
        with suppress(FileExistsError):
            path.symlink_to(Path(self._shared.name, name))
        with suppress(OSError):
            os.utime(path, follow_symlinks=False)
            for other in path.parent.iterdir():
                if other.is_symlink() and other.lstat().st_mtime < time.time() - _UNUSED_SECONDS:
                    other.unlink()


class _SharedLinks:
    """Links in a folder that jobs share. Each leads to its holder's files, or else a waiter's.

    One file has all the locks, which end with their process. Its first byte is locked while links
    change. Each name has two more: one for its holder, and one that all who want it share.
    """

    def __init__(self, folder: Path, targets: Mapping[str, Path]) -> None:
        self._folder, self.targets = folder, targets
        self._locks: int | None = None
        self._released = threading.Event()
        self._waiter: threading.Thread | None = None

    def claim(self) -> bool:
        """Take the names that are free, and return whether all were."""
        if self.targets:
            self._folder.mkdir(mode=0o700, exist_ok=True)
            self._locks = os.open(self._folder / "locks", os.O_RDWR | os.O_CREAT)
            self._released.clear()
        for name in self.targets:
            self._lock(_byte_of(name) + 1, fcntl.LOCK_SH)
        return len(list(filter(self._holds, self.targets))) == len(self.targets)

    def point(self, while_waiting: Callable[[str], None]) -> set[str]:
        """Point the links at their targets, and return the names held. The rest are waited for."""

        def update(names: set[str]) -> set[str]:
            held = self._update(names)
            for name in names - held:
                while_waiting(name)
            return held

        def wait_for(names: set[str]) -> None:
            while names and not self._released.wait(_POLL_SECONDS):
                names -= update(names)

        held = update(set(self.targets))
        if awaited := self.targets.keys() - held:
            self._waiter = threading.Thread(target=wait_for, args=[awaited], daemon=True)
            self._waiter.start()
        return held

    def release(self) -> None:
        """Remove the links that no other job wants, and give the others time to take the rest."""
        if self._locks is None:
            return
        self._released.set()
        if self._waiter:
            self._waiter.join()
        is_handed_over = False
        for name, target in self.targets.items():
            with suppress(OSError):
                if (self._folder / name).readlink() != target:
                    continue
                if self._lock(_byte_of(name) + 1, fcntl.LOCK_EX | fcntl.LOCK_NB):
                    (self._folder / name).unlink()
                else:
                    is_handed_over = True
        os.close(self._locks)
        self._locks = None
        time.sleep(10 * _POLL_SECONDS if is_handed_over else 0)

    def _update(self, names: set[str]) -> set[str]:
        self._lock(0, fcntl.LOCK_EX)
        try:
            held, draft = set(filter(self._holds, names)), self._folder / "draft"
            for name in names:
                if name in held or not (self._folder / name).exists():
                    draft.unlink(missing_ok=True)
                    draft.symlink_to(self.targets[name])
                    draft.replace(self._folder / name)
        finally:
            self._lock(0, fcntl.LOCK_UN)
        return held

    def _holds(self, name: str) -> bool:
        return self._lock(_byte_of(name), fcntl.LOCK_EX | fcntl.LOCK_NB)

    def _lock(self, byte: int, how: int) -> bool:
        assert self._locks is not None
        try:
            fcntl.lockf(self._locks, how, 1, byte)
        except (BlockingIOError, PermissionError):
            return False
        return True


def _add_missing(links: Path, files: Path) -> None:
    """Link to what a folder of links lacks. Nothing is written behind one of them."""
    if not links.exists():
        links.unlink(missing_ok=True)
        links.symlink_to(files)
    elif not links.is_symlink() and files.is_dir():
        for child in files.iterdir():
            _add_missing(links / child.name, child)


def _byte_of(name: str) -> int:
    return 2 + 2 * int.from_bytes(hashlib.sha256(name.encode()).digest()[:7])
