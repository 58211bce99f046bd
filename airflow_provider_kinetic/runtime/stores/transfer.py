"""Moving many files between a disk and a store."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

from airflow_provider_kinetic.runtime.contract.retry import LogFn, inherited_policy, retry
from airflow_provider_kinetic.runtime.contract.store import Meter, Store

T = TypeVar("T")

PARALLEL_TRANSFERS = 8
PROGRESS_INTERVAL = 15.0


def transfer(
    move: Callable[[T, Meter], object],
    sizes: Mapping[T, int] | Iterable[tuple[T, int]],
    log: LogFn,
    *,
    total: int | None = None,
) -> int:
    """Call ``move`` for each item, several at once, report progress, and return how many moved.

    Items are taken only as they are needed, so memory does not grow with their number.
    """
    if isinstance(sizes, Mapping):
        total = sum(sizes.values())
        sizes = sizes.items()
    items, taking, stopped = iter(sizes), threading.Lock(), threading.Event()
    # One of each for a thread, so that none needs a lock.
    counts, done = [0] * PARALLEL_TRANSFERS, [0] * PARALLEL_TRANSFERS
    meters = [Meter()] * PARALLEL_TRANSFERS
    # Each file is retried by itself, so that a short outage does not send the others again.
    policy = inherited_policy()
    log_once = functools.lru_cache(1)(log)

    def work(slot: int) -> None:
        try:
            while not stopped.is_set():
                with taking:
                    if (item := next(items, None)) is None:
                        return
                meters[slot] = meter = Meter(item[1])
                retry(functools.partial(move, item[0], meter), log_once, policy)
                meters[slot] = Meter()
                counts[slot], done[slot] = counts[slot] + 1, done[slot] + meter.size
        except BaseException:
            stopped.set()
            raise

    with ThreadPoolExecutor(PARALLEL_TRANSFERS) as pool:
        try:
            workers = [pool.submit(work, slot) for slot in range(PARALLEL_TRANSFERS)]
            while wait(workers, PROGRESS_INTERVAL).not_done:
                moved = sum(done) + sum(min(meter.moved, meter.size) for meter in meters)
                of_all = "" if total is None else f" of {total >> 20}"
                log(f"Moved {moved >> 20}{of_all} MiB so far; {sum(counts)} file(s) are done")
        finally:
            stopped.set()
    for worker in workers:
        worker.result()
    return sum(counts)


def delete_all(store: Store, keys: Iterable[str], log: LogFn) -> None:
    """Delete many objects, several at once."""
    transfer(lambda key, _: store.delete(key), dict.fromkeys(keys, 0), log)
