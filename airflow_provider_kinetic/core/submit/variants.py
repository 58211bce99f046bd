"""Working out, for each of a task's accelerators, the hardware and the packages that it brings."""

from __future__ import annotations

import importlib.util
from collections.abc import Set

from airflow_provider_kinetic.core.backends.registry import backend_class
from airflow_provider_kinetic.core.images.choice import PYTHON
from airflow_provider_kinetic.core.packaging.sources import Sources
from airflow_provider_kinetic.core.submit.environment import frameworks, needed_imports
from airflow_provider_kinetic.core.submit.environment.job_environment import JobEnvironment
from airflow_provider_kinetic.core.submit.request import Request
from airflow_provider_kinetic.runtime.contract.protocol import Variant

# The CPU stays listed, as JAX programs also put arrays there.
_JAX_PLATFORMS = {"gpu": "cuda,cpu", "tpu": "tpu,cpu"}


def of_job(
    request: Request,
    environment: JobEnvironment,
    sources: Sources,
    imports: Set[str],
    keras_backend: str,
) -> list[Variant]:
    """Return a variant for each accelerator that the job may run on, in the task's order."""
    gets_frameworks = _gets_frameworks(request, environment, sources, imports)
    each_option = request.options.per_accelerator
    variants = []
    for options in each_option if request.capabilities.has_nodes else each_option[:1]:
        actual = backend_class(request.conn.site).hardware_for(options.hardware)
        added = []
        if gets_frameworks:
            listed = environment.listed
            added = frameworks.to_add(listed, imports, actual.kind, keras_backend, actual.model)
        # The worker's own JAX may have no build for the accelerator.
        has_own_jax = bool(environment.lines or added) or request.capabilities.runs_images
        variant = Variant(
            accelerator=options.accelerator_name,
            hosts=options.hardware.hosts,
            processes=options.hardware.processes,
            device=None if actual.kind == "cpu" else actual.kind,
            chips_per_host=actual.chips_per_host,
            jax_platforms=_JAX_PLATFORMS.get(actual.kind) if has_own_jax else None,
            frameworks=added,
        )
        variants.append(variant)
    return variants


def _gets_frameworks(
    request: Request, environment: JobEnvironment, sources: Sources, imports: Set[str]
) -> bool:
    """Return whether the frameworks that the job uses are installed for it."""
    if request.own_image:
        return False
    if environment.lines:
        return True
    if request.options.requirements is not None:  # [] asks for nothing at all.
        return False
    if request.capabilities.runs_images or environment.python != PYTHON:
        return True
    # The job has the worker's packages, unless it is sure to need a framework that those lack.
    used = frameworks.names_for(imports) & {"jax", "keras"}
    absent = {name for name in used if not importlib.util.find_spec(name)}
    if not absent:
        return False
    return bool(absent & frameworks.names_for(needed_imports.of_call(request.call, sources)))
