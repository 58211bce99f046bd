"""JAX's compiled programs, kept between the jobs of this machine.

A cluster gets none: an entry is machine code that is run unchecked, so through a shared bucket one
job could run code in another, or hand it code for another kind of CPU.
"""

from __future__ import annotations

import socket
import time
from contextlib import suppress

from airflow_provider_kinetic.runtime.install.environments import cache_root

KEPT_SECONDS = 30 * 24 * 3600


def variables() -> dict[str, str]:
    """Return what points a job at the cache, having dropped its old entries."""
    folder = cache_root() / "jax" / socket.gethostname()  # Machines may share a home.
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError:
        return {}
    for entry in folder.iterdir():
        with suppress(OSError):
            if entry.stat().st_mtime < time.time() - KEPT_SECONDS:
                entry.unlink()
    return {"JAX_COMPILATION_CACHE_DIR": str(folder)}
