"""What the worker tells a job about definitions that the call does not name, but may come to use.

A library may know a class by its registered name, and a saved model names its own classes.
"""

from __future__ import annotations

import ast
import itertools
import re
import sys
from collections.abc import Iterable, Iterator, Set

from airflow_provider_kinetic.core.payload.call import effects, plain_data, steps
from airflow_provider_kinetic.core.payload.call.references import (
    FIRST,
    Global,
    Order,
    References,
    Rerun,
)
from airflow_provider_kinetic.core.payload.call.source_modules import SourceModule, inner_function
from airflow_provider_kinetic.runtime.contract import secrets
from airflow_provider_kinetic.runtime.definitions import on_demand
from airflow_provider_kinetic.runtime.definitions.source_file import WORKER_PACKAGES, SourceFile
from airflow_provider_kinetic.runtime.definitions.statements import Function, Statement, dotted

# Code that has one of these names may give another result in a job than on the worker.
READS_WORKER = frozenset(("environ", "getenv", "argv", "open", "read_text", "read_bytes"))
_MAX_ITEMS = 10_000
_MAX_CHARACTERS = 2**20
_WORD = re.compile(r"\w+")


def steps_for(
    module: SourceModule, has_run: Iterable[Statement], needed: References, used: Set[str]
) -> Iterator[tuple[Order, steps.Step]]:
    """Yield the steps for a module's names outside the plan.

    :param used: All the modules that the job may import.
    """
    reruns = {each.statement for each in needed.reruns if each.module is module}
    planned = {item.name for item in needed.globals if item.module is module}
    planned = planned.union(*(each.names for each in reruns))
    yield FIRST, _prepare(module, planned)
    others = (each for each in has_run if not each.names & planned)
    for statement in _registrations(module, others, reruns, used):
        yield Rerun(module, statement).order, steps.Define(module, [], [statement])
    for name in sorted(_named_in_strings(module, reruns, needed.words) - planned):
        yield Global(module, name).order, steps.Define(module, [name], [])


def _registrations(
    module: SourceModule, has_run: Iterable[Statement], reruns: Set[Statement], used: Set[str]
) -> Iterator[Statement]:
    """Yield the statements that hand a definition to a module or a definition of the job's."""
    defined = {name for statement in reruns for name in statement.names}
    for statement in has_run:
        if statement.is_in_loop or module.source.is_task(statement):
            continue
        if statement.call and not statement.is_conditional:
            owner = "".join(dotted(statement.call)[:1])
            if owner in defined and on_demand.registers(module.source, statement, owner):
                yield statement
        elif statement.decorators and statement.names <= module.namespace.keys():
            code = effects.Code(module, [statement])
            packages = {code.full_name(each).partition(".")[0] for each in statement.decorators}
            owners = {name for each in statement.decorators for name in dotted(each)[:-1][:1]}
            # A wrapper does nothing until it is called.
            is_wrapper = inner_function(product := module.product_of(statement)) is not product
            if owners & defined or (packages & used - sys.stdlib_module_names and not is_wrapper):
                yield statement


def _named_in_strings(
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
    lists_all = bool(words & ({"globals", "getmembers"} | {"eval", "exec"} & source.names_used))
    for definition in _definitions(source):
        if lists_all or ("__subclasses__" in words and not _is_function(definition)):
            names |= definition.names
    names -= source.imported_as(*WORKER_PACKAGES)
    return {name for name in names & module.namespace.keys() if _is_code_or_type(module, name)}


def _prepare(module: SourceModule, planned: Set[str]) -> steps.Prepare:
    """Return the plain values that other definitions use, and the names not to define in the job.

    The call is not known to need these values, so text from elsewhere than the file is sent
    only for what a saved model may be made of.
    """
    source, definitions = module.source, _definitions(module.source)
    # What a model is made of, as opposed to a callback that knows a webhook's address.
    model_parts = [each for each in definitions if each.decorators or not _is_function(each)]
    used = on_demand.needs_of(source, (), definitions, planned.__contains__).names
    used_by_models = on_demand.needs_of(source, (), model_parts, planned.__contains__).names
    values, withheld = {}, set()
    for name in sorted(used - planned):
        bindings = source.bindings(name)
        if all(each.is_definition or each.is_import for each in bindings):
            continue
        value = module.namespace.get(name, module)
        texts = (ast.unparse(each.assigned) for each in bindings if each.assigned)
        words = {word for text in texts for word in _WORD.findall(text)}
        is_from_airflow = bool(words & source.imported_as("airflow"))
        may_be_private = is_from_airflow or name not in used_by_models
        if _can_be_sent(name, value, source.text if may_be_private else None):
            values[name] = value
        elif words & READS_WORKER or is_from_airflow or name not in module.namespace:
            withheld.add(name)
    return steps.Prepare(module, sorted(planned), values, sorted(withheld))


def _definitions(source: SourceFile) -> list[Statement]:
    return [each for each in source.statements if each.is_definition and not source.is_task(each)]


def _is_function(statement: Statement) -> bool:
    return isinstance(statement.node, Function)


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


def _can_be_sent(name: str, value: object, public_text: str | None) -> bool:
    """Return whether a value is small, plain and no secret.

    :param public_text: If given, each string in the value must occur in it.
    """
    leaves = list(itertools.islice(plain_data.leaves(value), _MAX_ITEMS + 1))
    if len(leaves) > _MAX_ITEMS or not all(map(plain_data.is_scalar, leaves)):
        return False
    texts = [str(leaf) for leaf in leaves if not isinstance(leaf, int | float | None)]
    if sum(map(len, texts)) > _MAX_CHARACTERS:
        return False
    fields = [(name, text) for text in texts]
    if isinstance(value, dict):
        fields += ((str(key), item) for key, item in value.items() if isinstance(item, str))
    joined = "\n".join(texts).encode(errors="replace")
    if secrets.secrets_among(fields) or secrets.holds_credentials(joined):
        return False
    return public_text is None or all(text in public_text for text in texts)
