"""From a call and its options to files in the store and what a backend starts."""

from __future__ import annotations

import dataclasses
import hashlib
import os
import time
from collections.abc import Set
from dataclasses import dataclass
from pathlib import Path

from airflow_provider_kinetic.core.backends.base import Submission
from airflow_provider_kinetic.core.backends.local.emulation import uses_gpu
from airflow_provider_kinetic.core.config import env_vars
from airflow_provider_kinetic.core.config.connection import ConnectionConfig
from airflow_provider_kinetic.core.config.identity import Identity
from airflow_provider_kinetic.core.config.options import JobOptions
from airflow_provider_kinetic.core.images.choice import (
    PYTHON,
    base_image,
    image_mode,
    image_repository,
)
from airflow_provider_kinetic.core.images.recipe import Recipe
from airflow_provider_kinetic.core.packaging.archive import zip_files
from airflow_provider_kinetic.core.packaging.call import Call, pack
from airflow_provider_kinetic.core.packaging.sources import Sources
from airflow_provider_kinetic.core.submit import earlier_jobs, input_upload, inputs, requirements
from airflow_provider_kinetic.exceptions import ConfigurationError
from airflow_provider_kinetic.runtime.contract import hub
from airflow_provider_kinetic.runtime.contract.protocol import JobRecord, Launch, Packages
from airflow_provider_kinetic.runtime.contract.retry import LogFn
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles, source_key
from airflow_provider_kinetic.runtime.stores import (
    Stores,
    is_bucket_uri,
)
from airflow_provider_kinetic.runtime.stores.gcs.store import GcsStore

# As many as Airflow's lineage collector takes by default.
_LINEAGE_INPUTS = 100


@dataclass(frozen=True, kw_only=True)
class Request:
    call: Call
    options: JobOptions
    profile: ConnectionConfig
    identity: Identity
    secrets: env_vars.SecretReaders
    deadline: float | None = None

    @property
    def is_local(self) -> bool:
        return self.profile.site.is_local

    @property
    def image_mode(self) -> str:
        return "prebuilt" if self.is_local else image_mode(self.options, self.profile)

    @property
    def own_image(self) -> str | None:
        """Return the image that the user gave, which gets only explicit requirements."""
        return None if self.image_mode in ("prebuilt", "bundled") else self.image_mode


def prepare(
    request: Request,
    files: JobFiles,
    attempt: int,
    stores: Stores,
    log: LogFn,
) -> Submission:
    """Check all that can be checked here, then put the code and the inputs in the store."""
    call, options, profile = request.call, request.options, request.profile
    _refuse_unavailable(request)
    repository = image_repository(profile) if request.image_mode == "bundled" else None
    env = env_vars.gather(
        options.env_vars or {}, options.capture_env_vars or (), os.environ, request.secrets
    )
    home = call.script_dir if call.script_dir and options.requirements is None else call.base_dir
    needs = requirements.find(options.requirements, home, discover=not request.own_image)
    if not request.is_local:  # An image of the user's own may hold wheels.
        is_plain = not (request.own_image or profile.base_image)
        worker_only = "file://" if is_plain else call.bundle_root.absolute().as_uri()
        requirements.refuse_worker_paths(needs, worker_only)
    sources = Sources(call.bundle_root, call.airflowignore_syntax)
    packed = pack(call, sources, job_has_airflow="apache-airflow" in needs.names)
    output_uri = _output_uri(request, files)
    source = zip_files(sources.files(packed.imports, needs.names))
    bucket = files.store if isinstance(files.store, GcsStore) and not request.is_local else None
    volumes = options.volumes or {}
    staged = inputs.stage(
        packed.inputs, volumes, call.base_dir, stores, bucket, log, files.mark_used
    )

    source_digest, call_digest = (hashlib.sha256(b).hexdigest() for b in (source, packed.payload))
    files.mark_used(source_key(source_digest))  # First, so that it is not pruned from now on.
    # A retry writes it anyway, which mends a damaged copy.
    if attempt > 1 or not input_upload.will_last(files.store, source_key(source_digest)):
        files.store.write(source_key(source_digest), source)
    files.store.write(files.call_key(call_digest), packed.payload)

    keras_backend = (profile.env | env.values).get("KERAS_BACKEND", "jax")
    if os.environ.get("KERAS_BACKEND", keras_backend) != keras_backend:
        log(f"The job's KERAS_BACKEND is {keras_backend}, not the worker's; env_vars sets it")
    imports = sources.reachable(packed.imports)
    if any(hub.is_data_set(each.uri) for each in staged.inputs):
        imports.add(requirements.DATA_SETS)
    lines = _to_install(request, needs, imports, keras_backend)
    hardware = options.hardware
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
        place=profile.site.place,
        chips=0 if request.is_local else hardware.hosts * hardware.chips_per_host,
        inputs=staged.origins[:_LINEAGE_INPUTS],
    )
    installing = Packages.CACHED if request.is_local else Packages.INSTALLED
    launch = Launch(
        job_id=files.job_id,
        store=files.store.uri,
        hosts=hardware.hosts,
        python=PYTHON,
        output_uri=output_uri,
        call_digest=call_digest,
        source_digest=source_digest,
        import_roots=sources.import_roots,
        inputs=staged.inputs,
        packages=installing if lines else Packages.PRESENT,
        requirements=lines,
        constraints=needs.lines.constraints,
        requirements_origin=needs.origin,
        runner_env=profile.env,
        function_env=env.values,
        masked_names=sorted({*env.masked, *env_vars.sensitive(profile.env)}),
        keep_value=call.keep_value,
        pickles_value=call.script_dir is not None,
        predecessors=earlier_jobs.register(files, record),
        deadline=request.deadline,
    )
    launch = _with_device(launch, request)
    image, recipe = request.own_image or base_image(options, profile, lines), None
    if repository:
        recipe = Recipe.of(repository, image, launch, env)
        image = recipe.image
        launch = dataclasses.replace(
            launch, packages=Packages.BUNDLED, requirements=[], constraints=[]
        )
    return Submission(
        record=record,
        launch=launch,
        image=image,
        options=options,
        profile=profile,
        variables=env,
        mounts=staged.mounts,
        recipe=recipe,
    )


def _refuse_unavailable(request: Request) -> None:
    options = request.options
    if request.profile.is_embedded and options.hardware.kind != "cpu":
        raise ConfigurationError(
            f"{options.hardware.name} needs a connection and there is no 'kinetic_default'; create "
            "one for your cluster or, to rehearse on this machine, run: airflow connections add "
            """kinetic_default --conn-type kinetic --conn-extra '{"target": "local"}'"""
        )


def _with_device(launch: Launch, request: Request) -> Launch:
    hardware = request.options.hardware
    if hardware.kind == "cpu" or (request.is_local and not uses_gpu(hardware)):
        return launch
    # A rehearsal takes the GPUs that the machine has, and the worker's own JAX as it is.
    has_workers_packages = request.is_local and launch.packages is Packages.PRESENT
    return dataclasses.replace(
        launch,
        device=hardware.kind,
        chips=1 if request.is_local else hardware.chips_per_host,
        jax_platforms=None if has_workers_packages else JAX_PLATFORMS[hardware.kind],
    )


def _to_install(
    request: Request, needs: requirements.JobRequirements, imports: Set[str], keras_backend: str
) -> list[str]:
    lines, kind = needs.lines.requirements, request.options.hardware.kind
    if request.is_local and not uses_gpu(request.options.hardware):
        kind = "cpu"
    # With nothing listed, a local job has the worker's packages, and [] asks for none at all.
    uses_defaults = lines or not (request.is_local or request.options.requirements is not None)
    if uses_defaults and not request.own_image:
        model = request.options.hardware.label
        lines = [*lines, *requirements.frameworks(needs, imports, kind, keras_backend, model)]
    return [*needs.lines.options, *lines] if lines else []


def _output_uri(request: Request, files: JobFiles) -> str:
    uri = str(request.options.output_dir or files.default_output_uri).removeprefix("file://")
    if is_bucket_uri(uri):
        return uri.rstrip("/")
    if "://" in uri or not request.is_local:
        either = " or a directory" if request.is_local else ""
        raise ConfigurationError(
            f"The job cannot write to {uri!r}; give output_dir a gs:// URI{either}."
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


# The CPU stays listed, as JAX programs also put arrays there.
JAX_PLATFORMS = {"gpu": "cuda,cpu", "tpu": "tpu,cpu"}
