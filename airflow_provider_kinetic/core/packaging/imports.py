"""Finding what code imports, without running it."""

from __future__ import annotations

import ast
import dis
import importlib.util
import types
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from airflow_provider_kinetic.core.packaging.archive import JOB_MODULES

_PACKAGE = "airflow_provider_kinetic"


@dataclass(frozen=True)
class Import:
    """A module that some code imports."""

    module: str
    # False if the import may never run, or if the code may catch its failure.
    certain: bool


def needs_airflow(module: str) -> bool:
    """Return whether a module exists only where Airflow is installed."""
    package, _, rest = module.partition(".")
    if package == _PACKAGE:
        return bool(rest) and rest.partition(".")[0] not in JOB_MODULES
    return package == "airflow"


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    """Yield a code object and those of all functions and classes defined inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested_code(constant)


def of_function(function: types.FunctionType) -> Iterator[Import]:
    """Yield the imports in a function's bytecode. One inside a try or with is not certain."""
    package = function.__globals__.get("__package__") or ""
    for code in nested_code(function.__code__):
        bytecode = dis.Bytecode(code)
        instructions = [op for op in bytecode if op.opname != "EXTENDED_ARG"]
        try_blocks = getattr(bytecode, "exception_entries", ())
        for index, op in enumerate(instructions):
            if op.opname == "IMPORT_NAME":
                level, members = instructions[index - 2].argval, instructions[index - 1].argval
                guarded = any(entry.start <= op.offset < entry.end for entry in try_blocks)
                for module in _modules(op.argval, level, members or (), package):
                    yield Import(module, certain=not guarded)


def of_file(path: Path, package: str) -> Iterator[Import]:
    """Yield the imports in a source file. Only top-level statements are certain."""
    try:
        tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError):
        return  # The job reports it, with the line, if the module is ever imported.
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            modules = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            members = tuple(alias.name for alias in node.names)
            modules = _modules(node.module or "", node.level, members, package)
        else:
            continue
        yield from (Import(module, certain=node in tree.body) for module in modules)
    aliases = {
        alias.asname or alias.name
        for node in tree.body
        if isinstance(node, ast.Import)
        for alias in node.names
        if alias.name == _PACKAGE
    }
    # This package loads its public names lazily, so reading ``kinetic.Data`` is an import too.
    for node in _import_time_nodes(tree) if aliases else ():
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in aliases:
            for module in _modules(_PACKAGE, 0, (node.attr,), ""):
                yield Import(module, certain=True)


def _import_time_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """Yield the nodes that run when the module is imported: all but function bodies."""
    yield node
    body = node.body if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) else []
    for child in ast.iter_child_nodes(node):
        if child not in body:
            yield from _import_time_nodes(child)


def _modules(name: str, level: int, members: tuple[str, ...], package: str) -> list[str]:
    """Return the absolute names of the modules that ``from name import members`` may load."""
    try:
        module = importlib.util.resolve_name("." * level + name, package)
    except ImportError:
        return []
    if module == _PACKAGE:
        from airflow_provider_kinetic import _LAZY_EXPORTS

        members = tuple(_LAZY_EXPORTS.get(member, member) for member in members if member != "*")
    return [module, *(f"{module}.{member}" for member in members)]
