"""Jobs from a plain script or a notebook."""

from __future__ import annotations

import asyncio
import functools
import inspect
import sys
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, ParamSpec, TypeVar

from airflow_provider_kinetic.airflow_support.connections import DEFAULT_ID
from airflow_provider_kinetic.airflow_support.secrets import SECRET_READERS
from airflow_provider_kinetic.core import queries
from airflow_provider_kinetic.core.aio import run_blocking
from airflow_provider_kinetic.core.config.identity import Identity
from airflow_provider_kinetic.core.config.options import OPTION_NAMES, JobOptions
from airflow_provider_kinetic.core.monitor.job import Job
from airflow_provider_kinetic.core.monitor.listener import Listener
from airflow_provider_kinetic.core.monitor.outcome import CANCELLED
from airflow_provider_kinetic.core.packaging.call import Call
from airflow_provider_kinetic.core.submit.prepare import Request
from airflow_provider_kinetic.exceptions import KineticError, PackagingError
from airflow_provider_kinetic.operators import validation
from airflow_provider_kinetic.runtime.contract.protocol import Failure, JobRecord
from airflow_provider_kinetic.runtime.user import pickled_results
from airflow_provider_kinetic.standalone.settings import load_settings

P = ParamSpec("P")
Options = ParamSpec("Options")
T = TypeVar("T")


def _note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


_PRINTING = Listener(note=_note, line=functools.partial(print, flush=True))


class JobHandle:
    """A job that runs whether or not this process does. ``run_async`` and ``attach`` give one."""

    def __init__(self, job: Job) -> None:
        self._job = job

    def __repr__(self) -> str:
        return f"<Kinetic job {self.job_id}>"

    @property
    def job_id(self) -> str:
        return self._job.files.job_id

    def status(self) -> str:
        """Return "waiting", "running", "preempted", "success", "failed" or "stopped"."""
        return run_blocking(queries.summarise(self._job, self._record())).state

    def logs(self) -> str:
        """Return the stored log, which is up to ten seconds behind while the job runs."""
        lines: list[str] = []
        record = self._record()
        run_blocking(queries.replay(self._job, record, lines.append, last=record.attempt))
        return "".join(f"{line}\n" for line in lines)

    def result(self, timeout: float | None = None) -> Any:
        """Print the log until the job ends, then return what it returned or raise what it raised.

        Neither Ctrl-C nor the ``TimeoutError`` after ``timeout`` seconds stops the job.
        """
        try:
            return self._collect(timeout)
        except KeyboardInterrupt:
            _note(f"{self.job_id} goes on; see it again with kinetic.attach({self.job_id!r}).")
            raise

    def cancel(self) -> None:
        """Stop the job, unless it has ended. Its log and its last commit are kept."""
        run_blocking(self._job.stop(CANCELLED, log=_note))

    def _record(self) -> JobRecord:
        if record := self._job.files.latest_record():
            return record
        raise KineticError(f"The files of {self.job_id} are no longer in the store.")

    def _collect(self, timeout: float | None) -> Any:
        outcome = run_blocking(asyncio.wait_for(self._job.wait(_PRINTING, None), timeout))
        if outcome.failure:
            raise _as_raised(outcome.failure)
        record, files = self._record(), self._job.files
        if "script" not in record.owner or not (
            data := files.store.read(files.value_key(record.attempt))
        ):
            return outcome.value
        try:
            return pickled_results.load(data)
        except Exception as error:
            if outcome.value is not None:  # Such as an array of a library that only the job has.
                return outcome.value
            raise PackagingError(
                f"The result cannot be loaded here ({error!r}); install what it needs, then call "
                f"kinetic.attach({self.job_id!r}).result()."
            ) from None


class RemoteFunction(Generic[P]):
    def __init__(self, function: Callable[P, Any], options: JobOptions, conn_id: str) -> None:
        functools.update_wrapper(self, function)
        self.function = function
        self._options = options
        self._conn_id = conn_id

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Any:
        """Run it as a job and wait. Ctrl-C stops the job."""
        handle = self.run_async(*args, **kwargs)
        try:
            return handle._collect(None)
        except KeyboardInterrupt:
            _stop_for_interrupt(handle)
            raise

    def run_async(self, *args: P.args, **kwargs: P.kwargs) -> JobHandle:
        """Start it as a job, and return once the job needs nothing more of this process."""
        inspect.signature(self.function).bind(*args, **kwargs)
        settings = load_settings(self._conn_id, vars(self._options))
        script, name = _file_of(self.function), getattr(self.function, "__name__", "function")
        folder = script.parent if script else Path.cwd()
        owner = {"script": script.name if script else "interactive", "function": name}
        call = Call(
            function=self.function,
            args=args,
            kwargs=kwargs,
            bundle_root=_import_root(folder),
            base_dir=Path.cwd(),
            script_dir=folder,
        )
        request = Request(
            call=call,
            options=self._options,
            profile=settings.profile,
            identity=Identity(slot=uuid.uuid4().hex, owner=owner),
            secrets=SECRET_READERS,
        )
        client = settings.connect()
        job = client.job(request.identity.job_id())

        async def start() -> None:
            record = await client.start(job, request, _note)
            if failure := (await job.wait_for_image(record, _PRINTING, None)).failure:
                await job.stop(failure)
                raise failure.to_error()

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


def _takes_arguments_of(
    kind: Callable[Options, Any],
) -> Callable[[Callable[..., T]], Callable[Options, T]]:
    """Give ``run`` the types of a class's arguments. It changes nothing at run time."""
    return lambda function: function


@_takes_arguments_of(_RunArguments)
def run(
    *, kinetic_conn_id: str = DEFAULT_ID, **options: Any
) -> Callable[[Callable[P, Any]], RemoteFunction[P]]:
    """Turn a function into one that runs as a job, from a script or a notebook.

    .. code-block:: python

        @kinetic.run(accelerator="gpu-l4")
        def train(epochs):
            ...

        loss = train(3)  # Waits for the job.
        job = train.run_async(30)  # Returns a handle.

    :param kinetic_conn_id: The connection that says where the job runs.
    :param options: The job options of ``KineticOperator``, such as ``accelerator``.
    """
    validation.check_names(options, OPTION_NAMES)
    checked = JobOptions(**options)
    return lambda function: RemoteFunction(function, checked, kinetic_conn_id)


def attach(job_id: str, *, kinetic_conn_id: str = DEFAULT_ID) -> JobHandle:
    """Return a handle to a job of any script or task."""
    client = load_settings(kinetic_conn_id, {}).connect()
    return JobHandle(run_blocking(queries.find(client, job_id))[0])


def list_jobs(*, kinetic_conn_id: str = DEFAULT_ID) -> list[JobHandle]:
    """Return the jobs that are live or have not been collected, the newest first."""
    client = load_settings(kinetic_conn_id, {}).connect()
    found = run_blocking(queries.summaries(client, _note, with_finished=False))
    return [JobHandle(client.job(summary.record.job_id)) for summary in found]


def _stop_for_interrupt(handle: JobHandle) -> None:
    _note(f"Stopping {handle.job_id}; press Ctrl-C again to leave it as it is.")
    try:
        handle.cancel()
    except (KeyboardInterrupt, KineticError):
        _note(f"It may still run; stop it with: airflow kinetic jobs cancel {handle.job_id}")
        raise
    _note(f"{handle.job_id} is stopped.")


def _file_of(function: Callable[..., Any]) -> Path | None:
    """A notebook's cell has a file name too, but no module that owns it."""
    file = getattr(sys.modules.get(getattr(function, "__module__", "")), "__file__", None)
    return Path(file).absolute() if file and Path(file).is_file() else None


def _import_root(folder: Path) -> Path:
    return _import_root(folder.parent) if (folder / "__init__.py").exists() else folder


def _as_raised(failure: Failure) -> KineticError:
    """Give the error the function's own type too. It is not pickled, as it may hold a secret."""
    error = failure.to_error()
    for module, _, name in (kind.partition(":") for kind in failure.types):
        kind = getattr(sys.modules.get(module), name, None)
        if isinstance(kind, type) and issubclass(kind, Exception):
            if issubclass(kind, SyntaxError) or hasattr(kind, "__getattr__"):
                continue  # Python would print it from attributes that it lacks.
            members = {
                "__module__": module,
                "__init__": Exception.__init__,
                "__str__": Exception.__str__,
            }
            with suppress(TypeError):
                text = str(error).removeprefix(f"{name}: ")
                both: KineticError = type(name, (type(error), kind), members)(text)
                return both
    return error
