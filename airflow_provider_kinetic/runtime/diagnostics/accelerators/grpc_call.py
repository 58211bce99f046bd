"""One small gRPC call to this machine, and the reading of its protobuf answer.

A job's image need not have grpcio, and installing it would delay every TPU job.
"""

from __future__ import annotations

import io
import socket
import struct
from collections import defaultdict

_TIMEOUT = 2.0
_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
# HTTP/2's frame types and flags.
_DATA, _HEADERS, _RESET, _SETTINGS, _GO_AWAY = 0, 1, 3, 4, 7
_END_STREAM, _ACK, _END_HEADERS = 1, 1, 4
# Protobuf's wire types.
_VARINT, _BYTES = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


def call(port: int, method: str, request: bytes) -> bytes:
    """Return the answer to a unary call, which is empty if the call failed.

    The answer must fit into HTTP/2's first window of 64 KiB.
    """
    headers = {
        ":method": "POST",
        ":scheme": "http",
        ":path": method,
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


def text_field(number: int, text: str) -> bytes:
    """Return a protobuf message with one short string."""
    return bytes([number << 3 | _BYTES]) + _short(text)


def fields(message: bytes) -> defaultdict[int, list[bytes]]:
    """Return the undecoded values of a protobuf message's fields, by their numbers."""
    found, file = defaultdict(list), io.BytesIO(message)
    while file.tell() < len(message):
        number, wire_type = divmod(to_int(_read_varint(file)), 8)
        if wire_type == _VARINT:
            found[number].append(_read_varint(file))
        elif wire_type == _BYTES:
            found[number].append(file.read(to_int(_read_varint(file))))
        else:
            found[number].append(file.read(_FIXED_SIZES[wire_type]))
    return found


def to_int(varint: bytes) -> int:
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
