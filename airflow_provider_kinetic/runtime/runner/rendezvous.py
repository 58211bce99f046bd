"""A barrier at which each host waits until all hosts are ready to call the function."""

import socket
import time
from collections.abc import Callable

from airflow_provider_kinetic.exceptions import KineticError
from airflow_provider_kinetic.runtime.contract.group import Group
from airflow_provider_kinetic.runtime.contract.retry import LogFn
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles

# Seconds to wait for host 0's name to resolve. A new pod takes a moment to appear in cluster DNS.
DNS_TIMEOUT = 120.0
_MAX_POLL_SECONDS = 2.0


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
    """Block until every host has its node, packages and inputs, and host 0's name resolves.

    An ML framework's own rendezvous would time out while a slow host is still being set up.
    """
    files.mark_ready(attempt, host)
    began, has_logged = time.monotonic(), False
    while (ready := files.count_ready(attempt)) < hosts:
        if is_stopped():
            raise KineticError("The job was stopped while it waited for its other hosts.")
        waited = time.monotonic() - began
        if waited > 10 and not has_logged:
            log(f"Waiting for the other hosts; {ready} of {hosts} are ready")
            has_logged = True
        time.sleep(min(0.1 + waited / 10, _MAX_POLL_SECONDS))
    dns_deadline = time.monotonic() + DNS_TIMEOUT
    while not _resolves(group.name(0)) and not is_stopped():
        if time.monotonic() > dns_deadline:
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
