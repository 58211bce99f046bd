"""Makes a process that opens a file wait until the runner is ready, through Linux's file leases.

The kernel does the waiting, so this holds for programs in any language. It lets an ``open`` through
after ``lease-break-time``, 45 seconds by default. For a longer wait the job is paused for a moment:
that takes its processes out of ``open``, which they call again, on a new lease.
"""

from __future__ import annotations

import fcntl
import functools
import math
import os
import resource
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from airflow_provider_kinetic.runtime.process import descendants

# Seconds between looks at the leases, and how many more for each lease.
_POLL_INTERVAL = 0.01
_POLL_INTERVAL_PER_LEASE = 0.00003
# How many file descriptors are left for everything else.
_SPARE_DESCRIPTORS = 768


@functools.cache
def _break_seconds() -> float:
    """Return how long the kernel lets an ``open`` wait, or 0 if there are no leases to rely on."""
    with suppress(OSError):
        return float(Path("/proc/sys/fs/lease-break-time").read_text())
    return 0


class Lease:
    """An open file, for which other openers wait until it is released."""

    def __init__(self, descriptor: int, kind: int) -> None:
        self.descriptor = descriptor
        self._kind = kind
        # The last time at which nobody was waiting.
        self.quiet_at = time.monotonic()

    @property
    def is_awaited(self) -> bool:
        return fcntl.fcntl(self.descriptor, fcntl.F_GETLEASE) != self._kind

    @property
    def has_lapsed(self) -> bool:
        """Whether the kernel may have let an opener through."""
        return time.monotonic() - self.quiet_at > 0.9 * _break_seconds() and self.is_awaited

    def take(self) -> bool:
        """Take the lease. That fails while the file is open elsewhere, and on some file systems."""
        try:
            # The default signal for an opener, SIGIO, would end the runner. This one is ignored.
            fcntl.fcntl(self.descriptor, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(self.descriptor, fcntl.F_SETLEASE, self._kind)
        except OSError:
            return False
        return True

    def drop(self) -> None:
        with suppress(OSError):  # The kernel has ended it.
            fcntl.fcntl(self.descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)


class Leases:
    """The runner's leases, with a thread that watches them for as long as there are any."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # What to call when a file is opened. None once it has been called.
        self._on_open: dict[Lease, Callable[[Lease], None] | None] = {}
        self._is_watching = False
        self._paused: set[int] = set()

    def hold(
        self, path: Path, on_open: Callable[[Lease], None], *, readers_too: bool
    ) -> Lease | None:
        """Make a file's writers wait until ``release``. Return None if that cannot be done.

        :param on_open: Called once, in a thread of its own, when a process has begun to wait.
        """
        if sys.platform != "linux" or _break_seconds() < 1 or not self._make_room():
            return None
        kind = fcntl.F_WRLCK if readers_too else fcntl.F_RDLCK
        lease = Lease(os.open(path, os.O_RDWR if readers_too else os.O_RDONLY), kind)
        if not lease.take():
            os.close(lease.descriptor)
            return None
        with self._lock:
            self._on_open[lease] = on_open
            if not self._is_watching:
                self._is_watching = True
                threading.Thread(target=self._watch, daemon=True).start()
        return lease

    def release(self, lease: Lease) -> None:
        with self._lock:
            del self._on_open[lease]
            lease.drop()
            os.close(lease.descriptor)

    def _make_room(self) -> bool:
        """Return whether one more file may stay open, raising this process's limit if need be."""
        allowed, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        needed = len(self._on_open) + _SPARE_DESCRIPTORS
        if allowed < needed <= most:
            resource.setrlimit(resource.RLIMIT_NOFILE, (needed, most))
        return needed <= most

    def _watch(self) -> None:
        while True:
            with self._lock:
                self._renew([lease for lease in self._on_open if self._look_at(lease)])
                if not self._on_open:
                    self._is_watching = False
                    return
            time.sleep(_POLL_INTERVAL + _POLL_INTERVAL_PER_LEASE * len(self._on_open))

    def _look_at(self, lease: Lease) -> bool:
        """Announce a lease's first opener, and return whether the lease must be renewed."""
        now = time.monotonic()
        if not lease.is_awaited:
            lease.quiet_at = now
            return False
        if on_open := self._on_open[lease]:
            self._on_open[lease] = None
            threading.Thread(target=on_open, args=[lease], daemon=True).start()
        return now - lease.quiet_at > _break_seconds() / 2 and not lease.has_lapsed

    def _renew(self, due: list[Lease]) -> None:
        """Renew leases. The job stays paused until a call finds none that is due."""
        if not due:
            while self._paused:
                descendants.send(self._paused.pop(), signal.SIGCONT)
            return
        self._paused |= descendants.kill_own(signal.SIGSTOP)
        for lease in due:
            if lease.take():  # So nobody is waiting in ``open`` any more.
                lease.drop()
                if not lease.take():  # Somebody has slipped through.
                    lease.quiet_at = -math.inf
