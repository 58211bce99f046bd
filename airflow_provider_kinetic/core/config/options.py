"""A job's options, and the checks that they pass before anything is submitted."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import PurePosixPath
from typing import Any

from airflow_provider_kinetic.core.config import accelerators
from airflow_provider_kinetic.core.config import option_rules as rules
from airflow_provider_kinetic.core.config.data import Data, location_text
from airflow_provider_kinetic.core.config.env_vars import NAME, SecretRef
from airflow_provider_kinetic.exceptions import ConfigurationError

Requirements = Sequence[str] | str | os.PathLike[str]
Quantity = str | int | float
# The value of resume_from for the task instance's own job before it was cleared.
PREVIOUS = "previous"

_SYSTEM_FOLDERS = (
    *("/bin", "/dev", "/lib", "/proc", "/sys", "/usr/bin", "/usr/lib", "/usr/local/lib"),
    *("/etc/kinetic", "/var/lib/kinetic", "/var/tmp/kinetic", "/run/kinetic"),
)


def _option(rule: rules.Rule, default: object = None, *, templated: bool = False) -> Any:
    return dataclasses.field(default=default, metadata={"rule": rule, "templated": templated})


@dataclass(frozen=True, kw_only=True)
class JobOptions:
    """The definition of each job option: its type, default and rule, and whether it is templated.

    ``KineticOperator`` documents them, and names them in the signature that Airflow reads.
    """

    accelerator: str | Sequence[str] = _option(rules.ACCELERATOR, "cpu", templated=True)
    hosts: int | None = _option(rules.HOSTS)
    processes: int | str = _option(rules.PROCESSES, 1)
    workers: int | None = _option(rules.WORKERS)
    backend: str | None = _option(rules.BACKEND)
    spot: bool = _option(rules.FLAG, False)
    reservation: str | None = _option(rules.RESERVATION)
    flex_start: bool = _option(rules.FLAG, False)
    kueue_queue: str | None = _option(rules.LABEL)
    cpu: Quantity | None = _option(rules.CORES)
    memory: Quantity | Sequence[Quantity] | None = _option(rules.MEMORY)
    disk: Quantity | None = _option(rules.SIZE)
    requirements: Requirements | None = _option(rules.REQUIREMENTS)
    python: str | None = _option(rules.PYTHON)
    container_image: str | None = _option(rules.IMAGE, templated=True)
    capture_env_vars: Sequence[str] | None = _option(rules.VARIABLE_NAMES)
    env_vars: Mapping[str, str | SecretRef] | None = _option(rules.ENV_VARS, templated=True)
    volumes: Mapping[str, Data] | None = _option(rules.VOLUMES, templated=True)
    output_dir: str | os.PathLike[str] | None = _option(rules.OUTPUT_DIR, templated=True)
    resume_from: str | os.PathLike[str] | None = _option(rules.RESUME_FROM, templated=True)
    capacity_timeout: float | timedelta = _option(rules.DURATION, timedelta(hours=6))
    fallback_after: float | timedelta = _option(rules.DURATION, timedelta(minutes=2))
    stall_timeout: float | timedelta | None = _option(rules.DURATION)
    debug: bool = _option(rules.FLAG, False)
    cache: bool | timedelta = _option(rules.CACHE, False)
    max_preemptions: int = _option(rules.COUNT, 10)
    project: str | None = _option(rules.PROJECT, templated=True)
    zone: str | None = _option(rules.ZONE, templated=True)
    cluster: str | None = _option(rules.DNS_NAME, templated=True)
    namespace: str | None = _option(rules.DNS_NAME, templated=True)
    pod_override: Any = _option(rules.POD)

    def __post_init__(self) -> None:
        check({name: getattr(self, name) for name in OPTION_NAMES})

    @property
    def per_accelerator(self) -> list[JobOptions]:
        """The options with each of the accelerators in turn."""
        return [dataclasses.replace(self, accelerator=name) for name in _as_list(self.accelerator)]

    @property
    def accelerator_name(self) -> str:
        """The first accelerator, as the task spells it."""
        return str(_as_list(self.accelerator)[0]).strip()

    @property
    def memory_sizes(self) -> list[str]:
        return [str(size) for size in _as_list(self.memory or [])]

    @property
    def hardware(self) -> accelerators.Accelerator:
        """The hardware of the first accelerator."""
        hardware = accelerators.parse(self.accelerator_name, self.hosts)
        processes = self.processes
        if isinstance(processes, str):
            processes = hardware.chips_per_host if hardware.kind == "gpu" else 1
        hosts, spot = self.workers or hardware.hosts, hardware.spot or self.spot
        return dataclasses.replace(hardware, hosts=hosts, spot=spot, processes=processes)

    @property
    def capacity_seconds(self) -> float:
        return rules.to_seconds(self.capacity_timeout)

    @property
    def fallback_seconds(self) -> float:
        return rules.to_seconds(self.fallback_after)

    @property
    def uses_cache(self) -> bool:
        """Whether ``cache`` applies. A debugger needs the function to run, and can change it."""
        return bool(self.cache) and not self.debug

    @property
    def resume_source(self) -> str | None:
        """``resume_from`` as text, or None if it is what a template makes of no value."""
        text = (location_text(self.resume_from) or "").strip().removeprefix("file://").rstrip("/")
        return None if text in ("", "None") else text

    @property
    def stall_seconds(self) -> float | None:
        return None if self.stall_timeout is None else rules.to_seconds(self.stall_timeout)


_FIELDS = {field.name: field for field in dataclasses.fields(JobOptions)}
OPTION_NAMES = tuple(_FIELDS)
TEMPLATED_OPTIONS = tuple(name for name, field in _FIELDS.items() if field.metadata["templated"])


def check(options: Mapping[str, Any]) -> None:
    """Check any subset of the options, alone and against each other."""
    for name, value in options.items():
        if value is None and _FIELDS[name].default is None:
            continue
        if name in ("env_vars", "volumes") and isinstance(value, list | tuple):
            raise ConfigurationError(
                f"{name} is a list, as KubernetesPodOperator takes it, and Kinetic needs a dict; "
                f"if it comes from default_args, set {name}={{}} on this task."
            )
        rule = _FIELDS[name].metadata["rule"]
        if not rule.is_valid(value):
            shown = f"a {type(value).__name__}" if rule.may_hold_secrets else repr(value)[:80]
            raise ConfigurationError(f"{name} cannot be {shown}; give {rule.expected}.")
    _check_variables(options.get("env_vars") or {})
    _check_volumes(options.get("volumes") or {})
    sizes = list(map(rules.to_bytes, _as_list(options.get("memory") or [])))
    if sizes != sorted(set(sizes)):
        raise ConfigurationError(
            f"memory={options['memory']!r} does not rise; put the least first."
        )
    for name in _as_list(options.get("accelerator", [None])):
        _check_hardware(name, options)


def _as_list(value: object) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _check_hardware(accelerator: str | None, options: Mapping[str, Any]) -> None:
    sources = [name for name in ("spot", "reservation", "flex_start") if options.get(name)]
    if accelerator is not None:
        hardware = accelerators.parse(accelerator, options.get("hosts"))
        if hardware.hosts > 1 and options.get("workers"):
            raise ConfigurationError(
                f"Each of the workers that share Shards is one host, and {hardware} has several; "
                "leave out hosts=, or choose a smaller accelerator."
            )
        if hardware.spot and "spot" not in sources:
            sources.insert(0, "spot")
        if hardware.kind == "tpu" and options.get("processes", 1) not in (1, "auto"):
            raise ConfigurationError(
                f"processes={options['processes']} does not suit {hardware.name}, as one process "
                "takes all the chips of a TPU's host; leave it out, or give 'auto'."
            )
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
        for other in taken:
            if path.is_relative_to(other) or other.is_relative_to(path):
                raise ConfigurationError(
                    f"The volume {given!r} overlaps {other}; give it a folder of its own, like "
                    "'/data'."
                )
        taken.append(path)
