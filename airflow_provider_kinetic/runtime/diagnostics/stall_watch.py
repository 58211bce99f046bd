"""The runner's threads that notice a stalled job, and log where its processes are."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Protocol

from airflow_provider_kinetic.runtime.contract.protocol import Cause, Failure
from airflow_provider_kinetic.runtime.diagnostics import survey
from airflow_provider_kinetic.runtime.diagnostics.survey import Answer, Question, Replies
from airflow_provider_kinetic.runtime.diagnostics.this_host import ThisHost

_CHECK_INTERVAL = 0.5
# Seconds before the task's timeout at which the stacks are logged, for one host and for several.
_TIMEOUT_NOTICE = 6.0
_GROUP_TIMEOUT_NOTICE = 15.0
# Seconds until the next look at a silent job, if the store failed or another host is to look.
_RECHECK_INTERVAL = 10.0


class Mover(Protocol):
    """Something whose work counts as progress, as a commit's does."""

    @property
    def last_active_at(self) -> float: ...


class StallWatch:
    """Answers questions about this host, and acts when the whole job has been silent.

    A host's silence proves nothing, as often only rank 0 prints. So the first host that still
    runs asks all others before it logs the stacks or ends the attempt. An independent worker
    looks only at itself.

    :ivar failure: Set once the job has been silent for its ``stall_timeout``.
    """

    def __init__(self, host: ThisHost, movers: Sequence[Mover]) -> None:
        self.failure: Failure | None = None
        self._launch = launch = host.launch
        self._files = host.files
        self._attempt = host.attempt
        self._host, self._rank = host.number, launch.rank_of(host.number)
        self._scratch = host.scratch
        self._log = host.log
        self._movers = movers
        self._writes = 0
        self._last_signs: list[object] = []
        self._progress_at = time.monotonic()
        self._worked_at = 0.0
        self._stopped = threading.Event()
        self._dump_lock = threading.Lock()
        # A person at a breakpoint makes no progress.
        self._first_notice = math.inf if launch.debug else launch.silence_notice
        self._stall_timeout = math.inf if launch.debug else launch.stall_timeout or math.inf
        # The silence at which the stacks are logged next. It doubles, so that the log stays short.
        self._next_notice = self._first_notice
        self._logged_silence = 0.0

    def start(self) -> None:
        self._own_silence()
        self._scratch.stack_dumps.mkdir(exist_ok=True)
        self._scratch.shared_stack_dump.touch()
        for target in (self._answer_questions, self._watch, self._log_before_timeout):
            threading.Thread(target=target, daemon=True).start()

    def stop(self) -> None:
        """Stop acting on silence. Questions are answered until the runner exits."""
        self._stopped.set()

    def reset(self) -> None:
        """Forget a stall, as the processes start again."""
        self._progress_at, self.failure = time.monotonic(), None

    def note_output(self) -> None:
        self._writes += 1

    def progress(self) -> tuple[float, float]:
        """Return this host's ``Usage.progress_at`` and ``Usage.worked_at``."""
        if self._stopped.is_set():
            return 0.0, self._worked_at
        return time.time() - (time.monotonic() - self._progress_at), self._worked_at

    def _own_silence(self) -> float:
        """Return the seconds since a call last found output, a metric or a commit. Call often."""
        signs: list[object] = [self._writes, *(each.last_active_at for each in self._movers)]
        for file in (self._scratch.metrics, self._scratch.unkept_metrics):
            with suppress(OSError):
                signs.append(file.stat().st_mtime_ns)
        # A thread may still be saving the model. Earlier, a logger's files would hide a stall.
        if self._scratch.process(0).returned.exists():
            signs.append(self._scratch.output_stamps())
        if self._last_signs and signs[1:] != self._last_signs[1:]:
            self._worked_at = time.time()
        if signs != self._last_signs:
            self._last_signs, self._progress_at = signs, time.monotonic()
        return time.monotonic() - self._progress_at

    def _answer_questions(self) -> None:
        files, answered = self._files, ""
        while True:
            time.sleep(survey.POLL_INTERVAL)
            with suppress(Exception):
                question = files.read(Question, files.question_key(self._attempt))
                if question and question.id != answered:
                    answer = self._answer(question).to_json()
                    files.store.write(files.answer_key(self._attempt, self._host), answer)
                    answered = question.id

    def _answer(self, question: Question) -> Answer:
        processes = []
        if question.wants_stacks:
            # Imported here, as it comes without bytecode and most jobs never need it.
            from airflow_provider_kinetic.runtime.diagnostics.stacks import collect

            first_rank = self._rank * self._launch.processes if self._launch.processes > 1 else None
            with self._dump_lock:
                processes = collect.all_processes(self._scratch, first_rank, self._log.mask)
        return Answer(id=question.id, silence=self._own_silence(), processes=processes)

    def _watch(self) -> None:
        due_at = 0.0
        while not self._stopped.wait(_CHECK_INTERVAL):
            silence = self._own_silence()
            self._restart_notices_after_progress(silence)
            if silence >= self._limit and time.monotonic() >= due_at and not self.failure:
                wait = _RECHECK_INTERVAL
                with suppress(Exception):
                    if self._is_first_running_host():
                        wait = self._check_all_hosts()
                due_at = time.monotonic() + wait

    @property
    def _limit(self) -> float:
        return min(self._next_notice, self._stall_timeout)

    def _restart_notices_after_progress(self, silence: float) -> None:
        if silence < self._logged_silence:
            self._next_notice, self._logged_silence = self._first_notice, 0.0

    def _check_all_hosts(self) -> float:
        """Act if no host has made progress. Return the seconds until that could next be so."""
        silence = _silence(self._ask(wants_stacks=False))
        self._restart_notices_after_progress(silence)
        if silence < self._limit:
            return self._limit - silence
        replies = self._ask(wants_stacks=True)
        if (silence := _silence(replies)) < self._limit:
            return self._limit - silence
        since = f"The job has shown no metric, commit or output for {_duration(self._limit)}"
        summary = self._log_stacks(since, replies)
        if self._stall_timeout <= self._next_notice:
            remedy = "If it was only slow, raise stall_timeout or call log_metrics() more often."
            self.failure = Failure(Cause.STALLED, f"{since}: {summary}. {remedy}")
        self._logged_silence = self._limit
        self._next_notice *= 2
        return 0.0

    def _log_before_timeout(self) -> None:
        if self._launch.deadline is None:
            return
        left = self._launch.deadline - time.time()
        notice = min(left / 2, _GROUP_TIMEOUT_NOTICE if self._launch.hosts > 1 else _TIMEOUT_NOTICE)
        if self._stopped.wait(min(left - notice, threading.TIMEOUT_MAX)):
            return
        with suppress(Exception):
            if self._is_first_running_host():
                replies = self._ask(wants_stacks=True, timeout=notice * 2 / 3)
                self._log_stacks("The task's execution_timeout is about to stop the job", replies)
                self._log.save()

    def _is_first_running_host(self) -> bool:
        keys = (self._files.result_key(self._attempt, host) for host in range(self._rank))
        return all(map(self._files.store.exists, keys))

    def _ask(self, *, wants_stacks: bool, timeout: float = survey.TIMEOUT) -> Replies:
        later_hosts = range(self._rank + 1, self._launch.hosts)
        replies = survey.ask(
            self._files, self._attempt, later_hosts, wants_stacks=wants_stacks, timeout=timeout
        )
        replies.answers[self._host] = self._answer(Question(id="", wants_stacks=wants_stacks))
        replies.ended.extend(range(self._rank))
        return replies

    def _log_stacks(self, reason: str, replies: Replies) -> str:
        """Log the stacks, and return the sentence that sums them up."""
        from airflow_provider_kinetic.runtime.diagnostics.stacks import describe

        summary = describe.summary(replies)
        if not self._stopped.is_set():
            self._log.info("\n".join([f"{reason}: {summary}.", *describe.details(replies)]))
        return summary


def _silence(replies: Replies) -> float:
    return min(answer.silence for answer in replies.answers.values())


def _duration(seconds: float) -> str:
    return f"{seconds:g} s" if seconds < 60 else str(timedelta(seconds=round(seconds)))
