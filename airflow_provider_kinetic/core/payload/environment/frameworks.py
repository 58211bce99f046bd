"""The frameworks and clients that are added to a job's requirements if it uses them."""

from __future__ import annotations

import re
from collections.abc import Sequence, Set

from packaging.requirements import Requirement
from packaging.version import Version

from airflow_provider_kinetic.core.payload.environment.requirement_files import project_name
from airflow_provider_kinetic.core.payload.environment.requirements import JobRequirements
from airflow_provider_kinetic.runtime.install.installer import HASH

# Added to a job's imports if it has an hf:// input. "datasets" could be the bundle's own module.
HF_INPUT_MARKER = "hf://"

_CALLBACKS = "airflow_provider_kinetic.keras_callbacks"
_NEEDS_JAX = frozenset({"jax", "jaxlib", "flax", "optax", "orbax", "orbax-checkpoint"})
_KERAS_BACKENDS = ("jax", "tensorflow", "torch")
_OTHER_TENSORFLOWS = {"tensorflow-cpu", "tensorflow-tpu", "tf-nightly"}
# The package to add for each of these imports.
_INPUT_CLIENTS = {"google.cloud.storage": "google-cloud-storage", HF_INPUT_MARKER: "datasets"}
# The first torch release on PyPI that uses CUDA 13, and the first JAX release that can.
_FIRST_CUDA13_TORCH = Version("2.11")
_FIRST_CUDA13_JAX = Version("0.7")
# Packages that are torch or depend on it.
_TORCH_PACKAGES = {
    *("torch", "torchvision", "torchaudio", "lightning", "pytorch-lightning", "accelerate"),
    *("peft", "trl", "timm", "sentence-transformers"),
}
# A requirement that already chooses a build, such as jax[cuda13] or jax-cuda12-plugin.
_EXPLICIT_JAX_BUILD = re.compile(r"jax\s*\[[^\]]*cuda|jax[-_]cuda\d+", re.IGNORECASE)
# A CUDA major version, as in nvidia-nccl-cu12, torch==2.9.0+cu126 or an index's /cu126.
_CUDA_VERSION = re.compile(r"[-+/]cu(1[23])\d?\b")


def names_for(modules: Set[str], keras_backend: str = "jax") -> set[str]:
    """Return the packages to add for a job that imports or requires these."""
    used = {name.partition(".")[0] for name in modules}
    names = {package for module, package in _INPUT_CLIENTS.items() if module in modules}
    if _CALLBACKS in modules or any(re.match(r"keras($|[-_])", name) for name in used):
        names |= {"keras", keras_backend} & {"keras", *_KERAS_BACKENDS}
    return names | {"jax"} if used & _NEEDS_JAX else names


def to_add(
    listed: JobRequirements, imports: Set[str], kind: str, keras_backend: str, model: str = ""
) -> list[str]:
    """Return Keras and its backend, the accelerator's JAX and the inputs' clients, if used.

    If the user pins one of them, the resolver keeps that version and adds the extra.
    """
    names = names_for(listed.names | imports, keras_backend)
    builds = {"jax": "jax[tpu]"} if kind == "tpu" else {}
    if kind == "gpu":
        builds["tensorflow"] = "tensorflow[and-cuda]"
        if "jax" in names:
            indexes = [index["url"] for index in listed.uv_settings.get("index", ())]
            lines = [*indexes, *listed.lines.options, *listed.lines.requirements]
            used = names | listed.names | {name.partition(".")[0] for name in imports}
            builds["jax"] = _jax_for_cuda(lines, used, model)
    elif listed.names & _OTHER_TENSORFLOWS:
        names.discard("tensorflow")
    # The order is part of a bundled image's tag.
    order = ("keras", *_KERAS_BACKENDS, *_INPUT_CLIENTS.values())
    added = [builds.get(name, name) for name in order if name in names]
    return [line for line in added if line not in listed.names]


def _jax_for_cuda(lines: Sequence[str], used: Set[str], gpu_model: str) -> str:
    """Return the requirement that installs JAX for the same CUDA as the job's other packages.

    The packages of CUDA 12 and 13 overwrite each other's files.
    """
    if any(_EXPLICIT_JAX_BUILD.match(line) for line in lines):
        return "jax"
    if gpu_model == "v100" or _is_pinned_below(lines, "jax", _FIRST_CUDA13_JAX):
        return "jax[cuda12]"
    if versions := _CUDA_VERSION.findall(" ".join(lines)):
        return f"jax[cuda{max(versions)}]"
    if used & _TORCH_PACKAGES and not _is_pinned_below(lines, "torch", _FIRST_CUDA13_TORCH):
        return "jax[cuda13]"
    return "jax[cuda12]"


def _is_pinned_below(lines: Sequence[str], name: str, version: Version) -> bool:
    """Return whether a line restricts the package ``name`` to releases before ``version``."""
    for line in lines:
        if project_name(line) != name:
            continue
        for specifier in Requirement(HASH.sub("", line)).specifier:
            is_upper_limit = specifier.operator in ("==", "<", "<=", "~=")
            if is_upper_limit and not specifier.contains(version):
                limit = Version(specifier.version.removesuffix(".*"))
                if limit < version or specifier.operator == "<":
                    return True
    return False
