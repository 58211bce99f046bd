"""Running a task as local jobs, and preempting one at a chosen call."""

from __future__ import annotations

import json
import random
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from airflow_provider_kinetic.airflow_support.secrets import SECRET_READERS
from airflow_provider_kinetic.core.aio import run_blocking
from airflow_provider_kinetic.core.config.connection import ConnectionConfig
from airflow_provider_kinetic.core.config.identity import Identity
from airflow_provider_kinetic.core.config.options import JobOptions
from airflow_provider_kinetic.core.monitor.listener import Listener
from airflow_provider_kinetic.core.payload.request import Request
from airflow_provider_kinetic.exceptions import ConfigurationError
from airflow_provider_kinetic.execution.validation import is_rendered_later
from airflow_provider_kinetic.runtime.contract.protocol import HASH_SEED_VARIABLE, Points, Result
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles
from airflow_provider_kinetic.runtime.user import rehearsal
from airflow_provider_kinetic.runtime.user.rehearsal import COMMIT, POLL, SOLO_COMMIT
from airflow_provider_kinetic.runtime.user.shards import Shards
from airflow_provider_kinetic.standalone import api
from airflow_provider_kinetic.standalone.settings import Settings

# What a function can notice. The other options are about the cluster, the store or the cache.
_KEPT_OPTIONS = (
    *("accelerator", "hosts", "processes", "requirements", "python"),
    *("capture_env_vars", "env_vars", "volumes"),
)


class Preemption(NamedTuple):
    """The call at which a job is preempted."""

    kind: str
    number: int

    def __str__(self) -> str:
        if self.kind == POLL:
            return f"at call {self.number} of preempted()"
        return f"after commit {self.number}"


@dataclass(frozen=True)
class Run:
    """A job that has ended, and the folder with the calls that its processes made."""

    files: JobFiles
    outcome: Result
    calls: Path

    def count(self, kind: str, attempt: int = 1) -> int:
        """Return the most calls of a kind that any one process made."""
        counts = (file.read_text().count(kind) for file in self.calls.glob(f"{attempt}-*"))
        return max(counts, default=0)

    def outputs(self) -> dict[str, Path]:
        folder = Path(self.files.default_output_uri)
        return {f"./{p.relative_to(folder)}": p for p in folder.rglob("*") if p.is_file()}

    def points(self, attempt: int) -> dict[str, list[tuple[int, float]]]:
        """Return every point of each metric, from the lowest host that logs it."""
        found: dict[str, list[tuple[int, float]]] = {}
        folder = Path(self.files.store.uri, self.files.attempt_key(attempt, ""))
        for host in sorted(folder.glob("metrics*"), key=lambda each: (len(each.name), each.name)):
            of_lower_hosts = set(found)
            for chunk in sorted(host.glob("*.json")):
                for name, rows in Points.from_json(chunk.read_bytes()).metrics.items():
                    if name not in of_lower_hosts:
                        found.setdefault(name, []).extend((s, float(v)) for s, v, _ in rows)
        return found


class LocalTask:
    """A call of a task, which runs on this machine with a store in ``folder``."""

    def __init__(
        self, task: Any, args: tuple[Any, ...], kwargs: dict[str, Any], folder: Path
    ) -> None:
        if not callable(task):
            raise ConfigurationError(
                "check_resume takes the task itself, then its arguments: check_resume(train, 20)."
            )
        is_airflows = hasattr(task, "operator_class")
        is_script = isinstance(task, api.RemoteFunction)
        function = task.function if is_airflows or is_script else task
        options = task.kwargs if is_airflows else vars(task._options) if is_script else {}
        kwargs = {**options.get("op_kwargs", {}), **kwargs}
        if any(isinstance(value, Shards) for value in (*args, *kwargs.values())):
            raise ConfigurationError("A task with Shards needs no checkpoint; test it under job().")
        call = api.script_call(function, args, kwargs)
        if is_airflows and call.script_dir:
            # The DAG file was imported from the root of its bundle.
            depth = function.__module__.count(".")
            root = [call.script_dir, *call.script_dir.parents][depth]
            call = replace(call, bundle_root=root, base_dir=call.script_dir, script_dir=None)
        self._call, self._options, self._folder = call, _local_options(options), folder
        self._hash_seed = random.SystemRandom().randrange(2**31)

    def run(self, preemption: Preemption | None = None) -> Run:
        """Run a job to its end, printing its log. Raise if it fails."""
        print("check_resume:", f"preempting a run {preemption}" if preemption else "a run alone")
        identity = Identity(slot=uuid.uuid4().hex)
        (calls := self._folder / identity.slot).mkdir()
        plan = {rehearsal.VARIABLE: json.dumps([str(calls), *(preemption or ())])}
        env_vars = {**(self._options.env_vars or {}), **plan}
        # A set's order changes at a restart, and libraries write sets into files. The second run
        # alone gets the restart's order, so that it always shows such a difference to be noise.
        env_vars[HASH_SEED_VARIABLE] = str(self._hash_seed)
        if preemption:
            self._hash_seed += 1
        conn = ConnectionConfig.from_fields("test", {"target": "local"}, self._folder / "store")
        request = Request(
            call=self._call,
            options=replace(self._options, env_vars=env_vars),
            conn=conn,
            identity=identity,
            secrets=SECRET_READERS,
        )
        client = Settings(conn, {}).connect()
        job = client.job(identity.job_id())
        try:
            run_blocking(client.start(job, request, print))
            outcome = run_blocking(job.wait(Listener(note=print, line=print), None))
        except BaseException:
            run_blocking(job.stop())
            raise
        if outcome.failure and preemption:
            message = f"Preempted {preemption}, the task failed: {outcome.failure.message}"
            raise AssertionError(message) from outcome.failure.to_error()
        if outcome.failure:
            raise outcome.failure.to_error()
        return Run(job.files, outcome, calls)


def _local_options(given: Mapping[str, Any]) -> JobOptions:
    options = {name: given[name] for name in _KEPT_OPTIONS if given.get(name) is not None}
    if _has_template(options.get("accelerator")):
        print("check_resume: the accelerator is a template, so the task runs on the CPU")
        del options["accelerator"]
    if name := next((name for name in options if _has_template(options[name])), None):
        raise ConfigurationError(
            f"Only Airflow can render the task's {name}; check task.override({name}=...) instead."
        )
    return JobOptions(**options)


def _has_template(value: object) -> bool:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return any(map(_has_template, value))
    return is_rendered_later(value)


def plan_preemption(alone: Run) -> Preemption:
    """Choose a call after the middle of a run, and before its last."""
    kind = POLL if alone.count(POLL) > 1 else max(COMMIT, SOLO_COMMIT, key=alone.count)
    if (total := alone.count(kind)) < 2:
        did = "committed only once" if total else "never committed"
        raise AssertionError(
            f"The task {did}, so a preemption in mid-run would lose all its work. Save in "
            "output_dir() and call commit() as it goes, and give it enough steps to do so twice."
        )
    # A prime past the middle ends no epoch, where a forgotten place in the data would not show.
    later = range(total // 2 + 1, total)
    return Preemption(kind, next((n for n in later if all(n % d for d in range(2, n))), 1))


def check_restart(alone: Run, resumed: Run, preemption: Preemption) -> None:
    """Raise ``AssertionError`` unless the job was restarted from a commit, and went on from it."""
    if not resumed.files.record(2):
        raise AssertionError(
            f"The task was to be preempted {preemption}, and ended without. Does it keep files "
            "outside output_dir(), commit by the clock, or call preempted() in only some processes?"
        )
    timesheet = resumed.files.activity(2).timesheet
    if timesheet is None or timesheet.restored_from is None:
        raise AssertionError(
            f"The task had never committed when it was preempted {preemption}. Save and call "
            "commit() when preempted() is True."
        )
    if not resumed.count(preemption.kind, 2):
        raise AssertionError(
            f"The task had nothing left to do after it was preempted {preemption}. Commit and "
            "return as soon as preempted() is True, and go on from that step."
        )
    whole, before, after = alone.points(1), resumed.points(1), resumed.points(2)
    has_logged_all_again = any(
        len(before.get(name, ())) > 1 and len(after.get(name, ())) >= len(points)
        for name, points in whole.items()
    )
    if has_logged_all_again or resumed.count(preemption.kind, 2) >= alone.count(preemption.kind):
        raise AssertionError(
            f"The task started over after it was preempted {preemption}. Load the checkpoint from "
            "output_dir() if it is there, and go on from its step."
        )
