"""The interface that every store implements."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

from airflow_provider_kinetic.exceptions import KineticError

# Seconds by which the clocks of two stores may differ.
CLOCK_SKEW = 2.0


class Cancelled(BaseException):
    """A file's transfer is no longer wanted. It is no ``Exception``, which a client would retry."""


class ObjectChanged(KineticError):
    """An object is no longer as it was listed."""

    def __init__(self, uri: str) -> None:
        super().__init__(f"{uri} has changed or is gone")


@dataclass
class Meter:
    """The progress of one file's transfer, in bytes. A store need not update ``moved``."""

    size: int = 0
    moved: int = 0
    cancelled: threading.Event = field(default_factory=threading.Event)

    def add(self, moved: int) -> None:
        """Count some bytes, and raise ``Cancelled`` if no more are wanted."""
        self.moved += moved
        self.raise_if_cancelled()

    def raise_if_cancelled(self) -> None:
        if self.cancelled.is_set():
            raise Cancelled


class Attributes(NamedTuple):
    """What a file has besides its name and content. A bucket keeps it in the object's metadata.

    A bucket has no folders or links, so each object also speaks for the folders that it is in. The
    tuples start with the object itself, go on with its folder and outwards, and may end early.
    """

    # Modification times, in nanoseconds.
    times: tuple[int, ...] = ()
    # The text of the symbolic link that each is a copy for, or "".
    links: tuple[str, ...] = ()
    is_executable: bool = False


class ObjectInfo(NamedTuple):
    """An object's key and size, and when its present content was written."""

    key: str
    size: int
    created_at: float
    # It differs between two contents. Where the store has a hash of the content, it is that.
    version: str
    # None in a listing that does not have them. ``download`` then returns them.
    attributes: Attributes | None = None
    # The bucket's own id of this version, if it is known.
    generation: str = ""


class Store(Protocol):
    """A directory or a bucket's prefix, with objects under keys such as ``a/b/c``.

    A reader sees an object whole or not at all.
    """

    @property
    def uri(self) -> str: ...

    def read(self, key: str) -> bytes | None:
        """Return the object, or None if there is none."""

    def exists(self, key: str) -> bool: ...

    def describe(self, key: str) -> ObjectInfo | None:
        """Return the object's size and age, or None if there is none."""

    def write(self, key: str, data: bytes) -> None: ...

    def create(self, key: str, data: bytes) -> bool:
        """Write the object unless it exists, and return whether this call wrote it."""

    def list(self, folder: str, limit: int | None = None) -> dict[str, int]:
        """Return the key and size of every object, up to a limit, at any depth of ``folder``."""

    def scan(self, folder: str) -> Iterator[ObjectInfo]:
        """Yield every object in ``folder`` in the order of their keys. It suits a huge folder."""

    def children(self, prefix: str) -> Iterator[tuple[str, int]]:
        """Yield the key and size of what starts with ``prefix``, and is in no deeper folder.

        A folder's key ends with a slash, and its size is 0. It suits a huge folder.
        """

    def folders(self, folder: str, *, with_empty: bool = False) -> set[str]:
        """Return the names of the folders directly in ``folder``."""

    def make_folder(self, key: str, attributes: Attributes | None = None) -> None:
        """Keep a folder that has no files."""

    def remove_empty_folders(self, key: str) -> None:
        """Remove a folder that has no files, and the empty folders in it."""

    def copy(
        self,
        key: str,
        source: Store,
        source_key: str,
        *,
        replace: bool,
        meter: Meter | None = None,
        attributes: Attributes | None = None,
    ) -> bool:
        """Copy an object of any store. Without ``replace``, return False if ``key`` is taken."""

    def upload(self, key: str, source: Path, meter: Meter | None = None) -> None: ...

    def download(
        self, key: str, target: Path, meter: Meter | None = None, listed: ObjectInfo | None = None
    ) -> Attributes | None:
        """Write the object's bytes to a file. Return its attributes, if ``scan`` has none.

        :param listed: The only version to accept. Any other raises ``ObjectChanged``.
        """

    def peek(self, listed: ObjectInfo) -> Attributes | None:
        """Return the attributes of a listed object that has bytes, or None if it has changed.

        It takes the same rights as a download, and raises as that would.
        """

    def find_version(self, listed: ObjectInfo) -> ObjectInfo | None:
        """Return a version of an object with the listed content, even one that was replaced."""

    def stream(self, key: str) -> Iterator[bytes]:
        """Yield the object in blocks, so that memory does not grow with its size."""

    def delete(self, key: str) -> None:
        """Remove the object, if there is one."""


def gone_error(store: Store, key: str) -> KineticError:
    """Return the error for an object that should exist and does not."""
    return KineticError(f"{store.uri}/{key} is gone from the store.")
