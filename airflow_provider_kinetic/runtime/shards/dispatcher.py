"""Hands a worker's shards to its processes, and moves their files while the function runs."""

from __future__ import annotations

import shutil
import socket
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum, auto
from pathlib import Path

from airflow_provider_kinetic.exceptions import KineticError
from airflow_provider_kinetic.runtime.contract import failure_causes
from airflow_provider_kinetic.runtime.contract.protocol import Cause, Failure
from airflow_provider_kinetic.runtime.contract.retry import SAVE_POLICY, SET_UP_POLICY, retry
from airflow_provider_kinetic.runtime.contract.scratch import Scratch
from airflow_provider_kinetic.runtime.contract.shards import Order, Reply, ShardResult
from airflow_provider_kinetic.runtime.contract.store import ObjectChanged, Store
from airflow_provider_kinetic.runtime.shards.finisher import Finisher, JobFailed
from airflow_provider_kinetic.runtime.shards.ledger import Offer
from airflow_provider_kinetic.runtime.shards.partial_totals import TotalsGuard
from airflow_provider_kinetic.runtime.shards.picker import Picker
from airflow_provider_kinetic.runtime.shards.shard_files import sizes_in
from airflow_provider_kinetic.runtime.stores.directory import DirectoryStore
from airflow_provider_kinetic.runtime.stores.local_files import safe_join

TRIES = 2
# For each process: the shard that runs, the next, and two on their way to the store.
_MOST_HELD = 4
_POLL_SECONDS = 0.1


class _Step(Enum):
    FETCHING = auto()
    READY = auto()
    RUNNING = auto()
    SAVING = auto()


@dataclass
class _Held:
    """A shard that the worker has taken, and not finished."""

    number: int
    name: str
    # It may have killed a worker or a process, so it runs alone and takes no other down with it.
    is_suspect: bool
    step: _Step = _Step.FETCHING
    tries: int = 0
    local_rank: int = 0
    began_at: float = 0.0


class _Stopped(Exception):
    """Ends the thread that takes shards."""


class Dispatcher:
    """The runner's side of ``Shards.map``. Each process has a socket to one of its threads.

    :param source: The folder of the shards' files, or None for a list.
    :param before_result: Called before the result of a call is stored.
    :param clean: Makes a failure fit to be stored.
    """

    def __init__(
        self,
        finisher: Finisher,
        picker: Picker,
        source: Store | None,
        scratch: Scratch,
        guard: TotalsGuard,
        processes: int,
        workers: int,
        before_result: Callable[[], None],
        clean: Callable[[Failure], Failure],
    ) -> None:
        self.error: Exception | None = None
        # Whether ``map`` has nothing more for this worker.
        self.is_complete = False
        self._finisher, self._picker, self._source = finisher, picker, source
        self._scratch, self._processes, self._workers = scratch, processes, workers
        self._guard, self._before_result, self._clean = guard, before_result, clean
        self._heartbeat, self._log = finisher.heartbeat, finisher.shard_files.log
        self._changed = threading.Condition()
        self._held: dict[int, _Held] = {}
        self._idle = self._mapping = 0
        self._has_started = self._is_stopped = self._is_connected = self._wants_restart = False
        self._ends: list[socket.socket] = []
        self._servers: list[threading.Thread] = []

    @property
    def must_kill(self) -> bool:
        return self.error is not None or self._wants_restart

    @property
    def last_active_at(self) -> float:
        """When a shard's call last began. Between calls it is now, as that is no stall."""
        with self._changed:
            if running := self._at(_Step.RUNNING):
                return max(each.began_at for each in running)
            return time.monotonic() if self._idle else 0.0

    def connect(self) -> list[int]:
        """Return a file descriptor for each process that is about to start."""
        pairs = [socket.socketpair() for _ in range(self._processes)]
        self._is_connected, self._wants_restart, self._mapping = True, False, 0
        self._ends = [end for _, end in pairs]
        self._servers = [self._start(self._serve, n, own) for n, (own, _) in enumerate(pairs)]
        return [end.fileno() for end in self._ends]

    def disconnect(self, failures: Sequence[Failure | None]) -> bool:
        """Take note of how the processes ended. Return whether a shard ended them."""
        with self._changed:
            self._is_connected = False
            self._changed.notify_all()
        for end in self._ends:
            end.close()
        for server in self._servers:
            server.join()
        if self.error:
            return False
        has_culprit = self._wants_restart
        with self._changed:
            for held in self._at(_Step.RUNNING):
                failure = None if self._wants_restart else failures[held.local_rank]
                if failure and failure.message != failure_causes.STOPPED_WITH_ITS_GROUP:
                    held.is_suspect = has_culprit = True
                    self._after_failure(held, failure)
                else:
                    self._move(held, _Step.FETCHING, self._fetch)
        return has_culprit

    def fail(self, error: Exception) -> None:
        with self._changed:
            self.error = self.error or error
            self._changed.notify_all()

    def stop(self) -> None:
        """Take no more shards, and finish those whose call has ended."""
        with self._changed:
            self._is_stopped = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._at(_Step.SAVING))

    def wait_for_room(self, offer: Offer, free: int) -> None:
        # A shard that waits here is of no use to a worker that has nothing else left.
        ahead = self._processes if free >= (self._workers - 1) * self._processes else 0

        def has_room() -> bool:
            if offer.losses or any(held.is_suspect for held in self._held.values()):
                return not self._held and self._idle > 0
            coming = len(self._at(_Step.FETCHING, _Step.READY))
            return coming < self._idle + ahead and len(self._held) < _MOST_HELD * self._processes

        self._wait_for(has_room)

    def add(self, offer: Offer) -> None:
        name = self._finisher.shard_list[offer.number].name
        with self._changed:
            self._held[offer.number] = held = _Held(offer.number, name, offer.losses > 0)
            self._move(held, _Step.FETCHING, self._fetch)

    def wait_until_idle(self) -> None:
        self._wait_for(lambda: not self._held)

    def _wait_for(self, is_true: Callable[[], bool]) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._is_stopped or self.error or is_true())
            if self._is_stopped or self.error:
                raise _Stopped

    def _pick(self) -> None:
        self._heartbeat.update(ready_at=time.time(), is_mapping=True)
        retry(self._heartbeat.save, self._log, SAVE_POLICY)
        with suppress(_Stopped):
            self._picker.run(self)
            self._heartbeat.update(is_mapping=False)
            retry(self._heartbeat.save, self._log, SAVE_POLICY)
            with self._changed:
                self.is_complete = True
                self._changed.notify_all()

    def _serve(self, local_rank: int, connection: socket.socket) -> None:
        with suppress(ConnectionError), connection, connection.makefile("rb") as replies:
            if not (max_failed := replies.readline()):
                return
            self._join(int(max_failed))
            while held := self._next(local_rank):
                file, out = self._paths(held)
                order = Order(
                    number=held.number, file=str(file) if self._source else "", out=str(out)
                )
                connection.sendall(order.to_json() + b"\n")
                if not (line := replies.readline()).endswith(b"\n"):
                    return
                self._after_call(held, Reply.from_json(line))
            if self.is_complete:
                self._wait_for_late_processes()
                if local_rank == 0:  # Only its metrics are kept.
                    self._guard.note_map_returned()
                connection.sendall(b"\n")
            else:
                replies.read()  # The process is about to be killed, and must not go on.

    def _wait_for_late_processes(self) -> None:
        """Let no process go on before all have called ``map``, or have returned without it.

        Otherwise one's total could not be told from what another writes before its ``map``.
        """
        markers = [self._scratch.process(local).returned for local in range(self._processes)]
        with self._changed:
            while self._is_connected:
                if self._mapping + sum(map(Path.exists, markers)) >= self._processes:
                    return
                self._changed.wait(_POLL_SECONDS)

    def _join(self, max_failed: int) -> None:
        with self._changed:
            self._finisher.max_failed = max_failed
            self._mapping += 1
            self._guard.note_map_called()
            if not self._has_started:
                self._has_started = True
                self._start(self._pick)

    def _next(self, local_rank: int) -> _Held | None:
        """Wait for a process's next shard. Return None if it gets no more."""
        with self._changed:
            self._idle += 1
            self._changed.notify_all()
            try:
                while self._is_connected and not self.is_complete and not self.must_kill:
                    held, running = next(iter(self._at(_Step.READY)), None), self._at(_Step.RUNNING)
                    if held and not (running and any(h.is_suspect for h in (held, *running))):
                        held.local_rank, held.began_at = local_rank, time.monotonic()
                        self._move(held, _Step.RUNNING)
                        return held
                    self._changed.wait()
                return None
            finally:
                self._idle -= 1

    def _after_call(self, held: _Held, reply: Reply) -> None:
        if reply.failure and not reply.failure.retryable:
            raise JobFailed(_in_shard(held, reply.failure))
        with self._changed:
            if self._mapping == self._processes:
                self._guard.check_during_map()
            if reply.failure:
                self._wants_restart |= failure_causes.breaks_device(reply.failure.message)
                self._after_failure(held, reply.failure)
                return
            self._heartbeat.add(busy_seconds=(time.monotonic() - held.began_at) / self._processes)
            result = self._finisher.new_result(reply.value)
            self._move(held, _Step.SAVING, lambda held: self._save(held, result))

    def _after_failure(self, held: _Held, failure: Failure) -> None:
        held.tries += 1
        failure = self._clean(_in_shard(held, failure))
        if held.tries < TRIES:
            self._log(f"Trying the shard {held.name} again: {failure.message}")
            self._move(held, _Step.FETCHING, self._fetch)
        else:
            self._log(f"The shard {held.name} has failed: {failure.message}\n{failure.traceback}")
            result = self._finisher.new_result(failure=failure)
            self._move(held, _Step.SAVING, lambda held: self._save(held, result))

    def _fetch(self, held: _Held) -> None:
        """Give a shard its file and an empty folder, whatever an earlier try did to them."""
        shutil.rmtree(self._scratch.shards / str(held.number), ignore_errors=True)
        (file, out), source, finisher = self._paths(held), self._source, self._finisher
        out.mkdir(parents=True)
        try:
            if source:
                shard, download = finisher.shard_list[held.number], finisher.shard_files.download
                retry(lambda: download(source, shard, file), self._log, SET_UP_POLICY)
        except ObjectChanged as error:
            message = f"{error} since the job listed it; clear the task to take it as it is."
            with self._changed:
                self._after_failure(held, Failure(Cause.REMOTE, message))
            return
        with self._changed:
            self._move(held, _Step.READY)

    def _save(self, held: _Held, result: ShardResult) -> None:
        folder, shard_files = self._scratch.shards / str(held.number), self._finisher.shard_files
        try:
            if not result.failure:
                out = self._paths(held)[1]
                result = replace(
                    result, sizes=_files_in(held, out), folder=shard_files.new_folder()
                )
                stage = (DirectoryStore(out), result.sizes, result.folder)
                retry(lambda: shard_files.stage(*stage), self._log, SAVE_POLICY)
                retry(self._before_result, self._log, SAVE_POLICY)
            shutil.rmtree(folder, ignore_errors=True)
            retry(lambda: self._finisher.finish(held.number, result), self._log, SAVE_POLICY)
        except Exception as error:
            self.fail(error)  # Before the shard goes, or the worker could seem to have finished.
        with self._changed:
            del self._held[held.number]
            self._changed.notify_all()

    def _paths(self, held: _Held) -> tuple[Path, Path]:
        """Return a shard's file and its folder of outputs."""
        folder = self._scratch.shards / str(held.number)
        # An item's position is not in its cache key, so the function is not shown it.
        name = held.name if self._source else "item"
        return safe_join(folder / "in", name), safe_join(folder / "out", name)

    def _at(self, *steps: _Step) -> list[_Held]:
        return [held for held in self._held.values() if held.step in steps]

    def _move(self, held: _Held, step: _Step, work: Callable[[_Held], None] | None = None) -> None:
        """Put a shard at a step, and start that step's work. The caller holds the lock."""
        held.step = step
        self._changed.notify_all()
        if work:
            self._start(work, held)

    def _start(self, work: Callable[..., None], *args: object) -> threading.Thread:
        def run() -> None:
            try:
                work(*args)
            except Exception as error:
                self.fail(error)

        (thread := threading.Thread(target=run, daemon=True)).start()
        return thread


def _in_shard(held: _Held, failure: Failure) -> Failure:
    return replace(failure, traceback=f"In the shard {held.name}.\n{failure.traceback}".rstrip())


def _files_in(held: _Held, out: Path) -> dict[str, int]:
    try:
        return sizes_in(out)
    except OSError as error:
        raise KineticError(
            f"The outputs of the shard {held.name} cannot be saved ({error.filename}: "
            f"{error.strerror}); leave only files and folders in `out`."
        ) from None
