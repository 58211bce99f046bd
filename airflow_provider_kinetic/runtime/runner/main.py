"""One host of one attempt: prepare, run the function, keep its outputs, write its result."""

from __future__ import annotations

import dataclasses
import errno
import functools
import hashlib
import os
import signal
import sys
import time
import traceback
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from airflow_provider_kinetic.exceptions import KineticError
from airflow_provider_kinetic.runtime.contract import protocol
from airflow_provider_kinetic.runtime.contract.group import Group
from airflow_provider_kinetic.runtime.contract.protocol import Cause, Failure, Launch, Result, Stage
from airflow_provider_kinetic.runtime.contract.retry import (
    FIRST_CONTACT_POLICY,
    RESTORE_POLICY,
    SAVE_POLICY,
    SET_UP_POLICY,
    RetryPolicy,
    retry,
    stop_retrying_at,
)
from airflow_provider_kinetic.runtime.contract.scratch import Scratch
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles, source_key
from airflow_provider_kinetic.runtime.install import environments
from airflow_provider_kinetic.runtime.install.installer import Installer
from airflow_provider_kinetic.runtime.outputs import commit_index
from airflow_provider_kinetic.runtime.outputs.commits import Commits
from airflow_provider_kinetic.runtime.outputs.final_upload import FinalUpload
from airflow_provider_kinetic.runtime.outputs.output_folder import OutputFolder
from airflow_provider_kinetic.runtime.outputs.output_location import OutputLocation
from airflow_provider_kinetic.runtime.process.log import SET_UP, JobLog
from airflow_provider_kinetic.runtime.process.masking import Masker, url_credentials
from airflow_provider_kinetic.runtime.process.supervisor import Supervisor
from airflow_provider_kinetic.runtime.runner import devices
from airflow_provider_kinetic.runtime.runner.commit_requests import CommitRequestHandler
from airflow_provider_kinetic.runtime.runner.input_download import InputDownloader
from airflow_provider_kinetic.runtime.runner.metrics_uploader import MetricsUploader
from airflow_provider_kinetic.runtime.runner.rendezvous import wait_for_other_hosts
from airflow_provider_kinetic.runtime.runner.user_process import run_function
from airflow_provider_kinetic.runtime.stores import Stores, is_bucket_uri
from airflow_provider_kinetic.runtime.stores.directory import DirectoryStore
from airflow_provider_kinetic.runtime.stores.local_files import digest_of

T = TypeVar("T")

MAX_MESSAGE_LENGTH = 4_000
MAX_TRACEBACK_LENGTH = 32_000
# How long a runner goes on retrying once it is told to stop, or its time is up.
STOP_RETRY_TIMEOUT = 10.0
# How often a host that publishes many files checks that it was not given up meanwhile.
_GIVEN_UP_CHECK_INTERVAL = 2.0
_SIGTERM = Failure(Cause.PREEMPTED, "its process was told to stop")


class Runner:
    def __init__(self, launch: Launch) -> None:
        os.environ.update(launch.runner_env)
        self.launch = launch
        self.attempt = int(os.environ[protocol.ATTEMPT_VARIABLE])
        self.host = int(os.environ[protocol.HOST_INDEX_VARIABLE])
        self.scratch = Scratch.own()
        self.scratch.create()
        self.group = Group.of(os.environ)
        self.env = {
            "KERAS_BACKEND": "jax",
            **({"JAX_PLATFORMS": launch.jax_platforms} if launch.jax_platforms else {}),
            **(self.group.variables(self.host, launch.hosts) if self.group else {}),
            **os.environ,
            **launch.function_env,
            "PYTHONUNBUFFERED": "1",
            "PYTHONIOENCODING": "utf-8:backslashreplace",
            "PYTHONFAULTHANDLER": "1",
            protocol.HOST_COUNT_VARIABLE: str(launch.hosts),
            protocol.OUTPUT_URI_VARIABLE: launch.output_uri,
        }
        self.env |= devices.driver_paths(self.env)
        secrets = [self.env.get(name, "") for name in launch.masked_names]
        secrets += url_credentials([*self.env.values(), *launch.requirements, *launch.constraints])
        self.log = JobLog(sys.stdout.buffer, Masker(secrets), self.scratch.root)
        self.supervisor = Supervisor(self.log, launch.deadline)
        self.installer = Installer(self.supervisor, self.env, self.scratch.root)
        self.stores = Stores()
        self.files = JobFiles(self.stores.open(launch.store), launch.job_id)
        self.metrics_uploader = MetricsUploader(
            self.files, self.attempt, self.host, self.scratch.metrics
        )
        self.folder = OutputFolder(
            self.scratch.outputs, attempt=self.attempt, host=self.host, hosts=launch.hosts
        )
        self.commits = Commits(
            self.files,
            self.folder,
            self.log.info,
            code=_code_digest(launch),
            check_not_given_up=self._check_not_given_up,
        )
        self.commit_requests = CommitRequestHandler(
            self.commits, self.scratch, self.log.info, self.metrics_uploader
        )
        self._unreachable: KineticError | None = None
        self._has_called_function = False
        self._last_checked_at = 0.0

    def run(self) -> Result:
        """Return this host's result once it is in the store, or raise why it cannot be."""
        signal.signal(signal.SIGTERM, self._on_sigterm)
        if self.launch.deadline is not None:
            stop_retrying_at(self.launch.deadline + STOP_RETRY_TIMEOUT)
        try:
            result = self._work()
        except KineticError as error:
            result = Result(failure=Failure.of(error))
        except Exception as error:
            message = f"The job could not be prepared: {type(error).__name__}: {error}"
            result = Result(failure=Failure(Cause.LOST, message, traceback.format_exc()))
            if isinstance(error, OSError) and error.errno == errno.ENOSPC:
                result = Result(failure=Failure.disk_full(self.scratch.root))
        self.scratch.reserve.unlink(missing_ok=True)
        result = dataclasses.replace(result, ended_at=result.ended_at or time.time())
        self.log.prefix = ""
        try:
            self._connect()
        except KineticError as error:
            raise (result.failure or Failure.of(error)).to_error() from None
        if result.failure and self.supervisor.timed_out:
            result = dataclasses.replace(result, failure=protocol.TIMED_OUT)
        elif (signalled_at := self.supervisor.terminated_at) and (
            (result.failure and signalled_at <= result.ended_at)
            or self.scratch.preemption_seen.exists()
        ):
            # The time of the signal tells it from the errors that it provokes on other hosts.
            result = Result(failure=_SIGTERM, ended_at=signalled_at)
            if self.scratch.preemption_seen.exists() or not self.scratch.returned.exists():
                return self._finish(result)
        if result.failure and self.group:  # It may be killed as it uploads, once others fail.
            self._record(result)
        return self._finish(self._with_outputs_saved(result))

    def _on_sigterm(self, *_: object) -> None:
        stop_retrying_at(time.time() + STOP_RETRY_TIMEOUT)
        with suppress(OSError):  # A full disk must not keep the job from stopping.
            self.scratch.preempted.touch()
        # A function that polls preempted() gets the grace period to commit.
        self.supervisor.terminate(pass_on=not self.scratch.polls_preemption.exists())

    def _work(self) -> Result:
        launch, scratch = self.launch, self.scratch
        self.log.prefix = SET_UP
        self.metrics_uploader.enter(Stage.INSTALL)
        if launch.device:
            self.log.info(f"Found {devices.check(launch.device, launch.chips, self.env)}")
        environment = environments.prepare(launch, self.installer, scratch.packages)
        self._connect()
        self.metrics_uploader.enter(Stage.DATA)
        self._retry(self._check_output_uri, SET_UP_POLICY)
        self._retry(self._fetch_code, SET_UP_POLICY)
        fetcher = InputDownloader(scratch.inputs, self.stores, self.log.info)
        inputs = self._retry(lambda: fetcher.place(launch.inputs), SET_UP_POLICY)
        self.log.prefix = ""
        if self.attempt > 1:
            self._retry(self._restore, RESTORE_POLICY)
        self.log.prefix = SET_UP
        self._retry(self._await_other_hosts, RESTORE_POLICY)
        self.log.prefix = ""
        self.metrics_uploader.enter(Stage.RUN)
        self.commit_requests.start()
        self._has_called_function = True
        return run_function(
            launch,
            scratch,
            self.supervisor,
            environment=environment,
            env=self.env,
            inputs=inputs,
        )

    def _restore(self) -> None:
        log, restored = self.log.info, self.commits.restore()
        if restored:
            self.metrics_uploader.resume(restored.steps, restored.values)
            log(f"Restored output_dir() from commit {restored.number}")
        if self.host > 0:
            return
        if restored and restored.code not in ("", _code_digest(self.launch)):
            log(
                f"Commit {restored.number} was made by other code: the DAG's files or requirements "
                "have changed since. To start afresh, clear the task."
            )
        elif not restored and self.files.store.list(self.files.published_prefix, 1):
            log(
                "An earlier attempt left files but no commit, so output_dir() starts empty. To "
                "resume from them, call kinetic.commit() after each save."
            )

    def _await_other_hosts(self) -> None:
        if self.group:
            wait_for_other_hosts(
                self.group,
                self.files,
                attempt=self.attempt,
                host=self.host,
                hosts=self.launch.hosts,
                log=self.log.info,
                is_stopped=lambda: self.supervisor.is_stopped,
            )

    def _connect(self) -> None:
        if self._unreachable:
            raise self._unreachable
        if self.log.is_kept:
            return
        earlier = functools.partial(self.files.result, self.attempt, self.host)
        try:
            uris = self.launch.store, self.launch.output_uri, *(i.uri for i in self.launch.inputs)
            if any(map(is_bucket_uri, uris)):
                wanted, folder = environments.install_spec(self.launch), self.scratch.storage_client
                environments.provide_storage_client(wanted, self.installer, folder)
            # Kubernetes may start a host twice, as when a queue suspends and resumes its Job.
            if result := self._retry(earlier, FIRST_CONTACT_POLICY):
                sys.exit(1 if result.failure else 0)
        except KineticError as error:
            self._unreachable = error
            raise
        self.log.keep_with(functools.partial(self.files.write_log, self.attempt, self.host))
        self.metrics_uploader.start()

    def _check_output_uri(self) -> None:
        """Learn before the function runs, and not after, that its outputs cannot be saved."""
        uri = self.launch.output_uri
        if is_bucket_uri(uri) and uri != self.files.default_output_uri:
            store, probe = self.stores.open(uri), f".{self.launch.job_id}-{self.host}"
            store.write(probe, b"")
            with suppress(KineticError):
                store.delete(probe)

    def _fetch_code(self) -> None:
        launch, scratch = self.launch, self.scratch
        source = scratch.source_zip
        self._fetch(source_key(launch.source_digest), launch.source_digest, source)
        self._fetch(self.files.call_key(launch.call_digest), launch.call_digest, scratch.call)
        with zipfile.ZipFile(source) as archive:
            archive.extractall(scratch.source)

    def _fetch(self, key: str, digest: str, target: Path) -> None:
        self.files.store.download(key, target)
        if digest_of(target) != digest:
            raise KineticError(
                f"{self.launch.store}/{key} is not what the worker wrote, so it was not run; "
                "delete it, and check who can write to the store."
            )

    def _check_not_given_up(self) -> None:
        """A host that was cut off and given up must not write over its successor's work."""
        if self.files.outcome(self.attempt) is not None:
            raise KineticError("This attempt was given up, so its files are no longer stored.")

    def _check_not_given_up_throttled(self) -> None:
        if time.monotonic() - self._last_checked_at > _GIVEN_UP_CHECK_INTERVAL:
            self._check_not_given_up()
            self._last_checked_at = time.monotonic()

    def _with_outputs_saved(self, result: Result) -> Result:
        if not self._has_called_function:
            return result
        location = OutputLocation(
            self.files,
            self.stores.open(self.launch.output_uri),
            self.attempt,
            f"host-{self.host}",
            self.log.info,
            local=DirectoryStore(self.scratch.outputs),
            check_not_given_up=self._check_not_given_up_throttled,
            predecessors=self.launch.predecessors,
        )
        upload = FinalUpload(self.folder, location)
        try:
            self.commit_requests.stop()
            if any(self.scratch.outputs.glob("*")):
                self.metrics_uploader.enter(Stage.UPLOAD)
            owned = self.folder.final_files(self.commits.round + 1)
            if result.failure is None:
                self._retry(lambda: upload.after_success(owned), SAVE_POLICY)
            else:
                self._retry(
                    lambda: upload.after_failure(owned, may_publish=self._may_publish()),
                    SAVE_POLICY,
                )
        except (KineticError, OSError, UnicodeError) as error:
            if self.scratch.is_disk_full():
                self.scratch.free_space()
            self.log.info(message := f"The outputs could not be saved: {error}")
            return dataclasses.replace(
                result, failure=result.failure or Failure(Cause.LOST, message)
            )
        return result

    def _may_publish(self) -> bool:
        """A function that was killed may have been saving, so a commit goes before its files."""
        report = self.scratch.report
        if report.exists() and Result.from_json(report.read_bytes()).failure:
            return True
        commits = commit_index.list_commits(self.files, self.launch.hosts)
        return commit_index.last_complete(commits) is None

    def _finish(self, result: Result) -> Result:
        self.metrics_uploader.enter(Stage.OVER)
        return self._record(result)

    def _record(self, result: Result) -> Result:
        if result.failure:
            result = dataclasses.replace(
                result, value=None, failure=self.clean_failure(result.failure)
            )

        def write_log() -> None:
            self.log.save()
            self.metrics_uploader.save()

        def write_result() -> None:
            if not result.failure and self.host == 0 and self.scratch.value.exists():
                self.files.store.upload(self.files.value_key(self.attempt), self.scratch.value)
            self.files.write_result(self.attempt, self.host, result)

        try:
            self._retry(
                write_log, SAVE_POLICY
            )  # First, so that whoever sees the result finds the whole log.
        except (KineticError, OSError):
            if not result.failure:  # The failure may be a full disk, and must still be told.
                raise
        self._retry(write_result, SAVE_POLICY)
        if not result.failure:
            self.scratch.success_marker.touch()
        return result

    def _retry(self, action: Callable[[], T], policy: RetryPolicy) -> T:
        return retry(action, self.log.info, policy)

    def clean_failure(self, failure: Failure) -> Failure:
        def clean(text: str, limit: int) -> str:
            text = self.log.mask(text).replace(f"{self.scratch.source}/", "")
            text = text.encode(errors="replace").decode()
            half = limit // 2
            return text if len(text) <= limit else f"{text[:half]} [...] {text[-half:]}"

        return dataclasses.replace(
            failure,
            message=clean(failure.message, MAX_MESSAGE_LENGTH),
            traceback=clean(failure.traceback, MAX_TRACEBACK_LENGTH),
        )


def _code_digest(launch: Launch) -> str:
    """The pickled call is left out, as it differs between two tries of the same code."""
    parts = [launch.source_digest, *launch.requirements]
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()
