"""Streams a folder of a job's files as a .tar.gz, with the modes, times and links that they had.

A plain tar that ends between two files looks whole, and gzip has a checksum at its end. It is not
asked to compress: weights hardly shrink, and the API server has other work.
"""

from __future__ import annotations

import bisect
import itertools
import posixpath
import tarfile
import time
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

from airflow_provider_kinetic.core.reports.outputs import is_plain, without_folders
from airflow_provider_kinetic.runtime.contract.store import ObjectChanged, ObjectInfo
from airflow_provider_kinetic.runtime.outputs.manifests import parents
from airflow_provider_kinetic.runtime.stores.attributes import attributes_or_age
from airflow_provider_kinetic.ui.downloads import FileTree

# How many files are asked for ahead of their turn. Those of up to a block are also read.
_READ_AHEAD = 8
_BLOCK_BYTES = 2**20


def stream(tree: FileTree, folder: str, sizes: dict[str, int], top: str) -> Iterator[bytes]:
    """Yield the archive of a folder's ``contents``, in which the folder is named ``top``."""
    gzip, pending = zlib.compressobj(0, wbits=16 + zlib.MAX_WBITS), bytearray()
    for block in _Tar(tree, folder, sizes, top).blocks():
        pending += gzip.compress(block)
        if len(pending) >= _BLOCK_BYTES:  # Each block costs the server a switch of threads.
            yield bytes(pending)
            pending.clear()
    yield bytes(pending) + gzip.flush()


class _Tar:
    """Writes the members. ``tarfile`` cannot yield in the middle of a file."""

    def __init__(self, tree: FileTree, folder: str, sizes: dict[str, int], top: str) -> None:
        self._tree, self._folder, self._sizes, self._top = tree, folder, sizes, top
        self._names = sorted(without_folders(sizes))
        self._links: set[str] = set()
        self._folder_times = {folder[:-1]: time.time_ns()}

    def blocks(self) -> Iterator[bytes]:
        now = time.time_ns()
        for info, content in self._files():
            if self._is_behind_link(info.key):
                continue
            attributes = attributes_or_age(info)
            paths = [info.key, *(p for p in parents(info.key) if p.startswith(self._folder))]
            times = dict.fromkeys(paths, now) | dict(zip(paths, attributes.times, strict=False))
            texts = dict(zip(paths, attributes.links, strict=False))
            for path in reversed(paths):
                if link := self._link(path, texts.get(path, "")):
                    self._links.add(path)
                    yield self._header(path, tarfile.SYMTYPE, times[path], link=link)
                    break
                if path != info.key:
                    self._folder_times.setdefault(path, times[path])
            else:
                mode = 0o755 if attributes.is_executable else 0o644
                yield self._header(info.key, tarfile.REGTYPE, times[info.key], mode, info.size)
                yield from content
                yield bytes(-info.size % tarfile.BLOCKSIZE)
        for name in self._sizes:
            if name.endswith("/") and is_plain(name[:-1]) and not self._is_behind_link(name):
                self._folder_times.setdefault(name[:-1], now)
        # Folders come last, as a file that is put in one changes its time.
        for name, modified in sorted(self._folder_times.items()):
            yield self._header(name, tarfile.DIRTYPE, modified)
        yield bytes(2 * tarfile.BLOCKSIZE)

    def _files(self) -> Iterator[tuple[ObjectInfo, Iterable[bytes]]]:
        def fetch(name: str) -> tuple[ObjectInfo, Iterable[bytes]]:
            if (info := self._tree.find(name)) is None:
                raise ObjectChanged(f"{self._tree.own.store.uri}/{name}")
            content = self._tree.read(info)
            return info, list(content) if info.size <= _BLOCK_BYTES else content

        with ThreadPoolExecutor(_READ_AHEAD) as pool:
            futures = (pool.submit(fetch, name) for name in self._names)
            ahead = deque(itertools.islice(futures, _READ_AHEAD))
            while ahead:
                yield ahead.popleft().result()
                ahead.extend(itertools.islice(futures, 1))

    def _link(self, path: str, text: str) -> str:
        """Return the link that a copy stands for, if the archive has the same at its target."""
        if not text or path in self._folder_times:
            return ""
        parent = posixpath.dirname(path)
        target = posixpath.normpath(posixpath.join(parent, text))
        is_same = target != path and self._sizes_at(target) == self._sizes_at(path)
        # In this form ".." only climbs real folders, so no chain of such links can lead out.
        return posixpath.relpath(f"/{target}", f"/{parent}") if is_same else ""

    def _sizes_at(self, path: str) -> dict[str, int | None]:
        # "0" is the character after the slash.
        start, end = (bisect.bisect_left(self._names, path + each) for each in "/0")
        names = (path, *self._names[start:end])
        return {name.removeprefix(path): self._sizes.get(name) for name in names}

    def _is_behind_link(self, name: str) -> bool:
        return not self._links.isdisjoint(parents(name))

    def _header(
        self, path: str, kind: bytes, mtime: int, mode: int = 0o755, size: int = 0, link: str = ""
    ) -> bytes:
        member = tarfile.TarInfo(posixpath.join(self._top, path[len(self._folder) :]))
        member.type, member.mode, member.size, member.linkname = kind, mode, size, link
        member.pax_headers = {"mtime": "{}.{:09}".format(*divmod(max(0, mtime), 10**9))}
        return member.tobuf(tarfile.PAX_FORMAT, "utf-8")
