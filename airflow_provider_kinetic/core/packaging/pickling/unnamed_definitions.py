"""What the worker tells a job about definitions that the call does not name, but may come to use.

A library may know a class by its registered name, and a saved model names its own classes.
"""

from __future__ import annotations

import ast
import builtins
import itertools
import re
from collections.abc import Iterable, Iterator, Set

from airflow_provider_kinetic.core.packaging.pickling import plain_data
from airflow_provider_kinetic.core.packaging.pickling.source_modules import SourceModule
from airflow_provider_kinetic.runtime.contract.secrets import SENSITIVE_NAME, holds_credentials
from airflow_provider_kinetic.runtime.definitions import on_demand
from airflow_provider_kinetic.runtime.definitions.source_file import WORKER_PACKAGES, SourceFile
from airflow_provider_kinetic.runtime.definitions.statements import Function, Statement, names_in

# Code that has one of these names may give another result in a job than on the worker.
READS_WORKER = frozenset(("environ", "getenv", "argv", "open", "read_text", "read_bytes"))
_MAX_ITEMS = 10_000
_MAX_CHARACTERS = 2**20
_WORD = re.compile(r"\w+")


def registrations(
    module: SourceModule, planned: Set[str], reruns: Iterable[Statement], imports: Set[str]
) -> Iterator[Statement]:
    """Yield the statements that register something with a module or a definition of the job's.

    :param planned: The module's names that the call needs.
    :param reruns: The module's statements that the job runs again.
    :param imports: All the modules that the job may import.
    """
    defined = {name for statement in reruns for name in statement.names}
    for statement in module.source.statements:
        call, has_run = statement.call, statement.names <= module.namespace.keys()
        if not statement.registrars or statement.is_in_loop or statement.names & planned:
            continue
        if not has_run or (call and (statement.is_conditional or not _passes_code(call, module))):
            continue
        bindings = (each for name in statement.registrars for each in module.source.bindings(name))
        packages = {module.imported_module(b).partition(".")[0] for b in bindings if b.is_import}
        is_about_defined = bool(packages and call and names_in(call) & defined)
        if packages & imports or defined & {*statement.registrars} or is_about_defined:
            yield statement


def named_in_strings(
    module: SourceModule, reruns: Iterable[Statement], words: Set[str]
) -> set[str]:
    """Return the names that code may look up by their text, which no ``__getattr__`` would see.

    These are the names in postponed annotations, and all definitions or classes if the code lists
    them, as with ``globals()`` or ``__subclasses__()``.
    """
    source = module.source
    names = set()
    for statement in reruns:
        for annotation in _annotations(statement.node):
            names.update(_WORD.findall(ast.unparse(annotation)))
    # As an attribute, `eval` is more likely PyTorch's.
    lists_all = bool(words & ({"globals", "getmembers"} | {"eval", "exec"} & names_in(source.tree)))
    for definition in _definitions(source):
        if lists_all or ("__subclasses__" in words and not _is_function(definition)):
            names |= definition.names
    names -= source.imported_as(*WORKER_PACKAGES)
    return {name for name in names & module.namespace.keys() if _is_code_or_type(module, name)}


def on_demand_values(module: SourceModule, planned: Set[str]) -> tuple[dict[str, object], set[str]]:
    """Return the plain values that other definitions use, and the names not to define in the job.

    The call is not known to need these values, so one that may be a secret stays on the worker.
    """
    source, definitions = module.source, _definitions(module.source)
    # What a model is made of, as opposed to a callback that knows a webhook's address.
    model_parts = [each for each in definitions if each.registrars or not _is_function(each)]
    used = on_demand.needs_of(source, (), definitions, planned.__contains__).names
    used_by_models = on_demand.needs_of(source, (), model_parts, planned.__contains__).names
    values, withheld = {}, set()
    for name in sorted(used - planned):
        bindings = source.bindings(name)
        if all(each.is_definition or each.is_import for each in bindings):
            continue
        value = module.namespace.get(name, module)
        words = {word for each in bindings for word in _WORD.findall(_text_of(each))}
        is_sensitive = any(SENSITIVE_NAME.search(word) for word in (name, *words))
        is_from_airflow = bool(words & source.imported_as("airflow"))
        may_be_private = is_sensitive or is_from_airflow or name not in used_by_models
        if _can_be_sent(value, source.text if may_be_private else None):
            values[name] = value
        elif words & READS_WORKER or is_from_airflow or name not in module.namespace:
            withheld.add(name)
    return values, withheld


def _definitions(source: SourceFile) -> list[Statement]:
    return [each for each in source.statements if each.is_definition and not source.is_task(each)]


def _is_function(statement: Statement) -> bool:
    return isinstance(statement.node, Function)


def _text_of(statement: Statement) -> str:
    return ast.unparse(statement.assigned) if statement.assigned else ""


def _annotations(node: ast.stmt) -> Iterator[ast.expr]:
    """Yield the annotations that a metaclass or a decorator may read."""
    if isinstance(node, ast.AnnAssign):
        yield node.annotation
    elif isinstance(node, ast.ClassDef):
        for member in node.body:
            yield from _annotations(member)
    elif isinstance(node, Function) and node.decorator_list:
        arguments = (each for each in ast.walk(node.args) if isinstance(each, ast.arg))
        yield from filter(None, (node.returns, *(each.annotation for each in arguments)))


def _is_code_or_type(module: SourceModule, name: str) -> bool:
    if type(module.namespace[name]).__module__ in ("typing", "types"):
        return True
    return all(each.is_definition or each.is_import for each in module.source.bindings(name))


def _can_be_sent(value: object, public_text: str | None) -> bool:
    """Return whether a value is small and plain, and holds no credentials.

    :param public_text: If given, each string in the value must occur in it.
    """
    leaves = list(itertools.islice(plain_data.leaves(value), _MAX_ITEMS + 1))
    if len(leaves) > _MAX_ITEMS or not all(map(plain_data.is_scalar, leaves)):
        return False
    texts = [str(leaf) for leaf in leaves if not isinstance(leaf, int | float | None)]
    if sum(map(len, texts)) > _MAX_CHARACTERS:
        return False
    if public_text is not None:
        return all(text in public_text for text in texts)
    return not any(holds_credentials(text.encode(errors="replace")) for text in texts)


def _passes_code(call: ast.Call, module: SourceModule) -> bool:
    """Return whether a call is given a class or a function, and not, say, a trained model."""
    for argument in (*call.args, *(keyword.value for keyword in call.keywords)):
        items = argument.elts if isinstance(argument, ast.List | ast.Tuple) else [argument]
        names = [item.id for item in items if isinstance(item, ast.Name)]
        values = [module.namespace.get(name, getattr(builtins, name, None)) for name in names]
        if isinstance(argument, ast.Lambda) or any(hasattr(v, "__qualname__") for v in values):
            return True
    return False
