"""Comparing a resumed run with two that were left alone, whose own differences are noise."""

from __future__ import annotations

import hashlib
import math
import pickletools
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from airflow_provider_kinetic.runtime.contract import values
from airflow_provider_kinetic.runtime.contract.name_lists import first_few
from airflow_provider_kinetic.runtime.stores.local_files import digest_of
from airflow_provider_kinetic.testing.runs import Run

Curve = dict[int, float]
Digests = dict[str, str]

# Shares of a metric's largest value. Several processes add up in another order after a restart.
_ROUNDING, _GROUP_ROUNDING, _MOST_NOISE = 1e-6, 1e-4, 1e-2
# A noisy metric is at fault if this many points are off by this many times its noise.
_NOISY_POINTS, _NOISE_FACTOR = 3, 10
_TIMING = re.compile(r"time|elapsed|sec|duration|speed|throughput", re.IGNORECASE)
# These agree whatever becomes of the model.
_SCHEDULE = re.compile(r"(?<![a-z])(lr|learning.rate|epochs?|steps?)(?![a-z])", re.IGNORECASE)
_VALUE = re.compile("INT|LONG[14]|FLOAT|TRUE|FALSE|BYTES")
_CHECKPOINT = re.compile("checkpoint|ckpt", re.IGNORECASE)


class Comparison:
    """``problem`` says why a resumed run fails, if it does, and ``doubts`` what else differs."""

    def __init__(self, resumed: Run, alone: Run, again: Run) -> None:
        self.doubts: list[str] = []
        self._faults: list[tuple[float, str]] = []
        # The numbers that agree and depend on the training, and those too noisy to compare.
        self._witnesses: list[str] = []
        self._noisy: list[str] = []
        is_group = len(list(alone.calls.glob("1-*"))) > 1
        self._rounding = _GROUP_ROUNDING if is_group else _ROUNDING
        self._is_inexact = is_group
        self._restored = resumed.files.activity(2).restored
        curves, items = zip(*map(_read, (resumed, alone, again)), strict=True)
        for name in curves[1]:
            self._compare_curves(name, *(each.get(name, {}) for each in curves))
        self.doubts += [f"{name}, which is new" for name in curves[0].keys() - curves[1].keys()]
        faults = [text for _, text in sorted(self._faults, key=lambda fault: fault[0])[:5]]
        if files := self._compare_items(*items):
            faults.append(f"These differ: {_some(files)}")
        sizes = {name: file.stat().st_size for name, file in alone.outputs().items()}
        largest = max(sizes, key=sizes.__getitem__, default="result")
        has_proof = self._witnesses or items[0].get(largest) == items[1].get(largest)
        self.problem = ""
        if faults:
            self.problem = "\n  ".join(["It did not end as it does when left alone:", *faults]) + (
                "\nSave and load all that training changes: the weights, the optimizer, the "
                "scheduler, the random state and the place in the data."
            )
        elif not has_proof or any("loss" in name.lower() for name in self._noisy):
            self.problem = (
                f"Two runs that were left alone differ too, in {_some(self._noisy or [largest])}, "
                "so a fault would not show. Seed the task, and log its loss at each step."
            )

    def _compare_curves(self, name: str, resumed: Curve, alone: Curve, again: Curve) -> None:
        last, ours = max(alone), max(resumed, default=None)
        steps = sorted(resumed.keys() & alone.keys() & again.keys())
        scale = max(filter(math.isfinite, map(abs, alone.values())), default=0)
        noise = max((_distance(alone[step], again[step]) for step in steps), default=0)
        gaps = {s: min(_distance(resumed[s], run[s]) for run in (alone, again)) for s in steps}
        limit = max(_NOISE_FACTOR * noise, (_GROUP_ROUNDING if noise else self._rounding) * scale)
        off = [step for step in steps if gaps[step] > limit]
        later = [step for step in steps if step > self._restored.get(name, -1)]
        is_timing = noise > 0 and _TIMING.search(name)
        if len(off) >= (_NOISY_POINTS if noise else 1) and not is_timing:
            if off == later[:1] and len(later) > 1:
                self.doubts.append(f"{name} at step {off[0]} alone, like a mean that began again")
                return
            step, is_result = off[0], name.partition("[")[0] == "result"
            where = "" if is_result else f" at step {step}"
            text = f"{name}{where} is {resumed[step]:.8g}, and {alone[step]:.8g} when left alone"
            self._faults.append((math.inf if is_result or len(alone) == 1 else step, text))
        elif ours != last == max(again, default=None):
            ends = "is missing" if ours is None else f"ends at step {ours}, and not at {last}"
            self._faults.append((last, f"{name} {ends}"))
        elif is_timing or off or not steps or noise > _MOST_NOISE * scale:
            if not is_timing and max([noise, *gaps.values()]) > _MOST_NOISE * scale:
                self._noisy.append(name)
            self.doubts.append(f"{name}, which also differs between runs that are left alone")
        else:
            if later and not _SCHEDULE.search(name):
                self._witnesses.append(name)
            if gap := max(noise, *gaps.values()):
                self._is_inexact = True
                self.doubts.append(f"{name}, off by {gap:.2g} where {limit:.2g} is allowed")
            if missing := (alone.keys() & again.keys()) - resumed.keys():
                self.doubts.append(f"{name}, which has no point at step {min(missing)}")

    def _compare_items(self, resumed: Digests, alone: Digests, again: Digests) -> list[str]:
        """Return the files, and the parts of the result, whose difference is a fault."""
        faults, may_excuse = [], self._witnesses and not self._faults
        excused: dict[str, list[str]] = {}
        for name in sorted(resumed.keys() | alone.keys()):
            is_file = name.startswith("./")
            if resumed.get(name) == alone.get(name):
                continue
            if alone.get(name) != again.get(name):
                reason = "what also differs between runs that are left alone"
            elif is_file and name not in alone:
                reason = "files that only the resumed run has"
            elif may_excuse and is_file and _is_bookkeeping(Path(name)):
                reason = "checkpoints and logs, as the metrics agree"
            elif may_excuse and is_file and self._is_inexact and name in resumed:
                reason = "files that rounding may have changed, as the metrics agree"
            else:
                faults.append(name)
                continue
            excused.setdefault(reason, []).append(name)
        self.doubts += [f"{reason}: {_some(names)}" for reason, names in excused.items()]
        return faults


def _is_bookkeeping(file: Path) -> bool:
    """Return whether a file may record how a run went, and not only what it learned.

    A folder's name is not enough, as people save their final model in ``checkpoints/``.
    """
    if file.suffix == ".safetensors":
        return False
    folder = str(file.parent)
    is_in_a_step = _CHECKPOINT.search(folder) and re.search(r"\d", folder)
    return bool(file.suffix == ".log" or _CHECKPOINT.search(file.name) or is_in_a_step)


def _read(run: Run) -> tuple[dict[str, Curve], dict[str, str]]:
    """Return a run's numbers as curves, and a digest of all else that it made."""
    curves: dict[str, Curve] = {}
    for attempt in (1, 2):
        for name, points in run.points(attempt).items():
            curves.setdefault(name, {}).update(points)
    items, folder = {}, run.files.default_output_uri
    for name, value in _leaves("result", values.plain(run.outcome.value)):
        if isinstance(value, float):
            curves[name] = {0: value}
        else:
            items[name] = repr(value).replace(folder, "")
    items |= {name: _digest(file) for name, file in run.outputs().items()}
    pickled = Path(run.files.store.uri, run.files.value_key(2 if run.files.record(2) else 1))
    if run.outcome.value is None and pickled.exists():  # A script's result that is not JSON.
        items["result"] = digest_of(pickled)
    return curves, items


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(f"{name}[{key!r}]", inner)
    else:
        yield name, value


def _digest(file: Path) -> str:
    """Hash a file. PyTorch, Keras and NumPy save zips, whose bytes vary with equal values."""
    if not zipfile.is_zipfile(file):
        return digest_of(file)
    digest = hashlib.sha256()
    with zipfile.ZipFile(file) as archive:
        for member in sorted(archive.namelist()):
            data = archive.read(member)
            if member.endswith("/data.pkl"):  # Which of its strings are one object does not count.
                steps = [(op.name, arg) for op, arg, _ in pickletools.genops(data)]
                texts = sorted({arg for _, arg in steps if isinstance(arg, str)})
                data = repr([texts, [step for step in steps if _VALUE.search(step[0])]]).encode()
            # Keras's settings hold a date, and the addresses of objects.
            is_settings = file.suffix == ".keras" and member.endswith(".json")
            if not is_settings and not member.endswith("/serialization_id"):
                digest.update(data)
    return digest.hexdigest()


def _distance(one: float, other: float) -> float:
    if math.isfinite(one) and math.isfinite(other):
        return abs(one - other)
    return 0 if repr(one) == repr(other) else math.inf


def _some(names: list[str]) -> str:
    return first_few([name.removeprefix("./") for name in names], 8)
