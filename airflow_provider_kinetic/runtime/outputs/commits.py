"""Creates, restores and prunes commits: the snapshots of ``output_dir()`` to restart from.

A host uploads immutable files first and its manifest last, so its part of a commit is atomic.
"""

from __future__ import annotations

import functools
import json
import shutil
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from airflow_provider_kinetic.exceptions import ConfigurationError, KineticError
from airflow_provider_kinetic.runtime.contract.curves import Point, to_json_number
from airflow_provider_kinetic.runtime.contract.retry import AccessDenied, LogFn, Unavailable
from airflow_provider_kinetic.runtime.contract.store import Meter
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles
from airflow_provider_kinetic.runtime.outputs import manifests
from airflow_provider_kinetic.runtime.outputs.folder_listing import ListedFile
from airflow_provider_kinetic.runtime.outputs.manifests import (
    Commit,
    CommitId,
    Entry,
    Manifest,
    Tree,
    files_of,
    last_complete,
)
from airflow_provider_kinetic.runtime.outputs.output_folder import Capture, OutputFolder, Snapshot
from airflow_provider_kinetic.runtime.stores.local_files import digest_of
from airflow_provider_kinetic.runtime.stores.transfer import delete_all, transfer

_SOLO_HINT = "If one host holds the whole checkpoint, call commit(all_hosts=False) on that host."
# In a sharded commit, a file of this size or more is a shard.
_SHARD_BYTES = 2**20


class OtherHostCount(ConfigurationError):
    """The last commit can be restored only on as many hosts as made it."""

    hosts: int


class Commits:
    """Commits and restores one host's ``output_dir()`` during one attempt.

    :param code: A digest of the job's code, recorded in each manifest.
    :param processes: How many processes each host has, recorded likewise.
    :param raise_if_settled: Raises if a watcher has abandoned this attempt, which must then stop
        writing to the store.
    """

    def __init__(
        self,
        files: JobFiles,
        folder: OutputFolder,
        log: LogFn,
        *,
        code: str = "",
        processes: int = 1,
        raise_if_settled: Callable[[], None] = lambda: None,
    ) -> None:
        self._files = files
        self._folder = folder
        self._log = log
        self._code = code
        self._processes = processes
        self._raise_if_settled = raise_if_settled
        self._own_prefix = f"commits/files/{folder.attempt}-{folder.host}"
        self._restored_keys: set[str] = set()
        self._restored_steps: dict[str, int] = {}
        # The number of commit() calls on this host, continuing from the restored commit's number.
        self.number = 0
        # The number of all-host commits in this attempt.
        self.round = 0
        # Whether the commit that ``begin`` started is of all hosts, and whether it is sharded.
        self.all_hosts = True
        self._is_sharded = False
        self.began_at = 0.0

    @property
    def blank_manifest(self) -> Manifest:
        """A manifest with no files, and the number and shape of the last commit."""
        processes, sharded = self._processes, self._is_sharded
        return Manifest(files={}, number=self.number, processes=processes, sharded=sharded)

    def restore(self, prefetched: Path | None = None) -> Manifest | None:
        """Download the last complete commit of an earlier attempt into the folder.

        :param prefetched: The folder that ``prefetch`` was given. It is deleted.
        :return: The manifest of the commit's lowest host with the metrics of all, or None if there
            is nothing to restore.
        """
        files, folder = self._files, self._folder
        earlier = self._of_earlier_attempts()
        chosen = self._choose_commit_to_restore(earlier)
        if earlier and not earlier[-1].is_complete and folder.host == 0:
            last = earlier[-1]
            hint = "" if chosen else f" {_SOLO_HINT}"
            self._log(
                f"Commit {manifests.read_parts(files, last)[0].number} is incomplete and is not "
                f"restored: only {len(last.parts)} of {last.hosts} hosts made it.{hint}"
            )
        if chosen is None:
            return None
        parts = manifests.read_parts(files, chosen)
        if not chosen.id.solo:
            self._check_shape(parts)
        if folder.work:
            folder.work.delete(parts[folder.host % len(parts)].deleted)
        download = functools.partial(self._download_file, prefetched=prefetched)
        later = self._shards_of_others(parts)
        folder.restore([part.files for part in parts], download, self._log, later)
        if prefetched:
            shutil.rmtree(prefetched, ignore_errors=True)
        self._restored_keys = {entry.key for part in parts for entry in part.files.values()}
        self.number, self._is_sharded = parts[0].number, parts[0].sharded
        restored = _with_all_metrics(parts)
        self._restored_steps = restored.steps
        return restored

    def prefetch(self, folder: Path) -> None:
        """Download what ``restore`` will need, and name each whole file by its digest."""
        chosen = self._choose_commit_to_restore(self._of_earlier_attempts())
        parts = manifests.read_parts(self._files, chosen) if chosen else []
        tree = manifests.merge_for_restart([part.files for part in parts], self._folder.host)
        names = {entry.digest: name for name, entry in files_of(tree).items()}

        def download(digest: str, meter: Meter) -> None:
            draft = folder / f"{digest}.draft"
            self._download_file(names[digest], tree[names[digest]], draft, meter)
            draft.rename(folder / digest)

        needed = names.keys() - self._shards_of_others(parts)
        transfer(download, {digest: tree[names[digest]].size for digest in needed}, self._log)

    def download(self, path: Path) -> None:
        """Download the last complete commit, if there is one, into another folder."""
        if latest := last_complete(self._list()):
            own = self._folder
            folder = OutputFolder(path, attempt=own.attempt, host=own.host, hosts=own.hosts)
            parts = manifests.read_parts(self._files, latest)
            trees = [manifests.without_work(part.files) for part in parts]
            folder.restore(trees, self._download_file, self._log)

    def begin(self, *, all_hosts: bool, sharded: bool = False) -> None:
        """Count a ``commit()`` call. Failed calls count too, so that hosts agree on commit ids."""
        self.all_hosts, self._is_sharded = all_hosts, sharded
        self.began_at = time.time()
        self.number += 1
        if all_hosts:
            self.round += 1

    def capture(self, copies: Path | None, **options: Any) -> Capture:
        """Note what the commit that ``begin`` started holds. See ``OutputFolder.capture``."""
        round_number = self.round if self.all_hosts else self.round + 1
        return self._folder.capture(round_number, copies, **options)

    def discard_copies(self) -> None:
        self._folder.discard_copies()

    def commit(self, metrics: dict[str, Point], capture: Capture | None = None) -> None:
        """Store this host's part of the commit that ``begin`` started. It is safe to retry.

        :param metrics: The last point of each metric, from which a restart continues.
        :param capture: What to commit. By default, the folders as they are now.
        """
        folder, all_hosts = self._folder, self.all_hosts
        self._raise_if_settled()
        capture = capture or self.capture(None)
        snapshot = folder.snapshot_of(capture)
        # Every host may have a log in its working directory, and that is no checkpoint.
        made = manifests.without_work(snapshot.owned) if folder.host else snapshot.owned
        if not all_hosts and folder.hosts > 1 and not files_of(made):
            self._log(f"Commit {self.number} is skipped: this host made no file. {_SOLO_HINT}")
            return
        snapshot, sent = self._upload_new_files(snapshot, capture)
        capture.check_unchanged()
        manifest = Manifest(
            files=snapshot.owned if all_hosts else snapshot.present,
            deleted=capture.deleted,
            number=self.number,
            made_at=self.began_at,
            code=self._code,
            processes=self._processes,
            sharded=self._is_sharded,
            steps={name: step for name, (step, _) in metrics.items()},
            values={name: to_json_number(value) for name, (_, value) in metrics.items()},
            carried=[n for n, (step, _) in metrics.items() if step == self._restored_steps.get(n)],
        )
        commit_id = CommitId(folder.attempt, self.round) if all_hosts else self._next_solo_id()
        key = manifests.manifest_key(self._files, commit_id, folder.host, folder.hosts)
        self._files.store.write(key, manifest.to_json())
        folder.last = snapshot
        self._log(self._log_message(commit_id, sent))

    def prune(self) -> None:
        """Delete the manifests and files that no restore can need.

        A host deletes only where no other host can be writing: its own objects in this attempt,
        and the objects of earlier attempts.
        """
        files, folder = self._files, self._folder
        # The watcher that abandoned this attempt may be reading its last commit.
        self._raise_if_settled()
        commits = self._list()
        latest = last_complete(commits)
        if latest is None or latest.id.attempt != folder.attempt:
            return
        clears_earlier_attempts = folder.host == latest.id.solo_host
        needed = {e.key for e in (*folder.last.present.values(), *folder.last.owned.values())}
        if folder.hosts > 1:  # Another host's next commit may refer to any restored file.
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
                    manifest = files.require(Manifest, own_key)
                    needed |= {entry.key for entry in manifest.files.values()}
        # Delete manifests first, so that no manifest ever refers to a deleted file.
        delete_all(files.store, old_manifests, self._log)
        stored = self._stored_keys(with_earlier_attempts=clears_earlier_attempts)
        delete_all(files.store, (f"{files.prefix}/{key}" for key in stored - needed), self._log)

    def _check_shape(self, parts: list[Manifest]) -> None:
        """Refuse or announce a commit that another number of hosts or processes made."""
        made_by, hosts, number = len(parts), self._folder.hosts, parts[0].number
        names = manifests.conflicts(manifests.without_work(part.files) for part in parts)
        if made_by != hosts and names:
            error = OtherHostCount(
                f"Commit {number} cannot be restored on {hosts} host(s), as each of {made_by} has "
                f"its own {manifests.format_names(names)}; run it on {made_by}, or clear the task "
                "to start afresh."
            )
            error.hosts = made_by
            raise error
        before, now = made_by * parts[0].processes, hosts * self._processes
        if (made_by, before) != (hosts, now) and self._folder.host == 0:
            self._log(
                f"Warning: commit {number} was made by {before} process(es) on {made_by} host(s), "
                f"and the job now has {now} on {hosts}. Every host gets all of its files; code "
                "that loads one shard for each rank must regroup them."
            )

    def _shards_of_others(self, parts: list[Manifest]) -> set[str]:
        """Return the digests of the files that this host may never read."""
        if len(parts) != self._folder.hosts:
            return set()
        own = parts[self._folder.host].files.values()
        entries = (entry for part in parts if part.sharded for entry in part.files.values())
        shards = {entry.digest for entry in entries if entry.size >= _SHARD_BYTES}
        return shards - {entry.digest for entry in own if not entry.is_copy}

    def _download_file(
        self, name: str, entry: Entry, path: Path, meter: Meter, prefetched: Path | None = None
    ) -> None:
        if prefetched:
            path.parent.mkdir(parents=True, exist_ok=True)
            with suppress(OSError):  # It is not there, or another name of its content has taken it.
                (prefetched / entry.digest).replace(path)
                return
        store, key = self._files.store, f"{self._files.prefix}/{entry.key}"
        try:
            store.download(key, path, meter)
        except KineticError as error:
            if isinstance(error, Unavailable | AccessDenied) or store.exists(key):
                raise
        if not path.exists() or digest_of(path) != entry.digest:
            raise KineticError(
                f"{name} of the job's last commit is damaged or gone; clear the task to start "
                "afresh."
            )

    def _list(self) -> list[Commit]:
        return manifests.list_commits(self._files, self._folder.hosts)

    def _of_earlier_attempts(self) -> list[Commit]:
        return [commit for commit in self._list() if commit.id.attempt < self._folder.attempt]

    def _choose_commit_to_restore(self, commits: list[Commit]) -> Commit | None:
        """Return the commit that all hosts of this attempt restore.

        An abandoned host may complete a commit late, so hosts could see different latest commits.
        The first host to get here records its choice in the store, and the others follow it.
        """
        latest = last_complete(commits)
        if self._folder.hosts == 1:
            return latest
        key = self._files.attempt_key(self._folder.attempt, "restores.json")
        proposal = json.dumps(latest.id if latest else None).encode()
        chosen = json.loads(self._files.create_or_read(key, proposal))
        return next((commit for commit in self._list() if list(commit.id) == chosen), None)

    def _upload_new_files(self, snapshot: Snapshot, capture: Capture) -> tuple[Snapshot, int]:
        """Upload the files whose content is not stored yet.

        :return: The snapshot with its store keys filled in, and the number of files uploaded.
        """
        folder = self._folder
        keys = {entry.digest: entry.key for entry in files_of(folder.last.present).values()}
        stored_before = len(keys)
        unsent = defaultdict(list)
        for name, entry in files_of(snapshot.present).items():
            if entry.digest not in keys and not entry.key:
                unsent[entry.digest].append(name)

        def upload(digest: str, meter: Meter) -> None:
            for name in unsent[digest]:
                with capture.reading(name) as file:
                    self._upload(file, digest, meter)
                    keys[digest] = f"{self._own_prefix}/{digest}"
                    return

        def with_keys(tree: Tree) -> Tree:
            stored = {n: replace(e, key=e.key or keys[e.digest]) for n, e in files_of(tree).items()}
            return tree | stored

        sizes = {digest: snapshot.present[names[0]].size for digest, names in unsent.items()}
        transfer(upload, sizes, self._log)
        if capture.passed_over:
            snapshot = folder.snapshot_of(capture)
        sent = len(keys) - stored_before
        return Snapshot(with_keys(snapshot.present), with_keys(snapshot.owned)), sent

    def _upload(self, file: ListedFile, digest: str, meter: Meter) -> None:
        """Upload a file as it was listed. One that has grown since is sent from a copy."""
        store, key = self._files.store, f"{self._files.prefix}/{self._own_prefix}/{digest}"
        if file.is_untouched():
            try:
                store.upload(key, file.path, meter)
            except Exception:  # Each client has its own error for a file that changes under it.
                if file.is_untouched():
                    raise
            if file.is_untouched():
                return
        with tempfile.TemporaryDirectory(dir=self._folder.path.parent) as drafts:
            copy = file.copy(Path(drafts, "file"))
            file.check(digest)
            store.upload(key, copy.path, meter)

    def _next_solo_id(self) -> CommitId:
        """Return the id for a solo commit, numbered after those of every host in this round.

        A restart then restores the solo commit that was made last.
        """
        folder = self._folder
        ids = [commit.id for commit in self._list() if commit.id.attempt == folder.attempt]
        solos = [commit_id for commit_id in ids if commit_id.solo and commit_id.round == self.round]
        if solos and solos[-1].solo_host != folder.host:
            self._log(
                f"Host {solos[-1].solo_host} also calls commit(all_hosts=False). A restart gets "
                "the files of only the last host that did."
            )
        return CommitId(folder.attempt, self.round, solos[-1].solo + 1 if solos else 1, folder.host)

    def _log_message(self, commit_id: CommitId, sent: int) -> str:
        """Return the log line for a commit, which says whether it is complete yet."""
        folder = self._folder
        stored = f"Commit {self.number} is stored ({sent} file(s) sent)"
        if folder.hosts == 1 or commit_id.solo:
            return stored
        commits = [commit for commit in self._list() if commit.id.attempt == folder.attempt]
        if any(commit.is_complete and commit.id >= commit_id for commit in commits):
            return stored
        # Do not warn in round 1, when the fastest host is alone even in a healthy job.
        if self.round > 1 and all(commit.parts.keys() == {folder.host} for commit in commits):
            return f"Commit {self.number} is incomplete: no other host has committed. {_SOLO_HINT}"
        return (
            f"Commit {self.number} has this host's part ({sent} file(s) sent), and counts once all "
            f"{folder.hosts} hosts have made it"
        )

    def _stored_keys(self, *, with_earlier_attempts: bool) -> set[str]:
        """Return the keys of the files that this host uploaded, relative to the job's prefix.

        :param with_earlier_attempts: Also include every host's files from earlier attempts.
        """
        files = self._files
        folder = "commits/files" if with_earlier_attempts else self._own_prefix
        keys = set()
        for full_key in files.store.list(f"{files.prefix}/{folder}"):
            key = full_key.removeprefix(f"{files.prefix}/")
            attempt = key.removeprefix("commits/files/").partition("-")[0]
            is_earlier = attempt.isdigit() and int(attempt) < self._folder.attempt
            if is_earlier or key.startswith(f"{self._own_prefix}/"):
                keys.add(key)
        return keys


def _with_all_metrics(parts: list[Manifest]) -> Manifest:
    """Return the first manifest, with each metric from the lowest host that has logged it."""
    steps, values = dict(parts[0].steps), dict(parts[0].values)
    for part in reversed(parts):
        logged = part.steps.keys() - set(part.carried)
        steps |= {name: part.steps[name] for name in logged}
        values |= {name: part.values[name] for name in logged & part.values.keys()}
    return replace(parts[0], steps=steps, values=values)
