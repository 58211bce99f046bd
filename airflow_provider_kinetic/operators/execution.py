"""The worker's side of a ``KineticOperator`` task, imported only when the task runs."""

from __future__ import annotations

import dataclasses
import functools
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, TypeVar

from airflow.providers.common.compat.sdk import AirflowSkipException, AirflowTaskTimeout, conf

from airflow_provider_kinetic.airflow_support import connections, task_log, task_state
from airflow_provider_kinetic.airflow_support.credentials import connect
from airflow_provider_kinetic.airflow_support.secrets import SECRET_READERS
from airflow_provider_kinetic.core.aio import in_thread, retry_async, run_blocking
from airflow_provider_kinetic.core.cache.lease import DuplicateCall
from airflow_provider_kinetic.core.client import Client
from airflow_provider_kinetic.core.config.connection import (
    OVERRIDABLE_FIELDS,
    ConnectionConfig,
    Site,
)
from airflow_provider_kinetic.core.config.options import JobOptions
from airflow_provider_kinetic.core.config.prices import Prices
from airflow_provider_kinetic.core.monitor.job import Job
from airflow_provider_kinetic.core.monitor.listener import Listener
from airflow_provider_kinetic.core.monitor.quick_finish import succeeds_soon
from airflow_provider_kinetic.core.packaging.call import Call
from airflow_provider_kinetic.core.reports import resources
from airflow_provider_kinetic.core.reports.report import report, save_final_summary
from airflow_provider_kinetic.core.submit.request import Request
from airflow_provider_kinetic.exceptions import KineticError
from airflow_provider_kinetic.hooks import KineticHook
from airflow_provider_kinetic.operators import reporting, summary, task_identity, xcom_value
from airflow_provider_kinetic.operators.tab_notes import TabNotes
from airflow_provider_kinetic.runtime.contract.protocol import (
    TIMED_OUT,
    Cause,
    Failure,
    JobRecord,
    Result,
)
from airflow_provider_kinetic.runtime.contract.retry import (
    LOOKUP_POLICY,
    REQUEST_POLICY,
    WORKER_STATE_POLICY,
    LogFn,
    Unavailable,
    retry,
)
from airflow_provider_kinetic.runtime.user import airflow_exceptions
from airflow_provider_kinetic.triggers.duplicate_call import DuplicateCallTrigger
from airflow_provider_kinetic.triggers.job import KineticJobTrigger

if TYPE_CHECKING:
    from airflow.sdk import BaseOperator, Context


T = TypeVar("T")


class Execution:
    """One try of a task on the worker: starts or finds the job, waits, and reports the outcome.

    Call ``start``, ``attach`` or ``recover`` first, which set ``client`` and ``job``.
    """

    client: Client
    job: Job

    def __init__(self, operator: BaseOperator, conn_id: str, context: Context) -> None:
        self.ti = context["ti"]
        # The record of the job's current attempt, once known.
        self.record: JobRecord | None = None
        timeout = operator.execution_timeout
        # When execution_timeout expires, in seconds since the epoch.
        self.deadline = (self.ti.start_date + timeout).timestamp() if timeout else None
        self._quick_finish_seconds = 0.0
        self._operator = operator
        self._conn_id = conn_id
        self._context = context
        self.notes = TabNotes(self.ti, conn_id, self._overrides(), lambda: self._best_effort("tab"))
        # Names the log cursor. Each try has its own, so its log shows the job's whole output.
        self._reader = f"try-{self.ti.try_number}"

    @property
    def site(self) -> Site:
        return self.client.site

    def start(
        self, make_call: Callable[..., Call], options: JobOptions, deferrable: bool | None
    ) -> DuplicateCall | None:
        """Submit the call as a job, attach to an earlier try's, or take its result from the cache.

        If another job is running the same call, wait for it or, if the task may defer, return it.

        :param make_call: Returns the call, given the fields that say where its code is.
        """
        bundle_root, base_dir = task_identity.folders(self._context)
        call = make_call(
            bundle_root=bundle_root,
            base_dir=base_dir,
            dag_zip=task_identity.dag_zip(self._context),
            airflowignore_syntax=conf.get("core", "dag_ignore_file_syntax", fallback="glob"),
            loaded_after=task_identity.loaded_after(self._context),
            keep_value=self._operator.do_xcom_push,
        )
        conn = self._read_connection()
        identity = task_identity.identity(self._context)
        request = Request(
            call=call,
            options=options,
            conn=conn,
            identity=task_identity.with_former_slot(identity, self._context),
            secrets=SECRET_READERS,
            deadline=self.deadline,
            # Clearing a task raises its max_tries.
            refreshes_cache=self.ti.max_tries > (self._operator.retries or 0),
        )
        client = self._connect(conn.site)
        self.notes.store = client.store

        if deferrable is None:
            deferrable = client.backend.capabilities.visible_to_triggerer

        async def claim_and_start(log: LogFn) -> JobRecord | DuplicateCall:
            # A first try has no earlier job to stop, so a cache hit need not reach the cluster.
            is_first = options.uses_cache and self.ti.try_number == 1
            self.job = await (client.next_job if is_first else client.claim)(request.identity, log)
            await in_thread(task_identity.save_slot, request.identity, self._context)
            await in_thread(self.notes.save_job, self.job.files, request)
            try:
                started = await client.start(self.job, request, log, may_wait=not deferrable)
            except DuplicateCall as duplicate:
                return duplicate
            if self.ti.try_number > 1:
                await retry_async(self._reconnect_to_job, log, REQUEST_POLICY)
            return started

        with self._listening() as listener:
            started = self._run_or_time_out(claim_and_start(listener.note))
        if not isinstance(started, JobRecord):
            return started
        self.record = started
        return None

    def duplicate_trigger(self, duplicate: DuplicateCall) -> DuplicateCallTrigger:
        """Return the trigger that waits for the job of an identical call."""
        if self.deadline is not None and time.time() >= self.deadline:
            raise AirflowTaskTimeout(
                f"The task ran out of time as it waited for {duplicate.job_id}."
            )
        elapsed = time.time() - self.ti.start_date.timestamp()
        site = self.site.to_dict()
        return DuplicateCallTrigger(
            key=duplicate.key, site=site, deadline=self.deadline, worker_seconds=elapsed
        )

    def attach(self, job_id: str, site: dict[str, Any]) -> None:
        """Connect to the job that the trigger's event names."""
        self.job = self._connect(Site.from_dict(site)).job(job_id)

    def recover(self) -> bool:
        """Find the task's job after its trigger failed, and return whether this try has one."""
        client = self._connect(self._read_connection().site)
        identity = task_identity.identity(self._context)

        async def find() -> bool:
            self.job = await in_thread(client.last_job, identity)
            await self._reconnect_to_job()
            record = await in_thread(self.job.files.latest_record)
            if record is None or record.try_number >= self.ti.try_number:
                return record is not None
            # An earlier try's job is this one's only if it was adopted.
            return not await self.job.has_failed(record)

        return self._run_or_time_out(retry_async(find, self._operator.log.info, LOOKUP_POLICY))

    def is_worth_deferring(self) -> bool:
        """Return whether to wait in the triggerer. This may block for a few seconds.

        The answer is False if a triggerer cannot see the job, or if the job succeeds meanwhile.
        """
        if not self.job.backend.capabilities.visible_to_triggerer:
            return False
        assert self.record is not None
        started_at = time.monotonic()
        with self._listening() as listener:
            listener.attempt(self.record)
            quick_finish = succeeds_soon(self.job, self.record, listener, self._reader)
            has_succeeded = self._run_or_time_out(quick_finish)
        self._quick_finish_seconds = time.monotonic() - started_at
        return not has_succeeded

    def trigger(self) -> KineticJobTrigger:
        """Return the trigger that waits for the job while the task is deferred."""
        elapsed = time.time() - self.ti.start_date.timestamp()
        return KineticJobTrigger(
            job_id=self.job.files.job_id,
            site=self.site.to_dict(),
            reader=self._reader,
            worker_seconds=elapsed - self._quick_finish_seconds,
            deadline=self.deadline,
        )

    def wait(self) -> Any:
        """Stream the job's log until the job ends, then return its value or raise its error."""
        try:
            with self._listening() as listener:
                waiting = self.job.wait(listener, self._reader, self.deadline)
                outcome = self._run_or_time_out(waiting)
        except KineticError as error:
            if not error.retryable or self.ti.try_number > self.ti.max_tries:
                self.stop(Failure.of(error))  # No retry will follow and take over the job.
            raise
        self._report(outcome)
        if outcome.failure is None:
            return xcom_value.of(outcome.value, self._operator)
        if outcome.failure.cause is Cause.TIMEOUT:
            raise AirflowTaskTimeout(TIMED_OUT.message)
        if airflow_exceptions.is_skip(outcome.failure.types):
            raise AirflowSkipException(outcome.failure.message.partition(": ")[2])
        raise outcome.failure.to_error()

    def stop(self, why: Failure) -> None:
        """Stop the job, if this try has claimed or found one."""
        if hasattr(self, "job"):
            try:
                run_blocking(self.job.stop(why, log=self._operator.log.info))
            except KineticError as error:  # It must not replace the reason why the task ends.
                self._operator.log.warning("The rest of the stop is left to the sweeper: %s", error)

    def stop_if_abandoned(self) -> None:
        """Stop the job if its task was cleared, marked as finished or deleted."""
        ask = functools.partial(task_state.why_abandoned, self.ti, is_deferred=False)
        try:
            why = retry(ask, self._operator.log.info, WORKER_STATE_POLICY)
        except Unavailable as error:
            self._operator.log.warning("%s The job goes on, unless the sweeper stops it.", error)
            return
        if why:
            self.stop(why)

    def _report(self, outcome: Result) -> None:
        """Save and log the job's summary, and emit its metrics, lineage and asset events."""
        record, job_report = self.record, None
        assert record is not None
        with self._best_effort("summary"):
            failure = reporting.masked(outcome.failure) if outcome.failure else None
            run_blocking(save_final_summary(self.job, record, failure))
            job_report = run_blocking(report(self.job.files, record))
            records = [attempt.record for attempt in job_report.attempts]
            used = run_blocking(resources.read(self.job.files, records))
            summary.log(self._operator.log, job_report, used, self._prices(record))
            reporting.emit_stats(self.ti, job_report)
        with self._best_effort("lineage"):
            reporting.collect_lineage(KineticHook(self._conn_id), record)
        if outcome.failure is None:
            reporting.describe_outlets(self._context, record, outcome.value, job_report)

    def _prices(self, record: JobRecord) -> Prices:
        if not record.is_local:
            with suppress(KineticError):  # The connection may have changed since the job started.
                return self._read_connection().prices
        return Prices()

    async def _reconnect_to_job(self) -> None:
        """Connect to where the job runs, as the connection may have changed since it started."""
        job_id = self.job.files.job_id
        self.client = await self.client.locate(job_id)
        self.job = self.client.job(job_id)

    @contextmanager
    def _best_effort(self, feature: str) -> Iterator[None]:
        """Log any exception as a warning, so that an optional feature cannot fail the task."""
        try:
            yield
        except Exception as error:
            self._operator.log.warning("The task goes on without its %s: %r", feature, error)

    def _overrides(self) -> dict[str, str | None]:
        """Return the task's project, zone, cluster and namespace, which override the connection."""
        return {name: getattr(self._operator, name) for name in OVERRIDABLE_FIELDS}

    def _read_connection(self) -> ConnectionConfig:
        return connections.read(self._conn_id, self._overrides())

    def _connect(self, site: Site) -> Client:
        self.client = connect(site)
        return self.client

    @contextmanager
    def _listening(self) -> Iterator[Listener]:
        """Yield a listener that writes to the task's log and keeps ``self.record`` current."""
        with task_log.task_listener(self._operator.log, self.ti, self.site) as listener:

            def on_attempt(record: JobRecord) -> None:
                self.record = record
                listener.attempt(record)

            yield dataclasses.replace(listener, attempt=on_attempt)

    def _run_or_time_out(self, work: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine to its end. If ``execution_timeout`` expires, stop the job and raise."""
        try:
            return run_blocking(work)
        except AirflowTaskTimeout:
            self.stop(TIMED_OUT)
            raise
