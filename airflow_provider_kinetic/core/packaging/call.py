"""Packing a function with its arguments."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from airflow_provider_kinetic.core.config.data import Data
from airflow_provider_kinetic.core.packaging import pickle_errors
from airflow_provider_kinetic.core.packaging.pickler import JobPickler, PickleFindings
from airflow_provider_kinetic.core.packaging.sources import Sources
from airflow_provider_kinetic.exceptions import PackagingError

MAX_CALL_BYTES = 2**30


@dataclass(frozen=True, kw_only=True)
class Call:
    function: Callable[..., Any]
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    # The folder whose modules travel, and the one where relative paths start.
    bundle_root: Path
    base_dir: Path
    airflowignore_syntax: str = "glob"
    keep_value: bool = True
    # A script's: where its requirements are, and that its result may be any object.
    script_dir: Path | None = None


@dataclass(frozen=True)
class PackedCall:
    payload: bytes = field(repr=False)
    inputs: list[Data]
    imports: set[str]


class _LimitedBuffer(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > MAX_CALL_BYTES:
            raise PackagingError(
                "The function and its arguments are over the limit of 1 GiB; save large values to "
                "a file and pass it as Data."
            )
        return super().write(data)


def pack(call: Call, sources: Sources, *, job_has_airflow: bool = False) -> PackedCall:
    names_in_code: set[str] = set()

    def dump(value: object) -> tuple[bytes, PickleFindings]:
        while True:
            buffer, findings = _LimitedBuffer(), PickleFindings(names_in_code=names_in_code)
            JobPickler(buffer, sources, findings, job_has_airflow=job_has_airflow).dump(value)
            # Code met late may name an attribute of a module that was packed early.
            if not findings.names_left_behind & names_in_code:
                return buffer.getvalue(), findings

    def trial(value: object) -> Exception | None:
        try:
            dump(value)
        except Exception as error:
            return error
        return None

    try:
        payload, findings = dump((call.function, tuple(call.args), dict(call.kwargs)))
    except PackagingError:
        raise
    except Exception as error:
        parts = {
            getattr(call.function, "__name__", "The function"): call.function,
            **{f"Argument {place}": value for place, value in enumerate(call.args, 1)},
            **{f"The argument {name}": value for name, value in call.kwargs.items()},
        }
        raise pickle_errors.explain(parts, error, trial, names_in_code) from None
    return PackedCall(
        pickle.dumps(findings.source_lines) + payload, findings.inputs, findings.imports
    )
