"""The accelerators that a job may ask for, and their names."""

from __future__ import annotations

import difflib
import math
import re
from dataclasses import dataclass, replace
from typing import Literal

from airflow_provider_kinetic.exceptions import ConfigurationError

# How a GKE node shows its accelerator.
RESOURCES = {"gpu": "nvidia.com/gpu", "tpu": "google.com/tpu"}
MODEL_LABELS = {
    "gpu": "cloud.google.com/gke-accelerator",
    "tpu": "cloud.google.com/gke-tpu-accelerator",
}
TOPOLOGY_LABEL = "cloud.google.com/gke-tpu-topology"
# Kinetic's name for the model of v3 nodes, and those that GKE gives them.
OTHER_LABELS = {"tpu-v3-podslice": ("tpu-v3-device", "tpu-v3-slice")}

_FLAT = ("1x1", "2x2", "2x4", "4x4", "4x8", "8x8", "8x16", "16x16")
_CUBIC = (
    *("2x2x1", "2x2x2", "2x2x4", "2x4x4", "4x4x4", "4x4x8"),
    *("4x8x8", "8x8x8", "8x8x16", "8x16x16", "16x16x16"),
)
_CHIPS_A_HOST = 4
_MOST_CHIPS = 9216


@dataclass(frozen=True)
class _Tpu:
    label: str
    topologies: tuple[str, ...]
    # The host counts with which 2x4 exists, the default first.
    hosts_of_eight: tuple[int, ...] = (2,)


_TPUS = {
    "v3": _Tpu("tpu-v3-podslice", _FLAT[1:]),
    "v4": _Tpu("tpu-v4-podslice", _CUBIC),
    "v5litepod": _Tpu("tpu-v5-lite-podslice", _FLAT, hosts_of_eight=(1, 2)),
    "v5p": _Tpu("tpu-v5p-slice", _CUBIC),
    "v6e": _Tpu("tpu-v6e-slice", _FLAT, hosts_of_eight=(2, 1)),
    "tpu7x": _Tpu("tpu7x", _CUBIC),
}
_ALIASES = {"v5e": "v5litepod", "7x": "tpu7x"}
_GPUS = {
    "t4": ("nvidia-tesla-t4", (1, 2, 4)),
    "v100": ("nvidia-tesla-v100", (1, 2, 4, 8)),
    "l4": ("nvidia-l4", (1, 2, 4, 8)),
    "a100": ("nvidia-tesla-a100", (1, 2, 4, 8, 16)),
    "a100-80gb": ("nvidia-a100-80gb", (1, 2, 4, 8)),
    "h100": ("nvidia-h100-80gb", (1, 2, 4, 8)),
    "h100-mega": ("nvidia-h100-mega-80gb", (8,)),
    "h200": ("nvidia-h200-141gb", (8,)),
    "b200": ("nvidia-b200", (8,)),
}
_NAME = re.compile(
    r"(?:(?P<kind>gpu|tpu)[-:])?(?P<model>[a-z0-9-]+?)"
    r"(?:x(?P<count>\d{1,4})|-(?P<size>\d{1,5}(?:x\d{1,3}){0,2}))?",
    re.ASCII,
)


@dataclass(frozen=True)
class Accelerator:
    name: str
    kind: Literal["cpu", "gpu", "tpu"]
    hosts: int = 1
    chips_per_host: int = 0
    label: str = ""
    topology: str = ""
    spot: bool = False

    def __str__(self) -> str:
        hosts = f"{self.hosts} host" + "s" * (self.hosts > 1)
        if self.kind == "cpu":
            return "cpu" if self.hosts == 1 else f"cpu ({hosts})"
        shape = f"{self.topology}: " if self.topology else ""
        chips = f"{self.chips_per_host} chip" + "s" * (self.chips_per_host > 1)
        return f"{self.name} ({shape}{hosts} with {chips})"


def names() -> list[str]:
    """Return the usual name of every accelerator."""
    gpus = [_gpu_name(model, count) for model, (_, counts) in _GPUS.items() for count in counts]
    tpus = [f"tpu-{model}-{_chips(t)}" for model, tpu in _TPUS.items() for t in tpu.topologies]
    return ["cpu", *gpus, *tpus]


def parse(name: str, hosts: int | None = None) -> Accelerator:
    text = name.strip().lower()
    bare = text.removesuffix(":spot")
    found = None
    if bare == "cpu":
        found = Accelerator("cpu", "cpu", hosts or 1)
    elif len(bare) < 40 and (match := _NAME.fullmatch(bare)):
        kind, model = match["kind"], _ALIASES.get(match["model"], match["model"])
        if model in _GPUS and kind != "tpu" and not match["size"]:
            found = _gpu(model, int(match["count"] or 1), hosts)
        elif model in _TPUS and kind != "gpu" and match["size"]:
            found = _tpu(model, match["size"], hosts)
    if found is None:
        raise ConfigurationError(
            f"accelerator={name[:60]!r} is not known; did you mean {_nearest(bare[:60])!r}?"
        )
    return replace(found, spot=bare != text)


def _gpu(model: str, count: int, hosts: int | None) -> Accelerator | None:
    label, counts = _GPUS[model]
    if count not in counts:
        return None
    return Accelerator(_gpu_name(model, count), "gpu", hosts or 1, count, label)


def _gpu_name(model: str, count: int) -> str:
    return f"gpu-{model}" if count == 1 else f"gpu-{model}x{count}"


def _tpu(model: str, size: str, hosts: int | None) -> Accelerator | None:
    tpu = _TPUS[model]
    topology = next((t for t in tpu.topologies if size in (t, str(_chips(t)))), None)
    if topology is None and not (tpu.topologies is _CUBIC and _is_built_of_cubes(size)):
        return None
    chips = _chips(topology or size)
    name = f"tpu-{model}-{chips if topology else size}"
    possible = tpu.hosts_of_eight if chips == 8 else (max(1, chips // _CHIPS_A_HOST),)
    if hosts is not None and hosts not in possible:
        raise ConfigurationError(
            f"{name} has {' or '.join(map(str, sorted(possible)))} host(s), not hosts={hosts}; "
            "leave hosts out or choose another slice."
        )
    hosts = hosts or possible[0]
    return Accelerator(name, "tpu", hosts, chips // hosts, tpu.label, topology or size)


def _is_built_of_cubes(size: str) -> bool:
    sides = size.split("x")
    regular = all(not side.startswith("0") and int(side) % 4 == 0 for side in sides)
    return len(sides) == 3 and regular and _chips(size) <= _MOST_CHIPS


def _chips(topology: str) -> int:
    return math.prod(map(int, topology.split("x")))


def _nearest(text: str) -> str:
    match = _NAME.fullmatch(text)
    if match and (model := _ALIASES.get(match["model"], match["model"])) in _GPUS | _TPUS:
        wanted = max(1, _chips(match["size"] or match["count"] or "1"))
        if model in _GPUS:
            sizes = {count: _gpu_name(model, count) for count in _GPUS[model][1]}
        else:
            sizes = {_chips(t): f"tpu-{model}-{_chips(t)}" for t in _TPUS[model].topologies}
        return sizes[min(sizes, key=lambda chips: abs(math.log(chips / wanted)))]
    spellings = {name[4:]: name for name in names()[1:]} | {name: name for name in names()}
    spellings |= {label: _gpu_name(model, counts[0]) for model, (label, counts) in _GPUS.items()}
    spellings |= {"gpu": "gpu-l4", "tpu": "tpu-v5litepod-4"}
    return spellings[difflib.get_close_matches(text, spellings, n=1, cutoff=0)[0]]
