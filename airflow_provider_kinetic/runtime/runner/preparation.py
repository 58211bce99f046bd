"""What a runner does before it calls the function."""

from __future__ import annotations

import functools
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

from airflow_provider_kinetic.exceptions import KineticError
from airflow_provider_kinetic.runtime.contract import source_folder
from airflow_provider_kinetic.runtime.contract.group import Group
from airflow_provider_kinetic.runtime.contract.protocol import Input, Stage
from airflow_provider_kinetic.runtime.contract.retry import RESTORE_POLICY, SET_UP_POLICY
from airflow_provider_kinetic.runtime.contract.scratch import LocalInputs
from airflow_provider_kinetic.runtime.contract.store_layout import source_key
from airflow_provider_kinetic.runtime.install import environments
from airflow_provider_kinetic.runtime.process.log import SETUP_PREFIX
from airflow_provider_kinetic.runtime.runner import (
    coordinator,
    devices,
    process_env,
    storage_clients,
)
from airflow_provider_kinetic.runtime.runner.input_copies import make_copies
from airflow_provider_kinetic.runtime.runner.job_inputs import JobInputs, ask_hub
from airflow_provider_kinetic.runtime.runner.pinned_packages import PinnedPackages
from airflow_provider_kinetic.runtime.runner.prefetch import Prefetch
from airflow_provider_kinetic.runtime.runner.runner import Runner
from airflow_provider_kinetic.runtime.stores import is_bucket_uri
from airflow_provider_kinetic.runtime.stores.local_files import digest_of


class Preparation:
    """Installs packages, downloads code and inputs, restores a commit and joins the other hosts."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._packages = PinnedPackages(runner.this_host, runner.installer, runner.connect)
        self._input_prefetch = Prefetch(runner.supervisor)
        self._commit_prefetch = Prefetch(runner.supervisor)

    def run(self) -> tuple[environments.Environment, LocalInputs]:
        """Return the function's environment and inputs, once every host is ready."""
        runner = self._runner
        launch, scratch, log = runner.launch, runner.scratch, runner.log
        log.prefix = SETUP_PREFIX
        # This comes first, as no thread may be running yet.
        copies = {} if launch.has_container else make_copies(launch.inputs, scratch, log.info)
        runner.paths.claim()
        runner.notice.start()
        runner.metrics.enter(Stage.INSTALL)
        if launch.device:
            log.info(f"Found {devices.check(launch.device, launch.chips_per_host, runner.env)}")
        environment = self._packages.prepare(self._start_prefetch)
        runner.metrics.enter(Stage.DATA)
        runner.retry(self._check_output_uri, SET_UP_POLICY)
        runner.retry(self._fetch_code, SET_UP_POLICY)
        inputs = self._place_inputs(environment, copies)
        runner.metrics.timekeeper.note(prepared_at=time.time())
        log.prefix = ""
        if runner.may_have_commit:
            self._commit_prefetch.wait()
            runner.retry(self._restore_last_commit, RESTORE_POLICY)
        log.prefix = SETUP_PREFIX
        if group := Group.of(os.environ):
            self._join(group)
        if launch.debug:
            from airflow_provider_kinetic.runtime.debugging import relay

            relay.prepare(runner.this_host, environment, runner.installer)
        log.prefix = ""
        return environment, inputs

    def stop_downloads(self) -> None:
        self._input_prefetch.stop()
        self._commit_prefetch.stop()

    def wait_for_pins(self) -> None:
        """Wait until the job's packages have been recorded."""
        self._packages.wait()

    def _start_prefetch(self) -> None:
        runner = self._runner
        launch, scratch = runner.launch, runner.scratch
        input_uris = [each.uri for each in launch.inputs if is_bucket_uri(each.uri)]
        if not (input_uris or runner.may_have_commit):
            return
        clients = storage_clients.install_missing(
            [*input_uris, launch.store], launch, runner.installer, scratch
        )
        if input_uris:
            self._input_prefetch.start_inputs(runner.files, launch, clients)
        if runner.may_have_commit:
            self._commit_prefetch.start_commit(runner.files, runner.folder, clients)

    def _check_output_uri(self) -> None:
        """Check that a custom output bucket is writable, before the function runs."""
        runner = self._runner
        uri = runner.launch.output_uri
        if is_bucket_uri(uri) and uri != runner.files.default_output_uri:
            store = runner.stores.open(uri)
            probe = f".{runner.launch.job_id}-{runner.host}"
            store.write(probe, b"")
            with suppress(KineticError):
                store.delete(probe)

    def _fetch_code(self) -> None:
        runner = self._runner
        launch, scratch = runner.launch, runner.scratch
        self._fetch(source_key(launch.source_digest), launch.source_digest, scratch.source_zip)
        self._fetch(runner.files.call_key(launch.call_digest), launch.call_digest, scratch.call)
        source_folder.extract(scratch, launch.working_dir)
        for name, text in runner.dotenv.items():
            (scratch.source / name).parent.mkdir(parents=True, exist_ok=True)
            (scratch.source / name).write_text(text, "utf-8")
        runner.work.mark_as_sent()

    def _fetch(self, key: str, digest: str, target: Path) -> None:
        """Download an object and verify its digest."""
        runner = self._runner
        runner.files.store.download(key, target)
        if digest_of(target) != digest:
            raise KineticError(
                f"{runner.launch.store}/{key} is not what the worker wrote, so it was not run; "
                "delete it, and check who can write to the store."
            )

    def _place_inputs(
        self, environment: environments.Environment, copies: dict[Input, Path]
    ) -> LocalInputs:
        runner = self._runner
        launch, scratch = runner.launch, runner.scratch
        if runner.may_have_commit and any(is_bucket_uri(each.uri) for each in launch.inputs):
            clients = (environments.BUNDLED_CLIENT, scratch.storage_client)
            in_use = [folder for folder in clients if str(folder) in sys.path]
            self._commit_prefetch.start_commit(runner.files, runner.folder, in_use)
        self._input_prefetch.wait()
        env = process_env.with_packages(runner.env, environment, sys.path[0])
        find_commit = functools.partial(ask_hub, environment.python, env)
        job_inputs = JobInputs(
            launch.inputs,
            scratch.inputs,
            runner.files,
            runner.stores,
            runner.log.info,
            copies,
            find_commit,
            launch.pins_from,
        )
        inputs = runner.retry(lambda: job_inputs.place(runner.attempt), SET_UP_POLICY)
        runner.input_folders = job_inputs.own_folders()
        return runner.paths.link(inputs, job_inputs.paths)

    def _restore_last_commit(self) -> None:
        runner = self._runner
        restored = runner.commits.restore(runner.scratch.prefetched)
        if restored:
            runner.metrics.timekeeper.note(restored_from=restored.made_at)
            runner.metrics.resume(restored.steps, restored.values)
            commit = f"commit {restored.number}" if restored.number else "the earlier job's outputs"
            runner.log.info(f"Restored output_dir() from {commit}")
        if runner.host > 0:
            return
        if restored and restored.code not in ("", runner.code_digest):
            runner.log.info(
                f"Commit {restored.number} was made by other code: the DAG's files or requirements "
                "have changed since. To start afresh, clear the task."
            )
        elif not restored and runner.files.store.list(runner.files.published_prefix, 1):
            remedy = "call kinetic.commit() after each save"
            if runner.launch.is_command:
                remedy = f"give the task resumable=True, or {remedy}"
            runner.log.info(
                "An earlier attempt left files but no commit, so output_dir() starts empty. To "
                f"resume from them, {remedy}."
            )

    def _join(self, group: Group) -> None:
        """Start the coordinator if this is host 0, and wait for the other hosts."""
        runner, world_size = self._runner, self._runner.ranks.world_size
        if runner.host == 0 and world_size > 1:
            try:
                server = coordinator.listen(group.name(0), group.agreement_port)
            except OSError as error:
                problem = "The processes cannot agree on a step at which to save or stop"
                runner.log.info(f"{problem}: {error}")
            else:
                coordinator.Coordinator(server, runner.launch.token, world_size).start()
        runner.retry(
            lambda: coordinator.wait_for_other_hosts(group, runner.this_host, runner.supervisor),
            RESTORE_POLICY,
        )
