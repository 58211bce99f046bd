"""A job's manifests as far as they are known before it runs. Nothing is read or uploaded."""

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
from airflow_provider_kinetic.core.submit.inputs import likely_mounts
from airflow_provider_kinetic.runtime.contract.protocol import JobRecord, Launch

_UNREAD = env_vars.SecretReaders(lambda _: "", lambda *_: "")


def manifests(
    options: JobOptions,
    profile: ConnectionConfig,
    *,
    inputs: Sequence[Data],
    owner: dict[str, str],
    seconds: float | None,
) -> list[manifest.Manifest]:
    hardware, job_id = options.hardware, f"job-{'0' * 16}"
    record = JobRecord(
        job_id=job_id,
        attempt=1,
        slot="0" * 32,
        accelerator=hardware.name,
        hosts=hardware.hosts,
        output_uri="",
        submitted_at=0,
        capacity_timeout=options.capacity_seconds,
        max_preemptions=options.max_preemptions,
        owner=owner,
    )
    image = choice.image_mode(options, profile)
    if image == "bundled":
        image = f"{choice.image_repository(profile)}/kinetic:HASH"
    # The manifests hold nothing of the launch but its deadline.
    blank: dict[str, Any] = dict.fromkeys(field.name for field in dataclasses.fields(Launch))
    previewed = Submission(
        record=record,
        launch=dataclasses.replace(Launch(**blank), deadline=seconds),
        image=choice.base_image(options, profile) if image == "prebuilt" else image,
        options=options,
        profile=profile,
        variables=env_vars.gather(options.env_vars or {}, (), {}, _UNREAD),
        mounts=likely_mounts(inputs, options.volumes or {}, profile.site.store),
    )
    return [each for each in (manifest.job(previewed), manifest.service(previewed)) if each]
