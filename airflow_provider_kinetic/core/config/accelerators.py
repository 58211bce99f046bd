"""The supported GPUs and TPUs, and the parser for their names."""

from __future__ import annotations

import difflib
import math
import re
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from airflow_provider_kinetic.exceptions import ConfigurationError

# The resource names by which a node advertises its accelerator.
RESOURCES = {"gpu": "nvidia.com/gpu", "tpu": "google.com/tpu"}

_TOPOLOGIES_2D = ("1x1", "2x2", "2x4", "4x4", "4x8", "8x8", "8x16", "16x16")
_TOPOLOGIES_3D = (
    *("2x2x1", "2x2x2", "2x2x4", "2x4x4", "4x4x4", "4x4x8"),
    *("4x8x8", "8x8x8", "8x8x16", "8x16x16", "16x16x16"),
)
_CHIPS_PER_HOST = 4
_MAX_CHIPS = 9216


@dataclass(frozen=True)
class _Tpu:
    """One TPU generation: a chip's memory in GB, its node label and its standard topologies."""

    memory: int
    label: str
    topologies: tuple[str, ...]
    # The host counts in which the 8-chip slice is available, the default first.
    hosts_of_eight: tuple[int, ...] = (2,)


_TPUS = {
    "v3": _Tpu(32, "tpu-v3-podslice", _TOPOLOGIES_2D[1:]),
    "v4": _Tpu(32, "tpu-v4-podslice", _TOPOLOGIES_3D),
    "v5litepod": _Tpu(16, "tpu-v5-lite-podslice", _TOPOLOGIES_2D, hosts_of_eight=(1, 2)),
    "v5p": _Tpu(95, "tpu-v5p-slice", _TOPOLOGIES_3D),
    "v6e": _Tpu(32, "tpu-v6e-slice", _TOPOLOGIES_2D, hosts_of_eight=(2, 1)),
    "tpu7x": _Tpu(192, "tpu7x", _TOPOLOGIES_3D),
}
_ALIASES = {"v5e": "v5litepod", "7x": "tpu7x"}
_GPU_COUNTS = (1, 2, 4, 8)


class _Gpu(NamedTuple):
    """One GPU model: its memory in GB, its label if GKE has it, and its counts on one host."""

    # A model that comes in several sizes has its smallest.
    memory: int
    label: str = ""
    counts: tuple[int, ...] = _GPU_COUNTS


_GPUS = {
    "t4": _Gpu(16, "nvidia-tesla-t4"),
    "v100": _Gpu(16, "nvidia-tesla-v100"),
    "a10": _Gpu(24),
    "a10g": _Gpu(24),
    "a40": _Gpu(48),
    "l4": _Gpu(24, "nvidia-l4"),
    "l40": _Gpu(48),
    "l40s": _Gpu(48),
    "a100": _Gpu(40, "nvidia-tesla-a100", (*_GPU_COUNTS, 16)),
    "a100-80gb": _Gpu(80, "nvidia-a100-80gb"),
    "h100": _Gpu(80, "nvidia-h100-80gb"),
    "h100-mega": _Gpu(80, "nvidia-h100-mega-80gb", (8,)),
    "h200": _Gpu(141, "nvidia-h200-141gb"),
    "b200": _Gpu(180, "nvidia-b200"),
}
# The name for any model, as in gpux4, and the most GPUs that it may ask for.
_ANY_GPU = "gpu"
_MAX_GPUS = 16
_NAME = re.compile(
    r"(?:(?P<kind>gpu|tpu)[-:])?(?P<model>[a-z0-9-]+?)"
    r"(?:x(?P<count>\d{1,4})|-(?P<size>\d{1,5}(?:x\d{1,3}){0,2}))?",
    re.ASCII,
)


@dataclass(frozen=True)
class Accelerator:
    """The hardware that a job runs on, as parsed from a name such as ``gpu-l4``."""

    name: str
    kind: Literal["cpu", "gpu", "tpu"]
    hosts: int = 1
    chips_per_host: int = 0
    # The value of GKE's accelerator label on matching nodes.
    label: str = ""
    topology: str = ""
    spot: bool = False
    # How many processes share each host.
    processes: int = 1
    # Such as "l4" or "v6e". It is empty for the CPU, and for a GPU of any model.
    model: str = ""

    @property
    def chips(self) -> int:
        return self.hosts * self.chips_per_host

    @property
    def chip_memory(self) -> int:
        """The memory of one chip in GB, or 0 if the model is not known."""
        chip = _GPUS.get(self.model) or _TPUS.get(self.model)
        return chip.memory if chip else 0

    def fits_host(self, chips: int) -> bool:
        """Return whether it can run on a host with so many chips. It needs all of a TPU's."""
        return chips >= self.chips_per_host if self.kind == "gpu" else chips == self.chips_per_host

    def runs_on(self, node: Accelerator) -> bool:
        """Return whether a node with the accelerator ``node`` can be one of the job's hosts."""
        is_same = (node.kind, node.topology) == (self.kind, self.topology)
        return is_same and self.model in ("", node.model) and self.fits_host(node.chips_per_host)

    def __str__(self) -> str:
        hosts = f"{self.hosts} {'hosts' if self.hosts > 1 else 'host'}"
        if self.kind == "cpu":
            return "cpu" if self.hosts == 1 else f"cpu ({hosts})"
        shape = f"{self.topology}: " if self.topology else ""
        chips = f"{self.chips_per_host} {'chips' if self.chips_per_host > 1 else 'chip'}"
        return f"{self.name} ({shape}{hosts} with {chips})"


def names() -> list[str]:
    """Return the canonical name of every accelerator, with 'cpu' first."""
    gpus = [_gpu_name(model, count) for model, gpu in _GPUS.items() for count in gpu.counts]
    tpus = [f"tpu-{model}-{_chips(t)}" for model, tpu in _TPUS.items() for t in tpu.topologies]
    return ["cpu", *(_gpu_name("", count) for count in _GPU_COUNTS), *gpus, *tpus]


def all_shapes() -> list[Accelerator]:
    """Return every named GPU and TPU, including the TPU shapes with a non-default host count."""
    other_hosts = [parse("v5litepod-8", hosts=2), parse("v6e-8", hosts=1)]
    return [*map(parse, names()[1:]), *other_hosts]


def parse(name: str, hosts: int | None = None) -> Accelerator:
    """Parse a name such as ``gpu-a100x4``, ``v5e-2x4`` or ``l4:spot``.

    Raises ``ConfigurationError`` for an unknown name, or a TPU that cannot have ``hosts`` hosts.
    """
    text = name.strip().lower()
    base = text.removesuffix(":spot")
    accelerator = None
    if base == "cpu":
        accelerator = Accelerator("cpu", "cpu", hosts or 1)
    elif len(base) < 40 and (match := _NAME.fullmatch(base)):
        kind, model = match["kind"], _ALIASES.get(match["model"], match["model"])
        if model == _ANY_GPU and not kind and not match["size"]:
            accelerator = _gpu("", int(match["count"] or 1), hosts)
        elif model in _GPUS and kind != "tpu" and not match["size"]:
            accelerator = _gpu(model, int(match["count"] or 1), hosts)
        elif model in _TPUS and kind != "gpu" and match["size"]:
            accelerator = _tpu(model, match["size"], hosts)
    if accelerator is None:
        raise ConfigurationError(
            f"accelerator={name[:60]!r} is not known; did you mean {_closest_name(base[:60])!r}?"
        )
    return replace(accelerator, spot=base != text)


def _gpu(model: str, count: int, hosts: int | None) -> Accelerator | None:
    gpu = _GPUS[model] if model else _Gpu(0, counts=tuple(range(1, _MAX_GPUS + 1)))
    if count not in gpu.counts:
        return None
    return Accelerator(_gpu_name(model, count), "gpu", hosts or 1, count, gpu.label, model=model)


def _gpu_name(model: str, count: int) -> str:
    name = f"gpu-{model}" if model else _ANY_GPU
    return name if count == 1 else f"{name}x{count}"


def _tpu(model: str, size: str, hosts: int | None) -> Accelerator | None:
    tpu = _TPUS[model]
    topology = next((t for t in tpu.topologies if size in (t, str(_chips(t)))), None)
    if topology is None and not (tpu.topologies is _TOPOLOGIES_3D and _is_custom_topology(size)):
        return None
    chips = _chips(topology or size)
    name = f"tpu-{model}-{chips if topology else size}"
    host_counts = tpu.hosts_of_eight if chips == 8 else (max(1, chips // _CHIPS_PER_HOST),)
    if hosts is not None and hosts not in host_counts:
        raise ConfigurationError(
            f"{name} has {' or '.join(map(str, sorted(host_counts)))} host(s), not hosts={hosts}; "
            "leave hosts out or choose another slice."
        )
    hosts = hosts or host_counts[0]
    return Accelerator(name, "tpu", hosts, chips // hosts, tpu.label, topology or size, model=model)


def _is_custom_topology(size: str) -> bool:
    """Return whether ``size`` is a 3D topology of whole 4x4x4 cubes, within the chip limit."""
    sides = size.split("x")
    regular = all(not side.startswith("0") and int(side) % 4 == 0 for side in sides)
    return len(sides) == 3 and regular and _chips(size) <= _MAX_CHIPS


def _chips(topology: str) -> int:
    return math.prod(map(int, topology.split("x")))


def _closest_name(text: str) -> str:
    """Return the valid name to suggest for an unknown one."""
    match = _NAME.fullmatch(text)
    if match and (model := _ALIASES.get(match["model"], match["model"])) in _GPUS | _TPUS:
        requested = max(1, _chips(match["size"] or match["count"] or "1"))
        if model in _GPUS:
            sizes = {count: _gpu_name(model, count) for count in _GPUS[model].counts}
        else:
            sizes = {_chips(t): f"tpu-{model}-{_chips(t)}" for t in _TPUS[model].topologies}
        return sizes[min(sizes, key=lambda chips: abs(math.log(chips / requested)))]
    spellings = {name.partition("-")[2]: name for name in names()} | {
        name: name for name in names()
    }
    for model, gpu in _GPUS.items():
        spellings[gpu.label or f"nvidia-{model}"] = _gpu_name(model, gpu.counts[0])
    spellings |= {"tpu": "tpu-v5litepod-4", "": "cpu"}
    return spellings[difflib.get_close_matches(text, spellings, n=1, cutoff=0)[0]]
