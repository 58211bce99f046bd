"""A job's durable output location, which other jobs and the function itself may write to.

Whoever puts files there first lists them in the store. So a later attempt can take back exactly
what an earlier one left, and nothing else.
"""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from airflow_provider_kinetic.runtime.contract.documents import Document, UnreadableDocument
from airflow_provider_kinetic.runtime.contract.protocol import CommitExport
from airflow_provider_kinetic.runtime.contract.retry import AccessDenied, LogFn
from airflow_provider_kinetic.runtime.contract.store import Meter, Store
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles
from airflow_provider_kinetic.runtime.outputs.manifests import (
    Kind,
    RelativePath,
    Tree,
    files_of,
    parents,
    some_of,
)
from airflow_provider_kinetic.runtime.stores.local_files import digest_of
from airflow_provider_kinetic.runtime.stores.transfer import transfer

# A location with fewer objects is listed. In a larger one, each name is looked up.
_LISTING_LIMIT = 1000


class Upload(NamedTuple):
    """A file that an attempt put in the output location, or was about to."""

    size: int
    digest: str
    # Whether the attempt's own folder in the store has it too, under its name.
    is_kept: bool
    # The object's time of creation, which shows without reading it that nobody has replaced it.
    created_at: float | None = None


def _read_upload(values: list[Any]) -> Upload:
    return Upload(*values)


@dataclass(frozen=True, kw_only=True)
class Publication(Document):
    """What one host or watcher of one attempt put in the output location."""

    attempt: int
    uri: str
    files: dict[RelativePath, Annotated[Upload, _read_upload]]
    folders: list[RelativePath]


@dataclass(frozen=True)
class OutputLocation:
    """The output location, as one writer of one attempt uses it."""

    files: JobFiles
    store: Store
    attempt: int
    # Such as "host-0".
    writer: str
    log: LogFn
    # The folder that has the entries which are not in the store.
    local: Store | None = None
    # Called before each file is written. It raises if the attempt was given up.
    check_not_given_up: Callable[[], None] = lambda: None
    # The ids of the same task's earlier jobs, such as one that was cleared.
    predecessors: Sequence[str] = ()

    def claim(self, role: str) -> bool:
        """Say whether this role is the one that fills the location for the attempt."""
        key = self.files.attempt_key(self.attempt, "publisher")
        return self.files.decide(key, role.encode()) == role.encode()

    def publish(self, tree: Tree) -> None:
        """Put a successful attempt's files there, in the place of any of the same name."""
        self._withdraw_earlier_attempts()
        self._withdraw_predecessors()
        if self.store.uri == self.files.default_output_uri:  # No other job writes here.
            self._record(tree)
            self._copy(tree, files_of(tree), replace=True)
            self._make_empty_folders(tree)
            return
        taken = self._taken(tree)
        self._record({name: entry for name, entry in tree.items() if name not in taken})
        # Another job's files are replaced last, once all else has arrived.
        taken |= self._copy(tree, files_of(tree).keys() - taken, replace=False)
        self._make_empty_folders(tree)
        self._copy(tree, taken, replace=True)
        if taken:
            self.log(
                f"Replaced {len(taken)} file(s) that were already in {self.store.uri}: "
                f"{some_of(taken)}. It may now mix two jobs' files; give each run and task its own "
                "output_dir."
            )

    def publish_if_free(self, tree: Tree) -> set[str]:
        """Put a failed attempt's files there, unless some names are taken. Return those names."""
        self._withdraw_earlier_attempts()
        if taken := self._taken(tree):
            self._record({})
            return taken
        publication = self._record(tree)
        taken = self._copy(tree, files_of(tree), replace=False)
        self._make_empty_folders(tree)
        uploads = {}

        def describe(name: str, _: Meter) -> None:
            uploads[name] = publication.files[name]
            with suppress(AccessDenied):
                if found := self.store.describe(name):
                    uploads[name] = uploads[name]._replace(created_at=found.created_at)

        transfer(describe, dict.fromkeys(publication.files.keys() - taken, 0), self.log)
        self.files.store.write(self._key, replace(publication, files=uploads).to_json())
        return taken

    def has(self, tree: Tree) -> bool:
        """Say whether the job has already put all of a tree's files there."""
        there = {
            (name, upload.digest)
            for publication in self._publications().values()
            for name, upload in publication.files.items()
            if upload.created_at is not None
        }
        return there >= {(name, entry.digest) for name, entry in files_of(tree).items()}

    @property
    def _key(self) -> str:
        return f"{self.files.published_prefix}/{self.attempt}-{self.writer}.json"

    def _record(self, tree: Tree) -> Publication:
        publication = Publication(
            attempt=self.attempt,
            uri=self.store.uri,
            files={
                name: Upload(entry.size, entry.digest, entry.key.startswith("attempt-"))
                for name, entry in files_of(tree).items()
            },
            folders=[name for name, entry in tree.items() if entry.kind is Kind.FOLDER],
        )
        self.files.store.write(self._key, publication.to_json())
        return publication

    def _copy(self, tree: Tree, names: Collection[str], *, replace: bool) -> set[str]:
        """Copy files, and return the names that were taken."""
        taken = set()

        def copy(name: str, meter: Meter) -> None:
            self.check_not_given_up()
            source, key = self.files.store, f"{self.files.prefix}/{tree[name].key}"
            if not tree[name].key:
                assert self.local is not None
                source, key = self.local, name
            if self.store.copy(name, source, key, replace=replace, meter=meter):
                return
            # A call that was cut short by an outage may have copied it already.
            if not self._still_holds(name, Upload(tree[name].size, tree[name].digest, True)):
                taken.add(name)

        transfer(copy, {name: tree[name].size for name in names}, self.log)
        return taken

    def _make_empty_folders(self, tree: Tree) -> None:
        not_empty = {parent for name in tree for parent in parents(name)}
        for name in tree.keys() - files_of(tree).keys() - not_empty:
            self.store.make_folder(name)

    def _taken(self, tree: Tree) -> set[str]:
        """Return the names of files that are there, and that this attempt did not put there."""
        names = set(files_of(tree))
        for publication in self._publications().values():
            names -= publication.files.keys()
        try:
            listed = self.store.list("", _LISTING_LIMIT)
            if len(listed) < _LISTING_LIMIT:
                return names & listed.keys()
            return set(filter(self.store.exists, names))
        except AccessDenied:  # An account that may only add objects cannot replace any.
            return set()

    def _publications(self) -> dict[str, Publication]:
        found = {}
        for key in self.files.store.list(self.files.published_prefix):
            if not key.endswith(".json"):
                continue
            try:
                publication = self.files.read(Publication, key)
            except UnreadableDocument as error:
                self.log(f"Files of an earlier attempt may be left in {self.store.uri}: {error}")
                continue
            if publication and publication.uri == self.store.uri:
                found[key] = publication
        return found

    def _withdraw_earlier_attempts(self) -> None:
        if self.attempt == 1:
            return
        for key, publication in self._publications().items():
            if publication.attempt < self.attempt:
                self._withdraw(key, publication)

    def _withdraw_predecessors(self) -> None:
        for job_id in self.predecessors:
            earlier = replace(self, files=JobFiles(self.files.store, job_id))
            for key, publication in earlier._publications().items():
                with suppress(UnreadableDocument):
                    outcome = earlier.files.outcome(publication.attempt)
                    if outcome and outcome.failure:
                        earlier._withdraw(key, publication)

    def _withdraw(self, key: str, publication: Publication) -> None:
        """Move an unsuccessful attempt's files from the location to the attempt's own folder."""
        files, attempt, removed = self.files, publication.attempt, []
        folder = files.attempt_key(attempt, "files/removed")
        export = None
        with suppress(UnreadableDocument):
            export = files.read(CommitExport, files.export_key(attempt))
        is_commit = export is not None and export.uri == self.store.uri

        def withdraw(name: str, _: Meter) -> None:
            upload = publication.files[name]
            if self._still_holds(name, upload):
                if is_commit or not upload.is_kept:
                    files.store.copy(f"{folder}/{name}", self.store, name, replace=True)
                self.store.delete(name)
                removed.append(name)

        try:
            transfer(withdraw, dict.fromkeys(publication.files, 0), self.log)
            for name in publication.folders:
                self.store.remove_empty_folders(name)
        except AccessDenied as error:
            self.log(f"Files of attempt {attempt} of {files.job_id} may be left. {error}")
        if removed:
            self.log(
                f"Removed {len(removed)} file(s) that attempt {attempt} of {files.job_id} left in "
                f"{self.store.uri}. They stay under "
                f"{files.store.uri}/{files.attempt_key(attempt, 'files')}"
            )
        files.store.delete(key)
        # Not before the last of the attempt's publications, each of which has a part of it.
        others = (each for each in self._publications().values() if each.attempt == attempt)
        if export and is_commit and not any(others):
            moved = replace(export, uri=f"{files.store.uri}/{folder}")
            files.store.write(files.export_key(attempt), moved.to_json())

    def _still_holds(self, name: str, upload: Upload) -> bool:
        found = self.store.describe(name)
        if found is None or found.size != upload.size:
            return False
        if upload.created_at is not None:
            return found.created_at == upload.created_at
        with tempfile.TemporaryDirectory() as folder:
            self.store.download(name, Path(folder, "file"), Meter(found.size))
            return digest_of(Path(folder, "file")) == upload.digest
