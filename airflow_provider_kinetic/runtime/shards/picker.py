"""The order in which a worker takes shards, and when it has none left to take."""

from __future__ import annotations

import functools
import random
import time
from collections.abc import Callable
from typing import Protocol, TypeVar

from airflow_provider_kinetic.runtime.contract.protocol import Cause, Failure
from airflow_provider_kinetic.runtime.contract.retry import SAVE_POLICY, retry
from airflow_provider_kinetic.runtime.shards.finisher import Finisher
from airflow_provider_kinetic.runtime.shards.heartbeat import Liveness
from airflow_provider_kinetic.runtime.shards.ledger import BLOCK_SIZE, LAST_STEP, Offer
from airflow_provider_kinetic.runtime.stores.transfer import transfer

T = TypeVar("T")

# How many workers may vanish with a shard. It is more than a shard has tries, as nodes vanish too.
MAX_LOSSES = 3
_POLL_SECONDS = 0.5
_VANISHED = Failure(
    Cause.MEMORY,
    f"{MAX_LOSSES} workers in turn were killed while they ran it, as for a lack of memory or disk.",
)


class Processes(Protocol):
    """What calls the function for a worker's shards."""

    def wait_for_room(self, offer: Offer, free: int) -> None:
        """Return once it can use another shard, given how many no worker has taken."""

    def add(self, offer: Offer) -> None:
        """Run and finish a shard that the worker has taken."""

    def wait_until_idle(self) -> None:
        """Return once every shard that was added is finished."""


class Picker:
    """Goes through the blocks, again and again, until live workers hold all that is unfinished.

    :param start: The first shard to try. Workers that start far apart seldom race for one.
    """

    def __init__(self, finisher: Finisher, start: int) -> None:
        self._finisher, self._ledger, self._start = finisher, finisher.ledger, start
        self._log = finisher.shard_files.log
        self._open: set[int] = set()

    def run(self, processes: Processes) -> None:
        self._retry(self._finisher.raise_if_too_many_failed)
        first = self._start // BLOCK_SIZE
        while True:
            self._open = self._retry(self._ledger.open_blocks)
            has_offers = is_unsure = False
            previous = None
            for block in sorted(self._open, key=lambda block: (block < first, block)):
                if block not in self._open:
                    continue
                self._open.remove(block)
                view = self._retry(functools.partial(self._ledger.look, block))
                has_offers |= bool(view.offers)
                is_unsure |= Liveness.UNKNOWN in view.holders
                if view.offers:
                    self._take_all(block, view.offers, processes)
                    if previous is not None:  # By now, this worker's shards of it are finished.
                        self._retry(functools.partial(self._close_if_finished, previous))
                    previous = block
                    continue
                still_open = self._retry(self._ledger.open_blocks)
                self._open &= still_open
                if view.is_finished and block in still_open:
                    self._retry(functools.partial(self._ledger.close, block, self._log))
            processes.wait_until_idle()
            if not has_offers and not is_unsure:
                return
            self._look_at_workers(pause=not has_offers)

    def take_last_step(self) -> bool:
        """Return whether every shard is finished, and this worker is the one to end the job."""
        if self._retry(self._ledger.open_blocks):
            return False
        while True:
            view = self._retry(lambda: self._ledger.look(LAST_STEP))
            if Liveness.ALIVE in view.holders:
                return False
            if view.offers and self._take(view.offers[0]):
                # Its last holder may have left because it had ended the job.
                return not self._retry(self._ledger.has_ended)
            self._look_at_workers(pause=True)

    def _take_all(self, block: int, offers: list[Offer], processes: Processes) -> None:
        offers = self._finish_known(offers, processes)
        offers.sort(key=lambda offer: (offer.number < self._start, offer.number))
        while offers:
            offer = offers.pop(0)
            processes.wait_for_room(offer, len(offers) + BLOCK_SIZE * len(self._open))
            if self._take(offer):
                processes.add(offer)
            else:  # Another worker is at this place, so go on from another.
                still_free = set(self._retry(lambda: self._ledger.look(block)).offers)
                offers = [each for each in offers if each in still_free]
                cut = random.randint(0, len(offers))
                offers = offers[cut:] + offers[:cut]

    def _finish_known(self, offers: list[Offer], processes: Processes) -> list[Offer]:
        """Finish the shards that need no call, many at once, and return the others."""
        finisher, cache, rest = self._finisher, self._finisher.cache, set(offers)

        def finish(offer: Offer, _: object) -> None:
            shard, result = finisher.shard_list[offer.number], self._ledger.standing_result(offer)
            entry = cache.find(shard) if cache and not result else None
            if not result and not entry and offer.losses < MAX_LOSSES:
                return
            rest.discard(offer)
            if not self._ledger.take(offer):
                return
            if cache and entry and not (result := cache.stage(shard, entry)):
                processes.add(offer)
            else:
                finisher.finish(offer.number, result or finisher.new_result(failure=_VANISHED))

        known = {each: 0 for each in offers if cache or each.turn or each.result_attempt}
        self._retry(lambda: transfer(finish, known, self._log))
        return list(rest)

    def _close_if_finished(self, block: int) -> None:
        if self._ledger.look(block).is_finished:
            self._ledger.close(block, self._log)

    def _take(self, offer: Offer) -> bool:
        return self._retry(lambda: self._ledger.take(offer))

    def _look_at_workers(self, *, pause: bool) -> None:
        time.sleep(_POLL_SECONDS if pause else 0)
        self._retry(self._finisher.heartbeat.look)
        self._retry(self._ledger.raise_if_over)

    def _retry(self, action: Callable[[], T]) -> T:
        return retry(action, self._log, SAVE_POLICY)
