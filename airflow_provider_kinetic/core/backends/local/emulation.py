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

    Only single-host jobs do, because hosts that shared one GPU could not form a group.
    """
    return hardware.kind == "gpu" and hardware.hosts == 1 and has_gpu()


def describe(hardware: Accelerator) -> list[str]:
    """Return the log line that says how an accelerator is emulated. A CPU job has none."""
    if hardware.kind == "cpu":
        return []
    virtual = f"{hardware.chips_per_host} virtual CPU device(s) each"
    devices = "its GPU" if uses_gpu(hardware) else virtual
    return [f"Rehearsing {hardware} on this machine: {hardware.hosts} process(es) with {devices}"]


def refuse_too_large(hardware: Accelerator) -> None:
    """Raise ``ConfigurationError`` if this machine cannot emulate that many hosts."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    max_hosts = min(MAX_HOSTS, max(1, memory // MEMORY_PER_HOST))
    if hardware.hosts > max_hosts:
        raise ConfigurationError(
            f"{hardware} is too large to rehearse on a machine with {memory >> 30} GiB of memory; "
            f"choose a slice of at most {max_hosts} host(s)."
        )


def with_devices(hardware: Accelerator, env: dict[str, str]) -> dict[str, str]:
    """Return ``env`` plus the variables that give JAX one virtual CPU device for each chip."""
    if hardware.kind == "cpu" or uses_gpu(hardware):
        return env
    devices = f"--xla_force_host_platform_device_count={hardware.chips_per_host}"
    return {
        **env,
        "JAX_PLATFORMS": "cpu",
        "CUDA_VISIBLE_DEVICES": "",
        "XLA_FLAGS": f"{devices} {env.get('XLA_FLAGS', '')}".strip(),
        protocol.VIRTUAL_DEVICES_VARIABLE: str(hardware.chips_per_host),
    }


def group_variables(hosts: int) -> dict[str, str]:
    """Return the variables with which the hosts of a local group find each other.

    Each group gets its own free ports, so that several can run at once.
    """
    ports = []
    with ExitStack() as stack:  # All sockets stay open until the end, so that the ports differ.
        for _ in range(hosts + 2):
            server = stack.enter_context(socket.create_server((_LOOPBACK, 0)))
            ports.append(server.getsockname()[1])
    jax, torch, *others = ports
    group = Group(names=_LOOPBACK, jax_port=jax, torch_port=torch, tensorflow_ports=tuple(others))
    interface = "lo0" if sys.platform == "darwin" else "lo"
    return {protocol.GROUP_VARIABLE: group.to_json().decode(), "GLOO_SOCKET_IFNAME": interface}
