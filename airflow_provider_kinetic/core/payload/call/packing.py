"""What a job runs, a function or a command, and pickling it."""

from __future__ import annotations

import os
import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from airflow_provider_kinetic.core.config.data import Data
from airflow_provider_kinetic.core.payload.call import call_secrets, errors, shard_checks
from airflow_provider_kinetic.core.payload.call.pickler import JobContext, JobPickler, LimitedFile
from airflow_provider_kinetic.core.payload.call.planner import Planner
from airflow_provider_kinetic.core.payload.call.source_modules import SourceModules
from airflow_provider_kinetic.core.payload.call.steps import Step
from airflow_provider_kinetic.core.payload.sources import Sources
from airflow_provider_kinetic.exceptions import ConfigurationError, PackagingError
from airflow_provider_kinetic.runtime.user.shards import Shards


@dataclass(frozen=True, kw_only=True)
class _CallBase:
    """Where the code of a call is, and whether its result is wanted."""

    # The folder whose files are shipped with the job.
    bundle_root: Path
    # The folder where relative paths start.
    base_dir: Path
    # The zip that holds the DAG file, if there is one.
    dag_zip: Path | None = None
    airflowignore_syntax: str = "glob"
    # Set only for a task: a time before its DAG file was read.
    loaded_after: float | None = None
    # The version that Airflow gives the bundle, if it has one.
    bundle_version: str | None = None
    # Whether the job stores the return value.
    keep_value: bool = True
    # Set only for a script: the folder with its requirements. A script's result may be any object.
    script_dir: Path | None = None


@dataclass(frozen=True, kw_only=True)
class FunctionCall(_CallBase):
    """A function and its arguments."""

    function: Callable[..., Any]
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class CommandCall(_CallBase):
    """A program and its arguments."""

    words: Sequence[str | Data]
    # The folder that acts as output_dir(), relative to base_dir, if the task names one.
    outputs: str | None = None
    # Whether the program resumes from its own files, which the runner commits.
    is_resumable: bool = False

    @property
    def command(self) -> list[str]:
        """The words as text. An input's path is known only in the job, so it is ``os.devnull``."""
        return [os.devnull if isinstance(word, Data) else word for word in self.words]

    def as_function(self) -> FunctionCall:
        """Return the call by which the job starts the program."""
        from airflow_provider_kinetic.runtime.user.command import run

        common = {each.name: getattr(self, each.name) for each in fields(_CallBase)}
        return FunctionCall(function=run, args=(list(self.words), self.outputs), **common)


Call = FunctionCall | CommandCall


@dataclass(frozen=True)
class PackedCall:
    """A pickled call, with the ``Data`` inputs and the module names that it refers to."""

    payload: bytes = field(repr=False)
    inputs: list[Data]
    imports: set[str]
    # The steps that rebuild its modules in the job, and what was decided in planning them.
    plan: list[Step] = field(repr=False)
    context: JobContext = field(repr=False)
    # The strings in the payload that are held under a secret's name.
    secrets: list[call_secrets.Field] = field(repr=False)
    # The worker's variables that top-level code has set or read.
    variables: dict[str, str] = field(repr=False)
    # Its source is a list, or else one path.
    shards: Shards | None = field(repr=False)


def pack(
    call: Call,
    sources: Sources,
    *,
    job_has_airflow: bool = False,
    other_python: str | None = None,
    for_debugger: bool = False,
) -> PackedCall:
    """Pickle a call, or raise a ``PackagingError`` that names the object at fault.

    :param other_python: The job's Python, such as ``"3.13"``, if it is not the worker's.
    """
    is_command = isinstance(call, CommandCall)
    if isinstance(call, CommandCall):
        call = call.as_function()
    values = [*call.args, *call.kwargs.values(), call.function]
    modules = SourceModules(sources, values, is_script=call.script_dir is not None)
    if is_command:
        modules.main = None  # A program gets nothing of the DAG file.
    context = JobContext(modules, job_has_airflow, other_python, for_debugger)
    planner, buffer = Planner(context), LimitedFile()
    pickler = JobPickler(buffer, context)
    value = (call.function, tuple(call.args), dict(call.kwargs))
    try:
        plan = planner.plan(value)
        # One pickler writes both, so an argument that is also a global stays one object.
        pickler.dump(plan.steps)
        pickler.dump(value)
    except (PackagingError, ConfigurationError):
        raise
    except Exception as error:
        parts = {
            getattr(call.function, "__name__", "The function"): call.function,
            **{f"Argument {number}": value for number, value in enumerate(call.args, 1)},
            **{f"The argument {name}": value for name, value in call.kwargs.items()},
        }
        raise errors.explain(parts, error, planner.plan, planner.words) from None
    payload = pickle.dumps(pickler.source_lines) + buffer.getvalue()
    secrets = call_secrets.find(call.function, call.args, pickler)
    variables = {name: os.environ[name] for name in sorted(plan.variables)}
    if len(pickler.shards) > 1:
        raise ConfigurationError("A task takes one Shards; put all its work in that, or use two.")
    if shards := next(iter(pickler.shards), None):
        shard_checks.check_may_map(call.function, call.args, call.kwargs)
    return PackedCall(
        payload, pickler.inputs, plan.imports, plan.steps, context, secrets, variables, shards
    )
