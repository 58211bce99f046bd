"""Choosing the top-level statements that a job repeats, and the variables that it needs for them.

A call or an assignment into a library that the job uses runs again. The variables that a file has
set travel as values instead, as they must be there before any import. So does the state of the
user's own modules, as far as it is plain data.
"""

from __future__ import annotations

import ast
import builtins
import copy
import gc
import re
import sys
import threading
import types
from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass, field

from airflow_provider_kinetic.core.payload.call import effects, imported_modules, plain_data, steps
from airflow_provider_kinetic.core.payload.call.effects import Code
from airflow_provider_kinetic.core.payload.call.source_modules import SourceModule, SourceModules
from airflow_provider_kinetic.exceptions import PackagingError
from airflow_provider_kinetic.runtime.definitions import generators, on_demand
from airflow_provider_kinetic.runtime.definitions.source_file import WORKER_PACKAGES
from airflow_provider_kinetic.runtime.definitions.statements import Statement, of_body

# A job may use these through another library, so their statements wait for their import.
_FRAMEWORKS = {"jax", "keras", "numpy", "PIL", "sklearn", "tensorflow", "torch"}
# Their settings change no result, so a job can do without them.
_MESSAGES = {"logging", "warnings", "loguru"}
_COLLECTOR_LOCK = threading.Lock()
# A call that has such a word in its name certainly sets something. Any other only may.
_SETS = re.compile(r"(^|_)(set|use|enable|disable|register|update|config)|seed")
# The task's accelerator decides these.
_HARDWARE_OPTIONS = {"jax_platforms", "jax_platform_name", "set_visible_devices"}
# Arrays, tables and models have one of these.
_DATA_ATTRIBUTES = ("__array__", "fit", "state_dict")
# The modules with a global generator, and the calls that seed it.
_SEEDS = {
    "random": r"random\.seed",
    "numpy.random": r"numpy\.random\.seed",
    "torch": r"torch(\.random)?\.manual_seed",
}
_SEEDS_ALL = r".*\.utils\.set_random_seed|.*lightning.*\.seed_everything|transformers\.set_seed"


class _CannotRepeat(Exception):
    """A statement would not do in the job what it did on the worker. The text says why."""


@dataclass
class TopLevel:
    """A file's top level, or the body of a function such as ``main`` that is making the call."""

    module: SourceModule
    modules: SourceModules
    # All the modules that the job may import.
    used: Set[str]
    # The line that it has reached.
    line: int = sys.maxsize
    # For a function, its statements and the values of its variables.
    function: list[Statement] = field(default_factory=list)
    local: Mapping[str, object] = field(default_factory=dict)

    @classmethod
    def of(cls, module: SourceModule, modules: SourceModules, used: Set[str]) -> list[TopLevel]:
        """Return a file's top level and, for the main file, its running functions."""
        found = [cls(module, modules, used)]
        for frame in _frames_in(module):
            if frame.f_code.co_name == "<module>":
                found[0].line = frame.f_lineno
            elif module is modules.main and (body := module.source.body_of(frame.f_code)):
                found.insert(1, cls(module, modules, used, frame.f_lineno, body, frame.f_locals))
        return found

    @property
    def statements(self) -> list[Statement]:
        """Its statements, but for those that have certainly not run to their end."""
        return list(filter(self._has_run, self.function or self.module.source.statements))

    def code(self, statement: Statement) -> list[Code]:
        """Return a statement, and the user's functions that it calls."""
        return Code(self.module, [statement], self.function).with_functions(self.modules)

    def whole(self, alone: Statement) -> list[Code]:
        """Do the same for a step's statement, which includes the blocks around it."""
        return Code(self.module, of_body([alone.node]), self.function).with_functions(self.modules)

    def repeat(self, statement: Statement) -> steps.Repeat | None:
        """Return the step that repeats a statement, or None if the job has no use for it.

        Raises ``PackagingError`` if the job needs what it sets, and cannot repeat it.
        """
        code = self.code(statement)
        if not (settings := self._settings(statement, code)):
            return None
        packages = {name.partition(".")[0] for name in settings}
        packages = packages - _MESSAGES or packages
        is_needed = any(settings.values())
        try:
            alone = self._with_conditions(statement)
            values = self._values(statement, alone)
        except _CannotRepeat as reason:
            # A seed is not lost, as its generator's state travels.
            is_lost = any(settings[name] for name in settings if "seed" not in name)
            if is_lost and not self._is_done_again(statement):
                raise self.refusal(statement, str(reason)) from None
            return None
        if values is None:
            return None
        waits_for = min(packages) if packages <= _FRAMEWORKS - self.used else None
        local = {name: values.pop(name) for name in sorted(self.local.keys() & values.keys())}
        is_for_children = not (self.function or _is_under_main_guard(statement))
        return steps.Repeat(
            self.module, alone, values, local, waits_for, is_needed, is_for_children
        )

    def refusal(self, statement: Statement, reason: str) -> PackagingError:
        return PackagingError(
            f"Line {statement.node.lineno} of {self.module.source.filename} sets something that "
            f"the job uses, and the job cannot repeat it, as {reason}. Make the setting in a "
            "statement of its own or in the job's function; or, if only the worker needs it, "
            "assign the call's result to a name."
        )

    def _has_run(self, statement: Statement) -> bool:
        if _is_under_main_guard(statement) and self.module.worker_name != "__main__":
            return False
        for block in filter(self._is_running, statement.blocks):
            otherwise = block.orelse if isinstance(block, ast.If) else []
            if otherwise and statement.node.lineno < otherwise[0].lineno <= self.line:
                return False
        return (statement.node.end_lineno or 0) < self.line

    def _is_running(self, block: ast.stmt) -> bool:
        return block.lineno <= self.line <= (block.end_lineno or 0)

    def _is_done_again(self, statement: Statement) -> bool:
        later = (each for each in self.statements if each.index > statement.index)
        return any(ast.dump(each.node) == ast.dump(statement.node) for each in later)

    def _settings(self, statement: Statement, code: list[Code]) -> dict[str, bool]:
        """Return the full names of what a statement sets for the job, and if the job needs each."""
        if statement.is_import:
            return self._import_for_effect(statement)
        here = code[0]
        words = here.strings | {getattr(name, "attr", "") for name in here.names}
        if not statement.target or here.uses_task() or words & _HARDWARE_OPTIONS:
            return {}
        if effects.is_under(here.full_name(statement.target), ["os.environ"]):
            # If the variable's name is computed, only running it again can tell.
            return {} if effects.variables_set(code) else {"os.environ": False}
        found = {}
        for each in code:
            if each is not here and self._changes_what_stays_behind(each):
                found[each.module.worker_name] = True
            for setting, name in each.settings():
                package = name.partition(".")[0]
                is_certain = not setting.call or bool(_SETS.search(name.rpartition(".")[2]))
                is_in_job = package in {*self.used, *_FRAMEWORKS, *sys.stdlib_module_names}
                # A function may do anything else too, so it is not called on a mere chance.
                if is_in_job and not self.modules.users(package) and (is_certain or each is here):
                    found[name] = is_certain and package not in _MESSAGES
                elif package in _MESSAGES and is_in_job:
                    found[name] = False
        return found

    def _import_for_effect(self, statement: Statement) -> dict[str, bool]:
        """Return the module of an import whose name the file never uses, as that of a plugin."""
        name = self.module.imported_module(statement)
        is_unused = not statement.names & {"*", *self.module.source.names_used}
        if not is_unused or name not in sys.modules or self.modules.get(name):
            return {}
        is_for_worker = name.partition(".")[0] in {*sys.stdlib_module_names, *WORKER_PACKAGES}
        own = self.modules.users(name)
        everything = Code(own, own.source.statements).with_functions(self.modules) if own else []
        return {} if is_for_worker or any(map(Code.does_work, everything)) else {name: False}

    def _changes_what_stays_behind(self, function: Code) -> bool:
        """Return whether a function changes an imported module in a way that no value carries."""
        module = function.module
        if module.worker_name not in self.used or self.modules.get(module.worker_name):
            return False
        changed = function.declared_global
        for statement in function.statements:
            alone = Code(module, [statement], function.function)
            if statement.target and not (alone.full_name(statement.target) or alone.does_work()):
                changed.update(statement.changed_path[:1])
        sent = imported_modules.variables_sent(module, self.modules)
        return bool(changed & module.namespace.keys() - sent)

    def _with_conditions(self, statement: Statement) -> Statement:
        """Return a statement alone under the blocks around it that have ended."""
        node = inner = statement.node
        for block in reversed([b for b in statement.blocks if not self._is_running(b)]):
            header = Code(self.module, [Statement(0, block)], self.function)
            if isinstance(block, ast.With) and (header.uses_airflow() or header.uses("contextlib")):
                inner = block
                continue
            branches = {"body", "orelse", "finalbody"} & {k for k, v in vars(block).items() if v}
            jumps = any(isinstance(part, ast.Break | ast.Continue) for part in ast.walk(block))
            is_simple = isinstance(block, ast.If | ast.For | ast.Try) and not jumps
            if not is_simple or not any(inner in getattr(block, name) for name in branches):
                raise _CannotRepeat("it is under with, while, except, or a loop that breaks")
            kept = copy.copy(block)
            for name in branches:
                setattr(kept, name, [node if inner in getattr(block, name) else ast.Pass()])
            if isinstance(kept, ast.Try):
                kept.handlers = [
                    ast.ExceptHandler(h.type, None, [ast.Pass()]) for h in kept.handlers
                ]
            node, inner = ast.fix_missing_locations(kept), block
        return Statement(-1 if self.function else statement.index, node)

    def _values(self, statement: Statement, alone: Statement) -> dict[str, object] | None:
        """Return the values that a statement reads, or None if it is not for the job after all."""
        source, namespace = self.module.source, {**self.module.namespace, **self.local}
        read = set() if statement.is_import else source.names_read(alone)
        if statement.is_conditional and not read <= namespace.keys() | vars(builtins).keys():
            return None  # The worker took another branch.
        given = plain_data.leaves([namespace[name] for name in read if self._is_sent(name)])
        if any(hasattr(type(each), name) for each in given for name in _DATA_ATTRIBUTES):
            return None  # It works on data, which arrives as it is now.
        code = self.whole(alone)
        if any(each.uses_airflow() for each in code):
            raise _CannotRepeat("it uses Airflow or a task")
        if any(each.does_work() for each in code):
            raise _CannotRepeat("it also does work, such as saving or deleting files")
        if any(each.uses("sys.argv", "argparse") for each in code):
            raise _CannotRepeat("it reads the command line")
        for later in self.statements:
            is_later = later.node.lineno >= alone.node.lineno and later.node not in statement.blocks
            if is_later and not later.is_import and later is not statement and later.names & read:
                raise _CannotRepeat(f"{min(later.names & read)} has been assigned since")
        names = on_demand.needs_of(source, read, (), self._is_sent).names
        values = {name: namespace[name] for name in sorted(names) if self._is_sent(name)}
        # The statement may change them, as a shuffle does, and the worker's are changed already.
        return {n: copy.deepcopy(v) if plain_data.is_plain(v) else v for n, v in values.items()}

    def _is_sent(self, name: str) -> bool:
        """Return whether a name gets the worker's value, and not its import's or definition's."""
        if name in self.local or name not in self.module.namespace:
            return name in self.local
        value, bindings = self.module.namespace[name], self.module.source.bindings(name)
        if bindings and all(each.is_import for each in bindings):
            is_module = isinstance(value, types.ModuleType)
            home = value.__name__ if is_module else self.module.imported_module(bindings[-1])
            is_own_data = self.modules.users(home) and not (is_module or callable(value))
            return bool(is_own_data or self.modules.get(home))
        return not (len(bindings) == 1 and bindings[0].is_definition)


def states(code: list[Code]) -> Iterator[steps.SetState]:
    """Yield the generators that some code has seeded, as it may have drawn from them since."""
    called = {each.full_name(call) for each in code for call in each.calls}
    for name, seeds in _SEEDS.items():
        if name in sys.modules and any(re.fullmatch(f"{seeds}|{_SEEDS_ALL}", c) for c in called):
            yield steps.SetState(name, generators.get_state(name))
    if "decimal.getcontext" in called:
        yield steps.SetState("decimal", generators.get_state("decimal"))


def _is_under_main_guard(statement: Statement) -> bool:
    return any(
        ast.unparse(block.test) == "__name__ == '__main__'"
        and statement.node.lineno <= (block.body[-1].end_lineno or 0)
        for block in statement.blocks
        if isinstance(block, ast.If)
    )


def _frames_in(module: SourceModule) -> list[types.FrameType]:
    """Return the frames that are running a module's code, in any thread, from the innermost."""
    found = []
    # Python 3.11 may collect garbage inside `f_back`. If a finalizer then lets the frame's thread
    # go on, the interpreter crashes.
    with _COLLECTOR_LOCK:
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            for innermost in sys._current_frames().values():
                frame: types.FrameType | None = innermost
                while frame:
                    if frame.f_globals is module.namespace:
                        found.append(frame)
                    frame = frame.f_back
        finally:
            if was_collecting:
                gc.enable()
    return found
