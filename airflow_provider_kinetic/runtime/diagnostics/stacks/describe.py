"""Puts the stacks of a job's processes into words: equal ones together, the odd one out first."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from enum import IntEnum
from typing import NamedTuple

from airflow_provider_kinetic.runtime.diagnostics.survey import Frame, Replies

# The most places that the summary names, and the most stacks that are shown.
_MAX_IN_SUMMARY = 4
MAX_STACKS = 20


class _Kind(IntEnum):
    MAIN = 0
    THREAD = 1
    CHILD = 2


class _Place(NamedTuple):
    """Where a thread is. ``program`` is set in place of a stack that could not be had."""

    kind: _Kind
    stack: tuple[Frame, ...]
    program: str = ""


class _Owner(NamedTuple):
    """The process that calls the function, to which a thread or a child process belongs."""

    host: int
    rank: int | None


def summary(replies: Replies) -> str:
    """Return a sentence such as "host 2 is at loader.py:88; hosts 0 and 1 wait in `psum`"."""
    groups = _groups(replies)
    mains = [(place, owners) for place, owners in groups if place.kind is _Kind.MAIN]
    # A loader's thread or process is often what the odd one out is waiting for.
    odd = set(mains[0][1]) if mains else set()
    helpers = [
        (place, owners)
        for place, owners in groups
        if place.kind is not _Kind.MAIN and odd.issuperset(owners)
        if any(frame.is_users for frame in place.stack)
    ]
    named = [*mains[:1], *helpers[:1], *mains[1:]]
    clauses = list(itertools.starmap(_clause, named[:_MAX_IN_SUMMARY]))
    if len(named) > _MAX_IN_SUMMARY:
        clauses.append("the others are elsewhere")
    if replies.unreachable:
        clauses.insert(0, f"{_numbered('host', replies.unreachable)} did not answer")
    if replies.ended:
        verb = "has" if len(replies.ended) == 1 else "have"
        clauses.append(f"{_numbered('host', replies.ended)} {verb} ended")
    return "; ".join(clauses) or "no process of the function is running"


def details(replies: Replies) -> Iterator[str]:
    """Yield the lines of each distinct stack, in the form of a traceback."""
    groups = _groups(replies)
    for place, owners in groups[:MAX_STACKS]:
        clause = _clause(place, owners)
        yield clause[0].upper() + clause[1:] + (":" if place.stack else ".")
        for frame in reversed(place.stack):
            yield f'  File "{frame.file}", line {frame.line}, in {frame.function}'
            if frame.text:
                yield f"    {frame.text}"
    if len(groups) > MAX_STACKS:
        yield f"{len(groups) - MAX_STACKS} more stack(s) are left out."


def _groups(replies: Replies) -> list[tuple[_Place, list[_Owner]]]:
    """Return each place with an owner for every thread there. The rarest come first."""
    groups = defaultdict(list)
    for host, answer in sorted(replies.answers.items()):
        for process in answer.processes:
            owner, kind = (
                _Owner(host, process.rank),
                _Kind.CHILD if process.is_child else _Kind.MAIN,
            )
            if not process.threads:
                groups[_Place(kind, (), process.program)].append(owner)
            for index, stack in enumerate(process.threads):
                groups[_Place(_Kind.THREAD if index > 0 else kind, tuple(stack))].append(owner)

    def order(place: _Place) -> tuple[bool, int, _Kind, bool]:
        # A library's own threads and processes are seldom the cause, however rare they are.
        is_noise = place.kind is not _Kind.MAIN and not any(f.is_users for f in place.stack)
        # Of two that are as rare, one that waits in a library probably waits for the other.
        is_in_library = bool(place.stack) and not place.stack[0].is_users
        return is_noise, len(set(groups[place])), place.kind, is_in_library

    return [(place, groups[place]) for place in sorted(groups, key=order)]


def _clause(place: _Place, owners: list[_Owner]) -> str:
    subject, is_one = _names(owners), len(owners) == 1
    if place.kind is _Kind.THREAD:
        subject = f"{'a thread' if is_one else f'{len(owners)} threads'} of {subject}"
    elif place.kind is _Kind.CHILD:
        subject = f"{'a child' if is_one else f'{len(owners)} children'} of {subject}"
    if not place.stack:
        return f"{subject} {'runs' if is_one else 'run'} {place.program}, with no Python stack"
    users = [index for index, frame in enumerate(place.stack) if frame.is_users]
    frame = place.stack[users[0] if users else 0]
    line = f"{frame.file}:{frame.line}"
    if users and users[0] == 0:
        return f"{subject} {'is' if is_one else 'are'} at {line}"
    called = place.stack[users[0] - 1] if users else frame
    return f"{subject} {'waits' if is_one else 'wait'} in `{called.function}` at {line}"


def _names(owners: list[_Owner]) -> str:
    hosts = _numbered("host", (owner.host for owner in owners))
    ranks = [owner.rank for owner in owners if owner.rank is not None]
    return f"{_numbered('rank', ranks)} on {hosts}" if ranks else hosts


def _numbered(noun: str, numbers: Iterable[int]) -> str:
    """Return "host 2", "hosts 0, 1 and 3" or "hosts 0-6 and 8"."""
    unique, parts = sorted(set(numbers)), []
    for _, pairs in itertools.groupby(enumerate(unique), lambda pair: pair[1] - pair[0]):
        run = [str(number) for _, number in pairs]
        parts += run if len(run) <= 3 else [f"{run[0]}-{run[-1]}"]
    listed = " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))
    return f"{noun} {listed}" if len(unique) == 1 else f"{noun}s {listed}"
