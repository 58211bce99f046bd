"""The parts of a runner, and the steps that depend on the kind of job."""

from __future__ import annotations

import errno
import functools
import hashlib
import json
import os
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from airflow_provider_kinetic.exceptions import KineticError
from airflow_provider_kinetic.runtime.contract import protocol, source_folder
from airflow_provider_kinetic.runtime.contract.group import Ranks
from airflow_provider_kinetic.runtime.contract.pins import mixed_images
from airflow_provider_kinetic.runtime.contract.protocol import (
    Cause,
    Failure,
    ImportedModules,
    Launch,
    Result,
)
from airflow_provider_kinetic.runtime.contract.retry import FIRST_CONTACT_POLICY, RetryPolicy, retry
from airflow_provider_kinetic.runtime.contract.scratch import LocalInputs, Scratch, pod_outputs_name
from airflow_provider_kinetic.runtime.contract.secrets import secrets_in_dotenv, url_credentials
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles
from airflow_provider_kinetic.runtime.diagnostics.stall_watch import Mover, StallWatch
from airflow_provider_kinetic.runtime.diagnostics.this_host import ThisHost
from airflow_provider_kinetic.runtime.diagnostics.usage_monitor import UsageMonitor
from airflow_provider_kinetic.runtime.install import environments
from airflow_provider_kinetic.runtime.install.installer import Installer
from airflow_provider_kinetic.runtime.install.uv_settings import texts
from airflow_provider_kinetic.runtime.outputs import manifests
from airflow_provider_kinetic.runtime.outputs.commits import Commits, OtherHostCount
from airflow_provider_kinetic.runtime.outputs.final_upload import FinalUpload
from airflow_provider_kinetic.runtime.outputs.output_folder import OutputFolder
from airflow_provider_kinetic.runtime.outputs.working_directory import WorkingDirectory
from airflow_provider_kinetic.runtime.process import descendants
from airflow_provider_kinetic.runtime.process.log import JobLog
from airflow_provider_kinetic.runtime.process.masking import Masker
from airflow_provider_kinetic.runtime.process.supervisor import Supervisor
from airflow_provider_kinetic.runtime.runner import process_env
from airflow_provider_kinetic.runtime.runner.committer import Committer
from airflow_provider_kinetic.runtime.runner.lasting_paths import LastingPaths
from airflow_provider_kinetic.runtime.runner.metrics_uploader import MetricsUploader
from airflow_provider_kinetic.runtime.runner.notice import Notice
from airflow_provider_kinetic.runtime.runner.pinned_packages import MixedImages
from airflow_provider_kinetic.runtime.runner.user_process import UserProcesses
from airflow_provider_kinetic.runtime.stores import Stores, kinds_of

T = TypeVar("T")

# The most characters of a failure's message and traceback that are stored.
MAX_MESSAGE_LENGTH = 4_000
MAX_TRACEBACK_LENGTH = 32_000


class Runner:
    """What one host of one attempt works with: its log, store, folders and processes."""

    def __init__(self, launch: Launch) -> None:
        self.code_digest = _code_digest(launch)
        self.launch = launch = launch.of_choice(int(os.environ.get(protocol.CHOICE_VARIABLE, 0)))
        os.environ.update(launch.runner_env)
        self.attempt = attempt = int(os.environ[protocol.ATTEMPT_VARIABLE])
        self.may_have_commit = attempt > 1 or launch.is_resumed
        self.host = host = int(os.environ[protocol.HOST_INDEX_VARIABLE])
        # Under which name it publishes its outputs.
        self.writer = f"host-{host}"
        if launch.has_container:
            os.environ[protocol.OUTPUTS_NAME_VARIABLE] = pod_outputs_name(launch.job_id)
        self.scratch = scratch = Scratch.own()
        scratch.create()
        self.paths = LastingPaths(launch, scratch)
        process_env.ensure_home(scratch.home)
        self.ranks = ranks = Ranks(launch.rank_of(host), launch.hosts, 0, launch.processes)
        self.env = process_env.of_process(launch, ranks)
        self.dotenv: dict[str, str] = json.loads(self.env.pop(protocol.DOTENV_VARIABLE, "{}"))
        secrets = [self.env.get(name, "") for name in launch.masked_names]
        secrets += (secret for text in self.dotenv.values() for secret in secrets_in_dotenv(text))
        lines = [*launch.requirements, *launch.constraints, *texts(launch.uv_settings)]
        mask = Masker([*secrets, *url_credentials([*self.env.values(), *lines])])
        self.log = JobLog(sys.stdout.buffer, mask, scratch.root)
        self.supervisor = Supervisor(self.log, launch.deadline)
        self.installer = Installer(self.supervisor, self.env, scratch.root)
        self.stores = Stores()
        self.files = JobFiles(self.stores.open(launch.store), launch.job_id)
        self.metrics = MetricsUploader(self.files, attempt, host, scratch.metrics, launch.hosts)
        self.work = WorkingDirectory(scratch, launch.ignores, secrets)
        self.folder = OutputFolder(
            scratch.outputs,
            attempt=attempt,
            host=host,
            hosts=launch.hosts,
            work=self.work,
            stop_job=descendants.kill_own,
        )
        self.commits = Commits(
            self.files,
            self.folder,
            self.log.info,
            code=self.code_digest,
            processes=launch.processes,
            raise_if_settled=self.raise_if_settled,
        )
        own_ranks = range(ranks.rank, ranks.rank + ranks.per_host)
        self.committer = Committer(self.commits, scratch, self.log.info, self.metrics, own_ranks)
        self.this_host = ThisHost(launch, self.files, attempt, host, scratch, self.log)
        self.notice = Notice(self.this_host, self.supervisor, self.metrics.timekeeper)
        self.committer.after_commit = self.notice.note_commit
        self.movers: list[Mover] = [self.committer, self.folder.placeholders]
        stalls = StallWatch(self.this_host, self.movers)
        self.usage = UsageMonitor(self.this_host, self.env, stalls.progress)
        self.processes = UserProcesses(self.this_host, self.supervisor, self.usage, stalls)
        self._connect_error: KineticError | None = None
        self.has_called_function = False
        # The folder of each input that was copied or downloaded for the function.
        self.input_folders: list[Path] = []

    def connect(self) -> None:
        """Reach the store for the first time, and start uploading the log and metrics.

        A later call does nothing, or raises the first call's error again. The process exits if
        this host already has a result, or its attempt has been stopped.
        """
        if self._connect_error:
            raise self._connect_error
        if self.log.is_uploading:
            return
        try:
            spec, folder = environments.install_spec(self.launch), self.scratch.storage_client
            for kind in kinds_of(self.launch.uris):
                environments.provide_storage_client(kind, spec, self.installer, folder)
            self.retry(self.join_attempt, FIRST_CONTACT_POLICY)
        except KineticError as error:
            self._connect_error = error
            raise
        self.log.start_uploading(functools.partial(self.files.write_log, self.attempt, self.host))
        self.metrics.start()

    def retry(self, action: Callable[[], T], policy: RetryPolicy) -> T:
        return retry(action, self.log.info, policy)

    def raise_if_settled(self) -> None:
        """Raise if a watcher has already settled this attempt.

        A host that lost contact and was replaced must not overwrite the next attempt's files.
        """
        if self.files.outcome(self.attempt) is not None:
            raise KineticError("This attempt was given up, so its files are no longer stored.")

    def clean_failure(self, failure: Failure) -> Failure:
        """Return the failure with secrets masked, source paths relative and long text cut."""

        def clean(text: str, limit: int) -> str:
            text = self.log.mask(text).replace(f"{self.scratch.source}/", "")
            text = text.encode(errors="replace").decode()
            half = limit // 2
            return text if len(text) <= limit else f"{text[:half]} [...] {text[-half:]}"

        message = clean(failure.message, MAX_MESSAGE_LENGTH)
        stack_trace = clean(failure.traceback, MAX_TRACEBACK_LENGTH)
        return replace(failure, message=message, traceback=stack_trace)

    def store_imports(self) -> None:
        modules = ImportedModules(names=source_folder.imported_modules(self.scratch))
        self.files.store.write(self.files.imports_key(self.attempt, self.host), modules.to_json())

    def store_value(self, result: Result, host: int) -> None:
        if not result.failure and self.scratch.value.exists():
            self.files.store.upload(self.files.value_key(self.attempt, host), self.scratch.value)

    # The steps that a ``Worker`` takes in its own way, in their order.

    def join_attempt(self) -> None:
        """Exit if this host has nothing left to do in the attempt."""
        # Kubernetes may start a host twice, as when a queue suspends and resumes its Job.
        if result := self.files.result(self.attempt, self.host):
            sys.exit(1 if result.failure else 0)
        # A container's first process never gets a SIGTERM that comes before it has a handler.
        if self.files.outcome(self.attempt):
            sys.exit(1)

    def call(self, environment: environments.Environment, inputs: LocalInputs) -> Result:
        """Run the function in the user processes."""
        result = self.processes.run(environment, inputs)
        self.metrics.timekeeper.note(returned_at=time.time())
        return result

    def failure_from(self, error: Exception) -> Failure:
        """Return the failure for the exception that is being handled."""
        if isinstance(error, OtherHostCount):
            return replace(Failure.of(error), needs_hosts=error.hosts)
        if isinstance(error, MixedImages):
            return mixed_images(str(error))
        if isinstance(error, KineticError):
            return Failure.of(error)
        if isinstance(error, OSError) and error.errno == errno.ENOSPC:
            return Failure.disk_full(self.scratch.root)
        message = f"The job could not be prepared: {type(error).__name__}: {error}"
        return Failure(Cause.LOST, message, traceback.format_exc())

    def upload(self, upload: FinalUpload, owned: manifests.Tree, result: Result) -> None:
        """Store the files that this host has made."""
        if result.failure:
            upload.after_failure(owned, may_publish=self._may_publish())
        else:
            upload.after_success(owned, result.outputs)

    def store_result(self, result: Result) -> None:
        self.store_value(result, self.host)
        self.files.write_result(self.attempt, self.host, result)

    def exit_code(self, result: Result) -> int:
        return 1 if result.failure else 0

    def _may_publish(self) -> bool:
        """Return whether a failed function's files may go to the output location.

        They may if the function raised. If it was killed it may have been in the middle of a
        save, so its files are published only if there is no commit to publish instead.
        """
        if self.processes.have_given_up:
            return True
        commits = manifests.list_commits(self.files, self.launch.hosts)
        return manifests.last_complete(commits) is None


def _code_digest(launch: Launch) -> str:
    """Return a digest of the job's source files and requirements.

    The pickled call is left out, because it differs between two tries of the same code.
    """
    parts = [launch.source_digest, *launch.requirements]
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()
