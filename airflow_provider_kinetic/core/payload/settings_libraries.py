"""What libraries of settings read on the worker: variables that no code names, and ``.env`` files.

Without these, such a library would fall back to its defaults in the job, and say nothing.
"""

from __future__ import annotations

import ast
import inspect
import json
import os
from collections.abc import Iterable, Set
from pathlib import Path

from airflow_provider_kinetic.core import text_files
from airflow_provider_kinetic.core.config import env_vars
from airflow_provider_kinetic.core.payload.call.packing import Call, FunctionCall
from airflow_provider_kinetic.core.payload.files.ignores import Ignores
from airflow_provider_kinetic.core.payload.imports import parse_file
from airflow_provider_kinetic.core.payload.sources import Sources
from airflow_provider_kinetic.runtime.contract.protocol import DOTENV_VARIABLE

_READ_DOTENV = {"dotenv", "decouple", "environs"}


def variables(call: Call, sources: Sources, imports: Set[str]) -> dict[str, str]:
    """Return the variables for the libraries that a job imports. One holds its ``.env`` files."""
    if not imports & {"pydantic_settings", *_READ_DOTENV}:
        return {}
    files = {*filter(None, map(sources.file_of, imports)), *sources.command.python_files}
    if isinstance(call, FunctionCall) and inspect.isfunction(own := inspect.unwrap(call.function)):
        files.add(sources.locate(Path(own.__code__.co_filename)))
    found: dict[str, str] = {}
    folders = {sources.work, sources.bundle}
    reads_dotenv = bool(imports & _READ_DOTENV)
    for file in files:
        nodes = list(ast.walk(parse_file(file)))
        modules = {getattr(node, "module", None) or getattr(node, "name", None) for node in nodes}
        if "pydantic_settings" in modules:
            found |= _for_fields(nodes)
            reads_dotenv |= b"env_file" in file.read_bytes()
        if modules & {"pydantic_settings", *_READ_DOTENV}:
            folders.update(file.parents)
    if reads_dotenv and (texts := _dotenv_files(folders, sources)):
        found[DOTENV_VARIABLE] = json.dumps(texts, sort_keys=True)
    return found


def _for_fields(nodes: list[ast.AST]) -> dict[str, str]:
    """Return the worker's variables that match a field or an alias of a file's classes."""
    classes = [node for node in nodes if isinstance(node, ast.ClassDef)]
    members = [member for each in classes for member in each.body]
    fields = {ast.unparse(each.target) for each in members if isinstance(each, ast.AnnAssign)}
    constants = (part for each in classes for part in ast.walk(each))
    texts = {str(part.value) for part in constants if isinstance(part, ast.Constant)}
    prefixes = {"", *(text for text in texts if text.endswith("_"))}
    names = {f"{prefix}{name}".upper() for prefix in prefixes for name in fields | texts}
    return {
        name: value
        for name, value in os.environ.items()
        # "__" leads into a nested model.
        if name.upper().partition("__")[0] in names and env_vars.may_be_chosen_by_code(name)
    }


def _dotenv_files(folders: Iterable[Path], sources: Sources) -> dict[str, str]:
    """Return the text of each folder's ``.env``, by its path in the job's source folder."""
    ignores, texts = Ignores(sources, set()), {}
    for file in (folder / ".env" for folder in folders if folder.is_relative_to(sources.top)):
        if os.access(file, os.R_OK) and file.is_file() and not ignores.excludes(file):
            with file.open("rb") as opened:  # A longer one is refused, as any variable is.
                data = opened.read(env_vars.MAX_VALUE_BYTES)
            texts[sources.name_of(file)] = text_files.decode(data)
    return texts
