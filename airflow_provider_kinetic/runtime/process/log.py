"""A host's log, written to stdout with line numbers and uploaded to the store in chunks."""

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

# Seconds between uploads.
SAVE_INTERVAL = 10.0
# The size of one uploaded chunk. A full chunk is uploaded without waiting for the interval.
CHUNK_BYTES = 1024 * 1024
# Prefix of the lines printed before the function starts. Airflow's log shows them collapsed.
SETUP_PREFIX = "[set-up] "
# Comes between a line's number and its text on stdout.
_SEPARATOR = b"| "


def parse_line(raw: bytes) -> tuple[int, str] | None:
    """Return the number and text of a line that ``JobLog`` printed, or None for any other line."""
    number, separator, text = raw.partition(_SEPARATOR)
    if not separator or not number.isdigit() or len(number) > 12:
        return None
    return int(number), text.decode(errors="replace")


class JobLog:
    """Writes one host's log lines to a stream, and spools them on disk for upload to the store.

    Lines on the stream are numbered, so that a watcher can match them with the stored log.
    """

    def __init__(self, stream: BinaryIO, mask: Masker, spool_dir: Path) -> None:
        self.mask = mask
        # Text to put before each line, such as SETUP_PREFIX.
        self.prefix = ""
        # Set when the disk has no room for a line. From then on, lines are dropped.
        self.is_broken = False
        self._stream = stream
        # Lines that await upload. They are on disk, so that a store outage does not use up memory.
        self._spool = tempfile.TemporaryFile(dir=spool_dir)  # noqa: SIM115
        self._lock = threading.Lock()
        self._save_lock = threading.Lock()
        self._chunk_is_full = threading.Event()
        self._written_lines = 0
        self._saved_lines = 0
        self._saved_bytes = 0
        self._pending_chunk = b""
        self._save_chunk: Callable[[int, bytes], None] | None = None

    def info(self, message: str) -> None:
        """Log a message from the runner itself, with secrets masked."""
        self.write(Terminal(self.mask).feed(f"{message}\n".encode(errors="replace")))

    def write(self, lines: list[str]) -> None:
        """Log lines that are already masked and have no line endings."""
        if not lines:
            return
        encoded = [f"{self.prefix}{line}\n".encode() for line in lines]
        with self._lock:
            if self.is_broken:
                return
            first = self._written_lines + 1
            numbered = [b"%d%s%s" % (n, _SEPARATOR, line) for n, line in enumerate(encoded, first)]
            try:
                self._stream.write(b"".join(numbered))
                self._stream.flush()
                self._spool.seek(0, 2)
                self._spool.write(b"".join(encoded))
                self._spool.flush()
            except OSError:
                self.is_broken = True
                return
            self._written_lines += len(lines)
            if self._spool.tell() - self._saved_bytes >= CHUNK_BYTES:
                self._chunk_is_full.set()

    @property
    def is_uploading(self) -> bool:
        """Whether uploading has started."""
        return self._save_chunk is not None

    def start_uploading(self, save_chunk: Callable[[int, bytes], None]) -> None:
        """Start uploading the log in the background, from its first line.

        :param save_chunk: Stores a chunk, given the number of its first line and its bytes.
        """
        self._save_chunk = save_chunk
        threading.Thread(target=self._save_periodically, daemon=True).start()

    def save(self) -> None:
        """Upload the lines that are not in the store yet, once ``start_uploading`` was called."""
        with self._save_lock:
            while self._save_chunk and (chunk := self._pending_chunk or self._next_chunk()):
                # A failed write may still have been stored, so a retry sends the same bytes.
                self._pending_chunk = chunk
                self._save_chunk(self._saved_lines + 1, chunk)
                self._pending_chunk = b""
                with self._lock:
                    self._saved_lines += chunk.count(b"\n")
                    self._saved_bytes += len(chunk)
                    if self._saved_lines == self._written_lines:
                        self._spool.truncate(0)
                        self._saved_bytes = 0

    def _next_chunk(self) -> bytes:
        """Return about ``CHUNK_BYTES`` of unsaved lines, ending at a line break."""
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
