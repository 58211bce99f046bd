"""Checking that a host can use the accelerator that its job asked for.

It needs no ML library: it asks NVIDIA's driver, or looks at a TPU's device files.
"""

from __future__ import annotations

import ctypes
import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from airflow_provider_kinetic.exceptions import EnvironmentSetupError

NO_DEVICE = "The job cannot use its"
# Where GKE mounts the driver.
GPU_DRIVER = Path("/usr/local/nvidia")
# Starting the driver of eight GPUs can take a minute.
_DRIVER_TIMEOUT = 300.0
_REMEDIES = {
    "gpu": "check that the node has NVIDIA's driver and device plugin, and that the GPU is healthy",
    "tpu": "check that the node is a healthy TPU node, or run the pod as root",
}


class _Unusable(Exception):
    """Its message says what is wrong with the device."""


def driver_paths(env: Mapping[str, str]) -> dict[str, str]:
    """Return the search paths with GKE's GPU driver, which a plain image would not find."""
    folders = {"LD_LIBRARY_PATH": GPU_DRIVER / "lib64", "PATH": GPU_DRIVER / "bin"}
    return {
        name: os.pathsep.join(filter(None, [env.get(name), str(folder)]))
        for name, folder in folders.items()
        if folder.is_dir()
    }


def check(kind: str, chips: int, env: Mapping[str, str]) -> str:
    """Return a description of the host's devices, or raise why they cannot be used."""
    try:
        return _check_gpus(chips, env) if kind == "gpu" else _check_tpu()
    except _Unusable as problem:
        error = EnvironmentSetupError(f"{NO_DEVICE} {kind.upper()}: {problem}; {_REMEDIES[kind]}.")
        error.retryable = True  # Another node may work.
        raise error from None


def _check_tpu() -> str:
    # Up to v4 a chip is /dev/accelN. A later one is a numbered group of VFIO.
    files = sorted([*Path("/dev").glob("accel[0-9]*"), *Path("/dev/vfio").glob("[0-9]*")])
    if not files:
        raise _Unusable("there is no device in /dev/vfio or at /dev/accel0")
    for file in files:
        if not os.access(file, os.R_OK | os.W_OK):
            raise _Unusable(f"the user {os.getuid()} may not open {file}")
    return f"{len(files)} TPU device(s)"


def _check_gpus(chips: int, env: Mapping[str, str]) -> str:
    # In a process of its own: the search path is read at a process's start, and a driver can hang.
    command = [sys.executable, "-P", "-c", f"import {__name__} as devices; devices.print_gpus()"]
    env = {**env, "PYTHONPATH": str(Path(__file__).parents[3])}
    env.pop("CUDA_VISIBLE_DEVICES", None)  # A user may hide some from the function.
    try:
        ran = subprocess.run(
            command, env=env, capture_output=True, text=True, timeout=_DRIVER_TIMEOUT, check=False
        )
    except subprocess.TimeoutExpired:
        raise _Unusable(f"the driver did not answer within {_DRIVER_TIMEOUT:g} s") from None
    if ran.returncode:
        raise _Unusable(ran.stderr.strip()[-300:] or f"the driver crashed ({ran.returncode})")
    names = ran.stdout.splitlines()
    if len(names) < chips:
        raise _Unusable(f"the driver sees {len(names)} of the {chips} that it asked for")
    return f"{len(names)} x {names[0]}"


def print_gpus() -> None:
    """Print the name of each GPU that CUDA's driver can use, or exit with the reason."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        sys.exit(f"NVIDIA's driver cannot be loaded ({error})")

    def call(function: str, *arguments: object) -> None:
        if status := getattr(driver, function)(*arguments):
            error_name = ctypes.c_char_p()
            driver.cuGetErrorName(status, ctypes.byref(error_name))
            sys.exit(f"{function} failed with {(error_name.value or b'').decode() or status}")

    count, device, name = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(256)
    call("cuInit", 0)
    call("cuDeviceGetCount", ctypes.byref(count))
    for index in range(count.value):
        call("cuDeviceGet", ctypes.byref(device), index)
        call("cuDeviceGetName", name, len(name), device)
        print(name.value.decode())
