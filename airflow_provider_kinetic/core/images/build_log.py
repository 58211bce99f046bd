"""Passing on the log of a build that runs elsewhere, until it ends."""

from __future__ import annotations

import asyncio

from airflow_provider_kinetic.core.aio import offload
from airflow_provider_kinetic.core.images.base import Builder, Progress
from airflow_provider_kinetic.core.rate_limit import AT_ONCE, Pace
from airflow_provider_kinetic.runtime.contract.protocol import Cursor
from airflow_provider_kinetic.runtime.contract.retry import Say
from airflow_provider_kinetic.runtime.contract.store_layout import read_cursor
from airflow_provider_kinetic.runtime.process.log import SET_UP
from airflow_provider_kinetic.runtime.stores import Store

POLL_SECONDS = 1.0


async def follow(
    builder: Builder, build: str, store: Store, cursor_key: str, say: Say, pace: Pace = AT_ONCE
) -> Progress:
    (shown,) = await offload(read_cursor, store, cursor_key, 1, say)
    while True:
        progress = await builder.progress(build)
        if unseen := progress.log[shown:]:
            async for entry in pace.entries([SET_UP + line for line in unseen]):
                say("\n".join(entry))
            await pace.flush()
            shown += len(unseen)
            await offload(store.write, cursor_key, Cursor(lines=[shown]).to_json())
        if progress.is_over:
            return progress
        await asyncio.sleep(POLL_SECONDS)
