"""Which worker has which shard, and what became of it.

A shard gets a lease, a result and a mark, each by a conditional write. The lease only keeps two
workers from doing the same work. The result decides: the first one counts, whoever holds the lease,
and only its files go to the outputs. The mark says that they are there.

Shards are kept in blocks, so that one request lists a block, however many shards the job has.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from airflow_provider_kinetic.exceptions import KineticError
from airflow_provider_kinetic.runtime.contract.retry import LogFn
from airflow_provider_kinetic.runtime.contract.shards import ShardResult
from airflow_provider_kinetic.runtime.contract.store import gone_error
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles
from airflow_provider_kinetic.runtime.shards.heartbeat import Liveness
from airflow_provider_kinetic.runtime.stores.transfer import transfer

BLOCK_SIZE = 256
# In place of a shard's number, for the lease on ending the job. It is alone in its block.
LAST_STEP = -1
# A shard's number, the kind of file, its attempt and, for a lease, its turn.
_NAME = re.compile(r".*/(-?\d+)\.(lease|result|failed|done)(?:-(\d+))?(?:-(\d+))?")


class AttemptOver(KineticError):
    """The attempt has its outcome, so its workers may change nothing more."""


class Offer(NamedTuple):
    """A shard that no live worker holds."""

    number: int
    # How many leases it has had in this attempt.
    turn: int = 0
    # How many of their holders vanished, which the shard may have caused.
    losses: int = 0
    # The last attempt that stored a result for it, or 0.
    result_attempt: int = 0


@dataclass
class BlockView:
    """What is left to do in a block."""

    offers: list[Offer] = field(default_factory=list)
    # Of the workers that hold its other unfinished shards.
    holders: set[Liveness] = field(default_factory=set)

    @property
    def is_finished(self) -> bool:
        return not self.offers and not self.holders


@dataclass(frozen=True)
class Ledger:
    """One worker's access to the state of the job's shards. Each method is safe to retry."""

    files: JobFiles
    attempt: int
    worker: int
    count: int
    liveness: Callable[[int], Liveness]

    def numbers(self, block: int) -> range:
        if block < 0:
            return range(LAST_STEP, 0)
        return range(block * BLOCK_SIZE, min((block + 1) * BLOCK_SIZE, self.count))

    def open_blocks(self) -> set[int]:
        return set(range(-(-self.count // BLOCK_SIZE))) - self._summaries().keys()

    def look(self, block: int) -> BlockView:
        offers = {number: Offer(number) for number in self.numbers(block)}
        for key in self.files.store.list(f"{self.files.shards_prefix}/blocks/{block}"):
            if not (match := _NAME.fullmatch(key)) or (number := int(match[1])) not in offers:
                continue
            offer, kind, attempt = offers[number], match[2], int(match[3] or self.attempt)
            if kind == "result" and attempt <= self.attempt:
                offers[number] = offer._replace(result_attempt=max(offer.result_attempt, attempt))
            elif kind == "lease" and attempt == self.attempt:
                offers[number] = offer._replace(turn=max(offer.turn, int(match[4]) + 1))
            elif attempt == self.attempt:  # An earlier attempt's failure is tried again.
                del offers[number]
        view = BlockView()
        for offer in offers.values():
            if offer.turn == 0:
                view.offers.append(offer)
                continue
            lease = self.files.store.read(self._lease_key(offer.number, offer.turn - 1))
            if lease is None:
                raise AttemptOver("The job's leases have been deleted.")
            holder, losses = json.loads(lease)
            liveness = self.liveness(holder)
            if liveness in (Liveness.ALIVE, Liveness.UNKNOWN):
                view.holders.add(liveness)
            else:
                view.offers.append(offer._replace(losses=losses + (liveness is Liveness.LOST)))
        return view

    def take(self, offer: Offer) -> bool:
        """Return whether this worker has got the lease."""
        lease = json.dumps([self.worker, offer.losses]).encode()
        return self.files.create_or_read(self._lease_key(offer.number, offer.turn), lease) == lease

    def standing_result(self, offer: Offer) -> ShardResult | None:
        """Return the result of a shard whose worker stopped before it could mark it."""
        if not offer.result_attempt:
            return None
        result = self._read(self._key(offer.number, f"result-{offer.result_attempt}"))
        return None if result.failure and offer.result_attempt < self.attempt else result

    def decide(self, number: int, result: ShardResult) -> ShardResult:
        """Offer a shard's result, and return the one that counts."""
        key = self._key(number, f"result-{self.attempt}")
        is_first = self.files.store.create(key, result.to_json())
        # Only afterwards: a later attempt has results of its own, and a job's end deletes them all.
        self.raise_if_over()
        return result if is_first else self._read(key)

    def has_ended(self) -> bool:
        """Return whether a worker has stored the attempt's result."""
        return self.files.store.exists(self.files.result_key(self.attempt, 0))

    def raise_if_over(self) -> None:
        if self.files.store.exists(self.files.outcome_key(self.attempt)):
            raise AttemptOver("The job has ended, or has started again without this worker.")

    def mark(self, number: int, result: ShardResult) -> bool:
        """Mark a shard as finished, and return whether this call has."""
        if result.failure:
            self.files.store.write(f"{self._failures_prefix}/{number}", b"")
        kind = f"failed-{self.attempt}" if result.failure else "done"
        return self.files.store.create(self._key(number, kind), result.to_json())

    def is_done(self, number: int) -> bool:
        return self.files.store.exists(self._key(number, "done"))

    def failed(self, limit: int) -> list[int]:
        """Return the shards that have failed in this attempt, up to a limit."""
        keys = self.files.store.list(self._failures_prefix, limit)
        return sorted(int(key.rpartition("/")[2]) for key in keys)

    def result(self, number: int) -> ShardResult:
        """Return the result of a shard that is finished."""
        done = self.files.read(ShardResult, self._key(number, "done"))
        return done or self._read(self._key(number, f"result-{self.attempt}"))

    def close(self, block: int, log: LogFn) -> None:
        """Store a finished block's results in one file, so that nobody need look at it again."""
        results: dict[int, ShardResult] = {}

        def read(number: int, _: object) -> None:
            results[number] = replace(self.result(number), folder="", versions={})

        transfer(read, dict.fromkeys(self.numbers(block), 0), log)
        has_failures = any(result.failure for result in results.values())
        name = f"{block}-{self.attempt}" if has_failures else str(block)
        lines = b"\n".join(results[number].to_json() for number in self.numbers(block))
        self.files.store.write(f"{self._summaries_prefix}/{name}", lines)

    def results(self) -> Iterator[ShardResult]:
        """Yield every shard's result in order, once no block is open."""
        for _, key in sorted(self._summaries().items()):
            if (lines := self.files.store.read(key)) is None:
                raise gone_error(self.files.store, key)
            yield from map(ShardResult.from_json, lines.splitlines())

    def so_far(self) -> Iterator[tuple[int, ShardResult]]:
        """Yield the number and result of each finished shard in order, even if others are open."""
        store, blocks = self.files.store, f"{self.files.shards_prefix}/blocks"
        summaries = self._summaries()
        begun = {int(name) for name in store.folders(blocks) if name.isdecimal()}
        with ThreadPoolExecutor(16) as pool:
            for block in sorted(summaries.keys() | begun):
                numbers = list(self.numbers(block))
                if block in summaries:
                    lines = (store.read(summaries[block]) or b"").splitlines()
                    yield from zip(numbers, map(ShardResult.from_json, lines), strict=True)
                else:
                    keys = store.list(f"{blocks}/{block}")
                    done = [number for number in numbers if self._key(number, "done") in keys]
                    yield from zip(done, pool.map(self.result, done), strict=True)

    def _summaries(self) -> dict[int, str]:
        found = {}
        for key in self.files.store.list(self._summaries_prefix):
            block, _, attempt = key.rpartition("/")[2].partition("-")
            if block.isdecimal() and attempt in ("", str(self.attempt)):
                found[int(block)] = key
        return found

    @property
    def _summaries_prefix(self) -> str:
        """Unlike the rest it outlasts a success, as it says which outputs are the job's."""
        return f"{self.files.prefix}/shard-results"

    @property
    def _failures_prefix(self) -> str:
        return f"{self.files.shards_prefix}/failures/{self.attempt}"

    def _lease_key(self, number: int, turn: int) -> str:
        return self._key(number, f"lease-{self.attempt}-{turn}")

    def _key(self, number: int, kind: str) -> str:
        return f"{self.files.shards_prefix}/blocks/{number // BLOCK_SIZE}/{number}.{kind}"

    def _read(self, key: str) -> ShardResult:
        return self.files.require(ShardResult, key)
