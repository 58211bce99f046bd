"""Checkpoint files on a host's own disk, which PyTorch's trainers take for one that all share."""

from __future__ import annotations

import hashlib
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from airflow_provider_kinetic.integrations import _torch_ranks
from airflow_provider_kinetic.runtime.contract.group import Ranks
from airflow_provider_kinetic.runtime.contract.scratch import Scratch

_CHUNK_BYTES = 64 * 1024**2


class _Version(NamedTuple):
    modified_at: float
    digest: bytes


def is_committed(folder: Path) -> bool:
    """Return whether a restart of this job gets back what is saved in ``folder``."""
    scratch = Scratch.current()
    roots = (scratch.outputs, scratch.work) if scratch else ()
    return any(folder.resolve().is_relative_to(root.resolve()) for root in roots)


def share(path: Path, *, is_first_on_host: bool, ignore: str | None = None) -> list[Path]:
    """Give every host the whole of a file, or of a folder that each has a part of.

    Every rank must call this. Of a file that differs between hosts, all get the newest: the others
    are what a restart restored.

    :param ignore: Leave out the folder's entries whose names start with this.
    :return: The files that this rank has added to its host.
    """
    if Ranks.own().hosts == 1:
        return []
    by_rank = _torch_ranks.from_all(_versions(path, ignore) if is_first_on_host else None)
    hosts = {rank: versions for rank, versions in enumerate(by_rank) if versions is not None}
    added = []
    for name in sorted({name for versions in hosts.values() for name in versions}):
        copies = {rank: versions[name] for rank, versions in hosts.items() if name in versions}
        sender = max(copies, key=copies.__getitem__)
        up_to_date = {rank for rank in copies if copies[rank].digest == copies[sender].digest}
        if receivers := hosts.keys() - up_to_date:
            _send(path / name, sender, receivers)
        if _torch_ranks.own_rank() in receivers - copies.keys():
            added.append(path / name)
    _torch_ranks.from_all(None)  # A host's other ranks wait until its first has written the files.
    return added


def _versions(path: Path, ignore: str | None) -> dict[str, _Version]:
    versions = {}
    for file in path.rglob("*") if path.is_dir() else [path]:
        name = str(file.relative_to(path))
        if file.is_file() and not (ignore and name.startswith(ignore)):
            with file.open("rb") as content:
                digest = hashlib.file_digest(content, "sha256").digest()
            versions[name] = _Version(file.stat().st_mtime, digest)
    return versions


def _send(file: Path, sender: int, receivers: set[int]) -> None:
    rank = _torch_ranks.own_rank()
    with ExitStack() as stack:
        source = stack.enter_context(file.open("rb")) if rank == sender else None
        target = None
        if rank in receivers:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.unlink(missing_ok=True)  # It may be a link to another checkpoint.
            target = stack.enter_context(file.open("wb"))
        while chunk := _torch_ranks.from_rank(sender, source.read(_CHUNK_BYTES) if source else b""):
            if target:
                target.write(chunk)
