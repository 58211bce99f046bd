"""A store in a directory of this machine."""

from __future__ import annotations

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from airflow_provider_kinetic.exceptions import KineticError
from airflow_provider_kinetic.runtime.contract.store import Meter, ObjectInfo, Store

_DRAFT_PREFIX = ".kinetic-draft-"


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
        if not self.exists(key):
            return None
        with suppress(FileNotFoundError):
            status = (self.root / key).stat()
            return ObjectInfo(key, status.st_size, status.st_mtime)
        return None

    def write(self, key: str, data: bytes) -> None:
        with self._draft(key) as draft:
            draft.write_bytes(data)
            draft.replace(self.root / key)

    def create(self, key: str, data: bytes) -> bool:
        with self._draft(key) as draft:
            draft.write_bytes(data)
            try:
                (self.root / key).hardlink_to(draft)
            except FileExistsError:
                return False
        return True

    def list(self, folder: str, limit: int | None = None) -> dict[str, int]:
        sizes = {}
        for parent, _, names in os.walk(self.root / folder):
            for name in names:
                if not name.startswith(_DRAFT_PREFIX):
                    path = Path(parent, name)
                    with suppress(FileNotFoundError):
                        sizes[path.relative_to(self.root).as_posix()] = path.stat().st_size
            if limit is not None and len(sizes) >= limit:
                break
        return dict(list(sizes.items())[:limit])

    def scan(self, folder: str) -> Iterator[ObjectInfo]:
        return filter(None, map(self.describe, sorted(self.list(folder))))

    def folders(self, folder: str, *, with_empty: bool = False) -> set[str]:
        inside = (self.root / folder).glob("*")
        if with_empty:
            return {path.name for path in inside if path.is_dir()}
        return {path.name for path in inside if any(p.is_file() for p in path.rglob("*"))}

    def make_folder(self, key: str) -> None:
        with self._draft(f"{key}/any"):
            pass

    def remove_empty_folders(self, key: str) -> None:
        for folder, _, _ in os.walk(self.root / key, topdown=False):
            with suppress(OSError):  # It is not empty.
                Path(folder).rmdir()

    def copy(
        self, key: str, source: Store, source_key: str, *, replace: bool, meter: Meter | None = None
    ) -> bool:
        target = self.root / key
        with self._draft(key) as draft:
            source.download(source_key, draft, meter)
            if not replace:
                try:
                    target.hardlink_to(draft)
                    return True
                except OSError:  # The name is taken, or this file system has no hard links.
                    if target.exists():
                        return False
            draft.replace(target)
        return True

    def upload(self, key: str, source: Path, meter: Meter | None = None) -> None:
        with self._draft(key) as draft:
            shutil.copyfile(source, draft)
            draft.replace(self.root / key)

    def download(self, key: str, target: Path, meter: Meter | None = None) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            shutil.copyfile(self.root / key, target)
        except FileNotFoundError:
            raise KineticError(f"{self.uri}/{key} is gone from the store.") from None

    def delete(self, key: str) -> None:
        (self.root / key).unlink(missing_ok=True)

    @contextmanager
    def _draft(self, key: str) -> Iterator[Path]:
        """Yield a temporary path beside the object, so that nobody reads a half-written one."""
        draft = (self.root / key).with_name(f"{_DRAFT_PREFIX}{uuid.uuid4().hex}")
        try:
            draft.parent.mkdir(parents=True, exist_ok=True)
            yield draft
        except OSError as error:
            raise KineticError(
                f"Cannot write {self.uri}/{key} ({error.strerror}); check that the directory is "
                "writable and its disk has room."
            ) from error
        finally:
            with suppress(OSError):
                draft.unlink()
