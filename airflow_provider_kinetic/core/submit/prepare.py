"""Preparing a submission: storing a payload's code and inputs, and describing its launch."""

from __future__ import annotations

import hashlib
import json
import os
import secrets
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from airflow_provider_kinetic.core import sizing
from airflow_provider_kinetic.core.backends.base import Backend, Mount, Submission
from airflow_provider_kinetic.core.backends.registry import backend_class
from airflow_provider_kinetic.core.config import env_vars
from airflow_provider_kinetic.core.config.connection import ConnectionConfig
from airflow_provider_kinetic.core.config.data import location_text
from airflow_provider_kinetic.core.config.env_vars import sensitive, short_secrets
from airflow_provider_kinetic.core.config.options import JobOptions
from airflow_provider_kinetic.core.images import choice
from airflow_provider_kinetic.core.images.recipe import Recipe
from airflow_provider_kinetic.core.payload.build import Payload
from airflow_provider_kinetic.core.payload.call.packing import CommandCall
from airflow_provider_kinetic.core.payload.environment import import_advice, projects
from airflow_provider_kinetic.core.payload.inputs import input_upload, staging
from airflow_provider_kinetic.core.payload.request import Request
from airflow_provider_kinetic.core.submit import earlier_jobs, earlier_outputs, pins
from airflow_provider_kinetic.exceptions import ConfigurationError
from airflow_provider_kinetic.runtime.contract.protocol import (
    OWN_PACKAGES_VARIABLE,
    Choice,
    JobRecord,
    Launch,
    Packages,
)
from airflow_provider_kinetic.runtime.contract.retry import LogFn
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles, source_key
from airflow_provider_kinetic.runtime.install.image_build import ImageContents
from airflow_provider_kinetic.runtime.stores import (
    BUCKET_PREFIXES,
    Stores,
    is_bucket_uri,
    schemes_of,
)

# As many as Airflow's lineage collector takes by default.
_LINEAGE_INPUTS = 100


def prepare(
    payload: Payload, files: JobFiles, attempt: int, stores: Stores, log: LogFn, **facts: Any
) -> Submission:
    """Put a payload's code and inputs in the store, and return the attempt's submission.

    :param facts: The fields of the record that only the caller knows.
    """
    request, sources, packed = payload.request, payload.sources, payload.packed
    call, listed, env = request.call, payload.environment.listed, payload.variables
    output_uri, owner = _output_uri(request, files), request.identity.owner
    source, stored, shards = payload.source, payload.stored_call, payload.shards
    staged = staging.stage(
        packed.inputs,
        request.options.volumes or {},
        call.base_dir,
        stores,
        None if request.capabilities.shares_worker_files else files.store,
        log,
        files.mark_used,
        payload.scans,
        owner.get("dag_id") or owner.get("script", ""),
        (sources.root, sources.bundle),
    )
    source_digest, call_digest = _store_code(files, attempt, source, stored.payload)
    origins = [*([shards.uri] if shards and shards.uri else []), *staged.origins]
    record = request.new_record(
        job_id=files.job_id,
        attempt=attempt,
        output_uri=output_uri,
        inputs=origins[:_LINEAGE_INPUTS],
        shards=shards.count if shards else 0,
        shards_key=shards.cache_key if shards else "",
        has_console=all(client.has_console() for client in stores.clients_for([output_uri])),
        **_fallback_fields(request, files, attempt, log),
        **facts,
    )
    uris = [files.store.uri, output_uri, *origins]
    runner_env = runner_variables(request.conn, stores, uris)
    advice = import_advice.advice(request.requirements_folder, listed, sources, packed.imports)
    # A bundled image has the requirements, so the runner gets none.
    is_bundled = request.image_mode == "bundled"
    variants = [replace(each, frameworks=[]) if is_bundled else each for each in payload.variants]
    installs = not is_bundled and any(map(payload.requirements, variants))
    launch = Launch(
        **vars(variants[record.choice]),
        variants=variants if record.choices else [],
        job_id=files.job_id,
        store=files.store.uri,
        python=payload.environment.python,
        output_uri=output_uri,
        call_digest=call_digest,
        source_digest=source_digest,
        import_roots=[
            *sources.import_roots,
            *([projects.METADATA_FOLDER] if listed.projects else []),
        ],
        working_dir=sources.working_dir,
        ignores=payload.selection.ignores,
        inputs=staged.inputs,
        shards=shards,
        earlier_outputs=earlier_outputs.find(staged.inputs, record, files, stores, payload.makers),
        packages=_packages(payload),
        listed=[*listed.lines.options, *payload.environment.lines] if installs else [],
        constraints=[] if is_bundled else listed.lines.constraints,
        uv_settings={} if is_bundled else listed.uv_settings,
        requirements_origin=listed.origin,
        pins_from=pins.first_attempt_kept(files, attempt),
        request_digest=pins.request_digest(payload),
        runner_env=runner_env,
        function_env=env.values
        | stored.variables
        | ({OWN_PACKAGES_VARIABLE: json.dumps(advice)} if advice else {}),
        masked_names=sorted({*env.masked, *stored.masked, *env_vars.sensitive(runner_env)}),
        keep_value=call.keep_value,
        pickles_value=call.script_dir is not None,
        lists_imports=request.options.uses_cache or shards is not None,
        predecessors=earlier_jobs.register(files, record),
        deadline=request.deadline,
        stall_timeout=request.options.stall_seconds,
        debug=request.options.debug,
        is_command=isinstance(call, CommandCall),
        is_resumable=isinstance(call, CommandCall) and call.is_resumable,
        is_resumed=request.resumed_from is not None,
        has_container=request.capabilities.runs_images,
        token=secrets.token_hex(16),
    )
    return _submission(payload, record, launch, staged.mounts)


def _fallback_fields(request: Request, files: JobFiles, attempt: int, log: LogFn) -> dict[str, Any]:
    """Return the record's accelerators and memory sizes, and those that the attempt starts with."""
    if not request.capabilities.has_nodes:
        return {}
    options = request.options
    each_option = options.per_accelerator
    choices = list(map(_describe, each_option)) if len(each_option) > 1 else []
    sizes = options.memory_sizes if len(options.memory_sizes) > 1 else []
    names = [each.name for each in choices]
    step, outgrown = sizing.recall(files, attempt, request.identity.owner, sizes, names, log)
    return {
        "choices": choices,
        "choice": min(set(range(len(choices))) - set(outgrown), default=0),
        "outgrown": outgrown,
        "fallback_after": options.fallback_seconds,
        "memory_sizes": sizes,
        "memory_step": step,
    }


def _describe(options: JobOptions) -> Choice:
    hardware = options.hardware
    return Choice(
        name=options.accelerator_name,
        accelerator=hardware.name,
        hosts=hardware.hosts,
        chips=hardware.chips,
        chip_memory=hardware.chip_memory,
        is_spot=hardware.spot,
    )


def _packages(payload: Payload) -> Packages:
    request, has_lines = payload.request, any(map(payload.requirements, payload.variants))
    if request.image_mode == "bundled":
        return Packages.BUNDLED
    if request.capabilities.runs_images:
        return Packages.INSTALLED if has_lines else Packages.PRESENT
    # The worker's packages are of no use to another Python.
    is_other_python = payload.environment.python != choice.PYTHON
    return Packages.CACHED if has_lines or is_other_python else Packages.PRESENT


def _submission(
    payload: Payload, record: JobRecord, launch: Launch, mounts: Sequence[Mount]
) -> Submission:
    """Return the submission for the record's own choice, which carries those of the others."""
    request, each = payload.request, []
    memory = record.memory or next(iter(request.options.memory_sizes), None)
    for index, variant in enumerate(payload.variants):
        options = replace(request.options.per_accelerator[index], memory=memory)
        image, recipe = _image(payload, options, payload.requirements(variant), launch)
        submission = Submission(
            record=record.on_choice(index) if record.choices else record,
            launch=launch.of_choice(index),
            image=image,
            recipe=recipe,
            options=options,
            conn=request.conn,
            variables=payload.variables,
            mounts=mounts,
        )
        each.append(submission)
    return replace(each[record.choice], alternatives=each) if record.choices else each[0]


def _image(
    payload: Payload, options: JobOptions, lines: list[str], launch: Launch
) -> tuple[str, Recipe | None]:
    """Return the image that the job runs in and, for a bundled one, how it is built."""
    request, listed = payload.request, payload.environment.listed
    sources = listed.uv_settings.get("sources", {}).values()
    from_git = [f"git+{source['git']}" for each in sources for source in each if "git" in source]
    base = request.own_image or choice.base_image(
        options, request.conn, [*lines, *from_git], launch.python
    )
    if request.image_mode != "bundled":
        return base, None
    wanted = ImageContents(
        python=launch.python,
        requirements=lines,
        constraints=listed.lines.constraints,
        requirements_origin=listed.origin,
        env=launch.runner_env | launch.function_env,
        uv_settings=listed.uv_settings,
        stores=schemes_of(launch.uris),
    )
    repository = choice.image_repository(request.conn)
    recipe = Recipe.of(repository, base, wanted, payload.variables, launch.masked_names)
    return recipe.image, recipe


def runner_variables(conn: ConnectionConfig, stores: Stores, uris: list[str]) -> dict[str, str]:
    """Return the connection's variables, with those that the job needs to reach its buckets."""
    env, runs_on_worker = conn.env, backend_class(conn.site).capabilities.shares_worker_files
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


def start_messages(submission: Submission, backend: Backend) -> list[str]:
    """Return the lines that say where the job starts, and any warnings about its variables."""
    record = submission.record
    attempt = f", attempt {record.attempt}," if record.attempt > 1 else ""
    where, notes = backend.describe(submission)
    messages = [f"Starting {record.job_id}{attempt} on {where}; outputs: {record.output_uri}"]
    messages += notes
    for pattern in submission.variables.unmatched:
        messages.append(f"capture_env_vars: nothing on this worker matches {pattern}")
    launch = submission.launch
    messages += [
        f"Warning: {name} is masked as a secret, and is so short that it may hide ordinary words "
        "of the log. Give it a longer value or, if it is not a secret, another name."
        for name in short_secrets(launch.runner_env | launch.function_env, launch.masked_names)
    ]
    if problem := submission.conn.prices.problem:
        messages.append(f"Warning: {problem}")
    if submission.conn.is_env_text and (names := sensitive(submission.conn.env)):
        messages.append(
            f"Warning: the connection's env is stored as text, so Airflow's API shows "
            f"{', '.join(names)} in clear. Save it as a JSON object, with no quotes around it."
        )
    return messages
