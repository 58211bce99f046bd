"""Choosing the statements that define a name, from the source alone."""

from __future__ import annotations

import ast
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from airflow_provider_kinetic.runtime.definitions.source_file import AIRFLOW_PACKAGES, SourceFile
from airflow_provider_kinetic.runtime.definitions.statements import Statement, dotted

_NOT_LIBRARIES = {*AIRFLOW_PACKAGES, *sys.stdlib_module_names} - {"collections", "copyreg"}
_FILLS_CONTAINER = ("add", "append", "extend", "insert", "setdefault", "update")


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
    if all(each.is_import for each in bindings):
        return bindings  # As for `import a.b` and `import a.c`, or alternatives under `try`.

    def can_run(statement: Statement) -> bool:
        # Only the worker knows which way a condition went.
        return not statement.is_conditional and not _starts_job(source, statement)

    last = bindings[-1]
    is_sole_definition = len(bindings) == 1 and last.is_definition and not last.is_in_loop
    are_simple = all(each.is_definition or each.is_import or each.assigned for each in bindings)
    if not is_sole_definition and not (are_simple and all(map(can_run, bindings))):
        return []
    later = source.statements[last.index + 1 :] if last.is_definition else []
    follow_ups = [each for each in source.statements if _fills_in(each, name)]
    follow_ups += [each for each in later if registers(source, each, name)]
    return [*bindings, *filter(can_run, follow_ups)]


def _fills_in(statement: Statement, name: str) -> bool:
    if statement.changed_path[:1] != [name]:
        return False
    return not statement.call or dotted(statement.call)[-1] in _FILLS_CONTAINER


def registers(source: SourceFile, statement: Statement, name: str) -> bool:
    """Return whether a statement hands a definition to a library, or another one to it."""
    if any(dotted(each)[:-1] == [name] for each in statement.decorators):
        return True
    if not (call := statement.call) or not (path := dotted(call)):
        return False
    arguments = [*call.args, *(each.value for each in call.keywords)]
    items = (item for each in arguments for item in getattr(each, "elts", [each]))
    given = {item.id for item in items if isinstance(item, ast.Name)}
    if path[0] == name:
        return len(path) > 1 and any(b.is_definition for g in given for b in source.bindings(g))
    is_imported = any(each.is_import for each in source.bindings(path[0]))
    return name in given and is_imported and path[0] not in source.imported_as(*_NOT_LIBRARIES)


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
