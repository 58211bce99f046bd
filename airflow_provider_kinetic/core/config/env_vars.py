"""The environment variables that a job gets."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from airflow_provider_kinetic.exceptions import ConfigurationError
from airflow_provider_kinetic.runtime.process.masking import SENSITIVE_NAME, SHORTEST_SECRET

NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
# Linux refuses to start a process with a variable of 128 KiB.
MAX_VALUE_BYTES = 120 * 1024

_SHORTEST_RARE_TEXT = 8
# As in MAX_TOKENS=4096 and ADD_EOS_TOKEN=false.
_PLAIN_SETTING = re.compile(r"true|false|none|\d{1,7}", re.IGNORECASE)
# These describe the worker's machine or Airflow itself, and would break or overpower a job.
_NEVER_BY_WILDCARD = (
    *(
        "PATH",
        "HOME",
        "PWD",
        "OLDPWD",
        "SHELL",
        "SHLVL",
        "USER",
        "LOGNAME",
        "HOSTNAME",
        "TERM",
        "_",
    ),
    *("TMPDIR", "TMP", "TEMP", "LANG", "LC_*", "LD_*", "DYLD_*", "XDG_*", "SSH_*"),
    *("PYTHON*", "VIRTUAL_ENV*", "CONDA_*", "PYENV_*", "AIRFLOW*", "_AIRFLOW*", "KUBE*"),
    *("KERAS_BACKEND", "JAX_PLATFORM*", "XLA_FLAGS", "TPU_*", "CUDA_*", "NVIDIA_*", "KINETIC_*"),
    "GOOGLE_APPLICATION_CREDENTIALS",
)


@dataclass(frozen=True, repr=False)
class SecretRef:
    """A value for ``env_vars`` that is read when the task runs and masked in the job's log."""

    _kind: Literal["variable", "connection", "kubernetes"]
    _address: tuple[str, ...]

    def __post_init__(self) -> None:
        if not all(isinstance(part, str) and part for part in self._address):
            raise ConfigurationError(f"{self!r} has an empty or non-text argument; give names.")

    @classmethod
    def variable(cls, key: str) -> SecretRef:
        """Refer to an Airflow Variable."""
        return cls("variable", (key,))

    @classmethod
    def connection(cls, conn_id: str, field: str) -> SecretRef:
        """Refer to a connection's ``password``, ``login`` or the like, or to a key of its extra."""
        return cls("connection", (conn_id, field))

    @classmethod
    def kubernetes(cls, name: str, key: str) -> SecretRef:
        """Refer to a key of a Secret in the job's namespace. Airflow never sees the value."""
        return cls("kubernetes", (name, key))

    def __repr__(self) -> str:
        return f"SecretRef.{self._kind}({', '.join(map(repr, self._address))})"


# XCom stores this path, and [core] allowed_deserialization_classes may name it.
SecretRef.__module__ = "airflow_provider_kinetic.core.variables"


@dataclass(frozen=True)
class SecretReaders:
    variable: Callable[[str], str]
    connection: Callable[[str, str], str]


@dataclass
class JobVariables:
    values: dict[str, str] = field(default_factory=dict, repr=False)
    masked: set[str] = field(default_factory=set)
    from_cluster: dict[str, tuple[str, ...]] = field(default_factory=dict)
    unmatched: list[str] = field(default_factory=list)


def gather(
    env_vars: Mapping[str, object],
    patterns: Iterable[str],
    environ: Mapping[str, str],
    readers: SecretReaders,
) -> JobVariables:
    variables = JobVariables()
    for pattern in patterns:
        if not (captured := _capture(pattern, environ)):
            variables.unmatched.append(pattern)
        variables.values.update(captured)
    for name, value in env_vars.items():
        if not isinstance(value, SecretRef):
            variables.values[name] = str(value)
            continue
        variables.masked.add(name)
        if value._kind == "kubernetes":
            variables.values.pop(name, None)
            variables.from_cluster[name] = value._address
        else:
            variables.values[name] = getattr(readers, value._kind)(*value._address)
    for name, text in variables.values.items():
        if "\0" in text or len(text.encode(errors="replace")) > MAX_VALUE_BYTES:
            raise ConfigurationError(
                f"The variable {name} holds a NUL character or over 120 KiB, which a process's "
                "environment cannot carry; pass it as a file with Data."
            )
    variables.masked.update(sensitive(variables.values))
    return variables


def sensitive(variables: Mapping[str, str]) -> list[str]:
    return [
        name
        for name, value in variables.items()
        if SENSITIVE_NAME.search(name) and not ("TOKEN" in name and _PLAIN_SETTING.fullmatch(value))
    ]


def short_secrets(variables: Mapping[str, str], masked: Iterable[str]) -> list[str]:
    """Return the masked names whose value is short enough to stand inside ordinary words."""
    lengths = {name: len(variables.get(name, "")) for name in masked}
    return [
        name for name, length in lengths.items() if SHORTEST_SECRET <= length < _SHORTEST_RARE_TEXT
    ]


def matches_any(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def _capture(pattern: str, environ: Mapping[str, str]) -> dict[str, str]:
    if not pattern.endswith("*"):
        return {pattern: environ[pattern]} if pattern in environ else {}
    return {
        name: value
        for name, value in environ.items()
        if name.startswith(pattern[:-1])
        and NAME.fullmatch(name)
        and not matches_any(name, _NEVER_BY_WILDCARD)
    }
