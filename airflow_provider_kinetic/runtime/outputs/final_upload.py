"""Saving ``output_dir()`` when the function has ended.

Only an attempt whose every host succeeded may replace a file in the output location. So each host
first keeps its files in the job's own folder, and the last to finish publishes those of all.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from airflow_provider_kinetic.runtime.contract.store import Meter
from airflow_provider_kinetic.runtime.outputs import commit_index, manifests
from airflow_provider_kinetic.runtime.outputs.manifests import Manifest, Tree, files_of, some_of
from airflow_provider_kinetic.runtime.outputs.output_folder import OutputFolder
from airflow_provider_kinetic.runtime.outputs.output_location import OutputLocation
from airflow_provider_kinetic.runtime.stores import is_bucket_uri
from airflow_provider_kinetic.runtime.stores.directory import DirectoryStore
from airflow_provider_kinetic.runtime.stores.transfer import transfer

_SAVED_NAME = re.compile(r".*/(\d+)-(succeeded|failed)\.json")


@dataclass(frozen=True)
class FinalUpload:
    """One host's share of saving an attempt's files. Each method can be repeated after an error."""

    folder: OutputFolder
    location: OutputLocation

    def after_success(self, owned: Tree) -> None:
        folder, location, owned = self.folder, self.location, self._without_lost_copies(owned)
        if folder.hosts == 1:
            uri = location.store.uri
            # A shared bucket gets copies from the store, which replace its files all but at once.
            if is_bucket_uri(uri) and uri != location.files.default_output_uri:
                owned = self.keep(owned)
            self._publish([owned])
            return
        self._announce(self.keep(owned), "succeeded")
        saved = self._saved()
        if any(state == "failed" for state, _ in saved.values()):
            self._publish_failed(saved)
        elif len(saved) == folder.hosts:
            self._publish(self._read([key for _, key in saved.values()]))
        elif count := len(files_of(owned)):
            location.log(f"Kept {count} output file(s) in {self.kept_uri} until all hosts finish")

    def after_failure(self, owned: Tree, *, may_publish: bool) -> None:
        if not owned:
            return
        self._announce(self.keep(self._without_lost_copies(owned)), "failed")
        self.location.log(f"Kept this attempt's {len(files_of(owned))} file(s) in {self.kept_uri}")
        if may_publish:
            self._publish_failed(self._saved())

    @property
    def kept_uri(self) -> str:
        return f"{self.location.files.store.uri}/{self._kept_prefix}"

    def keep(self, owned: Tree) -> Tree:
        """Put the files in the job's own folder, under their names, and return them with keys."""
        files, local = self.location.files, DirectoryStore(self.folder.path)

        def keep(name: str, meter: Meter) -> None:
            source, key = (files.store, f"{files.prefix}/{owned[name].key}")
            if not owned[name].key:
                source, key = local, name
            files.store.copy(f"{self._kept_prefix}/{name}", source, key, replace=True, meter=meter)

        transfer(keep, {name: e.size for name, e in files_of(owned).items()}, self.location.log)
        folder = self._kept_prefix.removeprefix(f"{files.prefix}/")
        return owned | {n: replace(e, key=f"{folder}/{n}") for n, e in files_of(owned).items()}

    @property
    def _kept_prefix(self) -> str:
        return self.location.files.kept_prefix(self.folder.attempt, self.folder.host)

    def _without_lost_copies(self, owned: Tree) -> Tree:
        """Send a file from the disk if its committed copy is gone, as by a lifecycle rule."""
        files, on_disk = self.location.files, self.folder.last.present
        committed = {name: entry for name, entry in owned.items() if entry.key}
        sizes = files.store.list(f"{files.commits_prefix}/files") if committed else {}
        checked = dict(owned)
        for name, entry in committed.items():
            is_lost = sizes.get(f"{files.prefix}/{entry.key}") != entry.size
            if is_lost and on_disk[name].digest == entry.digest:
                checked[name] = replace(entry, key="")
        return checked

    def _announce(self, kept: Tree, state: str) -> None:
        files = self.location.files
        key = files.attempt_key(self.folder.attempt, f"saved/{self.folder.host}-{state}.json")
        files.store.write(key, Manifest(files=kept).to_json())

    def _saved(self) -> dict[int, tuple[str, str]]:
        """Return how each host ended that has kept its files, and the key of its manifest."""
        files = self.location.files
        keys = files.store.list(files.attempt_key(self.folder.attempt, "saved"))
        names = filter(None, map(_SAVED_NAME.fullmatch, keys))
        return {int(name[1]): (name[2], name[0]) for name in names}

    def _read(self, keys: list[str]) -> list[Tree]:
        return [commit_index.read_manifest(self.location.files, key).files for key in keys]

    def _publish(self, parts: list[Tree]) -> None:
        location = self.location
        tree = manifests.without_links(manifests.merge(parts))
        if not tree and self.folder.attempt == 1 and not location.predecessors:
            return
        location.check_not_given_up()
        if not location.claim(location.writer):
            location.check_not_given_up()
            return
        if names := manifests.conflicts(parts):
            location.log(
                f"Several hosts wrote different files named {some_of(names)}. The outputs have "
                "the one committed last, or else the lowest host's; give each host its own names."
            )
        location.publish(tree)
        if count := len(files_of(tree)):
            location.log(f"Saved {count} output file(s) to {location.store.uri}")

    def _publish_failed(self, saved: dict[int, tuple[str, str]]) -> None:
        location = self.location
        location.check_not_given_up()
        if not location.claim("hosts that failed"):
            return
        # A host that succeeded may be gone by now. Each other one publishes its own.
        keys = [
            key
            for host, (state, key) in saved.items()
            if host == self.folder.host or state == "succeeded"
        ]
        tree = manifests.without_links(manifests.merge(self._read(keys)))
        if taken := location.publish_if_free(tree):
            location.log(
                f"{location.store.uri} already has {some_of(taken)}, which a failed attempt does "
                "not replace"
            )
        elif count := len(files_of(tree)):
            location.log(f"Saved {count} output file(s) to {location.store.uri}")
