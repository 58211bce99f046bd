"""Deciding what a job gets, in one pass: its environment, files, call and variants.

Each step depends only on those before it. Nothing is stored yet, so the cache can be asked next.
"""

from __future__ import annotations

import copy
import functools
import importlib.util
import os
from collections.abc import Set
from dataclasses import dataclass, field

from airflow_provider_kinetic.core.archive import zip_files
from airflow_provider_kinetic.core.backends.registry import backend_class
from airflow_provider_kinetic.core.config import env_vars
from airflow_provider_kinetic.core.config.accelerators import Accelerator
from airflow_provider_kinetic.core.config.command import check_resumable
from airflow_provider_kinetic.core.config.connection import ConnectionConfig
from airflow_provider_kinetic.core.config.data import Data, location_text
from airflow_provider_kinetic.core.config.env_vars import JobVariables
from airflow_provider_kinetic.core.config.options import JobOptions
from airflow_provider_kinetic.core.images import choice
from airflow_provider_kinetic.core.images.choice import PYTHON
from airflow_provider_kinetic.core.payload import command_files, settings_libraries
from airflow_provider_kinetic.core.payload.call import call_secrets, shard_checks
from airflow_provider_kinetic.core.payload.call.packing import CommandCall, PackedCall, pack
from airflow_provider_kinetic.core.payload.environment import (
    frameworks,
    job_environment,
    needed_imports,
    projects,
)
from airflow_provider_kinetic.core.payload.environment.job_environment import JobEnvironment
from airflow_provider_kinetic.core.payload.files.selection import Selection, Selector
from airflow_provider_kinetic.core.payload.inputs.input_scan import Scans
from airflow_provider_kinetic.core.payload.request import Request
from airflow_provider_kinetic.core.payload.sources import Sources
from airflow_provider_kinetic.exceptions import ConfigurationError
from airflow_provider_kinetic.runtime.contract import hub
from airflow_provider_kinetic.runtime.contract.protocol import ShardPlan, Variant
from airflow_provider_kinetic.runtime.contract.retry import LogFn
from airflow_provider_kinetic.runtime.user.command import DEFAULT_OUTPUTS

_PYTORCH_PACKAGES = {"torch", "accelerate", "lightning", "pytorch_lightning", "transformers"}
# Words of a command that starts its own processes.
_LAUNCHERS = {"torchrun", "torch.distributed.run", "accelerate", "deepspeed"}
# The CPU stays listed, as JAX programs also put arrays there.
_JAX_PLATFORMS = {"gpu": "cuda,cpu", "tpu": "tpu,cpu"}


@dataclass(frozen=True, kw_only=True)
class Payload:
    """All that the worker sends for a request, before any of it is in the store."""

    request: Request
    variables: JobVariables
    environment: JobEnvironment
    sources: Sources
    packed: PackedCall
    # One for each accelerator that the job may run on.
    variants: list[Variant]
    selection: Selection
    # The local inputs that have been hashed, so that none is read twice.
    scans: Scans = field(default_factory=dict)
    # With ``cache=``, the stamp of each path or URI that has been read for a key.
    stamps: dict[str, str] = field(default_factory=dict)
    # For a call with ``Shards``. ``Client.start`` fills it in.
    shards: ShardPlan | None = None
    # The jobs that made each input, so that none is looked up twice.
    makers: dict[tuple[str, bool], list[str]] = field(default_factory=dict)

    @functools.cached_property
    def source(self) -> bytes:
        """The zip of the files. They are read once, so the cache's key is that of what is sent."""
        with projects.metadata_files(self.environment.listed.projects) as metadata:
            return zip_files(self.selection.sent | metadata, self.selection.left_behind)

    @functools.cached_property
    def stored_call(self) -> call_secrets.StoredCall:
        """The pickled call without its secrets."""
        request, packed = self.request, self.packed
        environ = os.environ | request.conn.env
        stored = call_secrets.take_out(
            packed.payload, packed.secrets, environ, self.known_secrets()
        )
        request.secrets.check_call(stored.payload)
        return stored

    def known_secrets(self) -> list[str]:
        """Return the values that Airflow masks, and those of the job's masked variables."""
        masked = (self.variables.values.get(name, "") for name in self.variables.masked)
        return [*self.request.secrets.masked_values(), *masked]

    def with_shards(self, plan: ShardPlan | None) -> Payload:
        """Return a copy with a plan. ``replace`` would make it read the files a second time."""
        copied = copy.copy(self)
        object.__setattr__(copied, "shards", plan)
        return copied

    def requirements(self, variant: Variant) -> list[str]:
        """Return the installer's lines for a variant, or none if it has nothing to install."""
        lines = [*self.environment.lines, *variant.frameworks]
        return [*self.environment.listed.lines.options, *lines] if lines else []


def build_payload(request: Request, log: LogFn) -> Payload:
    """Check all that can be checked on the worker, pack the call and choose the files to send."""
    call, options, conn = request.call, request.options, request.conn
    for each in options.per_accelerator:
        _check_has_connection(conn, each.hardware)
        backend_class(conn.site).check_options(each, conn)
        if isinstance(call, CommandCall):
            _check_command_options(call, each)
    if request.image_mode == "bundled":
        choice.image_repository(conn)
    environment = job_environment.choose(request, log)
    sources = request.sources(environment.listed.packages)
    packed = pack(
        call,
        sources,
        for_debugger=options.debug,
        job_has_airflow="apache-airflow" in environment.listed.names,
        other_python=None if environment.python == choice.PYTHON else environment.python,
    )
    shard_checks.check_options(options, has_shards=packed.shards is not None)
    # The task's variables win, and then the connection's, which describe where the job runs.
    imports = sources.reachable(packed.imports)
    of_code = settings_libraries.variables(call, sources, imports)
    of_code = {n: value for n, value in (of_code | packed.variables).items() if n not in conn.env}
    variables = env_vars.gather(
        of_code | dict(options.env_vars or {}),
        options.capture_env_vars or (),
        os.environ,
        request.secrets,
    )
    keras_backend = (conn.env | variables.values).get("KERAS_BACKEND", "jax")
    inputs = [*packed.inputs, *(options.volumes or {}).values()]
    if packed.shards and not isinstance(packed.shards.source, list):
        inputs.append(Data(packed.shards.source))
    selection = Selector(call, sources, packed.imports, inputs).select(environment.listed.names)
    sources.check_unmoved(call.loaded_after)
    if isinstance(call, CommandCall):
        outputs = call.outputs or DEFAULT_OUTPUTS
        command_files.check(call.command, outputs, sources.work, selection.sent.values())
    if any(hub.is_data_set(str(each.source)) for each in inputs):
        imports.add(frameworks.HF_INPUT_MARKER)
    _note_other_connections(request, inputs, log)
    if os.environ.get("KERAS_BACKEND", keras_backend) != keras_backend:
        log(f"The job's KERAS_BACKEND is {keras_backend}, not the worker's; env_vars sets it")
    if _leaves_gpus_idle(request, imports):
        log(
            f"Hint: PyTorch gets one process for {options.hardware.chips_per_host} GPUs. For one "
            "on each, as DDP, FSDP and Lightning need, give the task processes='auto'"
        )
    return Payload(
        request=request,
        variables=variables,
        environment=environment,
        sources=sources,
        packed=packed,
        variants=_variants(request, environment, sources, imports, keras_backend),
        selection=selection,
    )


def _check_command_options(call: CommandCall, options: JobOptions) -> None:
    if call.is_resumable:
        check_resumable(options.hardware.hosts)
    if options.debug and call.command[0] not in ("python", "python3"):
        raise ConfigurationError(
            f"debug=True needs a command that starts with 'python', and not {call.command[0]!r}; "
            "run the script or the module directly, as in ['python', '-m', NAME]."
        )


def _check_has_connection(conn: ConnectionConfig, hardware: Accelerator) -> None:
    if conn.is_embedded and hardware.kind != "cpu":
        raise ConfigurationError(
            f"{hardware.name} needs a connection and there is no 'kinetic_default'; create "
            "one for your cluster or, to rehearse on this machine, run: airflow connections add "
            """kinetic_default --conn-type kinetic --conn-extra '{"target": "local"}'"""
        )


def _note_other_connections(request: Request, inputs: list[Data], log: LogFn) -> None:
    """Say so if an ``ObjectStoragePath`` names a connection that the job will not use."""
    options, site = request.options, request.conn.site
    for path in (*(data.source for data in inputs), options.output_dir):
        conn_id = getattr(path, "conn_id", None)
        if conn_id not in (None, site.aws_conn_id, site.gcp_conn_id):
            log(
                f"Warning: {location_text(path)} is reached with the Kinetic connection's server "
                f"and credentials, and not through {conn_id!r}"
            )


def _leaves_gpus_idle(request: Request, imports: set[str]) -> bool:
    """Return whether a job seems to run PyTorch in one process on a host with several GPUs."""
    hardware, command = request.options.hardware, request.command
    if hardware.kind != "gpu" or hardware.chips_per_host == 1 or hardware.processes > 1:
        return False
    return bool(imports & _PYTORCH_PACKAGES) and not _LAUNCHERS.intersection(command)


def _variants(
    request: Request,
    environment: JobEnvironment,
    sources: Sources,
    imports: Set[str],
    keras_backend: str,
) -> list[Variant]:
    """Return a variant for each accelerator that the job may run on, in the task's order."""
    gets_frameworks = _gets_frameworks(request, environment, sources, imports)
    each_option = request.options.per_accelerator
    variants = []
    for options in each_option if request.capabilities.has_nodes else each_option[:1]:
        actual = backend_class(request.conn.site).hardware_for(options.hardware)
        added = []
        if gets_frameworks:
            listed = environment.listed
            added = frameworks.to_add(listed, imports, actual.kind, keras_backend, actual.model)
        # The worker's own JAX may have no build for the accelerator.
        has_own_jax = bool(environment.lines or added) or request.capabilities.runs_images
        variant = Variant(
            accelerator=options.accelerator_name,
            hosts=1 if options.workers else options.hardware.hosts,
            processes=options.hardware.processes,
            device=None if actual.kind == "cpu" else actual.kind,
            chips_per_host=actual.chips_per_host,
            jax_platforms=_JAX_PLATFORMS.get(actual.kind) if has_own_jax else None,
            frameworks=added,
        )
        variants.append(variant)
    return variants


def _gets_frameworks(
    request: Request, environment: JobEnvironment, sources: Sources, imports: Set[str]
) -> bool:
    """Return whether the frameworks that the job uses are installed for it."""
    if request.own_image:
        return False
    if environment.lines:
        return True
    if request.options.requirements is not None:  # [] asks for nothing at all.
        return False
    if request.capabilities.runs_images or environment.python != PYTHON:
        return True
    # The job has the worker's packages, unless it is sure to need a framework that those lack.
    used = frameworks.names_for(imports) & {"jax", "keras"}
    absent = {name for name in used if not importlib.util.find_spec(name)}
    if not absent:
        return False
    return bool(absent & frameworks.names_for(needed_imports.of_call(request.call, sources)))
