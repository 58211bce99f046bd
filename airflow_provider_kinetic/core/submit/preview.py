"""Previews a job's Kubernetes manifests, without reading or uploading anything."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from airflow_provider_kinetic.core.backends.base import Submission
from airflow_provider_kinetic.core.backends.kubernetes import manifest
from airflow_provider_kinetic.core.config import env_vars
from airflow_provider_kinetic.core.config.connection import ConnectionConfig
from airflow_provider_kinetic.core.config.data import Data
from airflow_provider_kinetic.core.config.options import JobOptions
from airflow_provider_kinetic.core.images import choice
from airflow_provider_kinetic.core.payload.inputs.staging import likely_mounts
from airflow_provider_kinetic.runtime.contract.protocol import JobRecord, Launch

_BLANK_SECRETS = env_vars.SecretReaders(lambda _: "", lambda *_: "")


def manifests(
    options: JobOptions,
    conn: ConnectionConfig,
    *,
    inputs: Sequence[Data],
    owner: dict[str, str],
    seconds: float | None,
    has_shards: bool = False,
) -> list[manifest.Manifest]:
    """Return the Job and, for a group, the Service. Values not yet known are placeholders."""
    hardware = options.hardware
    record = JobRecord(
        job_id=f"job-{'0' * 16}",
        attempt=1,
        slot="0" * 32,
        accelerator=hardware.name,
        hosts=hardware.hosts,
        output_uri="",
        submitted_at=0,
        capacity_timeout=options.capacity_seconds,
        max_preemptions=options.max_preemptions,
        owner=owner,
        shards=int(has_shards or options.workers is not None),
    )
    image = choice.image_mode(options, conn)
    if image == "bundled":
        image = f"{choice.image_repository(conn)}/kinetic:HASH"
    listed = options.requirements if isinstance(options.requirements, list | tuple) else ()
    # The deadline is the only field of the launch document that the manifests use.
    blank: dict[str, Any] = dict.fromkeys(field.name for field in dataclasses.fields(Launch))
    previewed = Submission(
        record=record,
        launch=dataclasses.replace(Launch(**blank), deadline=seconds),
        image=choice.base_image(options, conn, listed) if image == "prebuilt" else image,
        options=options,
        conn=conn,
        variables=env_vars.gather(options.env_vars or {}, (), {}, _BLANK_SECRETS),
        mounts=likely_mounts(inputs, options.volumes or {}, conn.site.store),
    )
    return [item for item in (manifest.job(previewed), manifest.service(previewed)) if item]
