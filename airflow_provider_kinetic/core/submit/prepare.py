"""Preparing a submission: storing a package's code and inputs, and describing its launch."""

from __future__ import annotations

import hashlib
import json
import os
import secrets
from dataclasses import replace
from pathlib import Path

from airflow_provider_kinetic.core import sizing
from airflow_provider_kinetic.core.backends.base import Submission
from airflow_provider_kinetic.core.config import env_vars
from airflow_provider_kinetic.core.config.data import location_text
from airflow_provider_kinetic.core.packaging import call_secrets
from airflow_provider_kinetic.core.packaging.archive import zip_files
from airflow_provider_kinetic.core.packaging.call import CommandCall
from airflow_provider_kinetic.core.submit import (
    choices,
    earlier_jobs,
    input_upload,
    inputs,
)
from airflow_provider_kinetic.core.submit.environment import own_code, own_metadata
from airflow_provider_kinetic.core.submit.package import Package
from airflow_provider_kinetic.core.submit.request import Request
from airflow_provider_kinetic.exceptions import ConfigurationError
from airflow_provider_kinetic.runtime.contract.protocol import (
    OWN_PACKAGES_VARIABLE,
    Launch,
    Packages,
)
from airflow_provider_kinetic.runtime.contract.retry import LogFn
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles, source_key
from airflow_provider_kinetic.runtime.stores import BUCKET_PREFIXES, Stores, is_bucket_uri

# As many as Airflow's lineage collector takes by default.
_LINEAGE_INPUTS = 100


def prepare(
    package: Package, files: JobFiles, attempt: int, stores: Stores, log: LogFn
) -> Submission:
    """Put a package's code and inputs in the store, and return the attempt's submission."""
    request, code, env = package.request, package.code, package.variables
    call, listed, sources, packed = request.call, code.listed, code.sources, code.packed
    output_uri, owner = _output_uri(request, files), request.identity.owner
    with own_metadata.files(listed.projects) as metadata:
        source = zip_files(package.files | metadata)
    staged = inputs.stage(
        packed.inputs,
        request.options.volumes or {},
        call.base_dir,
        stores,
        None if request.capabilities.shares_worker_files else files.store,
        log,
        files.mark_used,
        package.scans,
        owner.get("dag_id") or owner.get("script", ""),
    )
    known = [*request.secrets.masked_values(), *(env.values.get(name, "") for name in env.masked)]
    stored = call_secrets.take_out(
        packed.payload, packed.secrets, os.environ | request.conn.env, known
    )
    source_digest, call_digest = _store_code(files, attempt, source, stored.payload)
    record = replace(
        request.new_record(files.job_id, attempt, output_uri),
        inputs=staged.origins[:_LINEAGE_INPUTS],
        has_console=all(client.has_console() for client in stores.clients_for([output_uri])),
    )
    record = sizing.recall(files, choices.listed_in(record, request), log)
    runner_env = _runner_env(request, stores, [files.store.uri, output_uri, *staged.origins])
    advice = own_code.advice(request.requirements_folder, listed, sources, packed.imports)
    # The hardware and the packages are filled in for each choice.
    launch = Launch(
        job_id=files.job_id,
        store=files.store.uri,
        hosts=1,
        python=code.python,
        output_uri=output_uri,
        call_digest=call_digest,
        source_digest=source_digest,
        import_roots=[*sources.import_roots, *([own_metadata.FOLDER] if metadata else [])],
        working_dir=sources.working_dir,
        ignores=sources.ignore_patterns(package.files),
        inputs=staged.inputs,
        packages=Packages.PRESENT,
        requirements=[],
        constraints=listed.lines.constraints,
        requirements_origin=listed.origin,
        runner_env=runner_env,
        function_env=env.values
        | stored.variables
        | ({OWN_PACKAGES_VARIABLE: json.dumps(advice)} if advice else {}),
        masked_names=sorted({*env.masked, *stored.masked, *env_vars.sensitive(runner_env)}),
        keep_value=call.keep_value,
        pickles_value=call.script_dir is not None,
        lists_imports=request.options.uses_cache,
        predecessors=earlier_jobs.register(files, record),
        deadline=request.deadline,
        stall_timeout=request.options.stall_seconds,
        debug=request.options.debug,
        is_command=isinstance(call, CommandCall),
        is_resumable=isinstance(call, CommandCall) and call.is_resumable,
        has_container=request.capabilities.runs_images,
        token=secrets.token_hex(16),
    )
    return choices.submission_of(package, record, launch, staged.mounts)


def _runner_env(request: Request, stores: Stores, uris: list[str]) -> dict[str, str]:
    """Return the connection's variables, with those that the job needs to reach its buckets."""
    env, runs_on_worker = request.conn.env, request.capabilities.shares_worker_files
    for client in stores.clients_for(uris):
        env = client.job_variables(env, runs_on_worker=runs_on_worker) | env
    return env


def _store_code(files: JobFiles, attempt: int, source: bytes, call: bytes) -> tuple[str, str]:
    """Write the source zip and the pickled call, and return the digest of each."""
    source_digest = hashlib.sha256(source).hexdigest()
    call_digest = hashlib.sha256(call).hexdigest()
    files.mark_used(source_key(source_digest))  # First, so that it is not pruned from now on.
    # A retry always writes it, which repairs a damaged copy.
    if attempt > 1 or not input_upload.is_fresh(files.store, source_key(source_digest)):
        files.store.write(source_key(source_digest), source)
    files.store.write(files.call_key(call_digest), call)
    return source_digest, call_digest


def _output_uri(request: Request, files: JobFiles) -> str:
    """Return the job's output location, having created it if it is a directory."""
    uri = location_text(request.options.output_dir) or files.default_output_uri
    uri = uri.removeprefix("file://")
    if is_bucket_uri(uri):
        return uri.rstrip("/")
    may_be_directory = request.capabilities.shares_worker_files
    if "://" in uri or not may_be_directory:
        either = " or a directory" if may_be_directory else ""
        raise ConfigurationError(
            f"The job cannot write to {uri!r}; give output_dir a {BUCKET_PREFIXES} URI{either}."
        )
    expanded = os.path.expanduser(uri)  # noqa: PTH111 - unlike Path's, it never raises
    directory = Path(os.path.normpath(request.call.base_dir / expanded))
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigurationError(
            f"The output directory {directory} cannot be made ({error.strerror}); choose another "
            "output_dir, or another store in the connection."
        ) from None
    return str(directory)
