"""A cache of JAX's compiled programs, shared by the local jobs on this machine.

Cluster jobs have no such cache. An entry is machine code that runs unchecked, so a shared bucket
would let one job run code in another, or give it code built for a different CPU.
"""

from __future__ import annotations

import socket
import time
from contextlib import suppress

from airflow_provider_kinetic.runtime.install.environments import cache_root

KEPT_SECONDS = 30 * 24 * 3600


def variables() -> dict[str, str]:
    """Delete old cache entries, and return the environment variables that enable the cache."""
    folder = cache_root() / "jax" / socket.gethostname()  # Machines may share a home directory.
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError:
        return {}
    for entry in folder.iterdir():
        with suppress(OSError):
            if entry.stat().st_mtime < time.time() - KEPT_SECONDS:
                entry.unlink()
    return {"JAX_COMPILATION_CACHE_DIR": str(folder)}
