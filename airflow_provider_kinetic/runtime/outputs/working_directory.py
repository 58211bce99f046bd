"""Finds the files that a job has made, changed or deleted in its working directory."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from airflow_provider_kinetic.runtime.contract import left_behind, source_folder
from airflow_provider_kinetic.runtime.contract.retry import LogFn
from airflow_provider_kinetic.runtime.contract.scratch import Scratch
from airflow_provider_kinetic.runtime.contract.secrets import may_hold_credentials
from airflow_provider_kinetic.runtime.contract.skipped_files import IgnorePattern, belongs_to_a_tool
from airflow_provider_kinetic.runtime.outputs.manifests import Entry, Tree, files_of, format_names

# The folder, among the saved files, for what the job wrote into its inputs.
_INPUTS = "_inputs_"
# A larger file is a model or data, whatever it is called and whichever bytes it happens to hold.
_MAX_CREDENTIALS_BYTES = 64 * 2**10
_KEY_STORE_SUFFIXES = (".p12", ".pfx", ".keytab")
_CORE_DUMP = re.compile(r"core(\.\d+)?")
_NOT_IN_A_KEY = re.compile(r"[\r\n\ud800-\udfff]")


class WorkingDirectory:
    """A host's copy of the files that were sent, of which the working directory is a part.

    :param ignores: The patterns of each ``.kineticignore``, by its folder, outermost first.
    :param secrets: The values of the job's secret variables.
    """

    def __init__(
        self,
        scratch: Scratch,
        ignores: Mapping[str, Sequence[IgnorePattern]],
        secrets: Iterable[str] = (),
    ) -> None:
        self._scratch = scratch
        self.root, source = scratch.files.resolve(), scratch.source.resolve()
        self._ignores = [
            (source / folder, pattern) for folder in ignores for pattern in ignores[folder]
        ]
        self._secrets = {os.fsencode(secret.strip()) for secret in secrets} - {b""}
        self._sent: dict[str, tuple[int, int, int]] = {}
        # The folders that hold the job's copies of its inputs, by their names in the outputs.
        self._inputs: dict[str, Path] = {}
        # What the last listing left out that a user may miss, by the reason.
        self._left_out: dict[str, list[str]] = {}

    def mark_as_sent(self) -> None:
        """Note the files that are there now, none of which the job has made."""
        for parent, folders, names in os.walk(self.root):
            for path in (f"{parent}/{name}" for name in (*folders, *names)):
                self._sent[path] = _version(os.lstat(path))

    def deleted(self) -> list[str]:
        """Return what was sent and is gone. A restart needs its code, so Python does not count."""
        gone = (path for path in self._sent if not os.path.lexists(path))
        return [self.name_of(Path(path)) for path in gone if not path.endswith(".py")]

    def delete(self, names: Iterable[str]) -> None:
        """Delete again what ``deleted`` returned in an earlier attempt."""
        for path in sorted(map(self.path_of, names), reverse=True):
            if str(path) in self._sent:
                with suppress(OSError):  # A folder may still have Python files.
                    if path.is_dir() and not path.is_symlink():
                        path.rmdir()
                    else:
                        path.unlink()

    def add_inputs(self, folders: Iterable[Path]) -> None:
        """From now on, also list what the job has written into its copies of inputs."""
        self._inputs = {f"{_INPUTS}/{n}": path.resolve() for n, path in enumerate(folders, 1)}
        self._ignores[:0] = [
            (folder, pattern)
            for folder in self._inputs.values()
            for base, pattern in self._ignores
            if self._scratch.work.resolve().is_relative_to(base)
        ]

    def new_files(self) -> dict[str, Path]:
        """Return the files and links to save, by their names in the outputs' folder for them."""
        self._left_out = {}
        outputs = self._scratch.outputs.resolve()
        found = list(self._walk(self.root, outputs, self._is_changed))
        for folder in self._inputs.values():
            # The runner writes its instructions just before it starts the function.
            began = self._scratch.instructions.stat().st_ctime_ns
            found += self._walk(folder, outputs, functools.partial(_is_newer, began))
        return {self.name_of(path): path for path in found}

    def stamps(self) -> set[tuple[str, int, int]]:
        """Return the path, size and mtime of each file to save."""
        stamps = set()
        for path in self.new_files().values():
            with suppress(OSError):
                status = path.stat()
                stamps.add((str(path), status.st_size, status.st_mtime_ns))
        return stamps

    def is_placeholder(self, path: Path) -> bool:
        """Return whether a path is the link for a file that was not sent, which acts as a file."""
        return left_behind.is_link(self._scratch, path)

    def log_saved(self, tree: Tree, log: LogFn) -> None:
        """Say how much of a host's final files is from here, and what the listing left out."""
        if sizes := {n: entry.size for n, entry in files_of(tree).items() if entry.is_from_work}:
            size = sum(sizes.values())
            amount = f"{size / 2**20:,.1f} MiB" if size >= 2**20 else f"{size:,} bytes"
            log(
                f"Saving {len(sizes)} file(s), {amount}, of the working directory: "
                f"{format_names(sizes)}"
            )
        for reason, names in self._left_out.items():
            log(
                f"Files of the working directory that are not saved, as {reason}: "
                f"{format_names(names)}. To keep one, save it in kinetic.output_dir()."
            )

    def name_of(self, path: Path) -> str:
        for name, folder in self._inputs.items():
            if path.is_relative_to(folder):
                return f"{name}/{path.relative_to(folder)}"
        return source_folder.work_name(self._scratch, path)

    def path_of(self, name: str) -> Path:
        """Return where a file belongs. This is the reverse of ``name_of``."""
        folder, parts = self._scratch.work.resolve(), name.split("/")
        if self._inputs and parts[0] == _INPUTS:
            return self._inputs.get("/".join(parts[:2]), self.root).joinpath(*parts[2:])
        while parts[:1] == [source_folder.PARENT_FOLDER] and folder != self.root:
            folder, parts = folder.parent, parts[1:]
        return folder.joinpath(*parts)

    def _walk(
        self, folder: Path, outputs: Path, is_new: Callable[[os.DirEntry[str]], bool]
    ) -> Iterator[Path]:
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except FileNotFoundError:  # Another process of the job has just removed it.
            return
        except PermissionError:
            self._leave_out(folder, "they cannot be read")
            return
        for entry in entries:
            with suppress(FileNotFoundError):
                if entry.is_dir(follow_symlinks=False):
                    # A command's outputs are a folder of its working directory.
                    if (path := Path(entry.path)) == outputs or belongs_to_a_tool(path):
                        continue
                    if not self._is_hidden(path):
                        yield from self._walk(path, outputs, is_new)
                    elif entry.path not in self._sent:
                        self._leave_out(path, "they are hidden")
                elif is_new(entry) and self._is_kept(path := Path(entry.path)):
                    yield path

    def _is_changed(self, entry: os.DirEntry[str]) -> bool:
        if entry.is_symlink() and self.is_placeholder(Path(entry.path)):
            return entry.is_file()
        return self._sent.get(entry.path) != _version(entry.stat(follow_symlinks=False))

    def _is_kept(self, path: Path) -> bool:
        if not (path.is_symlink() or path.is_file()):
            return False
        if self._is_hidden(path):
            return self._leave_out(path, "they are hidden")
        if self._is_ignored(path):
            return self._leave_out(path, "a .kineticignore lists them")
        if _NOT_IN_A_KEY.search(str(path)):
            return self._leave_out(path, "their names have a line break or are not UTF-8")
        if path.is_symlink() and not self.is_placeholder(path):
            return True
        if not os.access(path, os.R_OK):
            return self._leave_out(path, "they cannot be read")
        if self._holds_credentials(path):
            return self._leave_out(path, "they may hold credentials")
        return True

    def _is_hidden(self, path: Path) -> bool:
        """Return whether a path has a hidden name, in the working directory itself or above it.

        Tools keep their settings there. Further down, such a name is a part of what the job
        saved, as the ``.metadata`` of a PyTorch checkpoint is.
        """
        is_hidden = path.name.startswith(".")
        return is_hidden and self._scratch.work.resolve().is_relative_to(path.parent)

    def _leave_out(self, path: Path, reason: str) -> bool:
        self._left_out.setdefault(reason, []).append(repr(self.name_of(path))[1:-1])
        return False

    def _is_ignored(self, file: Path) -> bool:
        """Return whether the last pattern that matches the file, or a folder of it, excludes it."""
        for path in (file, *file.parents) if self._ignores else ():
            for folder, pattern in reversed(self._ignores):
                if folder in path.parents and pattern.matches(path, folder):
                    if pattern.excludes:
                        return True
                    break
        return False

    def _holds_credentials(self, path: Path) -> bool:
        if _CORE_DUMP.fullmatch(path.name):  # It has the process's variables.
            with path.open("rb") as file:
                return file.read(4) == b"\x7fELF"
        if path.stat().st_size > _MAX_CREDENTIALS_BYTES:
            return False
        content = path.read_bytes()
        if b"\0" in content:
            return path.suffix in _KEY_STORE_SUFFIXES
        return content.strip() in self._secrets or may_hold_credentials(path)


def is_from_input(name: str, entry: Entry) -> bool:
    """Return whether an output is something that the job wrote into its copy of an input."""
    return entry.is_from_work and name.split("/")[1:2] == [_INPUTS]


def _is_newer(time_ns: int, entry: os.DirEntry[str]) -> bool:
    return entry.stat(follow_symlinks=False).st_ctime_ns > time_ns


def _version(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
