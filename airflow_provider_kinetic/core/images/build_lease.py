"""Taking turns through the store, so that tasks that need one image cause one build."""

from __future__ import annotations

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass

from airflow_provider_kinetic.core.aio import in_thread
from airflow_provider_kinetic.core.images.base import Builder
from airflow_provider_kinetic.core.images.recipe import Recipe
from airflow_provider_kinetic.exceptions import EnvironmentSetupError, KineticError
from airflow_provider_kinetic.runtime.contract.documents import Document
from airflow_provider_kinetic.runtime.contract.protocol import Failure
from airflow_provider_kinetic.runtime.contract.retry import LogFn
from airflow_provider_kinetic.runtime.contract.store import Store
from airflow_provider_kinetic.runtime.contract.store_layout import image_prefix

HEARTBEAT_SECONDS = 10.0
# A task that has been silent for this long is taken to be dead.
LEASE_SECONDS = 60.0
POLL_SECONDS = 2.0


@dataclass(frozen=True, kw_only=True)
class BuildLease(Document):
    # Until when the task that builds, or starts the build, is sure to be at it.
    held_until: float = 0.0
    build: str | None = None
    failure: Failure | None = None


async def provide(recipe: Recipe, builder: Builder, store: Store, log: LogFn) -> str | None:
    """Return once the image exists or, with the build's name, once it is being built elsewhere."""
    folder, awaited = f"{image_prefix(recipe.tag)}/turns", None
    while True:
        number, lease = await in_thread(_latest, store, folder)
        if time.time() < lease.held_until:
            if awaited is None:
                log(f"Waiting for another task that builds {recipe.image}")
            awaited = number
            await asyncio.sleep(POLL_SECONDS)
            continue
        # Asked before the registry, which a build may fill just as it ends.
        if lease.build and not (await builder.progress(lease.build)).is_over:
            return lease.build
        if await builder.has(recipe):
            log(f"Using the image {recipe.image}, which is already built")
            return None
        if lease.failure and number == awaited:
            raise lease.failure.to_error()
        key = f"{folder}/{number + 1:06}.json"
        if await in_thread(store.create, key, _held()):
            log(f"Building the image {recipe.image} on {recipe.base}")
            return await _take(key, recipe, builder, store, log)


async def _take(key: str, recipe: Recipe, builder: Builder, store: Store, log: LogFn) -> str | None:
    building, released = asyncio.ensure_future(builder.build(recipe, log)), BuildLease()
    try:
        while not (await asyncio.wait([building], timeout=HEARTBEAT_SECONDS))[0]:
            with suppress(KineticError):
                await in_thread(store.write, key, _held())
        released = BuildLease(build=building.result())
        return released.build
    except EnvironmentSetupError as error:
        released = BuildLease(failure=Failure.of(error))
        raise
    finally:
        building.cancel()
        with suppress(KineticError):  # The lease runs out by itself.
            await in_thread(store.write, key, released.to_json())


def _held() -> bytes:
    return BuildLease(held_until=time.time() + LEASE_SECONDS).to_json()


def _latest(store: Store, folder: str) -> tuple[int, BuildLease]:
    key = max(store.list(folder), default=None)
    if key is None:
        return 0, BuildLease()
    data = store.read(key)
    return int(key.rpartition("/")[2].removesuffix(".json")), BuildLease.from_json(
        data
    ) if data else BuildLease()
