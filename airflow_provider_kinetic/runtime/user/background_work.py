"""The threads and processes that a function starts, which may be saving its model.

Python waits for them, and ends with success even if one fails. A job must not.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
import weakref
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from airflow_provider_kinetic.runtime.contract.protocol import Cause, Failure, Result
from airflow_provider_kinetic.runtime.contract.scratch import Scratch
from airflow_provider_kinetic.runtime.user.report.errors import failure_from
from airflow_provider_kinetic.runtime.user.set_up.users_files import is_users

if TYPE_CHECKING:
    from multiprocessing.process import BaseProcess

# Seconds after the function ends before the log lists the threads and processes still running.
_ANNOUNCE_WAIT_AFTER = 2.0


class BackgroundWork:
    """Tells the runner when the function's threads and processes have ended, and if one failed."""

    def __init__(self, scratch: Scratch, requirements_origin: str) -> None:
        self._scratch = scratch
        self._requirements_origin = requirements_origin
        self._process_id = os.getpid()
        self._left_running: list[BaseProcess] = []

    def watch_threads(self) -> None:
        """Note an exception that ends one of the user's threads, unless that is a daemon.

        A library's threads do not count, as some raise over a failed upload of telemetry.
        """
        start, print_exception = threading.Thread.start, threading.excepthook
        users_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()

        @functools.wraps(start)
        def note_and_start(thread: threading.Thread) -> None:
            caller = sys._getframe(1).f_code.co_filename
            if not thread.daemon and is_users(caller, self._scratch.source):
                users_threads.add(thread)
            start(thread)

        def print_and_note(ended: threading.ExceptHookArgs) -> None:
            print_exception(ended)
            thread, error = ended.thread, ended.exc_value
            if thread and thread in users_threads and isinstance(error, Exception):
                failure = failure_from(error, self._requirements_origin)
                message = f"The thread {thread.name!r} failed: {failure.message}"
                self._report(replace(failure, message=message))

        threading.Thread.start = note_and_start  # type: ignore[assignment, method-assign]
        threading.excepthook = print_and_note

    def after_function(self) -> None:
        """Note the processes whose exit code the function can no longer look at."""
        self._left_running = _running_processes()
        announcement = threading.Timer(_ANNOUNCE_WAIT_AFTER, _announce_wait)
        announcement.daemon = True
        announcement.start()

    def at_exit(self) -> None:
        """Tell the runner that all have ended. Python has joined the threads by now."""
        if os.getpid() != self._process_id:
            return
        for process in self._left_running:
            with suppress(ValueError):  # A library has closed it.
                process.join()
                if (process.exitcode or 0) > 0:
                    ending = f"exited with code {process.exitcode} after the function had returned"
                    message = f"The process {process.name!r} {ending}; see the log above."
                    self._report(Failure(Cause.REMOTE, message))
        with suppress(OSError):
            self._scratch.own_process.threads_joined.touch()

    def _report(self, failure: Failure) -> None:
        file = self._scratch.own_process.background_failure
        if os.getpid() == self._process_id:
            with suppress(FileExistsError), file.open("xb") as report:
                report.write(Result(failure=failure).to_json())


def _running_processes() -> list[BaseProcess]:
    multiprocessing = sys.modules.get("multiprocessing")
    children = multiprocessing.active_children() if multiprocessing else []
    return [child for child in children if not child.daemon]


def _announce_wait() -> None:
    """Print the threads and processes that keep this process from exiting."""
    threads = [thread for thread in threading.enumerate() if thread is not threading.main_thread()]
    names = [f"the thread {thread.name!r}" for thread in threads if not thread.daemon]
    names += [f"the process {child.name!r}" for child in _running_processes()]
    if names:
        text = f"The function has ended. Waiting, as Python does, for {', '.join(names[:10])}\n"
        os.write(2, text.encode(errors="replace"))
