"""Copies the log of a remote image build to the task's log."""

from __future__ import annotations

import asyncio

from airflow_provider_kinetic.core.aio import in_thread
from airflow_provider_kinetic.core.images.builds import Builder, BuildProgress
from airflow_provider_kinetic.core.rate_limit import UNPACED, LogPacer
from airflow_provider_kinetic.runtime.contract.protocol import Cursor
from airflow_provider_kinetic.runtime.contract.retry import LogFn
from airflow_provider_kinetic.runtime.contract.store import Store
from airflow_provider_kinetic.runtime.contract.store_layout import read_cursor
from airflow_provider_kinetic.runtime.process.log import SETUP_PREFIX

POLL_SECONDS = 1.0


async def follow(
    builder: Builder,
    build: str,
    store: Store,
    cursor_key: str,
    log: LogFn,
    pacer: LogPacer = UNPACED,
) -> BuildProgress:
    """Poll a build until it ends, log its new lines, and return its final state.

    The number of lines logged is saved under ``cursor_key``, so the next watcher resumes there.
    """
    (shown,) = await in_thread(read_cursor, store, cursor_key, 1, log)
    while True:
        progress = await builder.progress(build)
        if new_lines := progress.log[shown:]:
            async for entry in pacer.entries([SETUP_PREFIX + line for line in new_lines]):
                log("\n".join(entry))
            await pacer.flush()
            shown += len(new_lines)
            await in_thread(store.write, cursor_key, Cursor(lines=[shown]).to_json())
        if progress.is_over:
            return progress
        await asyncio.sleep(POLL_SECONDS)
