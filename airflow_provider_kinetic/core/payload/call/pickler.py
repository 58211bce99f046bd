"""The pickler for calls that run in a job, which has the DAG bundle's files but no Airflow."""

from __future__ import annotations

import importlib
import io
import linecache
import logging
import marshal
import re
import sys
import types
from dataclasses import dataclass, field
from typing import IO, Any

import cloudpickle

from airflow_provider_kinetic.core.config.data import Data
from airflow_provider_kinetic.core.payload import imports
from airflow_provider_kinetic.core.payload.call import reducers, shard_checks
from airflow_provider_kinetic.core.payload.call.references import (
    Global,
    InJob,
    NeedsAirflow,
    References,
    Rerun,
)
from airflow_provider_kinetic.core.payload.call.source_modules import SourceModule, SourceModules
from airflow_provider_kinetic.core.payload.call.steps import Step
from airflow_provider_kinetic.runtime.definitions import actions, code_objects
from airflow_provider_kinetic.runtime.definitions.rebuilt_module import RebuiltModule
from airflow_provider_kinetic.runtime.definitions.source_file import SourceFile
from airflow_provider_kinetic.runtime.definitions.statements import Statement
from airflow_provider_kinetic.runtime.user import airflow_exceptions, unpickling
from airflow_provider_kinetic.runtime.user.report import pickled_results
from airflow_provider_kinetic.runtime.user.shards import Shards, in_job

MAX_CALL_BYTES = 2**30
_WORKER_ONLY_ANNOTATION = re.compile(r"\b(airflow|airflow_provider_kinetic|pendulum)\.")


class NeedsWorkersPython(Exception):
    """Raised for code that has no source, if the job has another Python than the worker."""


class TooLarge(Exception):
    """Raised as soon as a pickle is over the limit, before it fills the worker's memory."""


class LimitedFile(io.BytesIO):
    """A file for a pickle of up to ``MAX_CALL_BYTES``.

    :param keep: False to count the bytes only.
    """

    def __init__(self, *, keep: bool = True) -> None:
        self._keep, self._size = keep, 0

    def write(self, data: Any) -> int:
        size = memoryview(data).nbytes
        self._size += size
        if self._size > MAX_CALL_BYTES:
            raise TooLarge
        return super().write(data) if self._keep else size


@dataclass
class JobContext:
    """What is known about a job, and what has been decided about how objects travel to it."""

    modules: SourceModules
    has_airflow: bool
    # The job's Python, such as "3.13", if it is not the worker's.
    other_python: str | None
    # Whether code is named by its path in the job, where a debugger maps all files alike.
    for_debugger: bool = False
    # The statements that cannot run in the job. What they made is pickled by value.
    by_value: set[Rerun] = field(default_factory=set)
    # XCom values that have been fetched, as a call is pickled more than once.
    fetched: dict[int, tuple[object, Any]] = field(default_factory=dict)


class JobPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A cloudpickle pickler that refers to a rebuilt module's globals and classes.

    It collects those references, and leaves it to the plan to provide them.
    """

    def __init__(self, file: IO[bytes], context: JobContext) -> None:
        super().__init__(file)
        self.references = References()
        self.inputs: list[Data] = []
        self.shards: list[Shards] = []
        # The lines of the files that the pickled functions come from, for tracebacks.
        self.source_lines: dict[str, list[str]] = {}
        self._context = context
        self._registered: list[types.ModuleType] = []

    def dump(self, obj: object) -> None:
        try:
            super().dump(obj)
        finally:
            while self._registered:
                cloudpickle.unregister_pickle_by_value(self._registered.pop())

    def reducer_override(self, obj: Any) -> Any:
        """Return how to pickle ``obj``, or NotImplemented for pickle's default."""
        kind = type(obj)
        if issubclass(kind, InJob | Step):
            return NotImplemented
        if kind is Data:
            return self._reduce_data(obj)
        if kind is Shards:
            return self._reduce_shards(obj)
        if kind is Statement:
            return int, (obj.index,)
        if kind is SourceModule:
            return self._reduce_source_module(obj)
        if kind is SourceFile and self._context.for_debugger:
            return SourceFile, (self._file_in_job(obj.filename), obj.text)
        if kind is types.CodeType:
            return self._reduce_code(obj)
        if issubclass(kind, types.ModuleType):
            return self._reduce_module(obj)
        if origin := self._context.modules.imported.get(id(obj)):
            self.references.imports.add(origin[0])
            return actions.import_object, origin
        may_be_defined = callable(obj) or kind.__module__ == "typing"
        if may_be_defined and (reference := self._reduce_to_statement(obj)):
            return reference
        # NumPy copies all of an array that is only a view before it writes any of it.
        if (
            kind.__module__ == "numpy"
            and kind.__name__ == "ndarray"
            and obj.nbytes > MAX_CALL_BYTES
        ):
            raise TooLarge
        if (special := self._reduce_special(obj)) is not None:
            return special
        is_definition = issubclass(kind, type | types.FunctionType)
        module = self._note_module(str((obj if is_definition else kind).__module__))
        reduced = super().reducer_override(obj)
        if reduced is NotImplemented or not is_definition:
            return reduced
        name = obj.__qualname__
        if module and module.namespace.get(name) is obj:
            # So that pickle finds it by name in the job, as for a process pool.
            self.references.globals.add(Global(module, name))
        if kind is types.FunctionType:
            return self._adjust_function(obj, reduced, module)
        return _adjust_class(obj, reduced, module)

    def note_code(self, code: types.CodeType, package: str) -> None:
        """Record the imports and the words of code that the job may run."""
        sources = self._context.modules.sources
        for imported in imports.of_code(code, package):
            self.references.imports.add(imported.module)
            if self._context.has_airflow or not sources.route_to_airflow(imported.module):
                continue
            route = sources.route_to_airflow(imported.module, imports.STAND_INS)
            if not route:
                self.references.imports.add(airflow_exceptions.__name__)
            elif imported.certain:
                raise NeedsAirflow("imports " + ", which imports ".join(route))
        for each in code_objects.nested(code):
            self.references.words.update(each.co_names)
            self.references.words.update(c for c in each.co_consts if isinstance(c, str))

    def _note_module(self, name: str) -> SourceModule | None:
        """Record that the call uses a module, and return it if the job rebuilds it.

        Raises ``NeedsAirflow`` for a module of Airflow, unless the job installs Airflow.
        """
        if imports.needs_airflow(name) and not self._context.has_airflow:
            raise NeedsAirflow("belongs to Airflow")
        module = self._context.modules.get(name)
        if module is None:
            self.references.imports.add(name)
            return None
        self.references.rebuilt.add(module)
        if name not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(sys.modules[name])
            self._registered.append(sys.modules[name])
        return module

    def _reduce_data(self, data: Data) -> Any:
        if data.source is None:
            return type(None), ()
        self.inputs.append(data)
        return unpickling.input_path, (len(self.inputs) - 1,)

    def _reduce_shards(self, given: Shards) -> Any:
        if id(given) not in self._context.fetched:  # Its source may be a lazy XCom.
            self._context.fetched[id(given)] = given, shard_checks.normal(given)
        self.shards.append(shards := self._context.fetched[id(given)][1])
        return in_job, (shards.source if isinstance(shards.source, list) else [],)

    def _reduce_source_module(self, module: SourceModule) -> Any:
        self.references.rebuilt.add(module)
        attributes = {name: module.namespace.get(name) for name in ("__package__", "__doc__")}
        if file := module.namespace.get("__file__"):
            attributes["__file__"] = self._file_in_job(file)
        return actions.create_module, (
            module.job_name,
            module.worker_name,
            module.source,
            attributes,
        )

    def _reduce_module(self, module: types.ModuleType) -> Any:
        if module.__name__ in airflow_exceptions.MODULES and not self._context.has_airflow:
            module = airflow_exceptions
            self._note_module(module.__name__)
            return importlib.import_module, (module.__name__,)
        rebuilt = self._note_module(module.__name__) or self._context.modules.stand_in_for(module)
        if rebuilt is None:
            # cloudpickle refuses a module that has its own class, as `torch.backends.cudnn` has.
            is_loaded = sys.modules.get(module.__name__) is module
            is_special = is_loaded and type(module) is not types.ModuleType
            return (importlib.import_module, (module.__name__,)) if is_special else NotImplemented
        self.references.modules.add(rebuilt)
        return getattr, (rebuilt, "module")

    def _reduce_to_statement(self, obj: Any) -> Any:
        """Refer to the statement that makes a class or a decorated function, or return None."""
        modules = self._context.modules
        if isinstance(home := getattr(obj, "__module__", None), str):
            modules.get(home)
        for module in modules:
            found = (
                module.locate(obj) if home == module.worker_name else module.made_by.get(id(obj))
            )
            if found and (rerun := Rerun(module, found[0])) not in self._context.by_value:
                self.references.reruns.add(rerun)
                return RebuiltModule.product, (module, found[0].index, found[1])
        return None

    def _reduce_special(self, obj: Any) -> Any:
        """Reduce an object that cloudpickle would refuse or get wrong, or return None."""
        context = self._context
        if reducers.is_airflow_exception(obj) and not context.has_airflow:
            return getattr, (airflow_exceptions, obj.__name__)
        if type(obj) is logging.Logger and (module := context.modules.get(obj.name)):
            return logging.getLogger, (module.job_name,)
        if reducers.is_lazy_xcom(obj):
            if id(obj) not in context.fetched:
                context.fetched[id(obj)] = obj, reducers.for_lazy_xcom(obj)
            return context.fetched[id(obj)][1]
        if inner := reducers.wrapped_function(obj):
            is_local = isinstance(inner, types.MethodType) or "<locals>" in inner.__qualname__
            if is_local or self._note_module(inner.__module__):
                return reducers.for_wrapper(obj)
        return reducers.for_worker_types(obj) or reducers.for_library_types(obj)

    def _reduce_code(self, code: types.CodeType) -> Any:
        # cloudpickle's own reducer drops the file's name, which tracebacks need.
        if lines := linecache.getlines(code.co_filename):
            self.source_lines[code.co_filename] = lines
        if self._context.other_python or self._context.for_debugger:
            source = self._context.modules.file(code.co_filename)
            candidates = source.functions_at(code.co_firstlineno, code.co_name)
            if code in candidates:
                place = (code.co_firstlineno, code.co_name, candidates.index(code))
                return actions.compile_function, (source, *place)
        if self._context.other_python:
            raise NeedsWorkersPython(self._context.other_python)
        return marshal.loads, (marshal.dumps(code),)

    def _adjust_function(
        self, function: types.FunctionType, reduced: Any, module: SourceModule | None
    ) -> Any:
        """Give a function its rebuilt module's globals, and remove worker-only state from it."""
        self.note_code(function.__code__, function.__globals__.get("__package__") or "")
        make, (code, copied_globals, *arguments), (attributes, slots), *rest = reduced
        # A wrapper has the __module__ of one file and the globals of another.
        owner = self._context.modules.get(str(function.__globals__.get("__name__")))
        if owner and owner.namespace is function.__globals__:
            names = code_objects.global_names(code_objects.nested(code)) & owner.namespace.keys()
            self.references.globals.update(Global(owner, name) for name in names)
            copied_globals, slots["__globals__"] = InJob(getattr, owner, "namespace"), {}
        for namespace in (copied_globals, slots["__globals__"]):
            if isinstance(namespace, dict) and isinstance(namespace.get("__file__"), str):
                namespace["__file__"] = self._file_in_job(namespace["__file__"])
        if module:
            slots["__module__"] = module.job_name
        slots["__annotations__"] = {
            name: annotation
            for name, annotation in slots.get("__annotations__", {}).items()
            if not _WORKER_ONLY_ANNOTATION.search(repr(annotation))
        }
        slots["_cloudpickle_submodules"] = [
            submodule
            for submodule in slots["_cloudpickle_submodules"]
            if not imports.needs_airflow(submodule.__name__)
        ]
        return make, (code, copied_globals, *arguments), (attributes, slots), *rest

    def _file_in_job(self, file: str) -> object:
        relative = self._context.modules.sources.relative(file)
        return InJob(unpickling.shipped_file, relative) if relative else file


def _adjust_class(cls: type, reduced: Any, module: SourceModule | None) -> Any:
    """Give a class that is pickled by value the name by which the job knows its module."""
    if module is None or len(reduced) == 2:
        return reduced
    pickled_results.classes_sent_by_value.add(cls)
    make, arguments, (attributes, slots), *rest = reduced
    attributes = attributes | {"__module__": module.job_name}
    # pydantic keeps all the locals of the function around a model, for names yet to be resolved.
    if attributes.get("__pydantic_complete__"):
        attributes["__pydantic_parent_namespace__"] = None
    return make, arguments, (attributes, slots), *rest
