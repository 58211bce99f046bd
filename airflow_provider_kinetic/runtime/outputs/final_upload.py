"""Uploading ``output_dir()`` after the function has ended.

An attempt may replace files in the output location only if all of its hosts succeeded. So each
host first copies its files to the job's own folder, and the last host to finish publishes them all.
"""

from __future__ import annotations

import bisect
import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from airflow_provider_kinetic.exceptions import PackagingError
from airflow_provider_kinetic.runtime.contract.retry import AccessDenied
from airflow_provider_kinetic.runtime.outputs import manifests
from airflow_provider_kinetic.runtime.outputs.manifests import (
    Manifest,
    SavedOutputs,
    Tree,
    files_of,
    format_names,
)
from airflow_provider_kinetic.runtime.outputs.output_folder import OutputFolder
from airflow_provider_kinetic.runtime.outputs.output_location import (
    OutputLocation,
    copy_to_job_folder,
)
from airflow_provider_kinetic.runtime.stores import is_bucket_uri

# The key of a host's final manifest. The groups are the host's rank and its state.
_MANIFEST_KEY = re.compile(r".*/(\d+)-(succeeded|failed)\.json")

_WILDCARD = re.compile(r"[*?\[{%]")


class NoSuchOutput(PackagingError):
    """The function's result has the path of an output that does not exist."""

    @classmethod
    def of(cls, names: list[str]) -> NoSuchOutput:
        return cls(
            f"The function returned the path of {format_names(names)}, and the job saved no such "
            "file; correct the path, or write the file before returning. The outputs are kept, and "
            "the log says where."
        )


@dataclass(frozen=True)
class FinalUpload:
    """Uploads one host's output files at the end of an attempt. Every method is safe to retry."""

    folder: OutputFolder
    location: OutputLocation
    # A manifest with no files, which says how the job's commits were made.
    blank: Manifest = field(default_factory=lambda: Manifest(files={}))

    def after_success(self, owned: Tree, returned: Sequence[str] = ()) -> None:
        """Save the files that this host made, and publish them if no other host is running.

        :param returned: The names that the host's result refers to.
        :raises NoSuchOutput: If no host has made one. The files are kept as a failed attempt's.
        """
        location = self.location
        owned = self._without_lost_copies(owned)
        if self.folder.hosts == 1:
            if missing := self._missing(returned, [owned]):
                self.after_failure(owned, may_publish=True)
                raise NoSuchOutput.of(missing)
            uri = location.store.uri
            # Copies within the service replace a shared bucket's files almost simultaneously.
            if is_bucket_uri(uri) and uri != location.files.default_output_uri:
                owned = self._keep(owned)
            self._publish([owned])
            return
        self._write_manifest(self._keep(owned), "succeeded", returned)
        states = self._host_states()
        if "failed" in states.values():
            self._publish_failed(states)
        elif len(states) == self.folder.hosts:
            saved = [self._read_manifest(host, states[host]) for host in sorted(states)]
            parts = [manifest.files for manifest in saved]
            returner = next((host for host, each in enumerate(saved) if each.returned), 0)
            if missing := self._missing(saved[returner].returned, parts):
                self._publish_failed(states)
                raise NoSuchOutput.of(missing)
            self._publish(parts, returner)
        elif count := len(files_of(owned)):
            location.log(f"Kept {count} output file(s) in {self._kept_uri} until all hosts finish")

    def after_failure(self, owned: Tree, *, may_publish: bool) -> None:
        """Save the files that this host made and, if allowed, publish them without replacing."""
        if not owned:
            return
        self._write_manifest(self._keep(self._without_lost_copies(owned)), "failed")
        self.location.log(f"Kept this attempt's {len(files_of(owned))} file(s) in {self._kept_uri}")
        if may_publish:
            self._publish_failed(self._host_states())

    @property
    def _kept_uri(self) -> str:
        """The URI of the folder that ``_keep`` copies to."""
        return f"{self.location.files.store.uri}/{self._final_files_prefix}"

    def _keep(self, owned: Tree) -> Tree:
        """Copy the files to the job's own folder, by name. Return the tree with their new keys."""
        files, prefix = self.location.files, self._final_files_prefix
        copy_to_job_folder(files, prefix, owned, self.location.log, self.folder.path_of)
        folder = prefix.removeprefix(f"{files.prefix}/")
        return owned | {n: replace(e, key=f"{folder}/{n}") for n, e in files_of(owned).items()}

    @property
    def _final_files_prefix(self) -> str:
        return self.location.files.final_files_prefix(self.folder.attempt, self.folder.host)

    def _without_lost_copies(self, owned: Tree) -> Tree:
        """Clear the key of each file whose committed copy is gone, so it is uploaded from disk.

        A bucket's lifecycle rule can delete committed files.
        """
        files, on_disk = self.location.files, self.folder.last.present
        committed = {name: entry for name, entry in owned.items() if entry.key}
        sizes = files.store.list(f"{files.commits_prefix}/files") if committed else {}
        absent = {entry.digest for entry in self.folder.placeholders.by_inode().values()}
        checked = dict(owned)
        for name, entry in committed.items():
            is_lost = sizes.get(f"{files.prefix}/{entry.key}") != entry.size
            if is_lost and entry.digest not in absent and on_disk[name].digest == entry.digest:
                checked[name] = replace(entry, key="")
        return checked

    def _missing(self, returned: Sequence[str], parts: list[Tree]) -> list[str]:
        """Return the returned names with which no output's name starts.

        A checkpoint may be named by the start of its files' names, or by a pattern for them.
        """
        names = sorted(manifests.without_links(manifests.merge(parts))) if returned else []

        def exists(name: str) -> bool:
            start = _WILDCARD.split(name)[0]
            following = bisect.bisect_left(names, start)
            if following < len(names) and names[following].startswith(start):
                return True
            try:  # The function may have written to the location itself.
                written = self.location.store.scan(posixpath.dirname(start))
                return any(info.key.startswith(start) for info in written)
            except AccessDenied:
                return True

        return [name for name in returned if not exists(name)]

    def _manifest_key(self, host: int, state: str) -> str:
        return self.location.files.attempt_key(self.folder.attempt, f"saved/{host}-{state}.json")

    def _write_manifest(self, kept: Tree, state: str, returned: Sequence[str] = ()) -> None:
        key = self._manifest_key(self.folder.host, state)
        self.location.files.store.write(
            key, Manifest(files=kept, returned=list(returned)).to_json()
        )

    def _read_manifest(self, host: int, state: str) -> Manifest:
        return self.location.files.require(Manifest, self._manifest_key(host, state))

    def _host_states(self) -> dict[int, str]:
        """Return "succeeded" or "failed" for each host that has written its final manifest."""
        files = self.location.files
        keys = files.store.list(files.attempt_key(self.folder.attempt, "saved"))
        matches = [_MANIFEST_KEY.fullmatch(key) for key in keys]
        return {int(match[1]): match[2] for match in matches if match}

    def _publish(self, parts: list[Tree], returner: int = 0) -> None:
        """Publish the files of a successful attempt, unless another host is doing so.

        :param returner: The host whose result has paths, which must lead to its own files.
        """
        location = self.location
        merged, moved = manifests.merge_keeping_all(parts, returner)
        tree = manifests.without_links(merged)
        if not tree and self.folder.attempt == 1 and not location.predecessors:
            return
        location.raise_if_settled()
        if not location.claim(location.writer):
            # The winner may be a watcher that has settled this attempt in the meantime.
            location.raise_if_settled()
            return
        if moved:
            location.log(
                "Several hosts wrote different files of one name. The one committed last, or else "
                f"host {returner}'s, has that name, and the others are {format_names(moved)}"
            )
        location.publish(tree)
        if tree:
            self._write_saved_outputs(parts, merged)
        self._log_saved(tree)

    def _write_saved_outputs(self, parts: list[Tree], published: Tree) -> None:
        names = {entry.digest: name for name, entry in files_of(published).items()} | {"": ""}
        trees = (
            {n: replace(e, key=names[e.digest]) for n, e in part.items() if e.digest in names}
            for part in parts
        )
        saved = SavedOutputs(
            uri=self.location.store.uri, parts=[replace(self.blank, files=tree) for tree in trees]
        )
        self.location.files.store.write(self.location.files.saved_outputs_key, saved.to_json())

    def _publish_failed(self, states: dict[int, str]) -> None:
        """Publish this host's share of a failed attempt's files, without replacing any file."""
        location = self.location
        location.raise_if_settled()
        if not location.claim("hosts that failed"):
            return
        # A host that succeeded may have exited already. Each failed host publishes its own files.
        hosts = [host for host in states if host == self.folder.host or states[host] == "succeeded"]
        parts = [self._read_manifest(host, states[host]).files for host in hosts]
        tree = manifests.without_links(manifests.merge_keeping_all(parts)[0])
        if taken := location.publish_if_free(tree):
            location.log(
                f"{location.store.uri} already has {format_names(taken)}, which a failed attempt "
                "does not replace"
            )
        else:
            self._log_saved(tree)

    def _log_saved(self, tree: Tree) -> None:
        if count := len(files_of(tree)):
            self.location.log(f"Saved {count} output file(s) to {self.location.store.uri}")
