"""Preparing a submission: packing the call, storing its code and inputs, and choosing an image."""

from __future__ import annotations

import hashlib
import json
import os
import secrets
import time
from dataclasses import replace
from pathlib import Path

from airflow_provider_kinetic.core.backends.base import Submission
from airflow_provider_kinetic.core.backends.registry import backend_class
from airflow_provider_kinetic.core.config import env_vars
from airflow_provider_kinetic.core.config.data import Data, location_text
from airflow_provider_kinetic.core.images import choice
from airflow_provider_kinetic.core.images.recipe import Recipe
from airflow_provider_kinetic.core.packaging.archive import zip_files
from airflow_provider_kinetic.core.submit import (
    command,
    earlier_jobs,
    input_upload,
    inputs,
    job_code,
)
from airflow_provider_kinetic.core.submit.environment import own_code, own_metadata
from airflow_provider_kinetic.core.submit.request import Request as Request
from airflow_provider_kinetic.exceptions import ConfigurationError
from airflow_provider_kinetic.runtime.contract.protocol import (
    OWN_PACKAGES_VARIABLE,
    JobRecord,
    Launch,
    Packages,
    ProjectSetup,
)
from airflow_provider_kinetic.runtime.contract.retry import LogFn
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles, source_key
from airflow_provider_kinetic.runtime.stores import BUCKET_PREFIXES, Stores, is_bucket_uri

# As many as Airflow's lineage collector takes by default.
_LINEAGE_INPUTS = 100
# The CPU stays listed, as JAX programs also put arrays there.
_JAX_PLATFORMS = {"gpu": "cuda,cpu", "tpu": "tpu,cpu"}
_PYTORCH_PACKAGES = {"torch", "accelerate", "lightning", "pytorch_lightning", "transformers"}
# Words of a command that starts its own processes.
_LAUNCHERS = {"torchrun", "torch.distributed.run", "accelerate", "deepspeed"}


def prepare(
    request: Request, files: JobFiles, attempt: int, stores: Stores, log: LogFn
) -> Submission:
    """Check all that can be checked on the worker, then put the code and inputs in the store."""
    call, options, conn = request.call, request.options, request.conn
    _check_has_connection(request)
    backend_class(conn.site).check_options(options, conn)
    repository = choice.image_repository(conn) if request.image_mode == "bundled" else None
    env = env_vars.gather(
        options.env_vars or {}, options.capture_env_vars or (), os.environ, request.secrets
    )
    keras_backend = (conn.env | env.values).get("KERAS_BACKEND", "jax")
    code = job_code.gather(request, keras_backend, log)
    listed, sources, packed, lines = code.listed, code.sources, code.packed, code.lines
    output_uri = _output_uri(request, files)
    shipped = sources.files(packed.imports, listed.names)
    command.check(call, sources.working_dir, shipped)
    with own_metadata.files(listed.projects) as metadata:
        source = zip_files(shipped | metadata)
    import_roots = sources.import_roots
    if metadata:
        import_roots = [*import_roots, own_metadata.FOLDER]
    upload_to = None if request.capabilities.shares_worker_files else files.store
    for line in sources.notes:
        log(line)
    _note_other_connections(request, packed.inputs, log)
    staged = inputs.stage(
        packed.inputs, options.volumes or {}, call.base_dir, stores, upload_to, log, files.mark_used
    )
    source_digest, call_digest = _store_code(files, attempt, source, packed.payload)

    if os.environ.get("KERAS_BACKEND", keras_backend) != keras_backend:
        log(f"The job's KERAS_BACKEND is {keras_backend}, not the worker's; env_vars sets it")

    hardware, actual = options.hardware, request.actual_hardware
    if _leaves_gpus_idle(request, sources.reachable(packed.imports)):
        log(
            f"Hint: PyTorch gets one process for {hardware.chips_per_host} GPUs. For one on each, "
            "as DDP, FSDP and Lightning need, give the task processes='auto'"
        )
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
        has_console=all(client.has_console() for client in stores.clients_for([output_uri])),
    )
    runner_env = _runner_env(request, stores, [files.store.uri, output_uri, *staged.origins])
    packages = _packages(request, code)
    # The worker's own JAX may have no build for the accelerator.
    has_own_jax = bool(lines) or request.capabilities.runs_images
    advice = own_code.advice(request.requirements_folder, listed, sources, packed.imports)
    launch = Launch(
        job_id=files.job_id,
        store=files.store.uri,
        hosts=hardware.hosts,
        processes=hardware.processes,
        python=code.python,
        output_uri=output_uri,
        call_digest=call_digest,
        source_digest=source_digest,
        import_roots=import_roots,
        working_dir=sources.working_dir,
        inputs=staged.inputs,
        packages=packages,
        requirements=lines,
        constraints=listed.lines.constraints,
        requirements_origin=listed.origin,
        project=code.project,
        runner_env=runner_env,
        function_env=env.values | ({OWN_PACKAGES_VARIABLE: json.dumps(advice)} if advice else {}),
        masked_names=sorted({*env.masked, *env_vars.sensitive(runner_env)}),
        keep_value=call.keep_value,
        pickles_value=call.script_dir is not None,
        device=None if actual.kind == "cpu" else actual.kind,
        chips=actual.chips_per_host,
        jax_platforms=_JAX_PLATFORMS.get(actual.kind) if has_own_jax else None,
        predecessors=earlier_jobs.register(files, record),
        deadline=request.deadline,
        token=secrets.token_hex(16),
    )
    sources_of_packages = listed.uv_settings.get("sources", {}).values()
    from_git = [f"git+{s['git']}" for each in sources_of_packages for s in each if "git" in s]
    image = request.own_image or choice.base_image(options, conn, [*lines, *from_git], code.python)
    recipe = None
    if repository:
        recipe = Recipe.of(repository, image, launch, env)
        image = recipe.image
        launch = replace(
            launch,
            packages=Packages.BUNDLED,
            requirements=[],
            constraints=[],
            project=ProjectSetup(),
        )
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


def _note_other_connections(request: Request, arguments: list[Data], log: LogFn) -> None:
    """Say so if an ``ObjectStoragePath`` names a connection that the job will not use."""
    options, site = request.options, request.conn.site
    sources = [data.source for data in (*arguments, *(options.volumes or {}).values())]
    for path in (*sources, options.output_dir):
        conn_id = getattr(path, "conn_id", None)
        if conn_id not in (None, site.aws_conn_id, site.gcp_conn_id):
            log(
                f"Warning: {location_text(path)} is reached with the Kinetic connection's server "
                f"and credentials, and not through {conn_id!r}"
            )


def _runner_env(request: Request, stores: Stores, uris: list[str]) -> dict[str, str]:
    """Return the connection's variables, with those that the job needs to reach its buckets."""
    env, runs_on_worker = request.conn.env, request.capabilities.shares_worker_files
    for client in stores.clients_for(uris):
        env = client.job_variables(env, runs_on_worker=runs_on_worker) | env
    return env


def _leaves_gpus_idle(request: Request, imports: set[str]) -> bool:
    """Return whether a job seems to run PyTorch in one process on a host with several GPUs."""
    hardware, command = request.options.hardware, request.call.command
    if hardware.kind != "gpu" or hardware.chips_per_host == 1 or hardware.processes > 1:
        return False
    return bool(imports & _PYTORCH_PACKAGES) and not _LAUNCHERS.intersection(command)


def _packages(request: Request, code: job_code.JobCode) -> Packages:
    if request.capabilities.runs_images:
        return Packages.INSTALLED if code.lines else Packages.PRESENT
    # The worker's packages are of no use to another Python.
    return Packages.CACHED if code.lines or code.python != choice.PYTHON else Packages.PRESENT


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
    directory = Path(os.path.normpath(request.call.base_dir / Path(uri).expanduser()))
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigurationError(
            f"The output directory {directory} cannot be made ({error.strerror}); choose another "
            "output_dir, or another store in the connection."
        ) from None
    return str(directory)
