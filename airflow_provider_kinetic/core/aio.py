"""Asyncio helpers: thread pools, retries, shared resources and timeouts."""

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
from dataclasses import dataclass
from typing import Any, Generic, ParamSpec, TypeVar

from asgiref.sync import sync_to_async

from airflow_provider_kinetic.runtime.contract.retry import (
    REQUEST_POLICY,
    AccessDenied,
    LogFn,
    RetryPolicy,
    Unavailable,
    retrying,
)

P = ParamSpec("P")
T = TypeVar("T")

# References to running tasks, as the event loop keeps only weak ones.
_background_tasks: set[asyncio.Task[None]] = set()


def threads(name: str, count: int = 24) -> ThreadPoolExecutor:
    """Return this process's thread pool with the given name.

    The provider has its own pools, so that a slow store cannot starve a triggerer's other triggers.
    """
    return _threads(os.getpid(), name, count)


@functools.cache
def _threads(_process_id: int, name: str, count: int) -> ThreadPoolExecutor:
    """Create a pool. The process id is in the cache key because threads do not survive a fork."""
    return ThreadPoolExecutor(count, thread_name_prefix=name)


async def in_thread(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Run a blocking function in the provider's main thread pool."""
    return await _run_in_pool("kinetic", functools.partial(function, *args, **kwargs))


async def in_reserved_thread(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Run a blocking function in a second pool, which calls to a failing store cannot fill.

    Whatever blocks on the way to stopping a job runs here, and nothing that uses a store.
    """
    return await _run_in_pool("kinetic-apart", functools.partial(function, *args, **kwargs))


async def _run_in_pool(pool: str, call: Callable[[], T]) -> T:
    # Before Airflow 3.2.2, the triggerer crashes if its API is called from a thread that
    # sync_to_async did not start, or if such a call is cancelled halfway.
    run = sync_to_async(call, thread_sensitive=False, executor=threads(pool))
    running = asyncio.ensure_future(run())
    # Read the error even if the caller has stopped waiting, or asyncio logs it with a traceback.
    running.add_done_callback(lambda done: done.cancelled() or done.exception())
    return await asyncio.shield(running)


async def retry_async(action: Callable[[], Awaitable[T]], log: LogFn, policy: RetryPolicy) -> T:
    """Await ``action`` until it succeeds or the policy's timeout runs out."""
    with retrying(policy, log) as backoff:
        while True:
            try:
                return await action()
            except (Unavailable, AccessDenied) as error:
                await asyncio.sleep(backoff.delay_after(error))


async def retry_in_thread(log: LogFn, step: Callable[..., T], *args: object) -> T:
    """Run a blocking step in a thread, and again after a short outage."""
    return await retry_async(lambda: in_thread(step, *args), log, REQUEST_POLICY)


def in_background(coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """Start a task that runs to its end even if nobody awaits it."""
    task = asyncio.create_task(coroutine)
    _background_tasks.add(task)
    task.add_done_callback(_background_tasks.discard)
    return task


async def ends_within(seconds: float, task: asyncio.Future[Any]) -> bool:
    """Return whether a task ends in time. If not it goes on, unless the caller is cancelled."""
    try:
        await asyncio.wait([task], timeout=seconds)
    except asyncio.CancelledError:
        task.cancel()
        raise
    return task.done()


@dataclass
class _Shared(Generic[T]):
    value: T
    exits: AsyncExitStack
    users: int = 0


class PerLoop(Generic[T]):
    """A reference-counted async resource, with one instance for each event loop.

    Opening the resource must not suspend, or two tasks could each open one.
    """

    def __init__(self, factory: Callable[[], AbstractAsyncContextManager[T]]) -> None:
        self._factory = factory
        self._instances: dict[asyncio.AbstractEventLoop, _Shared[T]] = {}

    @asynccontextmanager
    async def use(self) -> AsyncIterator[T]:
        """Yield the running loop's instance. The first user opens it and the last closes it."""
        loop = asyncio.get_running_loop()
        if loop not in self._instances:
            exits = AsyncExitStack()
            self._instances[loop] = _Shared(await exits.enter_async_context(self._factory()), exits)
        shared = self._instances[loop]
        shared.users += 1
        try:
            yield shared.value
        finally:
            shared.users -= 1
            if not shared.users:
                del self._instances[loop]
                await shared.exits.aclose()


# Seconds to wait for cancelled tasks to finish.
_CANCEL_TIMEOUT = 10.0


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine on a new event loop in another thread, and return its result.

    The loop cannot then swallow an exception from a signal handler, such as Airflow's timeout, and
    the caller may itself be inside a running loop.
    """
    loop = asyncio.new_event_loop()
    task = loop.create_task(coroutine, context=contextvars.copy_context())
    done = threading.Event()

    def run_loop() -> None:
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

    threading.Thread(target=run_loop, name="kinetic", daemon=True).start()
    try:
        done.wait()
    except BaseException:
        with suppress(RuntimeError):  # The loop has just closed.
            loop.call_soon_threadsafe(task.cancel)
        done.wait(_CANCEL_TIMEOUT)
        raise
    return task.result()


def run_detached(coroutine: Coroutine[Any, Any, None]) -> None:
    """Start a coroutine on a loop that runs until the process exits. Its errors are ignored."""
    _detached_loop(os.getpid()).call_soon_threadsafe(in_background, coroutine)


@functools.cache
def _detached_loop(_process_id: int) -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    loop.set_exception_handler(lambda *_: None)  # An exit shuts the thread pools down under it.
    threading.Thread(target=loop.run_forever, name="kinetic-detached", daemon=True).start()
    return loop


def set_deadline(timeout: asyncio.Timeout, deadline: float) -> None:
    """Make a timeout expire at a wall-clock time, or never for infinity."""
    if not timeout.expired():
        loop_time = asyncio.get_running_loop().time() + deadline - time.time()
        timeout.reschedule(None if deadline == math.inf else loop_time)
