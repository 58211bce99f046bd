"""The runner of one worker of a job with ``Shards``."""

from __future__ import annotations

import os
import sys
import threading
import time
from contextlib import suppress
from dataclasses import replace

from airflow_provider_kinetic.exceptions import ConfigurationError, KineticError
from airflow_provider_kinetic.runtime.contract import protocol, shards, source_folder
from airflow_provider_kinetic.runtime.contract.protocol import Cause, Failure, Launch, Result
from airflow_provider_kinetic.runtime.contract.retry import SAVE_POLICY, SET_UP_POLICY
from airflow_provider_kinetic.runtime.contract.scratch import LocalInputs
from airflow_provider_kinetic.runtime.install.environments import Environment
from airflow_provider_kinetic.runtime.outputs.final_upload import FinalUpload
from airflow_provider_kinetic.runtime.outputs.manifests import Tree
from airflow_provider_kinetic.runtime.runner.runner import Runner
from airflow_provider_kinetic.runtime.shards import heartbeat, partial_totals
from airflow_provider_kinetic.runtime.shards.dispatcher import Dispatcher
from airflow_provider_kinetic.runtime.shards.finisher import Finisher, JobFailed
from airflow_provider_kinetic.runtime.shards.ledger import AttemptOver, Ledger
from airflow_provider_kinetic.runtime.shards.picker import Picker
from airflow_provider_kinetic.runtime.shards.reuse import ShardCache
from airflow_provider_kinetic.runtime.shards.shard_files import ShardFiles
from airflow_provider_kinetic.runtime.shards.shard_list import ShardList


class Worker(Runner):
    """A job of one host that takes shards until none is left, and then leaves.

    The attempt has one result, in host 0's place. It is that of the worker which finds every shard
    finished, or of the first that fails. Any other worker writes none.
    """

    def __init__(self, launch: Launch) -> None:
        assert launch.shards
        self.plan = launch.shards
        self._index = int(os.environ[protocol.HOST_INDEX_VARIABLE])
        replaced = int(os.environ.get(protocol.REPLACED_VARIABLE) or 0)
        os.environ[protocol.HOST_INDEX_VARIABLE] = str(self._index + replaced * self.plan.workers)
        super().__init__(launch)
        # Any worker may have to take over from one that had begun to publish.
        self.writer = "worker"
        self.may_have_commit = False
        self.heartbeat = heartbeat.Heartbeat(self.files, self.attempt, self.host)
        self.ledger = Ledger(
            self.files, self.attempt, self.host, self.plan.count, self.heartbeat.liveness
        )
        self._dispatcher: Dispatcher | None = None
        self._is_last = False
        self._imports: list[str] | None = None
        self._imports_lock = threading.Lock()

    def join_attempt(self) -> None:
        if self.ledger.has_ended() or self.files.outcome(self.attempt):
            sys.exit(0)
        # Kubernetes uses a number again when a queue suspends and resumes the Job.
        if not self.heartbeat.claim():
            sys.exit(shards.REPLACE_ME)
        threading.Thread(target=self._beat, daemon=True).start()

    def _beat(self) -> None:
        while True:
            time.sleep(heartbeat.INTERVAL)
            with suppress(KineticError, OSError):
                self.heartbeat.save()
                self.heartbeat.look()
                if self._dispatcher and self.ledger.has_ended():
                    self._dispatcher.fail(AttemptOver("Another worker has ended the job."))

    def call(self, environment: Environment, inputs: LocalInputs) -> Result:
        plan, finisher = self.plan, self.retry(self._new_finisher, SET_UP_POLICY)
        picker = Picker(finisher, start=self._index * plan.count // plan.workers)
        guard = partial_totals.TotalsGuard(self.scratch, self.work.stamps)
        self._dispatcher = dispatcher = Dispatcher(
            finisher,
            picker,
            self.stores.open(plan.uri) if plan.uri else None,
            self.scratch,
            guard,
            self.launch.processes,
            plan.workers,
            before_result=self._store_new_imports,
            clean=self.clean_failure,
        )
        self.movers.append(dispatcher)
        result = self.processes.run(environment, inputs, dispatcher)
        dispatcher.stop()
        if dispatcher.error:
            raise dispatcher.error
        if result.failure:
            return result
        if self.supervisor.is_stopped:
            failure = protocol.TIMED_OUT if self.supervisor.timed_out else protocol.TOLD_TO_STOP
            return Result(failure=failure)
        if not dispatcher.is_complete:
            raise ConfigurationError(
                "The function returned without a whole call of map() on its Shards; call "
                "shards.map(function) in every process, and let its errors through."
            )
        self._is_last = picker.take_last_step()
        if not self._is_last:
            self.log.info("This worker leaves, as the others have all that is left to do")
            return Result()
        written = guard.written()
        index = self.scratch.outputs / shards.INDEX_NAME
        progress = self.retry(lambda: finisher.write_index(index), SAVE_POLICY)
        key = shards.progress_key(self.files, self.attempt)
        self.retry(lambda: self.files.store.write(key, progress.to_json()), SAVE_POLICY)
        self.log.info(str(progress))
        guard.check_ending(result.value, written, self.launch.output_uri)
        return result

    def _new_finisher(self) -> Finisher:
        self.scratch.shards.mkdir(exist_ok=True)
        shard_list = ShardList(self.files, self.plan, self.scratch.shards)
        outputs = self.stores.open(self.launch.output_uri)
        shard_files = ShardFiles(self.files, outputs, self.log.info)
        cache = ShardCache(self.plan, shard_files, self.stores) if self.plan.cache_key else None
        return Finisher(self.ledger, shard_list, shard_files, self.heartbeat, cache)

    def _store_new_imports(self) -> None:
        """Keep the stored list of imports whole, as this worker may vanish at any time."""
        with self._imports_lock:
            imports = source_folder.imported_among(self.scratch, self.plan.dag_files)
            if imports != self._imports:
                self.store_imports()
                self._imports = imports

    def failure_from(self, error: Exception) -> Failure:
        return error.failure if isinstance(error, JobFailed) else super().failure_from(error)

    def upload(self, upload: FinalUpload, owned: Tree, result: Result) -> None:
        if self._is_last:
            super().upload(upload, owned, result)
        else:
            upload.after_failure(owned, may_publish=False)

    def store_result(self, result: Result) -> None:
        has_failed = result.failure and result.failure.cause is not Cause.PREEMPTED
        if has_failed or (self._is_last and not result.failure):
            self.store_value(result, 0)
            verdict = replace(result, ended_at=time.time()).to_json()
            self.files.store.create(self.files.result_key(self.attempt, 0), verdict)
        self.heartbeat.end()

    def exit_code(self, result: Result) -> int:
        """To Kubernetes a worker has failed only if another is to take its place."""
        is_preempted = result.failure and result.failure.cause is Cause.PREEMPTED
        return shards.REPLACE_ME if is_preempted else 0
