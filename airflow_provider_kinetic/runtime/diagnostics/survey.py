"""Asking all hosts of an attempt, through the store, how long they have been silent and where.

There is one question at a time, which every runner polls for. Each writes its own answer.
"""

from __future__ import annotations

import secrets
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

from airflow_provider_kinetic.runtime.contract.documents import Document
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles

# Seconds between a runner's checks for a new question.
POLL_INTERVAL = 3.0
# Seconds to wait for the answers.
TIMEOUT = 30.0
_ANSWER_POLL_INTERVAL = 0.5
_READERS = 16


@dataclass(frozen=True)
class Frame:
    """One call in a Python stack."""

    file: str
    line: int
    function: str
    # Whether it is in the user's own code and not a library's, and then the text of its line.
    is_users: bool = False
    text: str = ""


@dataclass(frozen=True, kw_only=True)
class ProcessStacks:
    """The stacks of one process's threads, each with its innermost call first."""

    # None if the host calls the function in only one process.
    rank: int | None
    # Whether the function started this process.
    is_child: bool
    program: str
    # The main thread's comes first. There are none if the process gave no Python stack.
    threads: list[list[Frame]]


@dataclass(frozen=True, kw_only=True)
class Question(Document):
    """A request that every host answers once."""

    id: str
    wants_stacks: bool


@dataclass(frozen=True, kw_only=True)
class Answer(Document):
    """One host's answer to a question."""

    id: str
    # Seconds since the host's last progress, by its own clock.
    silence: float
    processes: list[ProcessStacks] = field(default_factory=list)


class Replies(NamedTuple):
    """The answers by host, and the hosts that gave none as they have ended or are out of reach."""

    answers: dict[int, Answer]
    ended: list[int]
    unreachable: list[int]


def ask(
    files: JobFiles, attempt: int, hosts: Iterable[int], *, wants_stacks: bool, timeout: float
) -> Replies:
    """Put a question to some hosts, and wait until each has answered or ended."""
    replies = Replies({}, [], list(hosts))
    if not replies.unreachable:
        return replies
    key = files.question_key(attempt)
    question = Question(id=secrets.token_hex(8), wants_stacks=wants_stacks)
    files.store.write(key, question.to_json())
    accepted_ids, deadline = {question.id}, time.monotonic() + timeout

    def collect(host: int) -> None:
        answer = files.read(Answer, files.answer_key(attempt, host))
        if answer and answer.id in accepted_ids:
            replies.answers[host] = answer
        elif files.store.exists(files.result_key(attempt, host)):
            replies.ended.append(host)
        else:
            return
        replies.unreachable.remove(host)

    with ThreadPoolExecutor(_READERS) as pool:
        while replies.unreachable and time.monotonic() < deadline:
            time.sleep(_ANSWER_POLL_INTERVAL)
            # Another asker may have replaced the question, and its answers may serve both.
            current = files.read(Question, key)
            if current and (current.wants_stacks or not wants_stacks):
                accepted_ids.add(current.id)
            else:
                files.store.write(key, question.to_json())
            list(pool.map(collect, list(replies.unreachable)))
    return replies
