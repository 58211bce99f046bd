"""Converts terminal output, with its progress bars and escape codes, to plain log lines."""

from __future__ import annotations

import codecs
import re
import time
from collections.abc import Callable
from dataclasses import dataclass

from airflow_provider_kinetic.runtime.process.masking import Masker

# Longer lines are split, at this many characters.
MAX_LINE_LENGTH = 16_000
# Seconds between two logged frames of a progress bar.
PROGRESS_INTERVAL = 3.0
# A row above the cursor is treated as final once the cursor has been away for this long.
_SETTLE_SECONDS = 1.0
# Moving the cursor up adds rows only up to this total.
_MAX_ROWS = 100

_CONTROL = re.compile(
    r"(\x1b\[[0-?]{0,32}[ -/]?[@-~]"  # colours and cursor movements
    r"|\x1b\][^\x07\x1b\n]{0,2000}(?:\x07|\x1b\\)"  # titles and links
    r"|\x1b[()][0-B]"  # character sets
    r"|\x08+|[\x00-\x08\x0a-\x1f\x7f-\x9f])"
)
_CONTROL_IN_A_LINE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
# An escape sequence that is cut off at the end of a read.
_PARTIAL_ESCAPE = re.compile(r"\x1b(?:[()]|\[[0-?]{0,32}[ -/]?|\][^\x07\x1b\n]{0,2000}\x1b?)?\Z")
_CURSOR_UP = re.compile(r"\x1b\[(\d{0,3})[AF]")


@dataclass
class _Row:
    """One row of the emulated screen."""

    text: str = ""
    # The row's text before the cursor moved back over it. It is kept until new text is written.
    erased: str = ""
    last_emitted: str = ""
    # When the cursor last moved down from this row, on the terminal's clock.
    left_at: float = 0.0

    @property
    def visible(self) -> str:
        return self.erased or self.text

    def erase(self, count: int = 0) -> None:
        """Remove the last ``count`` characters, or the whole text if ``count`` is 0."""
        if self.text:
            self.erased = self.erased or self.text
            self.text = self.text[:-count] if count else ""


class Terminal:
    """A minimal terminal emulator that turns a process's output into masked log lines.

    An ordinary line is returned once. A line that is redrawn, such as a progress bar, is returned
    as one frame every few seconds. Nested bars move the cursor up, so the emulator holds back as
    many rows as the cursor has ever moved up.
    """

    def __init__(self, mask: Masker, clock: Callable[[], float] = time.monotonic) -> None:
        self._mask = mask
        self._clock = clock
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._partial_escape = ""
        self._rows = [_Row()]
        self._cursor = 0
        # The furthest that the cursor has moved above the last row, in rows.
        self._redraw_height = 0
        self._next_frame_at: float | None = None
        self._ready: list[str] = []

    def feed(self, data: bytes) -> list[str]:
        """Process more output, and return the lines that are ready to log."""
        text = self._partial_escape + self._decoder.decode(data)
        partial = _PARTIAL_ESCAPE.search(text)
        self._partial_escape = partial.group() if partial else ""
        text = text[: partial.start()] if partial else text
        if self._redraw_height or text.count("\n") < 2 or _CONTROL_IN_A_LINE.search(text):
            self._draw(text)
        else:  # Fast path: complete lines of plain text need no emulation.
            first, *whole, last = text.split("\n")
            self._draw(f"{first}\n")
            for line in whole:
                self._emit(line)
            self._draw(last)
        return self._take_ready_lines()

    def idle(self) -> list[str]:
        """Return the lines that became due while there was no output, such as a bar's frame."""
        self._emit_frame_if_due()
        return self._take_ready_lines()

    def close(self) -> list[str]:
        """Return all remaining lines, at the end of the output."""
        self._rows[self._cursor].text += self._decoder.decode(b"", final=True)
        while self._rows and not self._rows[-1].visible.strip():
            self._rows.pop()
        self._flush_rows(len(self._rows))
        return self._ready

    def _draw(self, text: str) -> None:
        for index, piece in enumerate(_CONTROL.split(text)):
            if index % 2:  # split() puts the control codes at the odd indexes.
                self._apply_control(piece)
            elif piece:
                self._write(piece)

    def _write(self, text: str) -> None:
        row = self._rows[self._cursor]
        if row.erased:
            self._emit_frame_if_due()
            row.erased = ""
        row.text += text
        # The margin prevents splitting a partly received secret, which would escape masking.
        if len(row.text) > MAX_LINE_LENGTH + self._mask.longest:
            self._flush_rows(self._cursor)
            row.text = self._mask_and_split(row.text, margin=self._mask.longest)

    def _apply_control(self, code: str) -> None:
        if code == "\n":
            self._move_down()
        elif code == "\r" or code[0] == "\b":
            self._go_back(0 if code == "\r" else len(code))
        elif up := _CURSOR_UP.fullmatch(code):
            self._cursor -= int(up.group(1) or 1)
            missing = min(-self._cursor, _MAX_ROWS - len(self._rows))
            self._rows[:0] = [_Row() for _ in range(missing)]
            self._cursor = max(0, self._cursor)
            self._redraw_height = max(self._redraw_height, len(self._rows) - 1 - self._cursor)
            self._go_back(0)

    def _move_down(self) -> None:
        self._rows[self._cursor].left_at = self._clock()
        self._cursor += 1
        if self._cursor == len(self._rows):
            self._rows.append(_Row())
        self._rows[self._cursor].erase()
        self._flush_rows(self._cursor - self._redraw_height)
        if not self._redraw_height:
            self._next_frame_at = None

    def _go_back(self, count: int) -> None:
        """Move the cursor back by ``count`` characters, or to the row's start if it is 0."""
        self._next_frame_at = self._next_frame_at or self._clock() + PROGRESS_INTERVAL
        self._rows[self._cursor].erase(count)

    def _emit_frame_if_due(self) -> None:
        if self._next_frame_at is None or self._clock() < self._next_frame_at:
            return
        for row in self._rows:
            if row.visible.strip() and row.visible != row.last_emitted:
                self._emit(row.visible.rstrip())
                row.last_emitted = row.visible
                self._next_frame_at = self._clock() + PROGRESS_INTERVAL

    def _flush_rows(self, count: int) -> None:
        """Remove the top ``count`` rows, and emit those that are not already logged as a frame."""
        for _ in range(count):
            row = self._rows.pop(0)
            self._cursor -= 1
            if not row.last_emitted or row.visible != row.last_emitted:
                self._emit(row.visible)

    def _emit(self, line: str) -> None:
        rest = self._mask_and_split(line)
        self._ready.append(rest)

    def _mask_and_split(self, text: str, margin: int = 0) -> str:
        """Mask the text, emit full-length lines from its start, and return the rest.

        The rest is at most ``margin`` characters longer than ``MAX_LINE_LENGTH``.
        """
        text = self._mask(text)
        while len(text) > MAX_LINE_LENGTH + margin:
            self._ready.append(text[:MAX_LINE_LENGTH])
            text = text[MAX_LINE_LENGTH:]
        return text

    def _take_ready_lines(self) -> list[str]:
        while self._cursor and self._clock() - self._rows[0].left_at > _SETTLE_SECONDS:
            self._flush_rows(1)
        ready, self._ready = self._ready, []
        return ready
