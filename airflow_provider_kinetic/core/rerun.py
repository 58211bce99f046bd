"""Starting a stored job again as a new one, with nothing but what the store has of it.

The call stays pickled. A pod can rewrite all that is read here, so the site, the pods' account and
the output location come from the caller, who also decides whether the job gets any secret.
"""

from __future__ import annotations

import json
import os
import secrets
import sys
import uuid
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

from airflow_provider_kinetic.core import submitting
from airflow_provider_kinetic.core.aio import in_thread
from airflow_provider_kinetic.core.backends.base import Submission
from airflow_provider_kinetic.core.client import Client
from airflow_provider_kinetic.core.config import env_vars
from airflow_provider_kinetic.core.config.connection import ConnectionConfig
from airflow_provider_kinetic.core.config.env_vars import JobVariables, SecretReaders
from airflow_provider_kinetic.core.config.identity import Identity
from airflow_provider_kinetic.core.config.options import JobOptions
from airflow_provider_kinetic.core.monitor.job import Job
from airflow_provider_kinetic.core.payload.request import new_record
from airflow_provider_kinetic.core.provenance import documents
from airflow_provider_kinetic.core.provenance.documents import Provenance
from airflow_provider_kinetic.core.submit import pinned_inputs, prepare, resume, stored_submission
from airflow_provider_kinetic.core.submit.stored_submission import StoredSubmission
from airflow_provider_kinetic.exceptions import ConfigurationError
from airflow_provider_kinetic.runtime.contract import input_pins, pins, shards
from airflow_provider_kinetic.runtime.contract.protocol import (
    DOTENV_VARIABLE,
    Packages,
    RecordedSite,
    ShardPlan,
)
from airflow_provider_kinetic.runtime.contract.retry import AccessDenied, LogFn
from airflow_provider_kinetic.runtime.contract.store import ObjectInfo
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles, source_key
from airflow_provider_kinetic.runtime.install import distributions
from airflow_provider_kinetic.runtime.outputs.manifests import format_names
from airflow_provider_kinetic.runtime.shards import shard_list
from airflow_provider_kinetic.runtime.stores import is_bucket_uri


@dataclass(frozen=True)
class Rerun:
    """A stored job, on the accelerator that its last attempt had."""

    client: Client
    original: JobFiles
    provenance: Provenance
    stored: StoredSubmission

    @classmethod
    def of(cls, client: Client, files: JobFiles) -> Rerun:
        """Return the rerun of a job or, for a cache hit, of the job that computed its result."""
        provenance = documents.read(files)
        if provenance and provenance.cached_from:
            files = JobFiles(files.store, provenance.cached_from)
            provenance = documents.read(files)
        if not (provenance and (stored := stored_submission.read(files))):
            raise ConfigurationError(
                f"The store does not have what {files.job_id} was started with, as an earlier "
                "release ran it or it was pruned; clear its task, or run its script again."
            )
        if stored.launch.has_container != client.backend.capabilities.runs_images:
            where = "on a cluster" if stored.launch.has_container else "on the local machine"
            raise ConfigurationError(f"{files.job_id} ran {where}; name a connection like its own.")
        ending = documents.read_ending(files)
        hardware = (ending.accelerator, ending.memory) if ending else (None, None)
        return cls(client, files, provenance, stored.on(*hardware))

    def variables(self, given: Mapping[str, str], readers: SecretReaders) -> JobVariables:
        """Return the values that the store lacks: those given, and those of other SecretRefs."""
        references = {n: ref for n, ref in self.stored.secret_refs.items() if n not in given}
        return env_vars.gather({**given, **references}, (), {}, readers)

    def problems(self, variables: JobVariables) -> Iterator[str]:
        """Yield a sentence for each thing that keeps the job from running as it did."""
        files, stored, launch = self.original, self.stored, self.stored.launch
        for name, what in stored.withheld.items():
            if name not in variables.values:
                yield f"The store does not have {name} ({what}); give it with --env {name}."
        for name, size in stored.lengths.items():
            if name in variables.values and len(os.fsencode(variables.values[name])) != size:
                yield f"{name} is a part of the pickled call; give a value of {size} bytes again."
        code = [files.call_key(launch.call_digest), source_key(launch.source_digest)]
        if plan := launch.shards:
            yield self._problem_with_shards(plan)
        if not all(map(files.store.exists, code)):
            yield "Its code is gone from the store."
        if any("," in mount.folder for mount in stored.mounts):  # It would start an option.
            yield "The store names a folder to mount that no task can have named."
        pinned, may_open = input_pins.read_pins(files), self.client.backend.capabilities.may_open
        for source in launch.inputs:
            pin = pinned.of(source.source) if pinned else None
            if pin and may_open(source.uri) and may_open(pin.uri):
                yield pinned_inputs.problem_with(files, pin, source, self.client.stores)

    def _problem_with_shards(self, plan: ShardPlan) -> str:
        """A changed file would only fail its shard, and ``max_failed`` may let that pass."""
        if not self.original.store.exists(shards.listing_key(self.original, plan.listing)):
            return "Its list of shards is gone from the store."
        if plan.uri and self.client.backend.capabilities.may_open(plan.uri):
            source = self.client.stores.open(plan.uri)
            listed = (
                ObjectInfo(each.name, each.size, 0, each.version, None, each.generation)
                for each in shard_list.read(self.original, plan.listing)
            )
            with suppress(AccessDenied):  # Perhaps only the job may read them.
                if name := pinned_inputs.first_lost(source, listed, source.scan("")):
                    return f"{plan.source}/{name} has changed or is gone."
        return ""

    def find_seed(self, log: LogFn) -> resume.Seed | None:
        """Return the files that the job resumed from. Raise if they are gone or have changed."""
        if (point := self.provenance.resumed_from) is None:
            return None
        value, capabilities = point.job_id or point.uri, self.client.backend.capabilities
        if point.job_id or capabilities.may_open(value):
            with suppress(ConfigurationError):
                seed = resume.find(value, self.original, self.client.stores, capabilities, log)
                if seed.point.digest == point.digest:
                    return seed
        raise ConfigurationError(f"It resumed from {point}, which has changed or is gone.")

    def differences(self) -> Iterator[str]:
        """Yield a sentence for each way in which the rerun may differ, though it can run."""
        if self.provenance.earlier_code:
            yield "It went on from a commit of other code, and the rerun has only the last code"
        if (packages := pins.PackagePins.latest(self.original)) is None:
            yield "It never got its packages, so they are resolved afresh"
        elif (
            self.stored.launch.packages is Packages.PRESENT and not self.stored.launch.has_container
        ):
            now = distributions.find(sys.path)
            if changed := pins.differences(packages.distributions, now).values():
                yield f"It uses this machine's packages, which differ: {format_names(changed)}"

    async def start(
        self, conn: ConnectionConfig, variables: JobVariables, seed: resume.Seed | None, log: LogFn
    ) -> Job:
        """Submit the new job."""
        owner = {"script": "rerun", "function": self.original.job_id}
        identity = Identity(slot=uuid.uuid4().hex, owner=owner)
        job = self.client.job(identity.job_id())
        location = self.client.site.recorded(await self.client.backend.fingerprint())
        submission = self._submission(job.files, conn, identity, variables, location)
        await in_thread(self._hand_over, job.files)
        if seed:
            await in_thread(seed.copy_to, job.files, log)
        save = [
            lambda each: documents.write(job.files, self.provenance.for_rerun(each.record)),
            lambda _: stored_submission.write(job.files, self.stored),
        ]
        await submitting.submit(job, submission, log, save)
        return job

    def _submission(
        self,
        files: JobFiles,
        conn: ConnectionConfig,
        identity: Identity,
        variables: JobVariables,
        location: RecordedSite,
    ) -> Submission:
        stored, stores = self.stored.filled(variables.values), self.client.stores
        options = JobOptions(**stored.options)
        self.client.backend.check_options(options, conn)
        if not is_bucket_uri(output_uri := files.default_output_uri):
            files.store.make_folder(files.outputs_prefix)
        launch = replace(stored.launch, store=files.store.uri, output_uri=output_uri)
        runner_env = prepare.runner_variables(conn, stores, launch.uris)
        env = launch.function_env | {
            n: variables.values[n] for n in stored.references if n in variables.values
        }
        if stored.dotenv:
            env[DOTENV_VARIABLE] = json.dumps(stored.dotenv)
        launch = replace(
            launch,
            job_id=files.job_id,
            runner_env=runner_env,
            function_env=env,
            masked_names=sorted({*launch.masked_names, *env_vars.sensitive(runner_env)}),
            pins_from=pins.SEED,
            predecessors=[],
            deadline=None,
            debug=False,
            lists_imports=False,
            shards=launch.shards and replace(launch.shards, cache_key="", dag_files={}),
            token=secrets.token_hex(16),
        )
        record = new_record(
            options,
            conn,
            identity,
            job_id=files.job_id,
            attempt=1,
            output_uri=output_uri,
            location=location,
            inputs=[each.source for each in self.provenance.inputs],
            has_console=all(each.has_console() for each in stores.clients_for([output_uri])),
            resumed_from=self.provenance.resumed_from,
            shards=launch.shards.count if launch.shards else 0,
        )
        return Submission(
            record=record,
            launch=launch,
            image=stored.images[0],
            options=options,
            conn=conn,
            variables=variables,
            mounts=stored.mounts,
        )

    def _hand_over(self, files: JobFiles) -> None:
        """Give the new job the original's code, call, packages, image and inputs."""
        original, call = self.original, self.stored.launch.call_digest
        for shared in original.used():
            files.mark_used(shared)
        files.store.copy(files.call_key(call), files.store, original.call_key(call), replace=True)
        if plan := self.stored.launch.shards:
            key, stored = (shards.listing_key(each, plan.listing) for each in (files, original))
            files.store.copy(key, files.store, stored, replace=True)
        pins.seed(original, files)
        if pinned := input_pins.read_pins(original):
            pinned_inputs.take_over(original, files, pinned.inputs)
