"""Writes a job's output to the task's log and saves its links, for operators and triggers."""

from __future__ import annotations

import itertools
import operator
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from airflow_provider_kinetic import links
from airflow_provider_kinetic.runtime.process.log import SETUP_PREFIX

if TYPE_CHECKING:
    from airflow_provider_kinetic.core.config.connection import Site
    from airflow_provider_kinetic.core.monitor.listener import Listener
    from airflow_provider_kinetic.runtime.contract.protocol import JobRecord

_SET_UP_LINE = re.compile(rf"^((?:\[host \d+\] )?){re.escape(SETUP_PREFIX)}", re.MULTILINE)


def escape_group_markers(line: str) -> str:
    """Escape log group markers with a zero-width space, so job output cannot fold the UI's log."""
    return line.replace("group::", "group:\u200b:") if "::" in line else line


def _is_set_up(line: str) -> bool:
    return bool(_SET_UP_LINE.match(line))


class _TaskLog:
    """Writes to a task's log, and folds consecutive set-up lines into a collapsible group."""

    def __init__(self, log: Any) -> None:
        self._log = log
        self._in_group = False

    def show(self, text: str) -> None:
        for is_set_up, lines in itertools.groupby(text.split("\n"), _is_set_up):
            self.fold(is_set_up)
            entry = "\n".join(lines)
            self._log.info(
                "%s", escape_group_markers(_SET_UP_LINE.sub(r"\1", entry) if is_set_up else entry)
            )

    def fold(self, in_group: bool) -> None:
        """Open or close the set-up group, unless it is already in that state."""
        if in_group != self._in_group:
            self._log.info("::group::Set-up" if in_group else "::endgroup::")
            self._in_group = in_group


@contextmanager
def task_listener(
    log: Any, ti: Any, site: Site, write: Callable[[Callable[[], None]], None] = operator.call
) -> Iterator[Listener]:
    """Yield a ``Listener`` that writes a job's output to ``log`` and saves the task's links.

    :param write: Receives each logging call as a function, and must run them in order.
    """
    from airflow_provider_kinetic.core.monitor.listener import Listener

    def show_links(record: JobRecord) -> None:
        try:
            if ti is not None:
                links.publish(ti, site, record)
        except Exception as error:  # A link that cannot be saved must not fail the job.
            log.warning("The task's links could not be saved: %r", error)

    def show(text: str) -> None:
        write(lambda: task_log.show(text))

    task_log = _TaskLog(log)
    try:
        yield Listener(note=show, line=show, attempt=show_links)
    finally:
        write(lambda: task_log.fold(False))
