"""Deciding what a job installs."""

from __future__ import annotations

import os
import re
from collections.abc import Set
from dataclasses import dataclass
from pathlib import Path

from airflow_provider_kinetic.core.config.options import Requirements
from airflow_provider_kinetic.core.submit import cuda, requirement_files
from airflow_provider_kinetic.core.submit.requirement_files import RequirementLines, project_name
from airflow_provider_kinetic.exceptions import ConfigurationError

# Stands among a job's imports for an hf:// input; a module of that name may be the bundle's own.
DATA_SETS = "hf://"

_DISCOVERED_NAMES = ("requirements.txt", "pyproject.toml")
_CALLBACKS = "airflow_provider_kinetic.keras_callbacks"
_NEEDS_JAX = frozenset({"jax", "jaxlib", "flax", "optax"})
_JAX_BUILDS = {"cpu": "jax", "tpu": "jax[tpu]"}


@dataclass(frozen=True)
class JobRequirements:
    lines: RequirementLines
    origin: str

    @property
    def names(self) -> set[str]:
        return {project_name(line) for line in self.lines.requirements}


def find(
    requirements: Requirements | None, base: Path, *, discover: bool = True
) -> JobRequirements:
    if isinstance(requirements, str | os.PathLike):
        path = base / Path(requirements).expanduser()
        return JobRequirements(requirement_files.read_file(path), str(path))
    if requirements is not None or not discover:
        lines = requirement_files.read_list(requirements or (), base)
        return JobRequirements(lines, "the task's requirements=")
    for path in (base / name for name in _DISCOVERED_NAMES):
        if path.is_file():
            lines = requirement_files.read_file(path)
            # The file often serves Airflow too, which the job does not need.
            lines.requirements = [line for line in lines.requirements if not _is_airflow(line)]
            lines.options = [line for line in lines.options if "/apache/airflow/" not in line]
            return JobRequirements(lines, str(path))
    return JobRequirements(RequirementLines(), str(base / _DISCOVERED_NAMES[0]))


def refuse_worker_paths(needs: JobRequirements, under: str) -> None:
    """Refuse a file:// URI that begins so, as only the worker has such a file."""
    for line in (*needs.lines.options, *needs.lines.requirements):
        if under in line:
            raise ConfigurationError(
                f"{needs.origin} has {line[:200]!r}, a path that a pod does not have; name a "
                "version on an index instead."
            )


def frameworks(
    needs: JobRequirements, imports: Set[str], kind: str, keras_backend: str, model: str = ""
) -> list[str]:
    """Return Keras, the accelerator's build of JAX and the inputs' clients, if the job uses them.

    Beside a user's own pin of JAX, the resolver keeps that version and adds the extra.
    """
    used = needs.names | {name.partition(".")[0] for name in imports}
    uses_keras = _CALLBACKS in imports or any(re.match(r"keras($|[-_])", name) for name in used)
    uses_jax = bool(used & _NEEDS_JAX) or (uses_keras and keras_backend == "jax")
    wanted = ["keras"] * uses_keras
    if uses_jax and kind == "gpu":
        wanted.append(
            cuda.jax_build([*needs.lines.options, *needs.lines.requirements], used, model)
        )
    elif uses_jax:
        wanted.append(_JAX_BUILDS[kind])
    if uses_keras and keras_backend == "tensorflow" and kind == "gpu":
        wanted.append("tensorflow[and-cuda]")
    wanted += ["google-cloud-storage"] * ("google.cloud.storage" in imports)
    wanted += ["datasets"] * (DATA_SETS in imports)
    return [line for line in wanted if line not in needs.names]


def _is_airflow(line: str) -> bool:
    name = project_name(line)
    return name.startswith("apache-airflow") or name == "airflow-provider-kinetic"
