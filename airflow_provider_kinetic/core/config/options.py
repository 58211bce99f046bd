"""A job's options, and the checks that they pass before anything is submitted."""

from __future__ import annotations

import dataclasses
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import PurePosixPath
from typing import Any, TypedDict

from airflow_provider_kinetic.core.config import accelerators, reservations
from airflow_provider_kinetic.core.config.data import Data
from airflow_provider_kinetic.core.config.env_vars import NAME, SecretRef
from airflow_provider_kinetic.exceptions import ConfigurationError

DEFAULT_CAPACITY_TIMEOUT = timedelta(hours=6)
DEFAULT_MAX_PREEMPTIONS = 10
MAX_HOSTS = 4096

Requirements = Sequence[str] | str | os.PathLike[str]
Quantity = str | int | float

_SYSTEM_FOLDERS = (
    *("/bin", "/dev", "/lib", "/proc", "/sys", "/usr/bin", "/usr/lib", "/usr/local/lib"),
    *("/etc/kinetic", "/var/lib/kinetic", "/var/tmp/kinetic", "/run/kinetic"),
)
_QUANTITY = re.compile(r"(\d+(\.\d*)?|\.\d+)(m|k|[KMGTPE]i|[MGTPE])?", re.ASCII)
_LABEL_VALUE = re.compile(r"[a-zA-Z0-9]([\w.-]{0,61}[a-zA-Z0-9])?", re.ASCII)
_DNS_LABEL = re.compile(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?")


@dataclass(frozen=True, kw_only=True)
class JobOptions:
    accelerator: str = "cpu"
    hosts: int | None = None
    backend: str | None = None
    spot: bool = False
    reservation: str | None = None
    flex_start: bool = False
    kueue_queue: str | None = None
    cpu: Quantity | None = None
    memory: Quantity | None = None
    disk: Quantity | None = None
    requirements: Requirements | None = None
    container_image: str | None = None
    capture_env_vars: Sequence[str] | None = None
    env_vars: Mapping[str, str | SecretRef] | None = None
    volumes: Mapping[str, Data] | None = None
    output_dir: str | os.PathLike[str] | None = None
    capacity_timeout: float | timedelta = DEFAULT_CAPACITY_TIMEOUT
    max_preemptions: int = DEFAULT_MAX_PREEMPTIONS
    project: str | None = None
    zone: str | None = None
    cluster: str | None = None
    namespace: str | None = None
    pod_override: Any = None

    def __post_init__(self) -> None:
        check({name: getattr(self, name) for name in OPTION_NAMES})

    @property
    def hardware(self) -> accelerators.Accelerator:
        hardware = accelerators.parse(self.accelerator, self.hosts)
        return dataclasses.replace(hardware, spot=hardware.spot or self.spot)

    @property
    def capacity_seconds(self) -> float:
        return _seconds(self.capacity_timeout)


class OptionArguments(TypedDict, total=False):
    """``JobOptions`` as keyword arguments, for type checkers."""

    accelerator: str
    hosts: int | None
    backend: str | None
    spot: bool
    reservation: str | None
    flex_start: bool
    kueue_queue: str | None
    cpu: Quantity | None
    memory: Quantity | None
    disk: Quantity | None
    requirements: Requirements | None
    container_image: str | None
    capture_env_vars: Sequence[str] | None
    env_vars: Mapping[str, str | SecretRef] | None
    volumes: Mapping[str, Data] | None
    output_dir: str | os.PathLike[str] | None
    capacity_timeout: float | timedelta
    max_preemptions: int
    project: str | None
    zone: str | None
    cluster: str | None
    namespace: str | None
    pod_override: Any


_DEFAULTS = {field.name: field.default for field in dataclasses.fields(JobOptions)}
OPTION_NAMES = tuple(_DEFAULTS)


def check(options: Mapping[str, Any]) -> None:
    """Check any subset of the options, alone and against each other."""
    for name, value in options.items():
        if value is None and _DEFAULTS[name] is None:
            continue
        if name in ("env_vars", "volumes") and isinstance(value, list | tuple):
            raise ConfigurationError(
                f"{name} is a list, as KubernetesPodOperator takes it, and Kinetic needs a dict; "
                f"if it comes from default_args, set {name}={{}} on this task."
            )
        is_valid, expected = _RULES[name]
        if not is_valid(value):
            shown = f"a {type(value).__name__}" if name in _NEVER_SHOWN else repr(value)[:80]
            raise ConfigurationError(f"{name} cannot be {shown}; give {expected}.")
    _check_variables(options.get("env_vars") or {})
    _check_volumes(options.get("volumes") or {})
    spot = options.get("spot")
    if "accelerator" in options:
        spot = accelerators.parse(options["accelerator"], options.get("hosts")).spot or spot
    sources = ["spot"] * bool(spot) + [n for n in ("reservation", "flex_start") if options.get(n)]
    if len(sources) > 1:
        raise ConfigurationError(
            f"{' and '.join(sources)} are different sources of capacity; keep one of them."
        )


def _check_variables(env_vars: Mapping[Any, object]) -> None:
    for name, value in env_vars.items():
        if not isinstance(name, str) or not NAME.fullmatch(name):
            raise ConfigurationError(
                f"env_vars has the name {name!r}; use letters, digits and underscores."
            )
        if name == "KINETIC_OUTPUT_DIR":
            raise ConfigurationError("env_vars cannot set KINETIC_OUTPUT_DIR; use output_dir=.")
        if not isinstance(value, str | SecretRef | int | float | os.PathLike):
            raise ConfigurationError(
                f"env_vars[{name!r}] is a {type(value).__name__}; give a string or a SecretRef."
            )


def _check_volumes(volumes: Mapping[str, object]) -> None:
    taken = [PurePosixPath(path) for path in _SYSTEM_FOLDERS]
    for given in volumes:
        path = PurePosixPath(given)
        if re.search(r"[:\0]|^//", given) or ".." in path.parts:
            raise ConfigurationError(
                f"volumes has the path {given!r}; give a plain one like '/data'."
            )
        if clash := next(
            (t for t in taken if t == path or t in path.parents or path in t.parents), None
        ):
            raise ConfigurationError(
                f"The volume {given!r} overlaps {clash}; give it a folder of its own, like '/data'."
            )
        taken.append(path)


def _seconds(duration: float | timedelta) -> float:
    return duration.total_seconds() if isinstance(duration, timedelta) else float(duration)


def _is_duration(value: Any) -> bool:
    return type(value) is not bool and (
        isinstance(value, int | float | timedelta) and 0 < _seconds(value) < math.inf
    )


def _is_quantity(value: object) -> bool:
    match = _QUANTITY.fullmatch(str(value)) if isinstance(value, Quantity) else None
    return match is not None and float(match[1]) > 0


def _is_size(value: object) -> bool:
    # "512m" is half a byte and 16 is sixteen bytes: valid to Kubernetes, and never meant.
    text = str(value)
    return _is_quantity(value) and (text[-1] in "ikMGTPE" or (text.isdigit() and len(text) > 6))


def _is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike) and bool(str(value).strip())


def _matching(pattern: re.Pattern[str] | str) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, str) and bool(re.fullmatch(pattern, value))


def _list_of(is_valid: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list | tuple) and all(map(is_valid, value))


def _is_volumes(value: object) -> bool:
    return isinstance(value, Mapping) and all(
        isinstance(path, str) and path.startswith("/") and isinstance(data, Data)
        for path, data in value.items()
    )


_FLAG = (lambda value: isinstance(value, bool), "True or False")
_SIZE = (_is_size, "a size such as '512Mi' or '16Gi'")
_LABEL = (_matching(_LABEL_VALUE), "a name of up to 63 letters, digits, '-', '_' and '.'")
_DNS_NAME = (_matching(_DNS_LABEL), "a name of up to 63 lower-case letters, digits and '-'")
_NEVER_SHOWN = ("env_vars", "pod_override")
_RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "accelerator": (lambda value: isinstance(value, str), "a name such as 'gpu-l4'"),
    "hosts": (
        lambda value: type(value) is int and 1 <= value <= MAX_HOSTS,
        f"a whole number from 1 to {MAX_HOSTS}",
    ),
    "backend": (_matching("gke|pathways"), "'gke' or 'pathways'"),
    "spot": _FLAG,
    "reservation": (
        _matching(reservations.PATTERN),
        "a reservation's name or, for a shared one, 'projects/PROJECT/reservations/NAME'",
    ),
    "flex_start": _FLAG,
    "kueue_queue": _LABEL,
    "cpu": (_is_quantity, "a number of cores such as 4 or '500m'"),
    "memory": _SIZE,
    "disk": _SIZE,
    "requirements": (
        lambda value: _is_path(value) or _list_of(lambda line: isinstance(line, str))(value),
        "a list of requirements or the path of a file",
    ),
    "container_image": (_matching(r"\w[\w.:/@-]*"), "'prebuilt', 'bundled' or an image's URI"),
    "capture_env_vars": (
        _list_of(_matching(rf"{NAME.pattern}\*?|\*")),
        "a list of names or prefixes, such as ['HF_TOKEN', 'KAGGLE_*']",
    ),
    "env_vars": (lambda value: isinstance(value, Mapping), "a dict of names to values"),
    "volumes": (_is_volumes, "a dict such as {'/data': Data('./data/')}"),
    "output_dir": (_is_path, "a gs:// URI or a directory"),
    "capacity_timeout": (_is_duration, "a positive number of seconds or a timedelta"),
    "max_preemptions": (
        lambda value: type(value) is int and value >= 0,
        "a whole number from 0 up",
    ),
    "project": (_matching(r"[a-z0-9][a-z0-9.:-]*"), "a Google Cloud project's id"),
    "zone": (_matching(_DNS_LABEL), "a zone or region such as 'us-central1-a'"),
    "cluster": _DNS_NAME,
    "namespace": _DNS_NAME,
    "pod_override": (
        lambda value: isinstance(value, Mapping) or type(value).__name__ == "V1Pod",
        "a dict or a V1Pod",
    ),
}
