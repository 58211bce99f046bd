"""The pickler for calls that run in a job, which has the DAG bundle's files but no Airflow."""

from __future__ import annotations

import linecache
import marshal
import re
import sys
import sysconfig
import types
from dataclasses import dataclass, field
from typing import IO, Any

import cloudpickle

from airflow_provider_kinetic.core.config.data import Data
from airflow_provider_kinetic.core.packaging import imports, reducers
from airflow_provider_kinetic.core.packaging.sources import Sources
from airflow_provider_kinetic.runtime.user import unpickling

_WORKER_ONLY_ANNOTATION = re.compile(r"\b(airflow|airflow_provider_kinetic|pendulum)\.")
_SITE_PACKAGES = re.compile("/(site|dist)-packages/")
_MODULE_IDENTITY = ("__name__", "__package__", "__doc__")


class NeedsAirflow(Exception):
    """Raised for an object that can be pickled but needs Airflow to be unpickled."""


@dataclass
class PickleFindings:
    """What the pickler collects about a call: its inputs, imports and source lines."""

    inputs: list[Data] = field(default_factory=list)
    imports: set[str] = field(default_factory=set)
    source_lines: dict[str, list[str]] = field(default_factory=dict)
    # A module pickled by value keeps only the attributes whose names occur in pickled code.
    names_in_code: set[str] = field(default_factory=set)
    dropped_names: set[str] = field(default_factory=set)


class JobPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A cloudpickle pickler that pickles by value whatever the job cannot import."""

    def __init__(
        self, file: IO[bytes], sources: Sources, findings: PickleFindings, *, job_has_airflow: bool
    ) -> None:
        super().__init__(file)
        self._sources = sources
        self._findings = findings
        self._job_has_airflow = job_has_airflow
        self._by_value: dict[str, bool] = {}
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
        if kind is Data and obj.source is None:
            return type(None), ()
        if kind is Data:
            self._findings.inputs.append(obj)
            return unpickling.input_path, (len(self._findings.inputs) - 1,)
        if kind is _ShippedFile:
            return unpickling.shipped_file, (obj.relative,)
        if kind is types.CodeType:
            # cloudpickle's own reducer drops the file's name, which tracebacks need.
            if lines := linecache.getlines(obj.co_filename):
                self._findings.source_lines[obj.co_filename] = lines
            return marshal.loads, (marshal.dumps(obj),)
        if (plain := reducers.for_worker_types(obj) or self._reduce_wrapper(obj)) is not None:
            return plain
        if issubclass(kind, types.ModuleType):
            by_value = self._note_module(obj.__name__) or self._has_airflow_submodule(obj)
            return self._reduce_module(obj) if by_value else NotImplemented
        is_definition = issubclass(kind, type | types.FunctionType)
        self._note_module(str((obj if is_definition else kind).__module__))
        reduced = super().reducer_override(obj)
        if kind is types.FunctionType and reduced is not NotImplemented:
            self._adjust_function(obj, reduced)
        return reduced

    def _reduce_wrapper(self, obj: Any) -> Any:
        """Reduce a functools wrapper whose function is pickled by value, or return None."""
        inner = reducers.wrapped_function(obj)
        if inner and (self._note_module(inner.__module__) or "<locals>" in inner.__qualname__):
            return reducers.for_wrapper(obj)
        return None

    def _note_module(self, name: str) -> bool:
        """Record that the call uses a module, and return whether it is pickled by value.

        Raises ``NeedsAirflow`` for a module of Airflow, unless the job installs Airflow.
        """
        if name not in self._by_value:
            if imports.needs_airflow(name) and not self._job_has_airflow:
                raise NeedsAirflow("belongs to Airflow")
            module = sys.modules.get(name)
            self._by_value[name] = module is not None and not self._job_can_import(module)
            if not self._by_value[name]:
                self._findings.imports.add(name)
            elif module and name not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                self._registered.append(module)
        return self._by_value[name]

    def _job_can_import(self, module: types.ModuleType) -> bool:
        name, file = module.__name__, vars(module).get("__file__")
        if name.partition(".")[0] in ("airflow_provider_kinetic", "cloudpickle"):
            return True
        if self._sources.file_of(name):
            return not self._sources.route_to_airflow(name)
        # A job can import a built-in or installed module, but not a DAG file or a plugin.
        return (
            file is None
            or file.startswith(sysconfig.get_path("stdlib"))
            or file.endswith(".so")
            or (bool(_SITE_PACKAGES.search(file)) and not name.startswith("unusual_prefix_"))
        )

    def _has_airflow_submodule(self, package: types.ModuleType) -> bool:
        """Return whether a loaded submodule of a bundle's package needs Airflow."""
        loaded = [name for name in list(sys.modules) if name.startswith(f"{package.__name__}.")]
        return any(self._sources.file_of(n) and self._sources.route_to_airflow(n) for n in loaded)

    def _reduce_module(self, module: types.ModuleType) -> Any:
        """Pickle a module by value, with only the attributes that pickled code uses."""
        kept = self._findings.names_in_code.union(_MODULE_IDENTITY)
        self._findings.dropped_names |= vars(module).keys() - kept
        state = {name: value for name, value in vars(module).items() if name in kept}
        return unpickling.new_module, (module.__name__,), self._with_shipped_file(state)

    def _adjust_function(self, function: types.FunctionType, reduced: Any) -> None:
        """Record a function's imports and names, and remove worker-only state from ``reduced``."""
        for imported in imports.of_function(function):
            route = self._sources.route_to_airflow(imported.module)
            if route and imported.certain and not self._job_has_airflow:
                raise NeedsAirflow("imports " + ", which imports ".join(route))
            self._findings.imports.add(imported.module)
        for code in imports.nested_code(function.__code__):
            self._findings.names_in_code.update(code.co_names)
            self._findings.names_in_code.update(c for c in code.co_consts if isinstance(c, str))
        module_globals, slots = reduced[1][1], reduced[2][1]
        self._with_shipped_file(module_globals)
        self._with_shipped_file(slots["__globals__"])
        slots["__annotations__"] = {
            name: annotation
            for name, annotation in slots.get("__annotations__", {}).items()
            if not _WORKER_ONLY_ANNOTATION.search(repr(annotation))
        }
        slots["_cloudpickle_submodules"] = [
            module
            for module in slots["_cloudpickle_submodules"]
            if not imports.needs_airflow(module.__name__)
        ]

    def _with_shipped_file(self, namespace: dict[str, Any]) -> dict[str, Any]:
        """Point the namespace's ``__file__`` at the job's copy of the file, in place."""
        file = namespace.get("__file__")
        if isinstance(file, str) and (relative := self._sources.relative(file)):
            namespace["__file__"] = _ShippedFile(relative)
        return namespace


@dataclass(frozen=True)
class _ShippedFile:
    """A path in the DAG bundle, which unpickles as the path of the job's copy."""

    relative: str
