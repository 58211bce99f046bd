"""Making a submission for each of a task's accelerators, with its own packages and image."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from airflow_provider_kinetic.core.backends.base import Mount, Submission
from airflow_provider_kinetic.core.config.options import JobOptions
from airflow_provider_kinetic.core.images import choice
from airflow_provider_kinetic.core.images.recipe import Recipe
from airflow_provider_kinetic.core.submit import job_code
from airflow_provider_kinetic.core.submit.job_code import JobCode
from airflow_provider_kinetic.core.submit.package import Package
from airflow_provider_kinetic.core.submit.request import Request
from airflow_provider_kinetic.runtime.contract.protocol import (
    Choice,
    JobRecord,
    Launch,
    Packages,
    ProjectSetup,
)

# The CPU stays listed, as JAX programs also put arrays there.
_JAX_PLATFORMS = {"gpu": "cuda,cpu", "tpu": "tpu,cpu"}


def listed_in(record: JobRecord, request: Request) -> JobRecord:
    """Return the record with the accelerators and memory sizes that the job may move to."""
    options = request.options
    if not request.capabilities.has_nodes:
        return record
    return replace(
        record,
        choices=list(map(_describe, options.choices)) if len(options.choices) > 1 else [],
        fallback_after=options.fallback_seconds,
        memory_sizes=options.memory_sizes if len(options.memory_sizes) > 1 else [],
    )


def submission_of(
    package: Package, record: JobRecord, launch: Launch, mounts: Sequence[Mount]
) -> Submission:
    """Return the submission for the record's own choice, which carries those of the others."""
    options, submissions = package.request.options, []
    memory = record.memory or next(iter(options.memory_sizes), None)
    for index in range(len(record.choices) or 1):
        request = replace(package.request, options=replace(options.choices[index], memory=memory))
        code = package.code
        if index > 0:
            code = job_code.for_hardware(code, request, package.keras_backend)
        submission = Submission(
            record=record.on_choice(index) if record.choices else record,
            launch=_on_hardware(launch, request, code),
            image=_image(request, code),
            options=request.options,
            conn=request.conn,
            variables=package.variables,
            mounts=mounts,
        )
        submissions.append(_bundled(submission) if request.image_mode == "bundled" else submission)
    own = submissions[record.choice]
    if not record.choices:
        return own
    launch = own.launch.with_choices([each.launch for each in submissions])
    return replace(own, launch=launch, choices=submissions)


def _on_hardware(launch: Launch, request: Request, code: JobCode) -> Launch:
    """Return the launch with a request's accelerator, and the packages for that."""
    hardware, actual = request.options.hardware, request.actual_hardware
    # The worker's own JAX may have no build for the accelerator.
    has_own_jax = bool(code.lines) or request.capabilities.runs_images
    return replace(
        launch,
        accelerator=request.options.accelerator_name,
        hosts=hardware.hosts,
        processes=hardware.processes,
        device=None if actual.kind == "cpu" else actual.kind,
        chips=actual.chips_per_host,
        jax_platforms=_JAX_PLATFORMS.get(actual.kind) if has_own_jax else None,
        packages=_packages(request, code),
        requirements=code.lines,
        project=code.project,
    )


def _packages(request: Request, code: JobCode) -> Packages:
    if request.capabilities.runs_images:
        return Packages.INSTALLED if code.lines else Packages.PRESENT
    # The worker's packages are of no use to another Python.
    return Packages.CACHED if code.lines or code.python != choice.PYTHON else Packages.PRESENT


def _image(request: Request, code: JobCode) -> str:
    """Return the image that the job runs in, or that its bundled image is built from."""
    sources = code.listed.uv_settings.get("sources", {}).values()
    from_git = [f"git+{source['git']}" for each in sources for source in each if "git" in source]
    lines = [*code.lines, *from_git]
    return request.own_image or choice.base_image(request.options, request.conn, lines, code.python)


def _bundled(submission: Submission) -> Submission:
    """Return the submission with its requirements moved into an image of its own."""
    repository = choice.image_repository(submission.conn)
    recipe = Recipe.of(repository, submission.image, submission.launch, submission.variables)
    launch = replace(
        submission.launch,
        packages=Packages.BUNDLED,
        requirements=[],
        constraints=[],
        project=ProjectSetup(),
    )
    return replace(submission, launch=launch, image=recipe.image, recipe=recipe)


def _describe(options: JobOptions) -> Choice:
    hardware = options.hardware
    return Choice(
        name=options.accelerator_name,
        accelerator=hardware.name,
        hosts=hardware.hosts,
        chips=hardware.chips,
        chip_memory=hardware.chip_memory,
        is_spot=hardware.spot,
    )
