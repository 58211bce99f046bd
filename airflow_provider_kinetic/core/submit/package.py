"""Packaging a request on the worker: its variables, requirements, call and files."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path

from airflow_provider_kinetic.core.backends.registry import backend_class
from airflow_provider_kinetic.core.config import env_vars
from airflow_provider_kinetic.core.config.accelerators import Accelerator
from airflow_provider_kinetic.core.config.command import check_resumable
from airflow_provider_kinetic.core.config.connection import ConnectionConfig
from airflow_provider_kinetic.core.config.data import Data, location_text
from airflow_provider_kinetic.core.config.env_vars import JobVariables
from airflow_provider_kinetic.core.config.options import JobOptions
from airflow_provider_kinetic.core.images import choice
from airflow_provider_kinetic.core.packaging.call import CommandCall
from airflow_provider_kinetic.core.submit import job_code
from airflow_provider_kinetic.core.submit.input_scan import Scans
from airflow_provider_kinetic.core.submit.job_code import JobCode
from airflow_provider_kinetic.core.submit.request import Request
from airflow_provider_kinetic.exceptions import ConfigurationError
from airflow_provider_kinetic.runtime.contract.retry import LogFn

_PYTORCH_PACKAGES = {"torch", "accelerate", "lightning", "pytorch_lightning", "transformers"}
# Words of a command that starts its own processes.
_LAUNCHERS = {"torchrun", "torch.distributed.run", "accelerate", "deepspeed"}


@dataclass(frozen=True, kw_only=True)
class Package:
    """All that the worker sends for a request, before any of it is in the store."""

    request: Request
    variables: JobVariables
    keras_backend: str
    code: JobCode
    # The files and empty folders to send, by their paths in the job's source folder.
    files: dict[str, Path]
    # The local inputs that have been hashed, so that none is read twice.
    scans: Scans = field(default_factory=dict)


def package(request: Request, log: LogFn) -> Package:
    """Check all that can be checked on the worker, pack the call and choose the files to send."""
    call, options, conn = request.call, request.options, request.conn
    for each in options.choices:
        _check_has_connection(conn, each.hardware)
        backend_class(conn.site).check_options(each, conn)
        if isinstance(call, CommandCall):
            _check_command_options(call, each)
    if request.image_mode == "bundled":
        choice.image_repository(conn)
    variables = env_vars.gather(
        options.env_vars or {}, options.capture_env_vars or (), os.environ, request.secrets
    )
    keras_backend = (conn.env | variables.values).get("KERAS_BACKEND", "jax")
    code = job_code.gather(request, keras_backend, log)
    files = code.sources.files(code.packed.imports, code.listed.names)
    if isinstance(call, CommandCall):
        from airflow_provider_kinetic.core.submit import command

        command.check(call, code.sources.working_dir, files)
    for line in code.sources.notes:
        log(line)
    _note_other_connections(request, code.packed.inputs, log)
    if os.environ.get("KERAS_BACKEND", keras_backend) != keras_backend:
        log(f"The job's KERAS_BACKEND is {keras_backend}, not the worker's; env_vars sets it")
    if _leaves_gpus_idle(request, code.sources.reachable(code.packed.imports)):
        log(
            f"Hint: PyTorch gets one process for {options.hardware.chips_per_host} GPUs. For one "
            "on each, as DDP, FSDP and Lightning need, give the task processes='auto'"
        )
    return Package(
        request=request, variables=variables, keras_backend=keras_backend, code=code, files=files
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


def _leaves_gpus_idle(request: Request, imports: set[str]) -> bool:
    """Return whether a job seems to run PyTorch in one process on a host with several GPUs."""
    hardware, command = request.options.hardware, request.command
    if hardware.kind != "gpu" or hardware.chips_per_host == 1 or hardware.processes > 1:
        return False
    return bool(imports & _PYTORCH_PACKAGES) and not _LAUNCHERS.intersection(command)
