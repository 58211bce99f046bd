"""Finding a job's requirements, and the frameworks and clients to add to them."""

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

# Added to a job's imports if it has an hf:// input. "datasets" could be the bundle's own module.
HF_INPUT_MARKER = "hf://"

_DISCOVERED_NAMES = ("requirements.txt", "pyproject.toml")
_CALLBACKS = "airflow_provider_kinetic.keras_callbacks"
_NEEDS_JAX = frozenset({"jax", "jaxlib", "flax", "optax"})
_JAX_BUILDS = {"cpu": "jax", "tpu": "jax[tpu]"}
# The package to add for each of these imports.
_INPUT_CLIENTS = {"google.cloud.storage": "google-cloud-storage", HF_INPUT_MARKER: "datasets"}


@dataclass(frozen=True)
class JobRequirements:
    """A job's parsed requirements, and the file or argument that they came from."""

    lines: RequirementLines
    origin: str

    @property
    def names(self) -> set[str]:
        """The normalised names of the required packages."""
        return {project_name(line) for line in self.lines.requirements}


def find(
    requirements: Requirements | None, base: Path, *, discover: bool = True
) -> JobRequirements:
    """Read the task's ``requirements=``, or else the requirements file found in ``base``."""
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
    """Raise if a line has a file:// URI that starts with ``under``, a path that pods lack."""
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

    If the user pins JAX, the resolver keeps that version and adds the extra.
    """
    used = needs.names | {name.partition(".")[0] for name in imports}
    uses_keras = _CALLBACKS in imports or any(re.match(r"keras($|[-_])", name) for name in used)
    uses_jax = bool(used & _NEEDS_JAX) or (uses_keras and keras_backend == "jax")
    added = ["keras"] if uses_keras else []
    if uses_jax and kind == "gpu":
        lines = [*needs.lines.options, *needs.lines.requirements]
        added.append(cuda.jax_build(lines, used, model))
    elif uses_jax:
        added.append(_JAX_BUILDS[kind])
    if uses_keras and keras_backend == "tensorflow" and kind == "gpu":
        added.append("tensorflow[and-cuda]")
    added += [package for module, package in _INPUT_CLIENTS.items() if module in imports]
    return [line for line in added if line not in needs.names]


def _is_airflow(line: str) -> bool:
    name = project_name(line)
    return name.startswith("apache-airflow") or name == "airflow-provider-kinetic"
