"""Writing to a job's output location, and removing what unsuccessful attempts left there.

Other jobs and the function itself may write to the same location. So a writer first records the
names of its files in the store, and a later attempt removes exactly those files.

Each link is published as a copy of its target, so that any reader of a bucket finds bytes at every
name. The copy's attributes say which link it is for. In a directory it then becomes that link.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from airflow_provider_kinetic.runtime.contract.documents import Document, UnreadableDocument
from airflow_provider_kinetic.runtime.contract.protocol import CommitExport
from airflow_provider_kinetic.runtime.contract.retry import AccessDenied, LogFn
from airflow_provider_kinetic.runtime.contract.store import Meter, ObjectInfo, Store
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles, read_or_none
from airflow_provider_kinetic.runtime.outputs.manifests import (
    Entry,
    Kind,
    RelativePath,
    Tree,
    attributes_of,
    files_of,
    format_names,
    parents,
)
from airflow_provider_kinetic.runtime.stores import is_bucket_uri
from airflow_provider_kinetic.runtime.stores.attributes import (
    FolderRestorer,
    inner_link_above,
    is_inner_link,
)
from airflow_provider_kinetic.runtime.stores.directory import DirectoryStore, as_file
from airflow_provider_kinetic.runtime.stores.local_files import digest_of
from airflow_provider_kinetic.runtime.stores.transfer import transfer

# A location with fewer objects than this is listed. In a larger one, each name is looked up.
_LISTING_LIMIT = 1000

# Returns where an entry is on a host's disk.
LocalPath = Callable[[str, Entry], Path]


class Upload(NamedTuple):
    """A file that an attempt put in the output location, or was about to."""

    size: int
    digest: str
    # Whether the attempt's own folder in the store also has the file, under the same name.
    is_kept: bool
    # When the object was created. This shows, without a download, whether it was replaced since.
    created_at: float | None = None


def _read_upload(values: list[Any]) -> Upload:
    return Upload(*values)


@dataclass(frozen=True, kw_only=True)
class Publication(Document):
    """The list of files that one host or watcher of an attempt put in the output location."""

    attempt: int
    uri: str
    files: dict[RelativePath, Annotated[Upload, _read_upload]]
    folders: list[RelativePath]
    # The sizes of the files that took the place of another job's. These are never withdrawn.
    replaced: dict[RelativePath, int] = field(default_factory=dict)
    # For the cache, the version that each file had once it was copied, replaced ones included.
    versions: dict[RelativePath, str] = field(default_factory=dict)


@dataclass(frozen=True)
class OutputLocation:
    """Copies one attempt's files to the output location, on behalf of one host or watcher."""

    files: JobFiles
    # The output location itself. The job's own files are in ``files.store``.
    store: Store
    attempt: int
    # Who is writing, such as "host-0" or "watcher".
    writer: str
    log: LogFn
    # Where the host has the files that have not been uploaded to the store.
    local_path: LocalPath | None = None
    # Called before each file is written. Raises if a watcher has already settled the attempt.
    raise_if_settled: Callable[[], None] = lambda: None
    # The ids of the same task's earlier jobs, such as one that was cleared.
    predecessors: Sequence[str] = ()
    # Whether a successful attempt's publication has ``versions``, at a request for each file.
    records_versions: bool = False
    _versions: dict[str, str] = field(default_factory=dict)

    def claim(self, role: str) -> bool:
        """Return whether ``role`` may publish the attempt's files. The first to claim wins."""
        key = self.files.attempt_key(self.attempt, "publisher")
        return self.files.create_or_read(key, role.encode()) == role.encode()

    def publish(self, tree: Tree) -> None:
        """Copy a successful attempt's files to the location, replacing any of the same name."""
        self._withdraw_earlier_attempts()
        self._withdraw_predecessors()
        is_shared = self.store.uri != self.files.default_output_uri
        taken = self._taken_names(tree) if is_shared else set()
        free = {name: entry for name, entry in tree.items() if name not in taken}
        publication = self._write_publication(free)
        # Another job's files are replaced last, once all other files have been copied.
        taken |= self._copy(tree, files_of(tree).keys() - taken, replace=not is_shared)
        self._copy(tree, taken, replace=True)
        self._finish_folders(tree)
        if taken or self._versions:
            sizes = {name: tree[name].size for name in taken}
            publication = replace(publication, replaced=sizes, versions=self._versions)
            self.files.store.write(self._publication_key, publication.to_json())
        if taken:
            self.log(
                f"Replaced {len(taken)} file(s) that were already in {self.store.uri}: "
                f"{format_names(taken)}. It may now mix two jobs' files; give each run and "
                "task its own output_dir."
            )

    def publish_if_free(self, tree: Tree) -> set[str]:
        """Copy a failed attempt's files to the location, unless one of their names is taken.

        Return the names that are taken.
        """
        self._withdraw_earlier_attempts()
        if taken := self._taken_names(tree):
            self._write_publication({})
            return taken
        publication = self._write_publication(tree)
        taken = self._copy(tree, files_of(tree), replace=False)
        self._finish_folders(tree)
        uploads = {name: upload for name, upload in publication.files.items() if name not in taken}

        def add_creation_time(name: str, _: Meter) -> None:
            with suppress(AccessDenied):
                if info := self.store.describe(name):
                    uploads[name] = uploads[name]._replace(created_at=info.created_at)

        transfer(add_creation_time, dict.fromkeys(uploads, 0), self.log)
        self.files.store.write(self._publication_key, replace(publication, files=uploads).to_json())
        return taken

    def has(self, tree: Tree) -> bool:
        """Return whether the job has already published every file of a tree."""
        published = {
            (name, upload.digest)
            for publication in self._publications().values()
            for name, upload in publication.files.items()
            if upload.created_at is not None
        }
        return published >= {(name, entry.digest) for name, entry in files_of(tree).items()}

    def published_versions(self) -> dict[str, str | None]:
        """Return the files that this attempt has put in the location, with any known versions."""
        own = (each for each in self._publications().values() if each.attempt == self.attempt)
        return {n: each.versions.get(n) for each in own for n in (*each.files, *each.replaced)}

    @property
    def _publication_key(self) -> str:
        return f"{self.files.published_prefix}/{self.attempt}-{self.writer}.json"

    def _write_publication(self, tree: Tree) -> Publication:
        """Record in the store which files this writer is about to copy, and return the record."""
        uploads = {
            name: Upload(entry.size, entry.digest, is_kept=entry.key.startswith("attempt-"))
            for name, entry in files_of(tree).items()
        }
        folders = [name for name, entry in tree.items() if entry.kind is Kind.FOLDER]
        uri = self.store.uri
        publication = Publication(attempt=self.attempt, uri=uri, files=uploads, folders=folders)
        self.files.store.write(self._publication_key, publication.to_json())
        return publication

    def _copy(self, tree: Tree, names: Collection[str], *, replace: bool) -> set[str]:
        """Copy files to the location, and return the names that other files already had."""
        taken = set()
        _remove_broken_links(self.store, names)
        if replace:
            _remove_links_above(self.store, names)
        behind_links = _links_above(self.store, names)

        def copy(name: str, meter: Meter) -> None:
            self.raise_if_settled()
            source, key = _source_of(self.files, tree, name, self.local_path)
            attributes = attributes_of(tree, name)
            is_copied = name not in behind_links and self.store.copy(
                name, source, key, replace=replace, meter=meter, attributes=attributes
            )
            # The existing object may be this file, from a call that an outage interrupted.
            upload = Upload(tree[name].size, tree[name].digest, True)
            if is_copied or self._if_unchanged(name, upload):
                self._record_version(name, upload.size)
            else:
                taken.add(name)

        transfer(copy, {name: tree[name].size for name in names}, self.log)
        return taken

    def _finish_folders(self, tree: Tree) -> None:
        """Make the empty folders and, where the location can have them, the links."""
        not_empty = {parent for name in tree for parent in parents(name)}
        empty = tree.keys() - files_of(tree).keys() - not_empty
        for name in empty - _links_above(self.store, empty).keys():
            self.store.make_folder(name, attributes_of(tree, name))
        _restore_links(self.store, tree)
        for name in list(self._versions):
            if any(attributes_of(tree, name).links):  # It may now lead to another file.
                self._record_version(name, tree[name].size)

    def _record_version(self, name: str, size: int) -> None:
        if self.records_versions:
            with suppress(AccessDenied):
                if (info := self.store.describe(name)) and info.size == size:
                    self._versions[name] = info.version

    def _taken_names(self, tree: Tree) -> set[str]:
        """Return the file names that exist in the location, except those this job published."""
        names = set(files_of(tree))
        for publication in self._publications().values():
            names -= publication.files.keys()
        _remove_broken_links(self.store, names)
        behind_links = set(_links_above(self.store, names))
        try:
            listed = self.store.list("", _LISTING_LIMIT)
            if len(listed) < _LISTING_LIMIT:
                return behind_links | (names & listed.keys())
            return behind_links | set(filter(self.store.exists, names))
        except AccessDenied:  # An account that may only add objects cannot replace any.
            return set()

    def _publications(self) -> dict[str, Publication]:
        return publications_to(self.store.uri, self.files, self.log)

    def _withdraw_earlier_attempts(self) -> None:
        if self.attempt == 1:
            return
        for key, publication in self._publications().items():
            if publication.attempt < self.attempt:
                self._withdraw(key, publication)

    def _withdraw_predecessors(self) -> None:
        """Withdraw the files that failed attempts of the task's earlier jobs left."""
        for job_id in self.predecessors:
            earlier = replace(self, files=JobFiles(self.files.store, job_id))
            for key, publication in earlier._publications().items():
                with suppress(UnreadableDocument):
                    outcome = earlier.files.outcome(publication.attempt)
                    if outcome and outcome.failure:
                        earlier._withdraw(key, publication)

    def _withdraw(self, key: str, publication: Publication) -> None:
        """Move an unsuccessful attempt's files from the location to the attempt's own folder."""
        files, attempt = self.files, publication.attempt
        kept: list[str] = []
        removed: list[str] = []
        folder = files.removed_prefix(attempt)
        export = read_or_none(files.store, CommitExport, files.export_key(attempt))
        is_commit = export is not None and export.uri == self.store.uri

        def keep(name: str, _: Meter) -> None:
            upload = publication.files[name]
            if info := self._if_unchanged(name, upload):
                if is_commit or not upload.is_kept:
                    files.store.copy(
                        f"{folder}/{name}",
                        self.store,
                        name,
                        replace=True,
                        attributes=info.attributes,
                    )
                kept.append(name)

        def remove(name: str, _: Meter) -> None:
            self.store.delete(name)
            removed.append(name)

        try:
            # All are kept before any is removed, as one may be a link to another.
            transfer(keep, dict.fromkeys(publication.files, 0), self.log)
            _remove_links_above(self.store, kept)
            transfer(remove, dict.fromkeys(kept, 0), self.log)
            for name in publication.folders:
                self.store.remove_empty_folders(name)
            _remove_broken_links(self.store, [*publication.files, *publication.folders])
        except AccessDenied as error:
            self.log(f"Files of attempt {attempt} of {files.job_id} may be left. {error}")
        if removed:
            self.log(
                f"Removed {len(removed)} file(s) that attempt {attempt} of {files.job_id} left in "
                f"{self.store.uri}. They stay under "
                f"{files.store.uri}/{files.attempt_key(attempt, 'files')}"
            )
        files.store.delete(key)
        # Each publication has part of the commit, so the commit has moved only when none is left.
        attempts_left = {other.attempt for other in self._publications().values()}
        if export and is_commit and attempt not in attempts_left:
            moved = replace(export, uri=f"{files.store.uri}/{folder}")
            files.store.write(files.export_key(attempt), moved.to_json())

    def _if_unchanged(self, name: str, upload: Upload) -> ObjectInfo | None:
        """Return the object with this name, if it is still the file that was uploaded."""
        info = self.store.describe(name)
        if info is None or info.size != upload.size:
            return None
        if upload.created_at is not None:
            return info if info.created_at == upload.created_at else None
        with as_file(self.store, name, Meter(info.size)) as path:
            return info if digest_of(path) == upload.digest else None


def publications_to(uri: str, files: JobFiles, log: LogFn) -> dict[str, Publication]:
    """Return a job's publications to an output location, by their keys in the store."""
    found = {}
    for key in files.store.list(files.published_prefix):
        try:
            publication = files.read(Publication, key) if key.endswith(".json") else None
        except UnreadableDocument as error:
            log(f"Files of an earlier attempt may be left in {uri}: {error}")
            continue
        if publication and publication.uri == uri:
            found[key] = publication
    return found


def copy_to_job_folder(
    files: JobFiles, folder: str, tree: Tree, log: LogFn, local_path: LocalPath | None = None
) -> None:
    """Copy a tree's files, by name, to a folder of the job in the store."""

    def copy(name: str, meter: Meter) -> None:
        source, key = _source_of(files, tree, name, local_path)
        target, attributes = f"{folder}/{name}", attributes_of(tree, name)
        files.store.copy(target, source, key, replace=True, meter=meter, attributes=attributes)

    transfer(copy, {name: entry.size for name, entry in files_of(tree).items()}, log)


def _source_of(
    files: JobFiles, tree: Tree, name: str, local_path: LocalPath | None
) -> tuple[Store, str]:
    """Return the store and key to copy a file from: the job's store, or else the disk."""
    if tree[name].key:
        return files.store, f"{files.prefix}/{tree[name].key}"
    assert local_path is not None
    path = local_path(name, tree[name])
    return DirectoryStore(path.parent), path.name


def _restore_links(location: Store, tree: Tree) -> None:
    """In a directory, make the links of a tree that was published, and set its folders' times."""
    if root := _directory_of(location):
        restorer = FolderRestorer(root)
        for name, entry in tree.items():
            if entry.link or entry.kind is Kind.FOLDER:
                restorer.add(name, attributes_of(tree, name), is_folder=entry.kind is Kind.FOLDER)
        restorer.finish()


def _links_above(location: Store, names: Iterable[str]) -> dict[str, Path]:
    """Return the names that a directory has behind a link to one of its folders, with that link.

    To write or delete such a name would change a file of another name.
    """
    if (root := _directory_of(location)) is None:
        return {}
    return {name: link for name in names if (link := inner_link_above(root, name))}


def _remove_links_above(location: Store, names: Iterable[str]) -> None:
    """Remove the links that ``_links_above`` finds. What they lead to stays."""
    for link in set(_links_above(location, names).values()):
        link.unlink(missing_ok=True)


def _remove_broken_links(location: Store, names: Iterable[str]) -> None:
    """In a directory, remove the links at or above some names whose targets were withdrawn."""
    if root := _directory_of(location):
        for path in {root / each for name in names for each in (name, *parents(name))}:
            if is_inner_link(root, path) and not path.exists():
                path.unlink(missing_ok=True)


def _directory_of(location: Store) -> Path | None:
    return None if is_bucket_uri(location.uri) else Path(location.uri)
