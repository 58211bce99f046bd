"""Choosing the statements that define a name, from the source alone."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from airflow_provider_kinetic.runtime.definitions.source_file import SourceFile
from airflow_provider_kinetic.runtime.definitions.statements import Statement, names_in


@dataclass(frozen=True)
class Needs:
    """The statements to run, in the file's order, and all the names that they read or bind."""

    statements: list[Statement]
    names: set[str]


def needs_of(
    source: SourceFile,
    names: Iterable[str],
    statements: Iterable[Statement],
    is_known: Callable[[str], bool],
) -> Needs:
    """Return what it takes to define some names and to run some statements.

    :param is_known: Whether a name gets its value in another way.
    """
    chosen: set[Statement] = set()
    reached: set[str] = set()
    pending = list(names)

    def choose(statement: Statement) -> None:
        chosen.add(statement)
        if not statement.is_import:
            pending.extend(source.names_read(statement))

    for statement in statements:
        choose(statement)
    airflow_names = source.imported_as("airflow")
    while pending:
        name = pending.pop()
        if name not in reached and name not in airflow_names and not is_known(name):
            for statement in _statements_for(source, name):
                choose(statement)
        reached.add(name)
    return Needs(sorted(chosen, key=lambda statement: statement.index), reached)


def _statements_for(source: SourceFile, name: str) -> list[Statement]:
    """Return the statements that bind a name, fill in its object, or register it."""
    bindings = source.bindings(name)
    if bindings and all(each.is_import for each in bindings):
        return bindings  # As for `import a.b` and `import a.c`, or alternatives under `try`.
    if len(bindings) == 1 and bindings[0].is_definition and not bindings[0].is_in_loop:
        return [*bindings, *_follow_ups(source, name)]
    if not bindings:
        return []
    # Only the worker knows which way a condition went.
    if any(each.is_conditional or _starts_job(source, each) for each in bindings):
        return []
    if all(each.is_definition or each.is_import or each.assigned for each in bindings):
        return [*bindings, *_follow_ups(source, name)]
    return []


def _follow_ups(source: SourceFile, name: str) -> list[Statement]:
    follow_ups = list(source.changes_to(name))
    if source.bindings(name)[-1].is_definition:
        for statement in source.statements:
            is_call_about_it = statement.call and name in names_in(statement.call)
            if name in statement.registrars or (statement.registrars and is_call_about_it):
                follow_ups.append(statement)
    return [each for each in follow_ups if not (each.is_conditional or _starts_job(source, each))]


def _starts_job(source: SourceFile, statement: Statement) -> bool:
    """Return whether a statement may call a task, as ``model = train()`` does in a script."""
    if statement.is_definition or statement.is_import:
        return False
    reached: set[str] = set()
    pending = source.names_read(statement)
    while pending:
        reached.add(name := pending.pop())
        for binding in source.bindings(name):
            if source.is_task(binding):
                return True
            if binding.is_definition or binding.assigned:
                pending |= source.names_read(binding) - reached
    return False
