"""The runner: the process that supervises the user's function on each host of a job."""

from __future__ import annotations

import errno
import functools
import hashlib
import json
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from airflow_provider_kinetic.exceptions import KineticError
from airflow_provider_kinetic.runtime.contract import protocol, source_folder
from airflow_provider_kinetic.runtime.contract.group import Group, Ranks
from airflow_provider_kinetic.runtime.contract.pins import mixed_images
from airflow_provider_kinetic.runtime.contract.protocol import (
    Cause,
    Failure,
    ImportedModules,
    Launch,
    Result,
    Stage,
)
from airflow_provider_kinetic.runtime.contract.retry import (
    FIRST_CONTACT_POLICY,
    RESTORE_POLICY,
    SAVE_POLICY,
    SET_UP_POLICY,
    RetryPolicy,
    retry,
    stop_retrying_at,
)
from airflow_provider_kinetic.runtime.contract.scratch import LocalInputs, Scratch, pod_outputs_name
from airflow_provider_kinetic.runtime.contract.secrets import secrets_in_dotenv, url_credentials
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles, source_key
from airflow_provider_kinetic.runtime.diagnostics.stall_watch import Mover, StallWatch
from airflow_provider_kinetic.runtime.diagnostics.this_host import ThisHost
from airflow_provider_kinetic.runtime.diagnostics.usage_monitor import UsageMonitor
from airflow_provider_kinetic.runtime.install import environments
from airflow_provider_kinetic.runtime.install.installer import Installer
from airflow_provider_kinetic.runtime.install.uv_settings import texts
from airflow_provider_kinetic.runtime.outputs import manifests
from airflow_provider_kinetic.runtime.outputs.commits import Commits, OtherHostCount
from airflow_provider_kinetic.runtime.outputs.final_upload import FinalUpload, NoSuchOutput
from airflow_provider_kinetic.runtime.outputs.output_folder import OutputFolder
from airflow_provider_kinetic.runtime.outputs.output_location import OutputLocation
from airflow_provider_kinetic.runtime.outputs.working_directory import WorkingDirectory
from airflow_provider_kinetic.runtime.process import descendants
from airflow_provider_kinetic.runtime.process.log import SETUP_PREFIX, JobLog
from airflow_provider_kinetic.runtime.process.masking import Masker
from airflow_provider_kinetic.runtime.process.supervisor import Supervisor
from airflow_provider_kinetic.runtime.runner import coordinator, devices, process_env
from airflow_provider_kinetic.runtime.runner.committer import AutomaticCommits, Committer
from airflow_provider_kinetic.runtime.runner.input_copies import make_copies
from airflow_provider_kinetic.runtime.runner.job_inputs import JobInputs, ask_hub
from airflow_provider_kinetic.runtime.runner.lasting_paths import LastingPaths
from airflow_provider_kinetic.runtime.runner.metrics_uploader import MetricsUploader
from airflow_provider_kinetic.runtime.runner.notice import STOP_RETRY_TIMEOUT, Notice
from airflow_provider_kinetic.runtime.runner.pinned_packages import MixedImages, PinnedPackages
from airflow_provider_kinetic.runtime.runner.prefetch import Prefetch
from airflow_provider_kinetic.runtime.runner.user_process import UserProcesses
from airflow_provider_kinetic.runtime.stores import STORE_KINDS, Stores, is_bucket_uri, schemes_of
from airflow_provider_kinetic.runtime.stores.local_files import digest_of

T = TypeVar("T")

# The most characters of a failure's message and traceback that are stored.
MAX_MESSAGE_LENGTH = 4_000
MAX_TRACEBACK_LENGTH = 32_000
# Seconds between checks, while publishing files, that no watcher has settled the attempt.
_SETTLED_CHECK_INTERVAL = 2.0


class Runner:
    """Runs one host of one attempt.

    It installs packages, downloads code and inputs, and runs the function in the user processes.
    Then it saves the outputs and the log, and writes the host's result last.
    """

    def __init__(self, launch: Launch) -> None:
        self._code_digest = _code_digest(launch)
        self.launch = launch = launch.of_choice(int(os.environ.get(protocol.CHOICE_VARIABLE, 0)))
        os.environ.update(launch.runner_env)
        self.attempt = attempt = int(os.environ[protocol.ATTEMPT_VARIABLE])
        self._may_have_commit = attempt > 1 or launch.is_resumed
        self.host = host = int(os.environ[protocol.HOST_INDEX_VARIABLE])
        # Under which name it publishes its outputs.
        self._writer = f"host-{host}"
        if launch.has_container:
            os.environ[protocol.OUTPUTS_NAME_VARIABLE] = pod_outputs_name(launch.job_id)
        self.scratch = scratch = Scratch.own()
        scratch.create()
        self.paths = LastingPaths(launch, scratch)
        process_env.ensure_home(scratch.home)
        self.ranks = ranks = Ranks(launch.rank_of(host), launch.hosts, 0, launch.processes)
        self.env = process_env.of_process(launch, ranks)
        self._dotenv: dict[str, str] = json.loads(self.env.pop(protocol.DOTENV_VARIABLE, "{}"))
        secrets = [self.env.get(name, "") for name in launch.masked_names]
        secrets += (secret for text in self._dotenv.values() for secret in secrets_in_dotenv(text))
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
            stop_job=_kill_user_processes,
        )
        self.commits = Commits(
            self.files,
            self.folder,
            self.log.info,
            code=self._code_digest,
            processes=launch.processes,
            raise_if_settled=self._raise_if_settled,
        )
        own_ranks = range(ranks.rank, ranks.rank + ranks.per_host)
        self.committer = Committer(self.commits, scratch, self.log.info, self.metrics, own_ranks)
        self.automatic_commits = AutomaticCommits(self.folder, self.committer, self.log.info)
        self.this_host = ThisHost(launch, self.files, attempt, host, scratch, self.log)
        self.packages = PinnedPackages(self.this_host, self.installer, self._connect)
        self.notice = Notice(self.this_host, self.supervisor, self.metrics.timekeeper)
        self.committer.after_commit = self.notice.note_commit
        self._movers: list[Mover] = [self.committer, self.folder.placeholders]
        stalls = StallWatch(self.this_host, self._movers)
        self.usage = UsageMonitor(self.this_host, self.env, stalls.progress)
        self.processes = UserProcesses(self.this_host, self.supervisor, self.usage, stalls)
        self.input_prefetch = Prefetch(self.supervisor)
        self.commit_prefetch = Prefetch(self.supervisor)
        self._connect_error: KineticError | None = None
        self._has_called_function = False
        self._input_folders: list[Path] = []
        self._given_up_checked_at = 0.0

    def run(self) -> Result:
        """Run this host, store its result and return it. Raise if the result cannot be stored."""
        signal.signal(signal.SIGTERM, self._on_sigterm)
        if self.launch.deadline is not None:
            stop_retrying_at(self.launch.deadline + STOP_RETRY_TIMEOUT)
        try:
            result = self._prepare_and_call()
            self.folder.placeholders.raise_if_failed()
        except Exception as error:
            result = Result(failure=self._failure_from(error))
        self.input_prefetch.stop()
        self.commit_prefetch.stop()
        self.scratch.reserve.unlink(missing_ok=True)
        result = replace(result, ended_at=result.ended_at or time.time())
        self.log.prefix = ""
        try:
            self._connect()
        except KineticError as error:
            raise (result.failure or Failure.of(error)).to_error() from None
        result = self._final_result(result)
        self.paths.release()
        self.packages.wait()
        self.metrics.enter(Stage.OVER)
        return self._write_log_and_result(result)

    def _failure_from(self, error: Exception) -> Failure:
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

    def _final_result(self, result: Result) -> Result:
        """Apply a timeout or SIGTERM to the result, save the outputs and return the result."""
        sigterm_at, preemption_seen = self.supervisor.terminated_at, self.scratch.preemption_seen
        if not sigterm_at and preemption_seen.exists():  # Only another host has had the signal.
            sigterm_at = preemption_seen.stat().st_mtime
        failed_after_sigterm = sigterm_at and result.failure and sigterm_at <= result.ended_at
        if result.failure and self.supervisor.timed_out:
            result = replace(result, failure=protocol.TIMED_OUT)
        elif sigterm_at and (failed_after_sigterm or preemption_seen.exists()):
            # The signal's time sorts this failure before the errors it causes on other hosts.
            result = Result(failure=protocol.TOLD_TO_STOP, ended_at=sigterm_at)
            if preemption_seen.exists() or not self.processes.have_returned:
                self.committer.stop()
                return result  # The function did not finish, so its files are not saved.
        if result.failure and self.launch.hosts > 1:
            # Report first: once other hosts fail, this one may be killed during its upload.
            self._write_log_and_result(result)
        return self._save_outputs(result)

    def _on_sigterm(self, *_: object) -> None:
        self.notice.give()
        with suppress(OSError):  # A full disk must not keep the job from stopping.
            self.scratch.preempted.touch()
        self.supervisor.terminate()

    def _prepare_and_call(self) -> Result:
        """Install packages, download code and inputs, restore a commit and run the function."""
        launch, scratch = self.launch, self.scratch
        self.log.prefix = SETUP_PREFIX
        # This comes first, as no thread may be running yet.
        copies = {} if launch.has_container else make_copies(launch.inputs, scratch, self.log.info)
        self.paths.claim()
        self.notice.start()
        self.metrics.enter(Stage.INSTALL)
        if launch.device:
            self.log.info(f"Found {devices.check(launch.device, launch.chips_per_host, self.env)}")
        environment = self.packages.prepare(self._start_prefetch)
        self.metrics.enter(Stage.DATA)
        self._retry(self._check_output_uri, SET_UP_POLICY)
        self._retry(self._fetch_code, SET_UP_POLICY)
        if self._may_have_commit and any(is_bucket_uri(each.uri) for each in launch.inputs):
            clients = (environments.BUNDLED_CLIENT, scratch.storage_client)
            in_use = [folder for folder in clients if str(folder) in sys.path]
            self.commit_prefetch.start_commit(self.files, self.folder, in_use)
        self.input_prefetch.wait()
        env = process_env.with_packages(self.env, environment, sys.path[0])
        find_commit = functools.partial(ask_hub, environment.python, env)
        job_inputs = JobInputs(
            launch.inputs,
            scratch.inputs,
            self.files,
            self.stores,
            self.log.info,
            copies,
            find_commit,
            launch.pins_from,
        )
        inputs = self._retry(lambda: job_inputs.place(self.attempt), SET_UP_POLICY)
        inputs = self.paths.link(inputs, job_inputs.paths)
        self.metrics.timekeeper.note(prepared_at=time.time())
        self.log.prefix = ""
        if self._may_have_commit:
            self.commit_prefetch.wait()
            self._retry(self._restore_last_commit, RESTORE_POLICY)
        self.log.prefix = SETUP_PREFIX
        if group := Group.of(os.environ):
            self._join(group)
        if launch.debug:
            from airflow_provider_kinetic.runtime.debugging import relay

            relay.prepare(self.this_host, environment, self.installer)
        self.log.prefix = ""
        self.metrics.enter(Stage.RUN)
        self.committer.start()
        self._has_called_function = True
        self._input_folders = job_inputs.own_folders()
        if launch.is_resumable:
            return self._call_and_commit(environment, inputs)
        return self._call(environment, inputs)

    def _call(self, environment: environments.Environment, inputs: LocalInputs) -> Result:
        result = self.processes.run(environment, inputs)
        self.metrics.timekeeper.note(returned_at=time.time())
        return result

    def _call_and_commit(
        self, environment: environments.Environment, inputs: LocalInputs
    ) -> Result:
        """Run a command that resumes from its own files, and make its commits for it."""
        self.supervisor.before_sigterm = self.automatic_commits.before_sigterm
        self.automatic_commits.start()
        result = self._call(environment, inputs)
        self.automatic_commits.stop()
        if failure := result.failure:
            has_chosen = self.processes.have_given_up and failure.cause is not Cause.MEMORY
            with suppress(OSError):
                self.automatic_commits.commit_last(None if has_chosen else result.ended_at)
        return result

    def _start_prefetch(self) -> None:
        launch, folder = self.launch, self.scratch.storage_client
        input_uris = [each.uri for each in launch.inputs]
        uris = (
            [*input_uris, launch.store] if self._may_have_commit or schemes_of(input_uris) else []
        )
        kinds = [STORE_KINDS[scheme] for scheme in schemes_of(uris)]
        missing = [kind for kind in kinds if not kind.is_installed()]
        for kind in missing:
            spec = environments.install_spec(launch)
            environments.install_storage_client(kind, spec, self.installer, folder)
        clients = [folder] if missing else []
        if schemes_of(input_uris):
            self.input_prefetch.start_inputs(self.files, launch, clients)
        if self._may_have_commit:
            self.commit_prefetch.start_commit(self.files, self.folder, clients)

    def _restore_last_commit(self) -> None:
        restored = self.commits.restore(self.scratch.prefetched)
        if restored:
            self.metrics.timekeeper.note(restored_from=restored.made_at)
            self.metrics.resume(restored.steps, restored.values)
            commit = f"commit {restored.number}" if restored.number else "the earlier job's outputs"
            self.log.info(f"Restored output_dir() from {commit}")
        if self.host > 0:
            return
        if restored and restored.code not in ("", self._code_digest):
            self.log.info(
                f"Commit {restored.number} was made by other code: the DAG's files or requirements "
                "have changed since. To start afresh, clear the task."
            )
        elif not restored and self.files.store.list(self.files.published_prefix, 1):
            remedy = "call kinetic.commit() after each save"
            if self.launch.is_command:
                remedy = f"give the task resumable=True, or {remedy}"
            self.log.info(
                "An earlier attempt left files but no commit, so output_dir() starts empty. To "
                f"resume from them, {remedy}."
            )

    def _join(self, group: Group) -> None:
        """Start the coordinator if this is host 0, and wait for the other hosts."""
        if self.host == 0 and self.ranks.world_size > 1:
            try:
                server = coordinator.listen(group.name(0), group.agreement_port)
            except OSError as error:
                problem = "The processes cannot agree on a step at which to save or stop"
                self.log.info(f"{problem}: {error}")
            else:
                coordinator.Coordinator(server, self.launch.token, self.ranks.world_size).start()
        self._retry(
            lambda: coordinator.wait_for_other_hosts(group, self.this_host, self.supervisor),
            RESTORE_POLICY,
        )

    def _connect(self) -> None:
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
            for kind in (STORE_KINDS[scheme] for scheme in schemes_of(self.launch.uris)):
                environments.provide_storage_client(kind, spec, self.installer, folder)
            self._retry(self._join_attempt, FIRST_CONTACT_POLICY)
        except KineticError as error:
            self._connect_error = error
            raise
        self.log.start_uploading(functools.partial(self.files.write_log, self.attempt, self.host))
        self.metrics.start()

    def _join_attempt(self) -> None:
        # Kubernetes may start a host twice, as when a queue suspends and resumes its Job.
        if result := self.files.result(self.attempt, self.host):
            sys.exit(1 if result.failure else 0)
        # A container's first process never gets a SIGTERM that comes before it has a handler.
        if self.files.outcome(self.attempt):
            sys.exit(1)

    def _check_output_uri(self) -> None:
        """Check that a custom output bucket is writable, before the function runs."""
        uri = self.launch.output_uri
        if is_bucket_uri(uri) and uri != self.files.default_output_uri:
            store = self.stores.open(uri)
            probe = f".{self.launch.job_id}-{self.host}"
            store.write(probe, b"")
            with suppress(KineticError):
                store.delete(probe)

    def _fetch_code(self) -> None:
        launch, scratch = self.launch, self.scratch
        self._fetch(source_key(launch.source_digest), launch.source_digest, scratch.source_zip)
        self._fetch(self.files.call_key(launch.call_digest), launch.call_digest, scratch.call)
        source_folder.extract(scratch, launch.working_dir)
        for name, text in self._dotenv.items():
            (scratch.source / name).parent.mkdir(parents=True, exist_ok=True)
            (scratch.source / name).write_text(text, "utf-8")
        self.work.mark_as_sent()

    def _fetch(self, key: str, digest: str, target: Path) -> None:
        """Download an object and verify its digest."""
        self.files.store.download(key, target)
        if digest_of(target) != digest:
            raise KineticError(
                f"{self.launch.store}/{key} is not what the worker wrote, so it was not run; "
                "delete it, and check who can write to the store."
            )

    def _raise_if_settled(self) -> None:
        """Raise if a watcher has already settled this attempt.

        A host that lost contact and was replaced must not overwrite the next attempt's files.
        """
        if self.files.outcome(self.attempt) is not None:
            raise KineticError("This attempt was given up, so its files are no longer stored.")

    def _raise_if_settled_throttled(self) -> None:
        if time.monotonic() - self._given_up_checked_at > _SETTLED_CHECK_INTERVAL:
            self._raise_if_settled()
            self._given_up_checked_at = time.monotonic()

    def _save_outputs(self, result: Result) -> Result:
        """Upload ``output_dir()``. Return the result, which becomes a failure if that fails."""
        if not self._has_called_function:
            return result
        location = OutputLocation(
            self.files,
            self.stores.open(self.launch.output_uri),
            self.attempt,
            self._writer,
            self.log.info,
            local_path=self.folder.path_of,
            raise_if_settled=self._raise_if_settled_throttled,
            predecessors=self.launch.predecessors,
            records_versions=self.launch.lists_imports,
        )
        try:
            self.committer.stop()
            upload = FinalUpload(self.folder, location, self.commits.blank_manifest)
            self.notice.is_saving_outputs = True
            # Only now, as an input may have too many files to look through at each commit.
            self.work.add_inputs(self._input_folders)
            if any(self.scratch.outputs.glob("*")) or self._input_folders or self.work.new_files():
                self.metrics.enter(Stage.UPLOAD)
            owned = self.folder.final_files(self.commits.round + 1)
            self.work.log_saved(owned, self.log.info)
            self._retry(lambda: self._upload(upload, owned, result), SAVE_POLICY)
        except NoSuchOutput as error:
            return replace(result, failure=Failure.of(error))
        except (KineticError, OSError, UnicodeError) as error:
            if self.notice.has_run_out:
                return replace(result, failure=result.failure or protocol.TOLD_TO_STOP)
            if self.scratch.is_disk_full():
                self.scratch.free_space()
            message = f"The outputs could not be saved: {error}"
            self.log.info(message)
            return replace(result, failure=result.failure or Failure(Cause.LOST, message))
        return result

    def _upload(self, upload: FinalUpload, owned: manifests.Tree, result: Result) -> None:
        if result.failure:
            upload.after_failure(owned, may_publish=self._may_publish())
        else:
            upload.after_success(owned, result.outputs)

    def _may_publish(self) -> bool:
        """Return whether a failed function's files may go to the output location.

        They may if the function raised. If it was killed it may have been in the middle of a
        save, so its files are published only if there is no commit to publish instead.
        """
        if self.processes.have_given_up:
            return True
        commits = manifests.list_commits(self.files, self.launch.hosts)
        return manifests.last_complete(commits) is None

    def _write_log_and_result(self, result: Result) -> Result:
        """Store the log, the metrics and the result. Return the result as it was stored."""
        result = replace(result, outputs=[])
        if result.failure:
            result = replace(result, value=None, failure=self.clean_failure(result.failure))

        def write_log() -> None:
            self.log.save()
            self.metrics.save()
            self.usage.save()

        def write_result() -> None:
            if self.launch.lists_imports and self._has_called_function:
                self._store_imports()
            self._store_result(result)

        try:
            # The log goes first, so that a watcher that sees the result finds the whole log.
            self._retry(write_log, SAVE_POLICY)
        except (KineticError, OSError):
            if not result.failure:  # The failure may be a full disk, and must still be reported.
                raise
        self._retry(write_result, SAVE_POLICY)
        if not result.failure:
            self.scratch.success_marker.touch()
        return result

    def _store_imports(self) -> None:
        modules = ImportedModules(names=source_folder.imported_modules(self.scratch))
        self.files.store.write(self.files.imports_key(self.attempt, self.host), modules.to_json())

    def _store_result(self, result: Result) -> None:
        self._store_value(result, self.host)
        self.files.write_result(self.attempt, self.host, result)

    def _store_value(self, result: Result, host: int) -> None:
        if not result.failure and self.scratch.value.exists():
            self.files.store.upload(self.files.value_key(self.attempt, host), self.scratch.value)

    def _retry(self, action: Callable[[], T], policy: RetryPolicy) -> T:
        return retry(action, self.log.info, policy)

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


def _kill_user_processes() -> None:
    descendants.kill_all(lambda: descendants.descendants(os.getpid()))


def _code_digest(launch: Launch) -> str:
    """Return a digest of the job's source files and requirements.

    The pickled call is left out, because it differs between two tries of the same code.
    """
    parts = [launch.source_digest, *launch.requirements]
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()
