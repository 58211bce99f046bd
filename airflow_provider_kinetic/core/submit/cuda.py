"""Choosing JAX's build for a GPU. CUDA 12's and 13's packages overwrite each other's files."""

from __future__ import annotations

import re
from collections.abc import Sequence, Set

from packaging.requirements import InvalidRequirement, Requirement
from packaging.version import Version

from airflow_provider_kinetic.core.submit.requirement_files import project_name
from airflow_provider_kinetic.runtime.install.installer import HASH

# PyPI's torch has CUDA 13 from this release on, and JAX has a build for it from the other.
_TORCH_WITH_13 = Version("2.11")
_JAX_WITH_13 = Version("0.7")
_BRINGS_TORCH = frozenset(
    {
        *("torch", "torchvision", "torchaudio", "lightning", "pytorch-lightning", "accelerate"),
        *("peft", "trl", "timm", "sentence-transformers"),
    }
)
_OWN_BUILD = re.compile(r"jax\s*\[[^\]]*cuda|jax[-_]cuda\d+", re.IGNORECASE)
# As in nvidia-nccl-cu12, torch==2.9.0+cu126 and an index that ends in /cu126.
_NAMED_VERSION = re.compile(r"[-+/]cu(1[23])\d?\b")


def jax_build(lines: Sequence[str], used: Set[str], gpu_model: str) -> str:
    """Return the requirement that gives JAX the CUDA that the job's other packages bring."""
    if any(_OWN_BUILD.match(line) for line in lines):
        return "jax"
    if gpu_model == "nvidia-tesla-v100" or _is_held_below(lines, "jax", _JAX_WITH_13):
        return "jax[cuda12]"
    if named := _NAMED_VERSION.findall(" ".join(lines)):
        return f"jax[cuda{max(named)}]"
    if used & _BRINGS_TORCH and not _is_held_below(lines, "torch", _TORCH_WITH_13):
        return "jax[cuda13]"
    return "jax[cuda12]"


def _is_held_below(lines: Sequence[str], name: str, version: Version) -> bool:
    for line in lines:
        if project_name(line) != name:
            continue
        try:
            specifiers = Requirement(HASH.sub("", line)).specifier
        except InvalidRequirement:  # Such as one with a ${VARIABLE}.
            continue
        for specifier in specifiers:
            is_upper_limit = specifier.operator in ("==", "<", "<=", "~=")
            if is_upper_limit and not specifier.contains(version):
                limit = Version(specifier.version.removesuffix(".*"))
                if limit < version or specifier.operator == "<":
                    return True
    return False
