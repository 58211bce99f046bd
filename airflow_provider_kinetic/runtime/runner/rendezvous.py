"""Waiting until every host of a job is ready to call the function."""

from __future__ import annotations

import socket
import time
from collections.abc import Callable

from airflow_provider_kinetic.exceptions import KineticError
from airflow_provider_kinetic.runtime.contract.group import Group
from airflow_provider_kinetic.runtime.contract.retry import LogFn
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles

# A new pod's name takes a moment to reach the cluster's DNS.
DNS_TIMEOUT = 120.0
_LONGEST_PAUSE = 2.0


def wait_for_other_hosts(
    group: Group,
    files: JobFiles,
    *,
    attempt: int,
    host: int,
    hosts: int,
    log: LogFn,
    is_stopped: Callable[[], bool],
) -> None:
    """Wait until every host has its node, packages and inputs; a framework would time out."""
    files.mark_ready(attempt, host)
    began, has_said = time.monotonic(), False
    while (ready := files.count_ready(attempt)) < hosts:
        if is_stopped():
            raise KineticError("The job was stopped while it waited for its other hosts.")
        if (waited := time.monotonic() - began) > 10 and not has_said:
            log(f"Waiting for the other hosts; {ready} of {hosts} are ready")
            has_said = True
        time.sleep(min(0.1 + waited / 10, _LONGEST_PAUSE))
    give_up_at = time.monotonic() + DNS_TIMEOUT
    while not _resolves(group.name(0)) and not is_stopped():
        if time.monotonic() > give_up_at:
            raise KineticError(
                f"The name {group.name(0)} of host 0 is unknown; check the cluster's DNS "
                "and, if pod_override sets hostNetwork, set dnsPolicy: ClusterFirstWithHostNet."
            )
        time.sleep(0.25)


def _resolves(name: str) -> bool:
    try:
        return bool(socket.getaddrinfo(name, None))
    except OSError:
        return False
