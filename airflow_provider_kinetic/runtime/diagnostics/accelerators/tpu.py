"""Samples TPUs through the metrics service that libtpu runs while a program holds them.

The gRPC call and the protobuf are done by hand: a job's image need not have grpcio, and installing
it would delay every TPU job.
"""

from __future__ import annotations

import io
import socket
import struct
from collections import defaultdict
from collections.abc import Mapping

from airflow_provider_kinetic.runtime.diagnostics.usage import DEVICE_MEMORY, UTILISATION, Reading

_METHOD = "/tpu.monitoring.runtime.RuntimeMetricService/GetRuntimeMetric"
_DUTY_CYCLE = "tpu.runtime.tensorcore.dutycycle.percent"
_MEMORY_USED = "tpu.runtime.hbm.memory.usage.bytes"
_MEMORY_TOTAL = "tpu.runtime.hbm.memory.total.bytes"
_TIMEOUT = 2.0
_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
# HTTP/2's frame types and flags.
_DATA, _HEADERS, _RESET, _SETTINGS, _GO_AWAY = 0, 1, 3, 4, 7
_END_STREAM, _ACK, _END_HEADERS = 1, 1, 4
# Protobuf's wire types.
_VARINT, _BYTES = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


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
        # The numbers are those of the fields in libtpu's tpu_metric_service.proto.
        response = _call(port, bytes([1 << 3 | _BYTES]) + _short(name))
        values = {}
        for metric in _fields(_field(response, 1))[3]:
            device_id = _to_int(_field(metric, 1, 2, 3))
            as_double, as_int = _field(metric, 3, 1), _field(metric, 3, 2)
            value = struct.unpack("<d", as_double)[0] if as_double else _to_int(as_int)
            values[device_id] = value
        return [values[device_id] for device_id in sorted(values)]


def _field(message: bytes, *path: int) -> bytes:
    """Return a field of nested messages. One that is not set is empty."""
    for number in path:
        message = b"".join(_fields(message)[number])
    return message


def _call(port: int, request: bytes) -> bytes:
    """Return the answer to a unary gRPC call, which is empty if the call failed.

    The answer must fit into HTTP/2's first window of 64 KiB.
    """
    headers = {
        ":method": "POST",
        ":scheme": "http",
        ":path": _METHOD,
        ":authority": "localhost",
        "content-type": "application/grpc",
        "te": "trailers",
    }
    # HPACK's literal form, which needs no table.
    block = b"".join(b"\0" + _short(name) + _short(value) for name, value in headers.items())
    message = struct.pack(">BI", 0, len(request)) + request
    with (
        socket.create_connection(("localhost", port), _TIMEOUT) as link,
        link.makefile("rb") as file,
    ):
        link.sendall(
            _PREFACE
            + _frame(_SETTINGS, 0, 0, b"")
            + _frame(_HEADERS, _END_HEADERS, 1, block)
            + _frame(_DATA, _END_STREAM, 1, message)
        )
        answer = b""
        while len(head := file.read(9)) == 9:
            payload, kind, flags = file.read(int.from_bytes(head[:3])), head[3], head[4]
            if kind == _SETTINGS and not flags & _ACK:
                link.sendall(_frame(_SETTINGS, _ACK, 0, b""))
            elif kind == _DATA:
                answer += payload
            elif kind in (_RESET, _GO_AWAY) or (kind == _HEADERS and flags & _END_STREAM):
                break
    return answer[5:]


def _fields(message: bytes) -> defaultdict[int, list[bytes]]:
    """Return the undecoded values of a protobuf message's fields, by their numbers."""
    found, file = defaultdict(list), io.BytesIO(message)
    while file.tell() < len(message):
        number, wire_type = divmod(_to_int(_read_varint(file)), 8)
        if wire_type == _VARINT:
            found[number].append(_read_varint(file))
        elif wire_type == _BYTES:
            found[number].append(file.read(_to_int(_read_varint(file))))
        else:
            found[number].append(file.read(_FIXED_SIZES[wire_type]))
    return found


def _to_int(varint: bytes) -> int:
    return sum((byte & 0x7F) << (7 * index) for index, byte in enumerate(varint))


def _read_varint(file: io.BytesIO) -> bytes:
    varint = b""
    while byte := file.read(1):
        varint += byte
        if byte < b"\x80":
            break
    return varint


def _short(text: str) -> bytes:
    """Return ASCII text of under 127 characters, after its length."""
    return bytes([len(text)]) + text.encode()


def _frame(kind: int, flags: int, stream: int, payload: bytes) -> bytes:
    return len(payload).to_bytes(3) + struct.pack(">BBI", kind, flags, stream) + payload
