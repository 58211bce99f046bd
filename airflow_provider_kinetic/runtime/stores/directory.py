"""The store implementation for a local directory."""

from __future__ import annotations

import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from airflow_provider_kinetic.exceptions import KineticError
from airflow_provider_kinetic.runtime.contract.store import Meter, ObjectInfo, Store, gone_error

# The name prefix of temporary files, which listings skip.
_TEMP_PREFIX = ".kinetic-draft-"
_BLOCK_BYTES = 2**20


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
                return ObjectInfo(
                    key, status.st_size, status.st_mtime, f"{status.st_size} {status.st_mtime_ns}"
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
        for parent, _, names in os.walk(self.root / folder):
            for name in names:
                if not name.startswith(_TEMP_PREFIX):
                    path = Path(parent, name)
                    with suppress(FileNotFoundError):
                        sizes[path.relative_to(self.root).as_posix()] = path.stat().st_size
            if limit is not None and len(sizes) >= limit:
                break
        return dict(list(sizes.items())[:limit])

    def scan(self, folder: str) -> Iterator[ObjectInfo]:
        return filter(None, map(self.describe, sorted(self.list(folder))))

    def folders(self, folder: str, *, with_empty: bool = False) -> set[str]:
        children = (self.root / folder).glob("*")
        if with_empty:
            return {path.name for path in children if path.is_dir()}
        return {path.name for path in children if any(p.is_file() for p in path.rglob("*"))}

    def make_folder(self, key: str) -> None:
        with self._temp_file(f"{key}/any"):  # This creates the parent folder.
            pass

    def remove_empty_folders(self, key: str) -> None:
        for folder, _, _ in os.walk(self.root / key, topdown=False):
            with suppress(OSError):  # The folder is not empty.
                Path(folder).rmdir()

    def copy(
        self, key: str, source: Store, source_key: str, *, replace: bool, meter: Meter | None = None
    ) -> bool:
        target = self.root / key
        with self._temp_file(key) as temp:
            source.download(source_key, temp, meter)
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

    def download(self, key: str, target: Path, meter: Meter | None = None) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            shutil.copyfile(self.root / key, target)
        except FileNotFoundError:
            raise gone_error(self, key) from None

    def stream(self, key: str) -> Iterator[bytes]:
        try:
            with (self.root / key).open("rb") as file:
                while block := file.read(_BLOCK_BYTES):
                    yield block
        except FileNotFoundError:
            raise gone_error(self, key) from None

    def delete(self, key: str) -> None:
        (self.root / key).unlink(missing_ok=True)

    @contextmanager
    def _temp_file(self, key: str) -> Iterator[Path]:
        """Yield a temporary path beside an object, so that no reader sees a partial write.

        This also creates the parent folders, and turns an ``OSError`` into a ``KineticError``.
        """
        temp = (self.root / key).with_name(f"{_TEMP_PREFIX}{uuid.uuid4().hex}")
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


@contextmanager
def as_file(store: Store, key: str, meter: Meter | None) -> Iterator[Path]:
    """Yield the path of an object of any store. A bucket's is downloaded to a temporary file."""
    if isinstance(store, DirectoryStore):
        yield store.root / key
        return
    with tempfile.TemporaryDirectory() as folder:
        store.download(key, Path(folder, "file"), meter)
        yield Path(folder, "file")
