"""Samples NVIDIA GPUs through NVML, the driver's management library."""

from __future__ import annotations

import ctypes
import json
import select
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from airflow_provider_kinetic.runtime.diagnostics.usage import DEVICE_MEMORY, UTILISATION, Reading

# Seconds to wait for a sample. A later answer serves as the next one.
_TIMEOUT = 2.0


class GpuSampler:
    """Asks a helper process for each sample.

    A driver can hang or crash its caller, and ``LD_LIBRARY_PATH`` is read only at startup.
    """

    def __init__(self, env: Mapping[str, str]) -> None:
        self._env = {**env, "PYTHONPATH": str(Path(__file__).parents[4])}
        self._helper: subprocess.Popen[bytes] | None = None
        self._awaits_answer = False

    def sample(self) -> dict[str, Reading]:
        helper = self._helper = self._helper or self._start_helper()
        assert helper.stdin is not None
        assert helper.stdout is not None
        if helper.poll() is not None:
            return {}
        if not self._awaits_answer:
            helper.stdin.write(b"\n")
        self._awaits_answer = not select.select([helper.stdout], [], [], _TIMEOUT)[0]
        if self._awaits_answer:
            return {}
        readings = json.loads(helper.stdout.read(1 << 16) or "{}")
        return {name: Reading(*pair) for name, pair in readings.items()}

    def _start_helper(self) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            [sys.executable, "-P", "-S", "-c", f"import {__name__} as gpu; gpu.serve()"],
            env=self._env,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )


def serve() -> None:
    """Print a sample for each line of input. This ends when the runner does."""
    nvml = ctypes.CDLL("libnvidia-ml.so.1")
    count = ctypes.c_uint()
    if nvml.nvmlInit_v2() or nvml.nvmlDeviceGetCount_v2(ctypes.byref(count)):
        return
    for _ in sys.stdin:
        readings: dict[str, Reading] = {}
        for index in range(count.value):
            readings |= _read_gpu(nvml, index)
        sys.stdout.buffer.write(json.dumps(readings).encode())
        sys.stdout.flush()


def _read_gpu(nvml: ctypes.CDLL, index: int) -> dict[str, Reading]:
    """Return what the GPU supports. One that is split with MIG has no utilisation."""
    device, readings = ctypes.c_void_p(), {}
    if nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(device)):
        return {}
    rates = (ctypes.c_uint * 2)()  # nvmlUtilization_t: compute and memory, in percent.
    if not nvml.nvmlDeviceGetUtilizationRates(device, rates):
        readings[f"{UTILISATION}/{index}"] = Reading(rates[0], 100)
    sizes = (ctypes.c_ulonglong * 3)()  # nvmlMemory_t: total, free and used.
    if not nvml.nvmlDeviceGetMemoryInfo(device, sizes):
        readings[f"{DEVICE_MEMORY}/{index}"] = Reading(sizes[2], sizes[0])
    return readings
