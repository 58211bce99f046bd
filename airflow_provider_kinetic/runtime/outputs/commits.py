"""Making and restoring the points from which a job restarts.

A host's part of a commit is immutable files and then a manifest, so it is whole or absent.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from airflow_provider_kinetic.exceptions import KineticError
from airflow_provider_kinetic.runtime.contract.curves import Point, to_json_number
from airflow_provider_kinetic.runtime.contract.retry import LogFn
from airflow_provider_kinetic.runtime.contract.store import Meter
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles
from airflow_provider_kinetic.runtime.outputs import commit_index
from airflow_provider_kinetic.runtime.outputs.commit_index import Commit, CommitId, last_complete
from airflow_provider_kinetic.runtime.outputs.manifests import Manifest, Tree, files_of
from airflow_provider_kinetic.runtime.outputs.output_folder import OutputFolder, Snapshot
from airflow_provider_kinetic.runtime.stores.transfer import delete_all, transfer

_SOLO_HINT = "If one host holds the whole checkpoint, call commit(all_hosts=False) on that host."


class Commits:
    """One host's commits of its folder, in one attempt."""

    def __init__(
        self,
        files: JobFiles,
        folder: OutputFolder,
        log: LogFn,
        *,
        code: str = "",
        check_not_given_up: Callable[[], None] = lambda: None,
    ) -> None:
        self._files = files
        self._folder = folder
        self._log = log
        self._code = code
        self._check_not_given_up = check_not_given_up
        self._own_files = f"commits/files/{folder.attempt}-{folder.host}"
        self._restored_keys: set[str] = set()
        # How often this host has called commit(), counting on from the one that it restored.
        self.number = 0
        self.round = 0

    def restore(self) -> Manifest | None:
        """Fill the folder from the last complete commit, and return its lowest host's manifest."""
        files, folder = self._files, self._folder
        earlier = [commit for commit in self._list() if commit.id.attempt < folder.attempt]
        chosen = self._agree_on(earlier)
        if earlier and not earlier[-1].is_complete and folder.host == 0:
            last = earlier[-1]
            hint = "" if chosen else f" {_SOLO_HINT}"
            self._log(
                f"Commit {commit_index.read_parts(files, last)[0].number} is incomplete and is not "
                f"restored: only {len(last.parts)} of {last.hosts} hosts made it.{hint}"
            )
        if chosen is None:
            return None
        parts = commit_index.read_parts(files, chosen)

        def download(key: str, path: Path, meter: Meter) -> None:
            files.store.download(f"{files.prefix}/{key}", path, meter)

        folder.restore([part.files for part in parts], download, self._log)
        self._restored_keys = {entry.key for part in parts for entry in part.files.values()}
        self.number = parts[0].number
        return parts[0]

    def begin(self, *, all_hosts: bool) -> None:
        """Count a call, even one that then fails, so that all hosts give a commit the same id."""
        self.number += 1
        if all_hosts:
            self.round += 1

    def commit(self, *, all_hosts: bool, metrics: dict[str, Point]) -> None:
        """Store this host's part of the commit that was begun. It is safe to repeat."""
        folder = self._folder
        self._check_not_given_up()
        snapshot = folder.scan(self.round if all_hosts else self.round + 1)
        if not all_hosts and folder.hosts > 1 and not files_of(snapshot.owned):
            self._log(f"Commit {self.number} is skipped: this host made no file. {_SOLO_HINT}")
            return
        snapshot, sent = self._send(snapshot)
        manifest = Manifest(
            files=snapshot.owned if all_hosts else snapshot.present,
            number=self.number,
            code=self._code,
            steps={name: step for name, (step, _) in metrics.items()},
            values={name: to_json_number(value) for name, (_, value) in metrics.items()},
        )
        commit_id = CommitId(folder.attempt, self.round) if all_hosts else self._next_solo_id()
        key = commit_index.manifest_key(self._files, commit_id, folder.host, folder.hosts)
        self._files.store.write(key, manifest.to_json())
        folder.last = snapshot
        self._log(self._describe(commit_id, sent))

    def prune(self) -> None:
        """Delete what no restore can need. A host touches only what no other may be adding to."""
        files, folder = self._files, self._folder
        # Whoever gave the attempt up may be reading its last commit.
        self._check_not_given_up()
        commits = self._list()
        latest = last_complete(commits)
        if latest is None or latest.id.attempt != folder.attempt:
            return
        clears_earlier_attempts = folder.host == latest.id.solo_host
        needed = {e.key for e in (*folder.last.present.values(), *folder.last.owned.values())}
        if folder.hosts > 1:  # Another host may name any of these in its next commit.
            needed |= self._restored_keys
        old_manifests: list[str] = []
        for commit in commits:
            if commit.id.attempt < folder.attempt:
                if clears_earlier_attempts:
                    old_manifests += commit.parts.values()
            elif own_key := commit.parts.get(folder.host):
                if commit.id < latest.id:
                    old_manifests.append(own_key)
                else:
                    manifest = commit_index.read_manifest(files, own_key)
                    needed |= {entry.key for entry in manifest.files.values()}
        # Manifests go first, so that none is left that names a deleted file.
        delete_all(files.store, old_manifests, self._log)
        stored = self._stored_keys(with_earlier_attempts=clears_earlier_attempts)
        delete_all(files.store, (f"{files.prefix}/{key}" for key in stored - needed), self._log)

    def _list(self) -> list[Commit]:
        return commit_index.list_commits(self._files, self._folder.hosts)

    def _agree_on(self, commits: list[Commit]) -> Commit | None:
        """A host that was given up may complete a commit late, so the first to look chooses."""
        latest = last_complete(commits)
        if self._folder.hosts == 1:
            return latest
        key = self._files.attempt_key(self._folder.attempt, "restores.json")
        chosen = json.loads(self._files.decide(key, json.dumps(latest and latest.id).encode()))
        return next((commit for commit in self._list() if list(commit.id) == chosen), None)

    def _send(self, snapshot: Snapshot) -> tuple[Snapshot, int]:
        """Upload what the store lacks. Return the snapshot with its keys, and how many went."""
        files, folder = self._files, self._folder
        keys = {entry.digest: entry.key for entry in files_of(folder.last.present).values()}
        unsent = {}
        for name, entry in files_of(snapshot.present).items():
            if entry.digest not in keys:
                keys[entry.digest] = f"{self._own_files}/{entry.digest}"
                unsent[name] = entry.size

        def upload(name: str, meter: Meter) -> None:
            key = keys[snapshot.present[name].digest]
            files.store.upload(f"{files.prefix}/{key}", folder.path / name, meter)

        def with_keys(tree: Tree) -> Tree:
            stored = {n: replace(e, key=e.key or keys[e.digest]) for n, e in files_of(tree).items()}
            return tree | stored

        transfer(upload, unsent, self._log)
        if changed := folder.changed_since(snapshot):
            raise KineticError(
                f"{changed} changed during commit(), so nothing was committed; finish writing "
                "before you commit, and keep files that are still open outside output_dir()."
            )
        present, owned = with_keys(snapshot.present), with_keys(snapshot.owned)
        return replace(snapshot, present=present, owned=owned), len(unsent)

    def _next_solo_id(self) -> CommitId:
        """Number it after those of other hosts, so that the last to be made is the one restored."""
        folder = self._folder
        solos = [commit.id for commit in self._list() if commit.id.attempt == folder.attempt]
        solos = [each for each in solos if each.solo and each.round == self.round]
        if solos and solos[-1].solo_host != folder.host:
            self._log(
                f"Host {solos[-1].solo_host} also calls commit(all_hosts=False). A restart gets "
                "the files of only the last host that did."
            )
        return CommitId(folder.attempt, self.round, solos[-1].solo + 1 if solos else 1, folder.host)

    def _describe(self, commit_id: CommitId, sent: int) -> str:
        folder = self._folder
        stored = f"Commit {self.number} is stored ({sent} file(s) sent)"
        if folder.hosts == 1 or commit_id.solo:
            return stored
        commits = [commit for commit in self._list() if commit.id.attempt == folder.attempt]
        if any(commit.is_complete and commit.id >= commit_id for commit in commits):
            return stored
        # At the first commit, the quickest host of a healthy job is alone too.
        if self.round > 1 and all(commit.parts.keys() == {folder.host} for commit in commits):
            return f"Commit {self.number} is incomplete: no other host has committed. {_SOLO_HINT}"
        return (
            f"Commit {self.number} has this host's part ({sent} file(s) sent), and counts once all "
            f"{folder.hosts} hosts have made it"
        )

    def _stored_keys(self, *, with_earlier_attempts: bool) -> set[str]:
        """Return the committed files that this host sent and, if asked, all of earlier attempts."""
        files = self._files
        folder = "commits/files" if with_earlier_attempts else self._own_files
        keys = set()
        for full_key in files.store.list(f"{files.prefix}/{folder}"):
            key = full_key.removeprefix(f"{files.prefix}/")
            attempt = key.removeprefix("commits/files/").partition("-")[0]
            is_earlier = attempt.isdigit() and int(attempt) < self._folder.attempt
            if is_earlier or key.startswith(f"{self._own_files}/"):
                keys.add(key)
        return keys
