"""Choosing between JAX's CUDA 12 and CUDA 13 builds for a GPU job.

The two versions' packages overwrite each other's files, so JAX must match the other requirements.
"""

from __future__ import annotations

import re
from collections.abc import Sequence, Set

from packaging.requirements import Requirement
from packaging.version import Version

from airflow_provider_kinetic.core.submit.environment.requirement_files import project_name
from airflow_provider_kinetic.runtime.install.installer import HASH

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


def jax_build(lines: Sequence[str], used: Set[str], gpu_model: str) -> str:
    """Return the requirement that installs JAX for the same CUDA as the job's other packages."""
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
