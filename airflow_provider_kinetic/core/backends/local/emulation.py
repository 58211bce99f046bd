"""Standing in for an accelerator on this machine."""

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
# A process that has loaded a framework and a tiny model takes about this much.
BYTES_A_HOST = 2**30
_LOOPBACK = "127.0.0.1"


def has_gpu() -> bool:
    return Path("/dev/nvidiactl").exists() or Path("/dev/dxg").exists()


def uses_gpu(hardware: Accelerator) -> bool:
    """Hosts that shared one GPU could not form a group."""
    return hardware.kind == "gpu" and hardware.hosts == 1 and has_gpu()


def describe(hardware: Accelerator) -> list[str]:
    """Return the log line that says how an accelerator is emulated. A CPU job has none."""
    if hardware.kind == "cpu":
        return []
    virtual = f"{hardware.chips_per_host} virtual CPU device(s) each"
    devices = "its GPU" if uses_gpu(hardware) else virtual
    return [f"Rehearsing {hardware} on this machine: {hardware.hosts} process(es) with {devices}"]


def refuse_too_large(hardware: Accelerator) -> None:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if hardware.hosts > (most := min(MAX_HOSTS, max(1, memory // BYTES_A_HOST))):
        raise ConfigurationError(
            f"{hardware} is too large to rehearse on a machine with {memory >> 30} GiB of memory; "
            f"choose a slice of at most {most} host(s)."
        )


def with_devices(hardware: Accelerator, env: dict[str, str]) -> dict[str, str]:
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
    """Give a group ports of its own, so that two can run at once."""
    with ExitStack() as held:
        probes = [
            held.enter_context(socket.create_server((_LOOPBACK, 0))) for _ in range(hosts + 2)
        ]
        jax, torch, *tensorflow = (probe.getsockname()[1] for probe in probes)
    group = Group(
        names=_LOOPBACK, jax_port=jax, torch_port=torch, tensorflow_ports=tuple(tensorflow)
    )
    interface = "lo0" if sys.platform == "darwin" else "lo"
    return {protocol.GROUP_VARIABLE: group.to_json().decode(), "GLOO_SOCKET_IFNAME": interface}
