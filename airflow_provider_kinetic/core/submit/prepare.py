"""Preparing a submission: packing the call, storing its code and inputs, and choosing an image."""

from __future__ import annotations

import hashlib
import os
import time
from collections.abc import Set
from dataclasses import dataclass, replace
from pathlib import Path

from airflow_provider_kinetic.core.backends.base import Capabilities, Submission
from airflow_provider_kinetic.core.backends.registry import backend_class
from airflow_provider_kinetic.core.config import env_vars
from airflow_provider_kinetic.core.config.accelerators import Accelerator
from airflow_provider_kinetic.core.config.connection import ConnectionConfig
from airflow_provider_kinetic.core.config.identity import Identity
from airflow_provider_kinetic.core.config.options import JobOptions
from airflow_provider_kinetic.core.images import choice
from airflow_provider_kinetic.core.images.recipe import Recipe
from airflow_provider_kinetic.core.packaging.archive import zip_files
from airflow_provider_kinetic.core.packaging.call import Call, pack
from airflow_provider_kinetic.core.packaging.sources import Sources
from airflow_provider_kinetic.core.submit import (
    command,
    earlier_jobs,
    input_upload,
    inputs,
    requirements,
)
from airflow_provider_kinetic.exceptions import ConfigurationError
from airflow_provider_kinetic.runtime.contract import hub
from airflow_provider_kinetic.runtime.contract.protocol import JobRecord, Launch, Packages
from airflow_provider_kinetic.runtime.contract.retry import LogFn
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles, source_key
from airflow_provider_kinetic.runtime.stores import BUCKET_PREFIXES, Stores, is_bucket_uri

# As many as Airflow's lineage collector takes by default.
_LINEAGE_INPUTS = 100
# The CPU stays listed, as JAX programs also put arrays there.
_JAX_PLATFORMS = {"gpu": "cuda,cpu", "tpu": "tpu,cpu"}


@dataclass(frozen=True, kw_only=True)
class Request:
    """A call to run as a job, with its options, its connection and the task that owns it."""

    call: Call
    options: JobOptions
    conn: ConnectionConfig
    identity: Identity
    secrets: env_vars.SecretReaders
    deadline: float | None = None

    @property
    def capabilities(self) -> Capabilities:
        return backend_class(self.conn.site).capabilities

    @property
    def actual_hardware(self) -> Accelerator:
        """Return what the job gets, which is not what it asked for if the backend emulates that."""
        return backend_class(self.conn.site).hardware_for(self.options.hardware)

    @property
    def image_mode(self) -> str:
        if not self.capabilities.runs_images:
            return "prebuilt"
        return choice.image_mode(self.options, self.conn)

    @property
    def own_image(self) -> str | None:
        """Return the image that the user gave, which gets only explicit requirements."""
        return None if self.image_mode in ("prebuilt", "bundled") else self.image_mode


def prepare(
    request: Request, files: JobFiles, attempt: int, stores: Stores, log: LogFn
) -> Submission:
    """Check all that can be checked on the worker, then put the code and inputs in the store."""
    call, options, conn = request.call, request.options, request.conn
    _check_has_connection(request)
    repository = choice.image_repository(conn) if request.image_mode == "bundled" else None
    env = env_vars.gather(
        options.env_vars or {}, options.capture_env_vars or (), os.environ, request.secrets
    )
    listed = _find_requirements(request)
    sources = Sources(
        call.bundle_root,
        call.airflowignore_syntax,
        working_dir=call.base_dir,
        command=call.command,
        dag_zip=call.dag_zip,
    )
    packed = pack(call, sources, job_has_airflow="apache-airflow" in listed.names)
    output_uri = _output_uri(request, files)
    shipped = sources.files(packed.imports, listed.names)
    command.check(call, sources.working_dir, shipped)
    source = zip_files(shipped)
    upload_to = None if request.capabilities.shares_worker_files else files.store
    for line in sources.notes:
        log(line)
    staged = inputs.stage(
        packed.inputs, options.volumes or {}, call.base_dir, stores, upload_to, log, files.mark_used
    )
    source_digest, call_digest = _store_code(files, attempt, source, packed.payload)

    keras_backend = (conn.env | env.values).get("KERAS_BACKEND", "jax")
    if os.environ.get("KERAS_BACKEND", keras_backend) != keras_backend:
        log(f"The job's KERAS_BACKEND is {keras_backend}, not the worker's; env_vars sets it")
    imports = sources.reachable(packed.imports)
    if any(hub.is_data_set(each.uri) for each in staged.inputs):
        imports.add(requirements.HF_INPUT_MARKER)
    lines = _lines_to_install(request, listed, imports, keras_backend)

    hardware, actual = options.hardware, request.actual_hardware
    record = JobRecord(
        job_id=files.job_id,
        attempt=attempt,
        slot=request.identity.slot,
        accelerator=hardware.name,
        hosts=hardware.hosts,
        output_uri=output_uri,
        submitted_at=time.time(),
        capacity_timeout=options.capacity_seconds,
        max_preemptions=options.max_preemptions,
        try_number=request.identity.try_number,
        owner=request.identity.owner,
        place=conn.site.place,
        chips=hardware.hosts * hardware.chips_per_host if request.capabilities.has_nodes else 0,
        inputs=staged.origins[:_LINEAGE_INPUTS],
    )
    installing = Packages.INSTALLED if request.capabilities.runs_images else Packages.CACHED
    # The worker's own JAX may have no build for the accelerator.
    has_own_jax = bool(lines) or request.capabilities.runs_images
    launch = Launch(
        job_id=files.job_id,
        store=files.store.uri,
        hosts=hardware.hosts,
        python=choice.PYTHON,
        output_uri=output_uri,
        call_digest=call_digest,
        source_digest=source_digest,
        import_roots=sources.import_roots,
        working_dir=sources.working_dir,
        inputs=staged.inputs,
        packages=installing if lines else Packages.PRESENT,
        requirements=lines,
        constraints=listed.lines.constraints,
        requirements_origin=listed.origin,
        runner_env=conn.env,
        function_env=env.values,
        masked_names=sorted({*env.masked, *env_vars.sensitive(conn.env)}),
        keep_value=call.keep_value,
        pickles_value=call.script_dir is not None,
        device=None if actual.kind == "cpu" else actual.kind,
        chips=actual.chips_per_host,
        jax_platforms=_JAX_PLATFORMS.get(actual.kind) if has_own_jax else None,
        predecessors=earlier_jobs.register(files, record),
        deadline=request.deadline,
    )
    image = request.own_image or choice.base_image(options, conn, lines)
    recipe = None
    if repository:
        recipe = Recipe.of(repository, image, launch, env)
        image = recipe.image
        launch = replace(launch, packages=Packages.BUNDLED, requirements=[], constraints=[])
    return Submission(
        record=record,
        launch=launch,
        image=image,
        options=options,
        conn=conn,
        variables=env,
        mounts=staged.mounts,
        recipe=recipe,
    )


def _check_has_connection(request: Request) -> None:
    hardware = request.options.hardware
    if request.conn.is_embedded and hardware.kind != "cpu":
        raise ConfigurationError(
            f"{hardware.name} needs a connection and there is no 'kinetic_default'; create "
            "one for your cluster or, to rehearse on this machine, run: airflow connections add "
            """kinetic_default --conn-type kinetic --conn-extra '{"target": "local"}'"""
        )


def _find_requirements(request: Request) -> requirements.JobRequirements:
    call, given = request.call, request.options.requirements
    folder = call.script_dir if call.script_dir and given is None else call.base_dir
    listed = requirements.find(given, folder, discover=not request.own_image)
    if not request.capabilities.shares_worker_files:
        may_hold_wheels = request.own_image or request.conn.base_image
        worker_only = call.bundle_root.absolute().as_uri() if may_hold_wheels else "file://"
        requirements.refuse_worker_paths(listed, worker_only)
    return listed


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


def _lines_to_install(
    request: Request, listed: requirements.JobRequirements, imports: Set[str], keras_backend: str
) -> list[str]:
    lines, hardware = listed.lines.requirements, request.actual_hardware
    # With nothing listed, a job outside an image has the worker's packages. [] asks for none.
    starts_bare = request.capabilities.runs_images and request.options.requirements is None
    if (lines or starts_bare) and not request.own_image:
        extra = requirements.frameworks(
            listed, imports, hardware.kind, keras_backend, hardware.label
        )
        lines = [*lines, *extra]
    return [*listed.lines.options, *lines] if lines else []


def _output_uri(request: Request, files: JobFiles) -> str:
    """Return the job's output location, having created it if it is a directory."""
    uri = str(request.options.output_dir or files.default_output_uri).removeprefix("file://")
    if is_bucket_uri(uri):
        return uri.rstrip("/")
    may_be_directory = request.capabilities.shares_worker_files
    if "://" in uri or not may_be_directory:
        either = " or a directory" if may_be_directory else ""
        raise ConfigurationError(
            f"The job cannot write to {uri!r}; give output_dir a {BUCKET_PREFIXES} URI{either}."
        )
    directory = Path(os.path.normpath(request.call.base_dir / Path(uri).expanduser()))
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigurationError(
            f"The output directory {directory} cannot be made ({error.strerror}); choose another "
            "output_dir, or another store in the connection."
        ) from None
    return str(directory)
