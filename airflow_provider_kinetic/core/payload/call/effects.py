"""What code calls or assigns into, and whether that is a setting, a variable or a piece of work."""

from __future__ import annotations

import ast
import logging
import os
import re
import sys
import types
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from airflow_provider_kinetic.core.config import env_vars
from airflow_provider_kinetic.core.payload.call import plain_data, reducers
from airflow_provider_kinetic.core.payload.call.source_modules import (
    SourceModule,
    SourceModules,
    inner_function,
)
from airflow_provider_kinetic.runtime.definitions.source_file import AIRFLOW_PACKAGES
from airflow_provider_kinetic.runtime.definitions.statements import Statement, dotted

# The parts of the standard library that hold settings of the process.
_PROCESS_SETTINGS = (
    *("random.seed", "random.setstate", "decimal", "warnings", "logging", "locale.setlocale"),
    *("sys.setrecursionlimit", "sys.set_int_max_str_digits", "sys.setswitchinterval", "gc"),
    *("multiprocessing.set_start_method", "socket.setdefaulttimeout", "os.umask", "time.tzset"),
    *("csv.field_size_limit", "csv.register_dialect", "mimetypes.add_type", "codecs.register"),
    *("copyreg", "collections.abc", "numbers"),
)
_READ_VARIABLES = ("os.environ", "os.getenv", "os.path.expandvars", "dotenv", "decouple")
# The parts of it that act outside the process.
_OUTSIDE = (
    *("subprocess", "shutil", "smtplib", "urllib.request", "os.system", "os.popen", "os.kill"),
    *("os.remove", "os.rmdir", "os.rename", "os.replace"),
)
# The names of functions that act outside the process.
_WORK = re.compile(
    r"(im)?(save|write)|dump|export|upload|send|notify|delete|clean|rmtree|unlink|execute|publish"
    r"|(to_(csv|json|parquet|pickle|sql)|post|put|request|rm|run|fit|train|commit)$"
)
# The names of others that set nothing. Inside a function they are harmless more often than not.
_NO_SETTING = re.compile(
    r"(get|create|copy|move|insert|drop|submit|plot|show|print|echo"
    r"|log|debug|info|warn|warning|error|exception|critical)(_|$)"
)


@dataclass(frozen=True)
class Code:
    """Some statements of the user's, and the module that they are in."""

    module: SourceModule
    statements: Sequence[Statement]
    # All the statements of the function that they are in, if any.
    function: Sequence[Statement] = ()

    @property
    def parts(self) -> list[ast.AST]:
        return [part for statement in self.statements for part in statement.parts]

    @property
    def calls(self) -> list[ast.Call]:
        return [part for part in self.parts if isinstance(part, ast.Call)]

    @property
    def names(self) -> list[ast.expr]:
        return [part for part in self.parts if isinstance(part, ast.Name | ast.Attribute)]

    @property
    def declared_global(self) -> set[str]:
        return {name for part in self.parts if isinstance(part, ast.Global) for name in part.names}

    @property
    def strings(self) -> set[str]:
        """Its strings and keywords, and the strings in the globals that it reads."""
        written = [vars(part).get("arg", vars(part).get("value")) for part in self.parts]
        values = plain_data.leaves([written, *map(self.value_of, self.names)])
        return {each for each in values if type(each) is str}

    def full_name(self, expression: ast.expr) -> str:
        """Return ``numpy.random.seed`` for ``np.random.seed``, or "" if it is nothing imported."""
        root, *rest = dotted(expression) or [""]
        value = self.module.namespace.get(root)
        if local := [each for each in self.function if root in each.names]:
            start = self.module.imported_name(local[0]) if local[0].is_import else ""
        elif isinstance(value, types.ModuleType):
            start = value.__name__
        elif isinstance(value, logging.Logger):
            start = "logging.Logger"
        else:
            start = ".".join((value is not None and self.module.import_of(root)) or ())
        return start and ".".join([start, *rest])

    def value_of(self, expression: ast.expr) -> object:
        """Return the object that a global or a chain of attributes leads to, and run no code."""
        if isinstance(expression, ast.Attribute):
            owner = self.value_of(expression.value)
            is_namespace = isinstance(owner, types.ModuleType | type)
            return vars(owner if is_namespace else type(owner)).get(expression.attr)
        return self.module.namespace.get(getattr(expression, "id", ""))

    def with_functions(self, modules: SourceModules) -> list[Code]:
        """Return this code, and the user's functions that it calls, directly or not."""
        found = [self]
        for code in found:
            for call in code.calls:
                if (body := _body_of(code.value_of(call.func), modules)) and body not in found:
                    found.append(body)
        return found

    def settings(self) -> Iterator[tuple[Statement, str]]:
        """Yield the calls and assignments that may set something up, each with its full name."""
        for statement in self.statements:
            name = self.full_name(statement.target) if statement.target else ""
            package, last = name.partition(".")[0], name.rpartition(".")[2]
            is_setting = package not in sys.stdlib_module_names or is_under(name, _PROCESS_SETTINGS)
            is_work = statement.call and (_WORK.match(last) or _NO_SETTING.match(last))
            if name and is_setting and not is_work and package not in AIRFLOW_PACKAGES:
                yield statement, name

    def does_work(self) -> bool:
        """Return whether it starts a program, or writes, deletes or sends something."""
        nodes = (node for each in self.statements for node in ast.walk(each.node))
        return any(
            is_under(self.full_name(call), _OUTSIDE) or _WORK.match("".join(dotted(call)[-1:]))
            for call in nodes
            if isinstance(call, ast.Call)
        )

    def uses_task(self) -> bool:
        return any(reducers.is_task(self.value_of(name)) for name in self.names)

    def uses_airflow(self) -> bool:
        homes = [str(type(self.value_of(name)).__module__) for name in self.names]
        return self.uses_task() or any(
            is_under(each, AIRFLOW_PACKAGES) for each in (*homes, *map(self.full_name, self.names))
        )

    def uses(self, *prefixes: str) -> bool:
        return any(is_under(self.full_name(name), prefixes) for name in self.names)


def variables_read(code: list[Code]) -> set[str]:
    """Return the worker's variables that a statement and the functions that it calls may read."""
    if not any(each.uses(*_READ_VARIABLES) for each in code):
        return set()
    texts = {text for each in code for text in each.strings}
    # A name may be put together, as in f"{PREFIX}RATE", or be a part of a text, as in "$DATA/x".
    prefixes = tuple(text for text in texts if text.endswith("_") and text.strip("_"))
    texts.update(re.findall(r"\$\{?(\w+)", " ".join(texts)))
    texts.update(name for name in os.environ if name.startswith(prefixes))
    return variables_set(code) | _fit_for_job(texts)


def variables_set(code: list[Code]) -> set[str]:
    """Return the variables that a statement and the functions that it calls have set."""
    names: set[str] = set()
    for each in code:
        for statement in each.statements:
            alone = Code(each.module, [statement], each.function)
            for call in alone.calls:
                if each.full_name(call) in ("dotenv.load_dotenv", "dotenv.dotenv_values"):
                    names |= _names_in_dotenv(call, each.module)
            stores = statement.target and is_under(each.full_name(statement.target), ["os.environ"])
            if stores or alone.uses("os.environ.setdefault"):
                # The name may come from a loop around it, or from the function's caller.
                loops = [Statement(0, b) for b in statement.blocks if isinstance(b, ast.For)]
                names |= Code(each.module, [statement, *loops]).strings | code[0].strings
    return _fit_for_job(names)


def is_under(name: str, prefixes: Iterable[str]) -> bool:
    return any(f"{name}.".startswith(f"{prefix}.") for prefix in prefixes)


def _fit_for_job(names: Iterable[str]) -> set[str]:
    return {name for name in os.environ.keys() & names if env_vars.may_be_chosen_by_code(name)}


def _names_in_dotenv(call: ast.Call, module: SourceModule) -> set[str]:
    """Return the names in the file that a call of ``load_dotenv`` has read, which stays behind."""
    paths = [*call.args[:1], *(each.value for each in call.keywords if each.arg == "dotenv_path")]
    # The library looks for the file from its caller's, so the call is compiled as a part of that.
    text = f"__import__('dotenv').dotenv_values({', '.join(map(ast.unparse, paths))})"
    with suppress(NameError):  # The path is a local variable of a function.
        return set(eval(compile(text, module.source.filename, "eval"), module.namespace))
    return set()


def _body_of(value: object, modules: SourceModules) -> Code | None:
    """Return what a call of a value runs, if that is in one of the user's files and is no task."""
    if isinstance(value, type):
        value = vars(value).get("__init__")
    function = None if reducers.is_task(value) else inner_function(value)
    if type(function) is not types.FunctionType:
        return None
    if not (module := modules.users(str(function.__globals__.get("__name__")))):
        return None
    body = module.source.body_of(function.__code__)
    return Code(module, body, body)
