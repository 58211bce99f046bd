"""The store implementation for a local directory."""

from __future__ import annotations

import errno
import os
import shutil
import sys
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from airflow_provider_kinetic.exceptions import KineticError
from airflow_provider_kinetic.runtime.contract.store import (
    Attributes,
    Meter,
    ObjectChanged,
    ObjectInfo,
    Store,
    gone_error,
)
from airflow_provider_kinetic.runtime.stores import attributes as file_attributes
from airflow_provider_kinetic.runtime.stores.attributes import TEMP_PREFIX, is_inner_link

_BLOCK_BYTES = 2**20
# The extended attribute of a file that was given a time: that time, and when it was stored.
_STORED_AT = "user.kinetic.stored-at"
# The most nanoseconds between a file's last write and its move into place.
_RENAME_NANOSECONDS = 10**9


@dataclass(frozen=True)
class DirectoryStore:
    """A store whose objects are files. Each is written to a temporary name and then renamed."""

    root: Path

    @property
    def uri(self) -> str:
        return str(self.root)

    def read(self, key: str) -> bytes | None:
        try:
            return (self.root / key).read_bytes()
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return None

    def exists(self, key: str) -> bool:
        return (self.root / key).is_file()

    def describe(self, key: str) -> ObjectInfo | None:
        if self.exists(key):
            with suppress(FileNotFoundError):
                status = (self.root / key).stat()
                stored_at = _stored_at(self.root / key, status)
                seconds, nanoseconds = divmod(stored_at, 10**9)
                return ObjectInfo(
                    key,
                    status.st_size,
                    created_at=seconds + nanoseconds * 1e-9,  # Rounded as st_mtime is.
                    version=f"{status.st_size} {stored_at}",
                    attributes=file_attributes.read(self.root, key),
                )
        return None

    def write(self, key: str, data: bytes) -> None:
        with self._temp_file(key) as temp:
            temp.write_bytes(data)
            temp.replace(self.root / key)

    def create(self, key: str, data: bytes) -> bool:
        with self._temp_file(key) as temp:
            temp.write_bytes(data)
            try:
                (self.root / key).hardlink_to(temp)
            except FileExistsError:
                return False
        return True

    def list(self, folder: str, limit: int | None = None) -> dict[str, int]:
        sizes = {}
        for parent, folders, names in os.walk(self.root / folder, followlinks=True):
            folders[:] = (name for name in folders if self._is_listed(Path(parent, name)))
            for name in names:
                if not name.startswith(TEMP_PREFIX):
                    path = Path(parent, name)
                    with suppress(FileNotFoundError):
                        sizes[path.relative_to(self.root).as_posix()] = path.stat().st_size
            if limit is not None and len(sizes) >= limit:
                break
        return dict(list(sizes.items())[:limit])

    def scan(self, folder: str) -> Iterator[ObjectInfo]:
        return filter(None, map(self.describe, sorted(self.list(folder))))

    def children(self, prefix: str) -> Iterator[tuple[str, int]]:
        folder, slash, start = prefix.rpartition("/")
        _, folders, files = next(os.walk(self.root / folder), ("", [], []))
        for name in sorted([*files, *(f"{each}/" for each in folders)]):
            key = f"{folder}{slash}{name}"
            if name.startswith(start) and not name.startswith(TEMP_PREFIX):
                with suppress(FileNotFoundError):
                    yield key, 0 if name[-1] == "/" else (self.root / key).stat().st_size

    def folders(self, folder: str, *, with_empty: bool = False) -> set[str]:
        children = (self.root / folder).glob("*")
        if with_empty:
            return {path.name for path in children if path.is_dir()}
        return {path.name for path in children if any(p.is_file() for p in path.rglob("*"))}

    def make_folder(self, key: str, attributes: Attributes | None = None) -> None:
        with self._temp_file(f"{key}/any"):  # This creates the parent folder.
            pass
        if attributes:
            file_attributes.set_on_file(self.root / key, attributes)

    def remove_empty_folders(self, key: str) -> None:
        for folder, _, _ in os.walk(self.root / key, topdown=False):
            with suppress(OSError):  # The folder is not empty.
                Path(folder).rmdir()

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
        target = self.root / key
        with self._temp_file(key) as temp:
            source.download(source_key, temp, meter)
            if attributes:
                _set_attributes(temp, attributes)
            if not replace:
                try:
                    target.hardlink_to(temp)
                    return True
                except OSError:  # The name is taken, or this file system has no hard links.
                    if target.exists():
                        return False
            temp.replace(target)
        return True

    def upload(self, key: str, source: Path, meter: Meter | None = None) -> None:
        with self._temp_file(key) as temp:
            shutil.copyfile(source, temp)
            temp.replace(self.root / key)

    def download(
        self, key: str, target: Path, meter: Meter | None = None, listed: ObjectInfo | None = None
    ) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            shutil.copyfile(self.root / key, target)
        except FileNotFoundError:
            if not listed:
                raise gone_error(self, key) from None
        if listed and not self.find_version(listed):
            raise ObjectChanged(f"{self.uri}/{key}")

    def peek(self, listed: ObjectInfo) -> Attributes | None:
        return now.attributes if (now := self.find_version(listed)) else None

    def find_version(self, listed: ObjectInfo) -> ObjectInfo | None:
        now = self.describe(listed.key)
        return now if now and now.version == listed.version else None

    def stream(self, key: str) -> Iterator[bytes]:
        try:
            with (self.root / key).open("rb") as file:
                while block := file.read(_BLOCK_BYTES):
                    yield block
        except FileNotFoundError:
            raise gone_error(self, key) from None

    def delete(self, key: str) -> None:
        (self.root / key).unlink(missing_ok=True)

    def _is_listed(self, folder: Path) -> bool:
        """Return whether to list a folder. A link is followed within the store, unless it loops."""
        if not folder.is_symlink():
            return not folder.name.startswith(TEMP_PREFIX)
        real = folder.resolve()
        is_loop = any(parent.resolve().is_relative_to(real) for parent in folder.parents)
        return is_inner_link(self.root, folder) and not is_loop

    @contextmanager
    def _temp_file(self, key: str) -> Iterator[Path]:
        """Yield a temporary path beside an object, so that no reader sees a partial write.

        This also creates the parent folders, and turns an ``OSError`` into a ``KineticError``.
        """
        temp = (self.root / key).with_name(f"{TEMP_PREFIX}{uuid.uuid4().hex}")
        try:
            temp.parent.mkdir(parents=True, exist_ok=True)
            yield temp
        except OSError as error:
            raise KineticError(
                f"Cannot write {self.uri}/{key} ({error.strerror}); check that the directory is "
                "writable and its disk has room."
            ) from error
        finally:
            with suppress(OSError):
                temp.unlink()


def _set_attributes(path: Path, attributes: Attributes) -> None:
    """Give a new file its attributes, and keep the time of writing that they replace."""
    written_at = path.stat().st_mtime_ns
    file_attributes.set_on_file(path, attributes)
    if sys.platform == "linux":
        with suppress(OSError):
            os.setxattr(path, _STORED_AT, b"%d %d" % (path.stat().st_mtime_ns, written_at))


def _stored_at(path: Path, status: os.stat_result) -> int:
    """Return when a file's content came into the store, in nanoseconds."""
    if sys.platform == "linux":
        try:
            given, stored_at = map(int, os.getxattr(path, _STORED_AT).split())
            return stored_at if given == status.st_mtime_ns else status.st_mtime_ns
        except (OSError, ValueError) as error:
            if getattr(error, "errno", None) != errno.ENOTSUP:
                return status.st_mtime_ns
    # Without extended attributes there is only the ctime, which a chmod moves too.
    was_given_time = abs(status.st_ctime_ns - status.st_mtime_ns) > _RENAME_NANOSECONDS
    return status.st_ctime_ns if was_given_time else status.st_mtime_ns


@contextmanager
def as_file(store: Store, key: str, meter: Meter | None) -> Iterator[Path]:
    """Yield the path of an object of any store. A bucket's is downloaded to a temporary file."""
    if isinstance(store, DirectoryStore):
        yield store.root / key
        return
    with tempfile.TemporaryDirectory() as folder:
        store.download(key, Path(folder, "file"), meter)
        yield Path(folder, "file")
