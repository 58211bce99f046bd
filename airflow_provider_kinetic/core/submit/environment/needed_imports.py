"""Finding the packages without which a job is sure to fail, and whether it would have them.

An import under ``if`` or ``try``, or in a function that the job never calls, does not count: the
job may work without it.
"""

from __future__ import annotations

import ast
import inspect
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Set
from pathlib import Path

from airflow_provider_kinetic.core.packaging.call import Call, CommandCall
from airflow_provider_kinetic.core.packaging.imports import STAND_INS, parse
from airflow_provider_kinetic.core.packaging.sources import Sources
from airflow_provider_kinetic.core.submit.environment.requirement_files import project_name
from airflow_provider_kinetic.runtime.definitions.code_objects import nested

_Function = ast.FunctionDef | ast.AsyncFunctionDef
IN_EVERY_JOB = {"airflow_provider_kinetic", "cloudpickle", "__main__", *sys.stdlib_module_names}
# What can be imported in the default image, alone and after each package that is added to it.
_IMPORTS_OF = {
    "": "pip setuptools pkg_resources wheel",
    "jax": "jax jaxlib numpy scipy ml_dtypes opt_einsum",
    "keras": "keras numpy absl h5py ml_dtypes namex optree packaging rich typing_extensions",
    "tensorflow": "tensorflow google.protobuf grpc requests six",
    "google-cloud-storage": "google.cloud.storage google.cloud.exceptions google.api_core "
    "google.auth google.oauth2 google.protobuf requests urllib3 certifi",
    "datasets": "datasets numpy pandas pyarrow huggingface_hub fsspec requests tqdm yaml dill "
    "filelock packaging dateutil httpx",
}
_PRINT_MISSING = """
import importlib.util, sys
for name in sys.argv[1:]:
    try:
        importlib.util.find_spec(name).name
    except (ImportError, AttributeError):
        print(name)
"""


def of_job(call: Call, imported: Set[str], sources: Sources) -> set[str]:
    """Return the top-level packages that a job must import and that are not sent with it.

    :param imported: The modules that the packed call refers to.
    """
    words = call.command if isinstance(call, CommandCall) else []
    call = call.as_function() if isinstance(call, CommandCall) else call
    code = getattr(inspect.unwrap(call.function), "__code__", None)
    own = _parse(Path(code.co_filename) if code else None)
    used = {name for each in nested(code) for name in each.co_names} if code else set()
    called_first = used | {code.co_name} if code else used
    sure = _imports(own.body, _outside_functions) | _imports_when_called([own], called_first)
    optional = _packages(_imports(own.body, ast.walk)) - _packages(sure)
    modules = {name for name in imported if not _packages([name]) & optional}
    trees: dict[str, ast.Module] = {"": own}
    for script in (word for word in words if word.endswith(".py")):
        trees[f"/{script}"] = tree = _parse(call.base_dir / script)
        used |= {node.id for node in _outside_functions(tree) if isinstance(node, ast.Name)}
    while True:
        modules = sources.reachable(modules, only_certain=True)
        trees |= {name: _parse(sources.file_of(name)) for name in modules - trees.keys()}
        if (called := _imports_when_called(trees.values(), used)) <= modules:
            break
        modules |= called
    sent = {name.partition(".")[0] for name in modules if sources.file_of(name)}
    return _packages(modules - STAND_INS) - sent - IN_EVERY_JOB


def missing_on_worker(packages: Set[str]) -> set[str]:
    """Return those that a new process cannot import. This one's path has a DAG file's changes."""
    if not packages:
        return set()
    command = [sys.executable, "-P", "-c", _PRINT_MISSING, *packages]
    printed = subprocess.run(command, capture_output=True, text=True).stdout
    return set(packages).intersection(printed.split())


def missing_after(packages: Set[str], added: Iterable[str]) -> set[str]:
    """Return those that a bare Python lacks after the frameworks in ``added`` are installed."""
    names = ("", *map(project_name, added))
    return set(packages).difference(*(_IMPORTS_OF.get(name, "").split() for name in names))


def _packages(modules: Iterable[str]) -> set[str]:
    """Return the modules' top-level packages. Many projects share the namespaces of Google."""
    found = set()
    for parts in (module.split(".") for module in modules):
        depth = 3 if parts[:2] == ["google", "cloud"] else 2 if parts[0] == "google" else 1
        if len(parts) >= depth:
            found.add(".".join(parts[:depth]))
    return found


def _imports_when_called(trees: Iterable[ast.Module], names: Set[str]) -> set[str]:
    """Return the imports in the functions with these names, and in the functions that they call."""
    bodies: dict[str, list[ast.stmt]] = {}
    for node in (node for tree in trees for node in ast.walk(tree)):
        if isinstance(node, _Function):
            bodies.setdefault(node.name, []).extend(node.body)
        elif isinstance(node, ast.ClassDef):
            for method in node.body:
                if isinstance(method, _Function) and method.name == "__init__":
                    bodies.setdefault(node.name, []).extend(method.body)
    found, pending = set(), list(names)
    while pending:
        body = bodies.pop(pending.pop(), [])
        found |= _imports(body, _unconditional)
        for node in (node for statement in body for node in _unconditional(statement)):
            if isinstance(node, ast.Call):
                pending.append(getattr(node.func, "id", "") or getattr(node.func, "attr", ""))
    return found


def _imports(
    statements: Iterable[ast.stmt], walk: Callable[[ast.AST], Iterable[ast.AST]]
) -> set[str]:
    found = set()
    for node in (node for statement in statements for node in walk(statement)):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            found |= {f"{node.module}.{alias.name}" for alias in node.names}
    return found


def _unconditional(node: ast.AST) -> Iterator[ast.AST]:
    """Yield the nodes that run whenever ``node`` does, with nothing to catch their failure."""
    is_guarded = isinstance(node, ast.Try) and bool(node.handlers)
    if isinstance(node, ast.With):
        is_guarded = any("suppress" in ast.unparse(item) for item in node.items)
    if not is_guarded and not isinstance(node, ast.If | ast.Match | _Function):
        yield node
        for child in ast.iter_child_nodes(node):
            yield from _unconditional(child)


def _outside_functions(node: ast.AST) -> Iterator[ast.AST]:
    if not isinstance(node, _Function):
        yield node
        for child in ast.iter_child_nodes(node):
            yield from _outside_functions(child)


def _parse(file: Path | None) -> ast.Module:
    return (parse(file) if file else None) or ast.parse("")
