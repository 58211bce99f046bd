"""Workers whose requests come in a seeded order, and that are killed or taken for lost."""

import json
import random
import threading
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest

from airflow_provider_kinetic.runtime.contract.protocol import Cause, Failure, Result
from airflow_provider_kinetic.runtime.contract.shards import Shard
from airflow_provider_kinetic.runtime.contract.store import Meter
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles
from airflow_provider_kinetic.runtime.shards import heartbeat, ledger, picker, shard_files
from airflow_provider_kinetic.runtime.shards.finisher import Finisher
from airflow_provider_kinetic.runtime.shards.heartbeat import Heartbeat, Liveness
from airflow_provider_kinetic.runtime.stores.directory import DirectoryStore

COUNT, BAD = 9, 4


class Killed(BaseException):
    pass


class Race:
    """Runs workers in threads, and lets one of them make one request at a time."""

    def __init__(self, folder, seed, *, has_faults):
        self.folder, self.random, self.has_faults = folder, random.Random(seed), has_faults
        self.store = DirectoryStore(folder / "store")
        self.turns, self.done = {}, threading.Semaphore(0)
        self.killed, self.paused, self.errors = set(), set(), []
        self.calls, self.indexes = Counter(), []
        self.attempt, self.started = 1, 0

    def liveness(self, number):
        # A paused worker goes on later, though the others have taken its shards.
        is_live = number in self.turns and number not in self.paused
        return Liveness.ALIVE if is_live else Liveness.LOST

    def start_worker(self):
        number, self.started = self.started, self.started + 1
        self.turns[number] = threading.Semaphore(0)
        arguments = [number, self.attempt, self.random.randrange(COUNT)]
        threading.Thread(target=self._work, args=arguments, daemon=True).start()
        self.done.acquire()

    def run(self):
        faults = 6 if self.has_faults else 0
        for _ in range(3):
            self.start_worker()
        while self.turns:
            number = self.random.choice(sorted(self.turns))
            if faults and self.random.random() < 0.03:
                faults -= 1
                self._inject(number)
            if number not in self.paused or self.random.random() < 0.02:
                self.paused.discard(number)
                self.turns[number].release()
                self.done.acquire()
            if not self.turns and not self.indexes and not self.errors:
                assert self.has_faults
                assert self.started < 20
                self.start_worker()
        assert not self.errors

    def _inject(self, number):
        fault = self.random.choice(["kill", "pause", "pause", "restart"])
        (self.paused if fault == "pause" else self.killed).add(number)
        if fault == "restart" and not self.indexes:  # The old attempt's other workers run on.
            JobFiles(self.store, "job-1").settle(self.attempt, Result())
            self.attempt += 1
        self.start_worker()

    def _work(self, number, attempt, start):
        def wait_for_turn():
            self.done.release()
            self.turns[number].acquire()
            if number in self.killed:
                raise Killed

        store, outputs = (Gated(self.folder / name, wait_for_turn) for name in ("store", "out"))
        files = JobFiles(store, "job-1")
        finisher = Finisher(
            ledger.Ledger(files, attempt, number, COUNT, self.liveness),
            [Shard(f"shard-{n}", "") for n in range(COUNT)],
            shard_files.ShardFiles(files, outputs, print),
            Heartbeat(files, attempt, number),
            cache=None,
            max_failed=COUNT,
        )
        processes = SimpleNamespace(
            wait_for_room=lambda *_: None,
            wait_until_idle=lambda: None,
            add=lambda offer: self._call(finisher, offer.number),
        )
        try:
            own = picker.Picker(finisher, start)
            own.run(processes)
            if own.take_last_step():
                finisher.write_index(index := self.folder / f"index-{number}")
                files.write_result(attempt, 0, Result())
                if attempt == self.attempt:
                    self.indexes.append(list(map(json.loads, index.read_text().splitlines())))
        except (Killed, ledger.AttemptOver):
            pass
        except Exception as error:
            self.errors.append(error)
        del self.turns[number]
        self.done.release()

    def _call(self, finisher, number):
        """Every call makes other files than the last."""
        self.calls[number] += 1
        call = f"{number}-{self.calls[number]}"
        result = finisher.new_result(failure=Failure(Cause.REMOTE, "bad"))
        if number != BAD:
            (out := self.folder / call).mkdir()
            for name in ("first", f"only-of-{call}"):
                (out / name).write_text(call)
            folder, sizes = finisher.shard_files.new_folder(), shard_files.sizes_in(out)
            finisher.shard_files.stage(DirectoryStore(out), sizes, folder)
            result = replace(finisher.new_result(call), folder=folder, sizes=sizes)
        finisher.finish(number, result)


class Gated:
    def __init__(self, root, wait_for_turn):
        self._store, self._wait_for_turn, self.uri = DirectoryStore(root), wait_for_turn, str(root)

    def __getattr__(self, name):
        self._wait_for_turn()
        return getattr(self._store, name)


@pytest.fixture
def in_one_thread(monkeypatch):
    def transfer(move, items, _log):
        for item in items:
            move(item, Meter())

    for module in (ledger, picker, shard_files):
        monkeypatch.setattr(module, "transfer", transfer)
    monkeypatch.setattr(
        shard_files, "delete_all", lambda store, keys, _: list(map(store.delete, keys))
    )
    monkeypatch.setattr(picker, "_POLL_SECONDS", 0)
    monkeypatch.setattr(picker, "MAX_LOSSES", 10)
    for module in (ledger, picker):
        monkeypatch.setattr(module, "BLOCK_SIZE", 4)


@pytest.mark.parametrize("seed", range(30))
def test_each_shard_has_the_files_of_exactly_one_call(tmp_path, in_one_thread, seed):
    race = Race(tmp_path, seed, has_faults=seed >= 5)
    race.run()
    index = race.indexes[0]
    assert all(other == index for other in race.indexes)
    assert [line["name"] for line in index] == [f"shard-{n}" for n in range(COUNT)]
    assert [line["name"] for line in index if line["error"]] == [f"shard-{BAD}"]
    expected = {
        f"{line['name']}/{name}": line["value"]
        for line in index
        for name in ("first", f"only-of-{line['value']}")
        if not line["error"]
    }
    outputs = DirectoryStore(tmp_path / "out")
    assert {name: outputs.read(name).decode() for name in outputs.list("")} == expected
    if not race.has_faults:
        assert (race.calls, len(race.indexes)) == (Counter(range(COUNT)), 1)


def test_worker_is_lost_after_watched_silence_and_not_after_an_outage(tmp_path, monkeypatch):
    clock = SimpleNamespace(now=0.0)
    clock.time = clock.monotonic = lambda: clock.now
    monkeypatch.setattr(heartbeat, "time", clock)
    own, other = (Heartbeat(JobFiles(DirectoryStore(tmp_path), "job-1"), 1, n) for n in (0, 1))

    def after(seconds):
        clock.now += seconds
        own.look()
        return own.liveness(1)

    assert other.claim()
    assert after(1) is Liveness.UNKNOWN
    other.update(done=10)
    other.save()
    assert after(1) is Liveness.ALIVE
    assert after(3600) is Liveness.UNKNOWN
    assert [after(5) for _ in range(5)] == [Liveness.UNKNOWN] * 4 + [Liveness.LOST]
    other.end()
    assert after(1) is Liveness.ENDED
    assert not Heartbeat(JobFiles(DirectoryStore(tmp_path), "job-1"), 1, 1).claim()
