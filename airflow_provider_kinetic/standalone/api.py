"""The API for scripts and notebooks: ``run``, ``attach``, ``list_jobs`` and job handles."""

from __future__ import annotations

import asyncio
import functools
import inspect
import sys
import threading
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from types import MethodType
from typing import Any, Generic, ParamSpec, Protocol, TypeVar, cast, overload
from weakref import WeakValueDictionary

from airflow_provider_kinetic.airflow_support.connections import DEFAULT_ID
from airflow_provider_kinetic.airflow_support.secrets import SECRET_READERS
from airflow_provider_kinetic.core import queries
from airflow_provider_kinetic.core.aio import run_blocking, run_detached
from airflow_provider_kinetic.core.backends.base import Backend
from airflow_provider_kinetic.core.config.connection import Site
from airflow_provider_kinetic.core.config.identity import Identity
from airflow_provider_kinetic.core.config.options import OPTION_NAMES, JobOptions
from airflow_provider_kinetic.core.monitor.job import Job
from airflow_provider_kinetic.core.monitor.listener import Listener
from airflow_provider_kinetic.core.monitor.outcome import CANCELLED
from airflow_provider_kinetic.core.payload.call.packing import FunctionCall
from airflow_provider_kinetic.core.payload.request import Request
from airflow_provider_kinetic.exceptions import ConfigurationError, KineticError, PackagingError
from airflow_provider_kinetic.execution import validation
from airflow_provider_kinetic.runtime.contract import values
from airflow_provider_kinetic.runtime.contract.protocol import Failure, JobRecord
from airflow_provider_kinetic.runtime.definitions import rebuilt_module
from airflow_provider_kinetic.runtime.user.report import pickled_results
from airflow_provider_kinetic.standalone.settings import load_settings

P = ParamSpec("P")
Options = ParamSpec("Options")
T = TypeVar("T")

# The jobs that wait for their first pod at one site share a backend, and so one watch.
_backends: WeakValueDictionary[Site, Backend] = WeakValueDictionary()


def _print_note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


_PRINT_LISTENER = Listener(note=_print_note, line=functools.partial(print, flush=True))


class JobHandle:
    """A handle to a job, which keeps running after this process exits.

    ``RemoteFunction.run_async``, ``attach`` and ``list_jobs`` return handles.

    .. code-block:: python

        job = train.run_async(30)
        print(job.job_id, job.status())
        loss = job.result()
    """

    def __init__(self, job: Job) -> None:
        self._job = job

    def __repr__(self) -> str:
        return f"<Kinetic job {self.job_id}>"

    @property
    def job_id(self) -> str:
        """The job's id, for ``kinetic.attach`` and the ``airflow kinetic jobs`` commands."""
        return self._job.files.job_id

    def status(self) -> str:
        """Return "waiting", "running", "preempted", "moved", "success", "failed" or "stopped".

        A job that was preempted, or moves to another accelerator or memory size, restarts when a
        process waits for it, as ``result`` does.

        .. code-block:: python

            if job.status() == "failed":
                print(job.logs())
        """
        job, record = self._job, self._latest_record()
        if (state := run_blocking(job.observer.summarise(record)).state) == "running":
            run_blocking(job.pin_image_once_seen(record))
        return state

    def logs(self) -> str:
        """Return the stored log of all attempts. While the job runs, it is up to 10 s behind.

        .. code-block:: python

            last_lines = job.logs().splitlines()[-10:]
        """
        lines: list[str] = []
        record = self._latest_record()
        run_blocking(queries.replay(self._job, record, lines.append, last=record.attempt))
        return "".join(f"{line}\n" for line in lines)

    def result(self, timeout: float | None = None) -> Any:
        """Print the log from the latest attempt on, wait for the job to end, and return its value.

        Neither Ctrl-C nor the timeout stops the job.

        .. code-block:: python

            try:
                loss = job.result(timeout=600)
            except TimeoutError:
                job.cancel()

        :param timeout: The longest wait, in seconds. By default there is no limit.
        :raises TimeoutError: If the job has not ended within ``timeout``.
        :raises KineticError: If the job failed or was stopped. An exception from the function is a
            ``RemoteError`` and, where possible, also an instance of its original class.
        """
        try:
            return self._wait_for_result(timeout)
        except KeyboardInterrupt:
            attach_call = f"kinetic.attach({self.job_id!r})"
            _print_note(f"{self.job_id} goes on; see it again with {attach_call}.")
            raise

    def cancel(self) -> None:
        """Stop the job, unless it has ended. Its log and its last commit are kept.

        .. code-block:: python

            kinetic.attach("job-1f0c9a7be3d24c58").cancel()
        """
        run_blocking(self._job.stop(CANCELLED, log=_print_note))

    def _latest_record(self) -> JobRecord:
        if record := self._job.files.latest_record():
            return record
        raise KineticError(f"The files of {self.job_id} are no longer in the store.")

    def _wait_for_result(self, timeout: float | None, *, is_plain_call: bool = False) -> Any:
        try:
            outcome = run_blocking(asyncio.wait_for(self._job.wait(_PRINT_LISTENER, None), timeout))
        except TimeoutError:
            message = f"{self.job_id} has not ended after {timeout} s; wait again, or cancel() it."
            raise TimeoutError(message) from None
        if outcome.failure:
            raise _to_exception(outcome.failure)
        record, files = self._latest_record(), self._job.files
        # The wait leaves a large checkpoint in the store, and a script has no sweeper.
        (deleter := threading.Thread(target=self._job.delete_commits, args=[record])).start()
        # Python closes its thread pools before it waits for threads, and runs atexit later still.
        threading._register_atexit(deleter.join)  # type: ignore[attr-defined]
        # Only a script's job stores a pickled result.
        key = files.find_value(record.attempt, record.hosts) if "script" in record.owner else None
        if not (data := key and files.store.read(key)):
            return values.rebuild(outcome.value)
        try:
            return pickled_results.load(data, takes_generators=is_plain_call)
        except Exception as error:
            # Fall back to the JSON form, as for an array of a library that only the job has.
            if outcome.value is not None:
                return values.rebuild(outcome.value)
            raise PackagingError(
                f"The result cannot be loaded here ({error!r}); install what it needs, then call "
                f"kinetic.attach({self.job_id!r}).result()."
            ) from None


class RemoteFunction(Generic[P]):
    """A function that runs as a job when it is called. The ``kinetic.run`` decorator returns one.

    .. code-block:: python

        @kinetic.run(accelerator="gpu-l4")
        def train(epochs):
            ...

        loss = train(3)  # Runs a job and waits for its result.
        job = train.run_async(30)  # Submits a job and returns a JobHandle.
        loss = train.function(1)  # Calls the plain function in this process.

    :param function: The plain function, which stays available as the attribute ``function``.
    :param options: The job's options, such as its accelerator.
    :param conn_id: The connection that says where the job runs.
    """

    # It tells the pickler to send the plain function, which a job calls in its own process.
    _is_remote_function = True

    def __init__(self, function: Callable[P, Any], options: JobOptions, conn_id: str) -> None:
        functools.update_wrapper(self, function)
        self.function = function
        self._options = options
        self._conn_id = conn_id

    def __get__(self, instance: object, owner: type | None = None) -> RemoteFunction[...]:
        """Bind a decorated method to its instance, which goes to the job as a copy."""
        if instance is None:
            return self
        return RemoteFunction(MethodType(self.function, instance), self._options, self._conn_id)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Any:
        """Run the function as a job, print its log, and return its value. Ctrl-C stops the job.

        :param args: The function's positional arguments.
        :param kwargs: The function's keyword arguments.
        """
        handle = self.run_async(*args, **kwargs)
        try:
            return handle._wait_for_result(None, is_plain_call=True)
        except KeyboardInterrupt:
            _stop_for_interrupt(handle)
            raise

    def run_async(self, *args: P.args, **kwargs: P.kwargs) -> JobHandle:
        """Submit the function as a job, and return a handle without waiting for the result.

        A bundled image is built before this returns. After that, this process may exit. With
        ``cache=``, it first waits for any identical call that is running.

        .. code-block:: python

            jobs = [train.run_async(epochs) for epochs in (10, 20)]
            losses = [job.result() for job in jobs]

        :param args: The function's positional arguments.
        :param kwargs: The function's keyword arguments.
        """
        call = script_call(self.function, args, kwargs)
        settings = load_settings(self._conn_id, vars(self._options))
        script, name = _source_file(self.function), getattr(self.function, "__name__", "function")
        owner = {"script": script.name if script else "interactive", "function": name}
        request = Request(
            call=call,
            options=self._options,
            conn=settings.conn,
            identity=Identity(slot=uuid.uuid4().hex, owner=owner),
            secrets=SECRET_READERS,
        )
        client = settings.connect()
        job = client.job(request.identity.job_id())

        async def start() -> None:
            record = await client.start(job, request, _print_note)
            status = await job.wait_for_image(record, _PRINT_LISTENER, None)
            if status.failure:
                await job.stop(status.failure)
                raise status.failure.to_error()
            # Only a pod knows its image's digest, and it may be gone before anyone waits for it.
            watched = replace(job, backend=_backends.setdefault(client.site, job.backend))
            run_detached(watched.pin_image_once_seen(record, None))

        try:
            run_blocking(start())
        except KeyboardInterrupt:
            _stop_for_interrupt(JobHandle(job))
            raise
        return JobHandle(job)


@dataclass(frozen=True, kw_only=True)
class _RunArguments(JobOptions):
    """The arguments of ``run``, for type checkers and editors."""

    kinetic_conn_id: str = DEFAULT_ID


class _TypedRun(Protocol[Options]):
    """The two ways to call ``run``, for type checkers and editors."""

    @overload
    def __call__(self, function: Callable[P, Any], /) -> RemoteFunction[P]: ...

    @overload
    def __call__(
        self, *args: Options.args, **kwargs: Options.kwargs
    ) -> Callable[[Callable[P, Any]], RemoteFunction[P]]: ...


def _takes_arguments_of(cls: Callable[Options, Any]) -> Callable[[Any], _TypedRun[Options]]:
    """Give ``run`` the types of a class's arguments. It changes nothing at run time."""
    return lambda function: function


@_takes_arguments_of(_RunArguments)
def run(
    function: Callable[P, Any] | None = None,
    /,
    *,
    kinetic_conn_id: str = DEFAULT_ID,
    **options: Any,
) -> RemoteFunction[P] | Callable[[Callable[P, Any]], RemoteFunction[P]]:
    """Turn a function into one that runs as a job, from a script or a notebook.

    .. code-block:: python

        @kinetic.run(accelerator="gpu-l4")
        def train(epochs):
            ...

        loss = train(3)  # Waits for the job.
        job = train.run_async(30)  # Returns a handle.

    :param function: The function, if the decorator is used without parentheses.
    :param kinetic_conn_id: The connection that says where the job runs.
    :param options: The job options of ``KineticOperator``, such as ``accelerator``.
    """
    validation.check_names(options, OPTION_NAMES)
    checked = JobOptions(**options)
    if function is None:
        return lambda decorated: RemoteFunction(decorated, checked, kinetic_conn_id)
    if not callable(function):
        raise ConfigurationError(
            f"kinetic.run() takes its options by name; write accelerator={function!r}."
        )
    return RemoteFunction(function, checked, kinetic_conn_id)


def attach(job_id: str, *, kinetic_conn_id: str = DEFAULT_ID) -> JobHandle:
    """Return a handle to an existing job, started by any script or Airflow task.

    .. code-block:: python

        job = kinetic.attach("job-1f0c9a7be3d24c58")
        loss = job.result()

    :param job_id: The job's id, from ``JobHandle.job_id``, a task's log or
        ``airflow kinetic jobs list``.
    :param kinetic_conn_id: The connection at which the job was started.
    :raises ConfigurationError: If the connection's store has no such job, or if the job is live
        in another cluster or namespace.
    """
    client = load_settings(kinetic_conn_id, {}).connect()
    return JobHandle(run_blocking(queries.find(client, job_id))[0])


def list_jobs(*, kinetic_conn_id: str = DEFAULT_ID) -> list[JobHandle]:
    """Return a handle for each job that is live or not yet collected, the newest first.

    .. code-block:: python

        for job in kinetic.list_jobs():
            print(job.job_id, job.status())

    :param kinetic_conn_id: The connection whose jobs are listed.
    """
    client = load_settings(kinetic_conn_id, {}).connect()
    summaries = run_blocking(queries.summaries(client, _print_note, with_finished=False))
    return [JobHandle(client.job(summary.record.job_id)) for summary in summaries]


def script_call(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> FunctionCall:
    """Return the call that a script makes, with the code around the function's file."""
    inspect.signature(function).bind(*args, **kwargs)  # Wrong arguments fail here.
    script = _source_file(function)
    folder = script.parent if script else Path.cwd()
    return FunctionCall(
        function=function,
        args=args,
        kwargs=kwargs,
        bundle_root=_import_root(folder),
        base_dir=Path.cwd(),
        script_dir=folder,
    )


def _stop_for_interrupt(handle: JobHandle) -> None:
    """Stop a job after Ctrl-C. A second Ctrl-C leaves the job as it is."""
    _print_note(f"Stopping {handle.job_id}; press Ctrl-C again to leave it as it is.")
    try:
        handle.cancel()
    except (KeyboardInterrupt, KineticError):
        _print_note(f"It may still run; stop it with: airflow kinetic jobs cancel {handle.job_id}")
        raise
    _print_note(f"{handle.job_id} is stopped.")


def _source_file(function: Callable[..., Any]) -> Path | None:
    """Return the file of the function's module, or None if there is none, as in a notebook.

    The code object's file name would not do, because a notebook's cell has one too.
    """
    file = getattr(sys.modules.get(getattr(function, "__module__", "")), "__file__", None)
    return Path(file).absolute() if file and Path(file).is_file() else None


def _import_root(folder: Path) -> Path:
    """Return the folder itself, or the parent of its top-level package if it is in a package."""
    return _import_root(folder.parent) if (folder / "__init__.py").exists() else folder


def _to_exception(failure: Failure) -> KineticError:
    """Return a failure's exception, also subclassing the class that the function raised.

    If that class is unusable here, its nearest usable base class is taken. The exception is
    rebuilt from class names and not pickled, as it may hold a secret.
    """
    error = failure.to_error()
    methods = {"__init__": Exception.__init__, "__str__": Exception.__str__}
    for qualified_name in failure.types:
        module, _, name = qualified_name.partition(":")
        module = module.removeprefix(f"{rebuilt_module.PACKAGE}.")
        original = getattr(sys.modules.get(module), name, None)
        if not (isinstance(original, type) and issubclass(original, Exception)):
            continue
        if issubclass(original, SyntaxError) or hasattr(original, "__getattr__"):
            continue  # Python would print these from attributes that the rebuilt exception lacks.
        with suppress(TypeError):
            combined = type(name, (type(error), original), {"__module__": module, **methods})
            return cast(KineticError, combined(str(error).removeprefix(f"{name}: ")))
    return error
