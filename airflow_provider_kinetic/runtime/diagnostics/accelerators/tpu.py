"""Samples TPUs through the metrics service that libtpu runs while a program holds them."""

from __future__ import annotations

import struct
from collections.abc import Mapping

from airflow_provider_kinetic.runtime.diagnostics.accelerators import grpc_call
from airflow_provider_kinetic.runtime.diagnostics.accelerators.grpc_call import fields
from airflow_provider_kinetic.runtime.diagnostics.usage import DEVICE_MEMORY, UTILISATION, Reading

_METHOD = "/tpu.monitoring.runtime.RuntimeMetricService/GetRuntimeMetric"
_DUTY_CYCLE = "tpu.runtime.tensorcore.dutycycle.percent"
_MEMORY_USED = "tpu.runtime.hbm.memory.usage.bytes"
_MEMORY_TOTAL = "tpu.runtime.hbm.memory.total.bytes"


class TpuSampler:
    """Reads each chip's duty cycle and each core's memory.

    It raises ``OSError`` until the function has initialised the TPU.
    """

    def __init__(self, env: Mapping[str, str]) -> None:
        self._ports = env.get("TPU_RUNTIME_METRICS_PORTS") or "8431"

    def sample(self) -> dict[str, Reading]:
        readings = {}
        for index, percent in enumerate(self._metric(_DUTY_CYCLE)):
            readings[f"{UTILISATION}/{index}"] = Reading(percent, 100)
        sizes = zip(self._metric(_MEMORY_USED), self._metric(_MEMORY_TOTAL), strict=False)
        for index, (used, total) in enumerate(sizes):
            readings[f"{DEVICE_MEMORY}/{index}"] = Reading(used, total)
        return readings

    def _metric(self, name: str) -> list[float]:
        """Return a metric's value for each device, in the order of their ids."""
        port = int(self._ports.partition(",")[0])
        response = grpc_call.call(port, _METHOD, grpc_call.text_field(1, name))
        # The numbers are those of the fields in libtpu's tpu_metric_service.proto.
        values = {}
        for metric in fields(_field(response, 1))[3]:
            device_id = grpc_call.to_int(_field(metric, 1, 2, 3))
            as_double, as_int = _field(metric, 3, 1), _field(metric, 3, 2)
            value = struct.unpack("<d", as_double)[0] if as_double else grpc_call.to_int(as_int)
            values[device_id] = value
        return [values[device_id] for device_id in sorted(values)]


def _field(message: bytes, *path: int) -> bytes:
    """Return a field of nested messages. One that is not set is empty."""
    for number in path:
        message = b"".join(fields(message)[number])
    return message
