"""Turning what a process writes for a terminal into lines fit for a log."""

from __future__ import annotations

import codecs
import re
import time
from collections.abc import Callable
from dataclasses import dataclass

from airflow_provider_kinetic.runtime.process.masking import Masker

MAX_LINE_LENGTH = 16_000
PROGRESS_INTERVAL = 3.0
# A row that stays untouched this long is taken to be final.
_SETTLE_SECONDS = 1.0
_MOST_ROWS = 100

_CONTROL = re.compile(
    r"(\x1b\[[0-?]{0,32}[ -/]?[@-~]"  # colours and cursor movements
    r"|\x1b\][^\x07\x1b\n]{0,2000}(?:\x07|\x1b\\)"  # titles and links
    r"|\x1b[()][0-B]"  # character sets
    r"|\x08+|[\x00-\x08\x0a-\x1f\x7f-\x9f])"
)
_CONTROL_IN_A_LINE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_TORN_ESCAPE = re.compile(r"\x1b(?:[()]|\[[0-?]{0,32}[ -/]?|\][^\x07\x1b\n]{0,2000}\x1b?)?\Z")
_CURSOR_UP = re.compile(r"\x1b\[(\d{0,3})[AF]")


@dataclass
class _Row:
    text: str = ""
    # What the row said before the cursor went back over it, until something replaces that.
    erased: str = ""
    shown: str = ""
    left_at: float = 0.0

    @property
    def visible(self) -> str:
        return self.erased or self.text

    def erase(self, count: int = 0) -> None:
        if self.text:
            self.erased = self.erased or self.text
            self.text = self.text[:-count] if count else ""


class Terminal:
    """Yields each line once and, of lines that are redrawn, a frame every few seconds.

    Nested bars move the cursor up, so as many rows are held back as it has ever climbed.
    """

    def __init__(self, mask: Masker, clock: Callable[[], float] = time.monotonic) -> None:
        self._mask = mask
        self._clock = clock
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._torn_escape = ""
        self._rows = [_Row()]
        self._cursor = 0
        self._reach = 0
        self._next_frame_at: float | None = None
        self._ready: list[str] = []

    def feed(self, data: bytes) -> list[str]:
        text = self._torn_escape + self._decoder.decode(data)
        torn = _TORN_ESCAPE.search(text)
        self._torn_escape = torn.group() if torn else ""
        text = text[: torn.start()] if torn else text
        if self._reach or text.count("\n") < 2 or _CONTROL_IN_A_LINE.search(text):
            self._draw(text)
        else:  # Most output is plain, and its whole lines need no rows.
            first, *whole, last = text.split("\n")
            self._draw(f"{first}\n")
            for line in whole:
                self._emit(line)
            self._draw(last)
        return self._take()

    def idle(self) -> list[str]:
        """Show where bars stand while the process writes nothing."""
        self._show_frame()
        return self._take()

    def close(self) -> list[str]:
        self._rows[self._cursor].text += self._decoder.decode(b"", final=True)
        while self._rows and not self._rows[-1].visible.strip():
            self._rows.pop()
        self._release(len(self._rows))
        return self._ready

    def _draw(self, text: str) -> None:
        for index, piece in enumerate(_CONTROL.split(text)):
            if index % 2:
                self._control(piece)
            elif piece:
                self._write(piece)

    def _write(self, text: str) -> None:
        row = self._rows[self._cursor]
        if row.erased:
            self._show_frame()
            row.erased = ""
        row.text += text
        # The margin keeps a secret that has only begun to arrive from being cut in two.
        if len(row.text) > MAX_LINE_LENGTH + self._mask.longest:
            self._release(self._cursor)
            row.text = self._mask(row.text)
            while len(row.text) > MAX_LINE_LENGTH + self._mask.longest:
                self._ready.append(row.text[:MAX_LINE_LENGTH])
                row.text = row.text[MAX_LINE_LENGTH:]

    def _control(self, code: str) -> None:
        if code == "\n":
            self._move_down()
        elif code == "\r" or code[0] == "\b":
            self._go_back(0 if code == "\r" else len(code))
        elif up := _CURSOR_UP.fullmatch(code):
            self._cursor -= int(up.group(1) or 1)
            missing = min(-self._cursor, _MOST_ROWS - len(self._rows))
            self._rows[:0] = [_Row() for _ in range(missing)]
            self._cursor = max(0, self._cursor)
            self._reach = max(self._reach, len(self._rows) - 1 - self._cursor)
            self._go_back(0)

    def _move_down(self) -> None:
        self._rows[self._cursor].left_at = self._clock()
        self._cursor += 1
        if self._cursor == len(self._rows):
            self._rows.append(_Row())
        self._rows[self._cursor].erase()
        self._release(self._cursor - self._reach)
        if not self._reach:
            self._next_frame_at = None

    def _go_back(self, count: int) -> None:
        self._next_frame_at = self._next_frame_at or self._clock() + PROGRESS_INTERVAL
        self._rows[self._cursor].erase(count)

    def _show_frame(self) -> None:
        if self._next_frame_at is None or self._clock() < self._next_frame_at:
            return
        for row in self._rows:
            if row.visible.strip() and row.visible != row.shown:
                self._emit(row.visible.rstrip())
                row.shown = row.visible
                self._next_frame_at = self._clock() + PROGRESS_INTERVAL

    def _release(self, count: int) -> None:
        for _ in range(count):
            row = self._rows.pop(0)
            self._cursor -= 1
            if not row.shown or row.visible != row.shown:
                self._emit(row.visible)

    def _emit(self, line: str) -> None:
        line = self._mask(line)
        while len(line) > MAX_LINE_LENGTH:
            self._ready.append(line[:MAX_LINE_LENGTH])
            line = line[MAX_LINE_LENGTH:]
        self._ready.append(line)

    def _take(self) -> list[str]:
        while self._cursor and self._clock() - self._rows[0].left_at > _SETTLE_SECONDS:
            self._release(1)
        ready, self._ready = self._ready, []
        return ready
