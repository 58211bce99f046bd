"""What the operator and the trigger both need of a task instance: its state, log and links."""

from __future__ import annotations

import itertools
import operator
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from airflow_provider_kinetic import links
from airflow_provider_kinetic.runtime.process.log import SET_UP

if TYPE_CHECKING:
    from airflow_provider_kinetic.core.config.connection import Site
    from airflow_provider_kinetic.core.monitor.listener import Listener
    from airflow_provider_kinetic.runtime.contract.protocol import JobRecord

_SET_UP_LINE = re.compile(rf"^((?:\[host \d+\] )?){re.escape(SET_UP)}", re.MULTILINE)


def as_text(line: str) -> str:
    """A zero-width space keeps the UI from folding the log at a line that a job wrote."""
    return line.replace("group::", "group:\u200b:") if "::" in line else line


def _is_set_up(line: str) -> bool:
    return bool(_SET_UP_LINE.match(line))


class _TaskLog:
    """Folds each run of set-up lines into a group."""

    def __init__(self, log: Any) -> None:
        self._log = log
        self._is_folding = False

    def show(self, text: str) -> None:
        for is_set_up, lines in itertools.groupby(text.split("\n"), _is_set_up):
            self.fold(is_set_up)
            entry = "\n".join(lines)
            self._log.info("%s", as_text(_SET_UP_LINE.sub(r"\1", entry) if is_set_up else entry))

    def fold(self, wanted: bool) -> None:
        if wanted != self._is_folding:
            self._log.info("::group::Set-up" if wanted else "::endgroup::")
            self._is_folding = wanted


@contextmanager
def listening(
    log: Any, ti: Any, site: Site, write: Callable[[Callable[[], None]], None] = operator.call
) -> Iterator[Listener]:
    """``write`` is given each use of the log, and must run them in order."""
    from airflow_provider_kinetic.core.monitor.listener import Listener

    def show_links(record: JobRecord) -> None:
        try:
            if ti is not None:
                links.publish(ti, site, record)
        except Exception as error:  # No link is worth a job.
            log.warning("The task's links could not be saved: %r", error)

    def show(text: str) -> None:
        write(lambda: task_log.show(text))

    task_log = _TaskLog(log)
    try:
        yield Listener(note=show, line=show, attempt=show_links)
    finally:
        write(lambda: task_log.fold(False))
