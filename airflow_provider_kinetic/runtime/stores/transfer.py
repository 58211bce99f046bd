"""Running many uploads, downloads, copies or deletes in parallel, with retries and progress."""

from __future__ import annotations

import functools
import hashlib
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import nullcontext
from typing import TypeVar

from airflow_provider_kinetic.runtime.contract.retry import LogFn, inherited_policy, retry
from airflow_provider_kinetic.runtime.contract.store import Cancelled, Meter, Store
from airflow_provider_kinetic.runtime.stores import scheduler

T = TypeVar("T")

# How many large files are transferred at once, as each may need a copy on disk. Their parts use all
# the connections. It is also the number of threads for work on the disk, such as hashing.
PARALLEL_TRANSFERS = 8
# Seconds between progress messages.
PROGRESS_INTERVAL = 15.0
# What reading one object may hold: the block that is hashed, and the next.
_STREAM_MEMORY = 16 * 2**20


def transfer(
    move: Callable[[T, Meter], object],
    sizes: Mapping[T, int] | Iterable[tuple[T, int]],
    log: LogFn,
    *,
    total: int | None = None,
) -> int:
    """Call ``move`` for each item in parallel, log progress, and return the number of items.

    An item's final error, or an interrupt, cancels the others through their meters.

    :param sizes: Each item with its size in bytes. An iterable is consumed lazily, so memory
        does not grow with the number of items.
    :param total: The sum of an iterable's sizes, if known, for the progress messages.
    """
    threads = scheduler.connection_limit()
    if isinstance(sizes, Mapping):
        total, threads = sum(sizes.values()), min(threads, len(sizes) or 1)
        sizes = sizes.items()
    items = iter(sizes)
    items_lock, stopped = threading.Lock(), threading.Event()
    large_files = threading.Semaphore(PARALLEL_TRANSFERS)
    # Each thread has its own element in these lists, so they need no lock.
    files_done, bytes_done = [0] * threads, [0] * threads
    idle = Meter()
    meters = [idle] * threads
    # Each file is retried by itself, so that a short outage does not send the others again.
    policy = inherited_policy()
    # All threads hit the same outage, so a repeated message is dropped.
    log_once = functools.lru_cache(1)(log)

    def attempt(item: T, meter: Meter) -> None:
        with large_files if meter.size >= scheduler.LARGE_BYTES else nullcontext():
            meter.raise_if_cancelled()
            meter.moved = 0
            move(item, meter)

    def work(thread: int) -> None:
        try:
            while not stopped.is_set():
                with items_lock:
                    if (item := next(items, None)) is None:
                        return
                meters[thread] = meter = Meter(item[1], cancelled=stopped)
                retry(functools.partial(attempt, item[0], meter), log_once, policy)
                meters[thread] = idle
                files_done[thread] += 1
                bytes_done[thread] += meter.size
        except Cancelled:
            return  # The error that caused it is raised instead.
        except BaseException:
            stopped.set()
            raise

    with ThreadPoolExecutor(threads) as pool:
        try:
            workers = [pool.submit(work, thread) for thread in range(threads)]
            while wait(workers, PROGRESS_INTERVAL).not_done:
                if total == 0:  # These are requests, and no files.
                    continue
                moved = sum(bytes_done) + sum(min(meter.moved, meter.size) for meter in meters)
                of_total = "" if total is None else f" of {total >> 20}"
                log(f"Moved {moved >> 20}{of_total} MiB so far; {sum(files_done)} file(s) are done")
        finally:
            stopped.set()
    for worker in workers:
        worker.result()
    return sum(files_done)


def stored_digest(store: Store, key: str, meter: Meter) -> str:
    """Read an object, and return its SHA-256 digest."""
    hasher = hashlib.sha256()
    with scheduler.turn(meter, min(meter.size, _STREAM_MEMORY)):
        for block in store.stream(key):
            hasher.update(block)
            meter.add(len(block))
    return hasher.hexdigest()


def delete_all(store: Store, keys: Iterable[str], log: LogFn) -> None:
    """Delete many objects, several at once."""
    transfer(lambda key, _: store.delete(key), dict.fromkeys(keys, 0), log)
