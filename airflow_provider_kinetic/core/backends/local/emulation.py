"""Emulates an accelerator on this machine, with virtual CPU devices or the machine's own GPU."""

from __future__ import annotations

import os
import socket
import sys
from contextlib import ExitStack
from pathlib import Path

from airflow_provider_kinetic.core.config.accelerators import Accelerator
from airflow_provider_kinetic.exceptions import ConfigurationError
from airflow_provider_kinetic.runtime.contract import protocol
from airflow_provider_kinetic.runtime.contract.group import Group

MAX_HOSTS = 16
# The approximate memory, in bytes, of a process with a framework and a tiny model loaded.
MEMORY_PER_HOST = 2**30
_LOOPBACK = "127.0.0.1"


def has_gpu() -> bool:
    return Path("/dev/nvidiactl").exists() or Path("/dev/dxg").exists()


def uses_gpu(hardware: Accelerator) -> bool:
    """Return whether a local job runs on this machine's real GPU.

    Processes that shared one GPU could not form a group, so the job must have one host, and the
    machine a GPU for each process.
    """
    if hardware.kind != "gpu" or hardware.hosts > 1 or not has_gpu():
        return False
    return hardware.processes <= max(1, len(list(Path("/dev").glob("nvidia[0-9]*"))))


def describe(hardware: Accelerator) -> list[str]:
    """Return the log line that says how an accelerator is emulated. A CPU job has none."""
    if hardware.kind == "cpu":
        return []
    virtual = f"{_devices_per_process(hardware)} virtual CPU device(s) each"
    devices = "its GPU" if uses_gpu(hardware) else virtual
    processes = hardware.hosts * hardware.processes
    return [f"Rehearsing {hardware} on this machine: {processes} process(es) with {devices}"]


def refuse_too_large(hardware: Accelerator) -> None:
    """Raise ``ConfigurationError`` if this machine cannot emulate that many hosts."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    max_hosts = min(MAX_HOSTS, max(1, memory // MEMORY_PER_HOST))
    if hardware.hosts > max_hosts:
        raise ConfigurationError(
            f"{hardware} is too large to rehearse on a machine with {memory >> 30} GiB of memory; "
            f"choose a slice of at most {max_hosts} host(s)."
        )
    if hardware.hosts * hardware.processes > max_hosts and not uses_gpu(hardware):
        raise ConfigurationError(
            f"{hardware.hosts * hardware.processes} processes are too many to rehearse on a "
            f"machine with {memory >> 30} GiB of memory; choose at most {max_hosts} in all."
        )


def with_devices(hardware: Accelerator, env: dict[str, str]) -> dict[str, str]:
    """Return ``env`` plus the variables that give JAX one virtual CPU device for each chip."""
    if hardware.kind == "cpu" or uses_gpu(hardware):
        return env
    count = _devices_per_process(hardware)
    devices = f"--xla_force_host_platform_device_count={count}"
    return {
        **env,
        "JAX_PLATFORMS": "cpu",
        "CUDA_VISIBLE_DEVICES": "",
        "XLA_FLAGS": f"{devices} {env.get('XLA_FLAGS', '')}".strip(),
        protocol.VIRTUAL_DEVICES_VARIABLE: str(count),
    }


def _devices_per_process(hardware: Accelerator) -> int:
    return hardware.chips_per_host if hardware.processes == 1 else 1


def group_variables(hosts: int) -> dict[str, str]:
    """Return the variables with which the hosts of a local group find each other.

    Each group gets its own free ports, so that several can run at once.
    """
    ports = []
    with ExitStack() as stack:  # All sockets stay open until the end, so that the ports differ.
        for _ in range(hosts + 3):
            server = stack.enter_context(socket.create_server((_LOOPBACK, 0)))
            ports.append(server.getsockname()[1])
    group = Group(
        names=_LOOPBACK,
        jax_port=ports[0],
        torch_port=ports[1],
        agreement_port=ports[2],
        tensorflow_ports=tuple(ports[3:]),
    )
    interface = "lo0" if sys.platform == "darwin" else "lo"
    return {protocol.GROUP_VARIABLE: group.to_json().decode(), "GLOO_SOCKET_IFNAME": interface}
