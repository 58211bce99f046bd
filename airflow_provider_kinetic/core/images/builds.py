"""Building an image: the interface of builders, and the lease under which one builds.

The lease is in the store, so that tasks that need the same image start only one build.
"""

from __future__ import annotations

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Protocol

from airflow_provider_kinetic.core.aio import in_thread
from airflow_provider_kinetic.core.images.recipe import Recipe
from airflow_provider_kinetic.exceptions import EnvironmentSetupError, KineticError
from airflow_provider_kinetic.runtime.contract.documents import (
    Document,
    NewerFormatVersion,
    UnreadableDocument,
)
from airflow_provider_kinetic.runtime.contract.protocol import Failure
from airflow_provider_kinetic.runtime.contract.retry import LogFn
from airflow_provider_kinetic.runtime.contract.store import Store
from airflow_provider_kinetic.runtime.contract.store_layout import image_prefix, last_number

# How often the holder renews its lease.
HEARTBEAT_SECONDS = 10.0
# A lease expires if it is not renewed for this long.
LEASE_SECONDS = 60.0
POLL_SECONDS = 2.0


@dataclass(frozen=True)
class BuildProgress:
    """The state of a remote build, with its whole log so far."""

    is_over: bool
    failure: Failure | None = None
    log: list[str] = field(default_factory=list)
    # When a successful build ended, as a Unix time. 0 means unknown.
    ended_at: float = 0.0


class Builder(Protocol):
    """Builds bundled images and pushes them to the registry."""

    async def has(self, recipe: Recipe) -> bool:
        """Return whether the image is already in the registry."""

    async def build(self, recipe: Recipe, log: LogFn) -> str | None:
        """Build and push the image and return None, or start a remote build and return its name."""

    async def progress(self, build: str) -> BuildProgress:
        """Return the state of the remote build with this name."""


@dataclass(frozen=True, kw_only=True)
class BuildLease(Document):
    """A task's exclusive right to build an image and, once released, the build's result."""

    # When the lease expires, as a Unix time. 0 means released.
    held_until: float = 0.0
    # The name of the remote build that the holder started.
    build: str | None = None
    # Why the holder's build failed. Tasks that waited for this lease raise the same error.
    failure: Failure | None = None


async def ensure_image(recipe: Recipe, builder: Builder, store: Store, log: LogFn) -> str | None:
    """Make sure that an image exists or is being built.

    Return None once the image exists, or the name of the remote build that is making it.
    """
    folder = f"{image_prefix(recipe.tag)}/turns"
    awaited_number = None
    while True:
        number, lease = await in_thread(_latest, store, folder)
        if time.time() < lease.held_until:
            if awaited_number is None:
                log(f"Waiting for another task that builds {recipe.image}")
            awaited_number = number
            await asyncio.sleep(POLL_SECONDS)
            continue
        # Check the build before the registry, or a build that ends in between would be missed.
        if lease.build and not (await builder.progress(lease.build)).is_over:
            return lease.build
        if await builder.has(recipe):
            log(f"Using the image {recipe.image}, which is already built")
            return None
        if lease.failure and number == awaited_number:
            raise lease.failure.to_error()
        key = f"{folder}/{number + 1:06}.json"
        if await in_thread(store.create, key, _fresh_lease()):
            log(f"Building the image {recipe.image} on {recipe.base}")
            return await _hold(key, recipe, builder, store, log)


async def _hold(key: str, recipe: Recipe, builder: Builder, store: Store, log: LogFn) -> str | None:
    """Hold the lease at ``key`` while running or starting the build, then store the result."""
    building = asyncio.ensure_future(builder.build(recipe, log))
    released = BuildLease()
    try:
        while not (await asyncio.wait([building], timeout=HEARTBEAT_SECONDS))[0]:
            with suppress(KineticError):
                await in_thread(store.write, key, _fresh_lease())
        released = BuildLease(build=building.result())
        return released.build
    except EnvironmentSetupError as error:
        released = BuildLease(failure=Failure.of(error))
        raise
    finally:
        building.cancel()
        with suppress(KineticError):  # If this write fails, the lease expires anyway.
            await in_thread(store.write, key, released.to_json())


def _fresh_lease() -> bytes:
    return BuildLease(held_until=time.time() + LEASE_SECONDS).to_json()


def _latest(store: Store, folder: str) -> tuple[int, BuildLease]:
    """Return the newest lease and its number, or 0 and an expired lease if there is none."""
    number = last_number(store, folder)
    key = f"{folder}/{number:06}.json"
    if number and (data := store.read(key)):
        try:
            return number, BuildLease.from_json(data, key)
        except NewerFormatVersion:  # Its holder may be building.
            raise
        except UnreadableDocument:
            pass
    return number, BuildLease()
