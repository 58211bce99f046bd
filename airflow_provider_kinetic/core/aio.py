"""Waiting on an event loop without ever blocking it."""

from __future__ import annotations

import asyncio
import contextvars
import functools
import math
import os
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Generic, ParamSpec, TypeVar

from asgiref.sync import sync_to_async

from airflow_provider_kinetic.runtime.contract.retry import (
    AccessDenied,
    LogFn,
    RetryPolicy,
    Unavailable,
    retrying,
)

P = ParamSpec("P")
T = TypeVar("T")


def threads(name: str, count: int = 24) -> ThreadPoolExecutor:
    """Our own pools, so that a slow store cannot starve a triggerer's other triggers."""
    return _threads(os.getpid(), name, count)


@functools.cache
def _threads(_process_id: int, name: str, count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count, thread_name_prefix=name)


async def in_thread(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    return await _run_in_pool("kinetic", functools.partial(function, *args, **kwargs))


async def in_reserved_thread(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Offload what must not queue behind the calls to a store that is down."""
    return await _run_in_pool("kinetic-apart", functools.partial(function, *args, **kwargs))


async def _run_in_pool(pool: str, call: Callable[[], T]) -> T:
    # Before 3.2.2, Airflow's triggerer dies of a call to its API from any other kind of thread,
    # and of one that is cancelled halfway.
    run = sync_to_async(call, thread_sensitive=False, executor=threads(pool))
    return await asyncio.shield(run())


async def retry_async(action: Callable[[], Awaitable[T]], log: LogFn, policy: RetryPolicy) -> T:
    """Await ``action`` until it succeeds or the policy's timeout runs out."""
    with retrying(policy, log) as backoff:
        while True:
            try:
                return await action()
            except (Unavailable, AccessDenied) as error:
                await asyncio.sleep(backoff.delay_after(error))


@dataclass
class _Shared(Generic[T]):
    value: T
    exits: AsyncExitStack
    users: int = field(default=0)


class PerLoop(Generic[T]):
    """A resource that a loop's tasks share, open for as long as any of them uses it.

    Opening it must not suspend, or two tasks could each open one.
    """

    def __init__(self, open_it: Callable[[], AbstractAsyncContextManager[T]]) -> None:
        self._open_it = open_it
        self._open: dict[asyncio.AbstractEventLoop, _Shared[T]] = {}

    @asynccontextmanager
    async def use(self) -> AsyncIterator[T]:
        loop = asyncio.get_running_loop()
        if loop not in self._open:
            exits = AsyncExitStack()
            self._open[loop] = _Shared(await exits.enter_async_context(self._open_it()), exits)
        shared = self._open[loop]
        shared.users += 1
        try:
            yield shared.value
        finally:
            shared.users -= 1
            if not shared.users:
                del self._open[loop]
                await shared.exits.aclose()


_CANCEL_TIMEOUT = 10.0


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine on a loop in another thread, and wait for it.

    What a signal handler raises, as Airflow's timeout does, then reaches the caller and cannot
    be swallowed by the loop; and the caller may itself be inside a running loop.
    """
    loop = asyncio.new_event_loop()
    task = loop.create_task(coroutine, context=contextvars.copy_context())
    done = threading.Event()

    def serve() -> None:
        try:
            loop.run_until_complete(asyncio.wait([task]))
            leftovers = asyncio.all_tasks(loop)
            for leftover in leftovers:
                leftover.cancel()
            if leftovers:
                loop.run_until_complete(asyncio.wait(leftovers, timeout=_CANCEL_TIMEOUT))
            loop.run_until_complete(loop.shutdown_asyncgens())
        finally:
            loop.close()
            done.set()

    threading.Thread(target=serve, name="kinetic", daemon=True).start()
    try:
        done.wait()
    except BaseException:
        with suppress(RuntimeError):  # The loop has just closed.
            loop.call_soon_threadsafe(task.cancel)
        done.wait(_CANCEL_TIMEOUT)
        raise
    return task.result()


def set_deadline(timeout: asyncio.Timeout, deadline: float) -> None:
    """Make a timeout expire at a wall-clock time, or never for infinity."""
    if not timeout.expired():
        loop_time = asyncio.get_running_loop().time() + deadline - time.time()
        timeout.reschedule(None if deadline == math.inf else loop_time)
