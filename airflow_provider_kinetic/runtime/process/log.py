"""A host's log: numbered on standard output for whoever follows it, and kept in the store."""

from __future__ import annotations

import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from airflow_provider_kinetic.exceptions import KineticError
from airflow_provider_kinetic.runtime.process.masking import Masker
from airflow_provider_kinetic.runtime.process.terminal import Terminal

SAVE_INTERVAL = 10.0
CHUNK_BYTES = 1024 * 1024
# Marks what is printed before the function starts, which Airflow's log folds away.
SET_UP = "[set-up] "
_SEPARATOR = b"| "


def parse_line(raw: bytes) -> tuple[int, str] | None:
    """Return the number and text of a line that a runner wrote, or None for any other."""
    number, separator, text = raw.partition(_SEPARATOR)
    if not separator or not number.isdigit() or len(number) > 12:
        return None
    return int(number), text.decode(errors="replace")


class JobLog:
    def __init__(self, stream: BinaryIO, mask: Masker, spool_dir: Path) -> None:
        self.mask = mask
        self.prefix = ""
        # Set when the disk has no room for a line. From then on, lines are dropped.
        self.is_broken = False
        self._stream = stream
        # On disk, so that an outage of the store costs no memory.
        self._spool = tempfile.TemporaryFile(dir=spool_dir)  # noqa: SIM115
        self._lock = threading.Lock()
        self._saving = threading.Lock()
        self._chunk_is_full = threading.Event()
        self._lines = 0
        self._saved_lines = 0
        self._saved_bytes = 0
        self._unconfirmed = b""
        self._save_chunk: Callable[[int, bytes], None] | None = None

    def info(self, message: str) -> None:
        """Log the runner's own words."""
        self.write(Terminal(self.mask).feed(f"{message}\n".encode(errors="replace")))

    def write(self, lines: list[str]) -> None:
        if not lines:
            return
        encoded = [f"{self.prefix}{line}\n".encode() for line in lines]
        with self._lock:
            if self.is_broken:
                return
            numbered = enumerate(encoded, self._lines + 1)
            try:
                self._stream.write(b"".join(b"%d%s%s" % (n, _SEPARATOR, t) for n, t in numbered))
                self._stream.flush()
                self._spool.seek(0, 2)
                self._spool.write(b"".join(encoded))
                self._spool.flush()
            except OSError:
                self.is_broken = True
                return
            self._lines += len(lines)
            if self._spool.tell() - self._saved_bytes >= CHUNK_BYTES:
                self._chunk_is_full.set()

    @property
    def is_kept(self) -> bool:
        return self._save_chunk is not None

    def keep_with(self, save_chunk: Callable[[int, bytes], None]) -> None:
        """Start saving the log, from its first line, in the background."""
        self._save_chunk = save_chunk
        threading.Thread(target=self._save_periodically, daemon=True).start()

    def save(self) -> None:
        with self._saving:
            while self._save_chunk and (chunk := self._unconfirmed or self._next_chunk()):
                # A write that failed may have landed, so the same bytes are sent again.
                self._unconfirmed = chunk
                self._save_chunk(self._saved_lines + 1, chunk)
                self._unconfirmed = b""
                with self._lock:
                    self._saved_lines += chunk.count(b"\n")
                    self._saved_bytes += len(chunk)
                    if self._saved_lines == self._lines:
                        self._spool.truncate(0)
                        self._saved_bytes = 0

    def _next_chunk(self) -> bytes:
        with self._lock:
            self._spool.seek(self._saved_bytes)
            chunk = self._spool.read(CHUNK_BYTES)
            return chunk if chunk.endswith(b"\n") else chunk + self._spool.readline()

    def _save_periodically(self) -> None:
        while True:
            self._chunk_is_full.wait(SAVE_INTERVAL)
            self._chunk_is_full.clear()
            with suppress(KineticError, OSError):
                self.save()
