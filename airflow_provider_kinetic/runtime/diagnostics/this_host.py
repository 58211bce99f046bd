"""The host of an attempt that a runner is."""

from __future__ import annotations

from typing import NamedTuple

from airflow_provider_kinetic.runtime.contract.protocol import Launch
from airflow_provider_kinetic.runtime.contract.scratch import Scratch
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles
from airflow_provider_kinetic.runtime.process.log import JobLog


class ThisHost(NamedTuple):
    """A runner's job, attempt and host number, and the places to which it writes."""

    launch: Launch
    files: JobFiles
    attempt: int
    number: int
    scratch: Scratch
    log: JobLog
