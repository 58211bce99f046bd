"""Where a job's debugger listens, as the process that has it tells the others and the person."""

from __future__ import annotations

import socket
from dataclasses import dataclass

from airflow_provider_kinetic.runtime.contract.documents import Document
from airflow_provider_kinetic.runtime.contract.scratch import Scratch

LOOPBACK = "127.0.0.1"
_USUAL_PORT = 5678


def free_port() -> int:
    """Return debugpy's usual port, or any other if that is taken, as by another local job."""
    try:
        server = socket.create_server((LOOPBACK, _USUAL_PORT))
    except OSError:
        server = socket.create_server((LOOPBACK, 0))
    with server:
        return int(server.getsockname()[1])


@dataclass(frozen=True, kw_only=True)
class DebuggerStatus(Document):
    """A debugger that listens on host 0's loopback."""

    port: int
    # The job's source folder, and some of the files in it by which to find a person's own copy.
    source: str
    files: list[str]
    # Whether the function is still held back for a client to attach.
    is_waiting: bool

    @classmethod
    def load(cls, scratch: Scratch) -> DebuggerStatus | None:
        return cls.from_json(scratch.debugger.read_bytes()) if scratch.debugger.exists() else None

    def save(self, scratch: Scratch) -> None:
        draft = scratch.debugger.with_suffix(".draft")
        draft.write_bytes(self.to_json())
        draft.replace(scratch.debugger)
