"""A request to run a call as a job."""

from __future__ import annotations

import time
from dataclasses import dataclass
from pathlib import Path

from airflow_provider_kinetic.core.backends.base import Capabilities
from airflow_provider_kinetic.core.backends.registry import backend_class
from airflow_provider_kinetic.core.config import env_vars
from airflow_provider_kinetic.core.config.accelerators import Accelerator
from airflow_provider_kinetic.core.config.connection import ConnectionConfig
from airflow_provider_kinetic.core.config.identity import Identity
from airflow_provider_kinetic.core.config.options import JobOptions
from airflow_provider_kinetic.core.images import choice
from airflow_provider_kinetic.core.packaging.call import Call, CommandCall
from airflow_provider_kinetic.runtime.contract.protocol import JobRecord


@dataclass(frozen=True, kw_only=True)
class Request:
    """A call to run as a job, with its options, its connection and the task that owns it."""

    call: Call
    options: JobOptions
    conn: ConnectionConfig
    identity: Identity
    secrets: env_vars.SecretReaders
    deadline: float | None = None
    # Whether to run the call even if the cache has its result, as after a task is cleared.
    refreshes_cache: bool = False

    @property
    def command(self) -> list[str]:
        """Return the words of the job's command. A function has none."""
        return self.call.command if isinstance(self.call, CommandCall) else []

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

    @property
    def requirements_folder(self) -> Path:
        """Return the folder in which the job's requirements are looked for."""
        if self.call.script_dir and self.options.requirements is None:
            return self.call.script_dir
        return self.call.base_dir

    def new_record(self, job_id: str, attempt: int, output_uri: str) -> JobRecord:
        """Return the record of an attempt that is submitted now, on the first accelerator."""
        options, hardware = self.options, self.options.hardware
        return JobRecord(
            job_id=job_id,
            attempt=attempt,
            slot=self.identity.slot,
            accelerator=hardware.name,
            hosts=hardware.hosts,
            output_uri=output_uri,
            submitted_at=time.time(),
            capacity_timeout=options.capacity_seconds,
            max_preemptions=options.max_preemptions,
            try_number=self.identity.try_number,
            owner=self.identity.owner,
            is_spot=hardware.spot,
            device=self.actual_hardware.kind,
            debug=options.debug,
            place=self.conn.site.place,
            chips=hardware.chips if self.capabilities.has_nodes else 0,
        )
