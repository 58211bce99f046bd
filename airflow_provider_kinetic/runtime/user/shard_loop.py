"""The loop behind ``Shards.map``, which gets its shards from the runner."""

from __future__ import annotations

import copy
import inspect
import json
import os
import socket
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from airflow_provider_kinetic.exceptions import ConfigurationError, PackagingError
from airflow_provider_kinetic.runtime.contract import shard_names, values
from airflow_provider_kinetic.runtime.contract.protocol import SHARDS_VARIABLE
from airflow_provider_kinetic.runtime.contract.scratch import Scratch
from airflow_provider_kinetic.runtime.contract.shards import INDEX_NAME, Order, Reply, index_line
from airflow_provider_kinetic.runtime.user import metrics
from airflow_provider_kinetic.runtime.user.api import output_dir
from airflow_provider_kinetic.runtime.user.report.errors import failure_from
from airflow_provider_kinetic.runtime.user.report.results import to_json_value

MAX_VALUE_BYTES = 64 * 1024

Function = Callable[[Any, Path], object]


def run(source: Any, pattern: str, items: list[Any], function: Function, max_failed: int) -> Path:
    """Map some ``Shards``. In a job they have no source, and ``items`` is the task's list."""
    if type(max_failed) is not int or max_failed < 0:
        raise ConfigurationError(f"max_failed cannot be {max_failed!r}; give a number from 0 up.")
    if not _takes_item_and_folder(function) or inspect.isgeneratorfunction(function):
        raise ConfigurationError(
            "map() takes a function like `def f(item, out)`, where `out` is the folder for the "
            "item's files. It may return a value, and must not yield."
        )
    if (scratch := Scratch.current()) is None:
        _run_plainly(source, pattern, function, max_failed)
    elif source is None and (descriptor := os.environ.pop(SHARDS_VARIABLE, None)):
        _run_orders(scratch, socket.socket(fileno=int(descriptor)), items, function, max_failed)
    else:
        raise ConfigurationError(
            "A task calls map() once, on the Shards that it gets as an argument; do all of a "
            "shard's work in one function, or use a second task."
        )
    return output_dir()


def _takes_item_and_folder(function: Function) -> bool:
    try:
        inspect.signature(function, follow_wrapped=False).bind("item", "out")
    except TypeError:
        return False
    except ValueError:  # Some built-in functions have no signature.
        pass
    return True


def _run_orders(
    scratch: Scratch, runner: socket.socket, items: list[Any], function: Function, max_failed: int
) -> None:
    origin, process_id = scratch.read_instructions().requirements_origin, os.getpid()
    with runner, runner.makefile("rb") as orders:
        runner.settimeout(None)
        # A point that is written after the last shard would count as logged after ``map``.
        metrics.flush()
        runner.sendall(b"%d\n" % max_failed)
        while (line := orders.readline()) != b"\n":
            if not line:
                raise SystemExit(1)  # The runner has an error of its own to report.
            order = Order.from_json(line)
            # A copy, as the function may change an item and then be tried again.
            item = Path(order.file) if order.file else copy.deepcopy(items[order.number])
            try:
                reply = Reply(value=_call(function, item, Path(order.out)))
            except BaseException as error:
                if scratch.preempted.exists() or os.getpid() != process_id:
                    raise
                reply = Reply(failure=failure_from(error, origin))
            metrics.flush()
            runner.sendall(reply.to_json() + b"\n")


def _call(function: Function, item: Any, out: Path) -> Any:
    """Call the function, and return its value as JSON."""
    value = function(item, out)
    if inspect.iscoroutine(value):
        import asyncio

        value = asyncio.run(value)
    converted = values.plain(to_json_value(value, _ShardPaths(item, out)))
    if len(json.dumps(converted, ensure_ascii=False).encode()) > MAX_VALUE_BYTES:
        raise PackagingError("A shard's value is past the limit of 64 KiB; save it in `out`.")
    return converted


@dataclass(frozen=True)
class _ShardPaths:
    """Names a file in ``out`` by its path there, and the shard's own file by its name."""

    item: Any
    out: Path

    def from_path(self, given: os.PathLike[str]) -> str:
        return self.from_text(os.fsdecode(given))

    def from_text(self, text: str) -> str:
        if isinstance(self.item, Path) and text == str(self.item):
            return self.item.name
        return text.removeprefix(f"{self.out}/") if text != str(self.out) else "."


def _run_plainly(source: Any, pattern: str, function: Function, max_failed: int) -> None:
    shards: Iterable[tuple[str, Any]]
    if isinstance(source, str | os.PathLike):
        names = list(shard_names.in_folder(source, pattern)) if Path(source).is_dir() else []
        if Path(source, INDEX_NAME).is_file():
            listed = shard_names.in_index(Path(source, INDEX_NAME))
            names = [name for name in names if hash(name) in listed]
        shards = [(name, Path(source, name)) for name in names]
        if not shards:
            raise ConfigurationError(f"{source} is no local folder with a file like {pattern!r}.")
    else:
        shards = ((shard_names.of_position(n), item) for n, item in enumerate(source))
    with (output_dir() / INDEX_NAME).open("w", encoding="utf-8") as index:
        for name, item in shards:
            (out := output_dir() / name).mkdir(parents=True, exist_ok=True)
            try:
                value, error = _call(function, item, out), None
            except Exception as raised:
                if (max_failed := max_failed - 1) < 0:
                    raise
                value, error = None, f"{type(raised).__qualname__}: {raised}"
            files = (str(path.relative_to(out)) for path in out.rglob("*") if path.is_file())
            index.write(index_line(name, value, error, () if error else files))
