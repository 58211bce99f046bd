"""Deciding together a job's Python, its requirements and the code that is sent.

They depend on each other: the packed call shows whether the job needs the project above it, and
that project can change the Python and the files.
"""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Set
from dataclasses import dataclass, field, replace

from airflow_provider_kinetic.core.images import choice
from airflow_provider_kinetic.core.packaging.call import PackedCall, pack
from airflow_provider_kinetic.core.packaging.sources import Sources
from airflow_provider_kinetic.core.submit.environment import (
    needed_imports,
    own_packages,
    projects,
    python_version,
    requirements,
)
from airflow_provider_kinetic.core.submit.environment.requirement_files import project_name
from airflow_provider_kinetic.core.submit.environment.requirements import JobRequirements
from airflow_provider_kinetic.core.submit.request import Request
from airflow_provider_kinetic.exceptions import ConfigurationError, PackagingError
from airflow_provider_kinetic.runtime.contract import hub
from airflow_provider_kinetic.runtime.contract.protocol import ProjectSetup
from airflow_provider_kinetic.runtime.contract.retry import LogFn


@dataclass(frozen=True)
class JobCode:
    """A packed call with its files, and the Python and packages that it runs on."""

    python: str
    listed: JobRequirements
    sources: Sources
    packed: PackedCall
    # The lines for the installer: the listed ones, and the frameworks that the job uses.
    lines: list[str] = field(default_factory=list)
    project: ProjectSetup = field(default_factory=ProjectSetup)
    # What the job would be without its project, if the image decides whether it needs that.
    without_project: JobCode | None = None


def gather(request: Request, keras_backend: str, log: LogFn) -> JobCode:
    """Find the requirements, choose the Python and pack the call."""
    code = _Gathering(request, keras_backend, log).run()
    for note in code.listed.notes:
        log(note)
    if code.python != choice.PYTHON:
        log(f"The job runs on Python {code.python}, and the worker has {choice.PYTHON}")
    return code


def for_hardware(code: JobCode, request: Request, keras_backend: str) -> JobCode:
    """Return the same code with the builds of its frameworks that a request's accelerator needs."""
    gathering = _Gathering(request, keras_backend, lambda _: None)
    project = code.project
    if code.without_project:
        project = replace(project, otherwise=gathering.lines_to_install(code.without_project))
    return replace(code, lines=gathering.lines_to_install(code), project=project)


class _Gathering:
    """The steps of ``gather``, for one request."""

    def __init__(self, request: Request, keras_backend: str, log: LogFn) -> None:
        self.request, self.keras_backend, self.log = request, keras_backend, log
        self.folder = request.requirements_folder
        self.runs_images = request.capabilities.runs_images
        # The image that the user chose, whose packages the worker cannot know.
        self.image = (request.own_image or request.conn.base_image) if self.runs_images else None

    def run(self) -> JobCode:
        request = self.request
        given = request.options.requirements
        listed = requirements.find(given, self.folder, discover=not request.own_image)
        try:
            code = self._pack(listed)
        except PackagingError:
            # The project's code may be at fault only because it is not sent as files.
            project = projects.nearest(self.folder) if listed.is_absent else None
            if not project or not project.packages:
                raise
            try:
                return self._pack(requirements.of_project(project, needs_fresh_lock=True))
            except ConfigurationError as error:
                self.log(f"The project in {project.root} cannot be used: {error}")
            raise
        return self._with_project_above(code) if listed.is_absent else code

    def _with_project_above(self, code: JobCode) -> JobCode:
        """Use the nearest project, if the job would otherwise lack a package that it imports."""
        folders = own_packages.folders_above(self.folder)
        if not any(os.access(folder / "pyproject.toml", os.R_OK) for folder in folders):
            return code
        needed = self._needed(code)
        on_worker = not self.runs_images and not code.lines and code.python == choice.PYTHON
        if on_worker:
            missing = needed_imports.missing_on_worker(needed)
        else:
            missing = needed_imports.missing_after(needed, code.lines)
        # A local job that the worker's packages cannot run is better off with the project's pins.
        may_work = not missing or self.image is not None
        if not missing and (self.runs_images or not code.lines):
            return code
        try:
            if not (project := projects.nearest(self.folder)):
                return code
            listed = requirements.of_project(project, needs_fresh_lock=True)
            if not missing and not listed.names & set(map(project_name, code.lines)):
                return code
            with_project = self._pack(self._for_unknown_image(listed) if self.image else listed)
        except (ConfigurationError, PackagingError) as error:
            if not may_work:
                raise
            self.log(f"The job goes without the project above it: {error}")
            return code
        names = ", ".join(sorted(missing or needed))
        if not self.image:
            self.log(f"Using {listed.origin}, as the job imports {names}")
            return with_project
        self.log(f"Using {listed.origin}, unless the image has {names}")
        setup = replace(with_project.project, needed_for=sorted(missing), otherwise=code.lines)
        return replace(with_project, project=setup, without_project=code)

    def _for_unknown_image(self, listed: JobRequirements) -> JobRequirements:
        """Keep the worker's Python, as the image may have that and all that the job needs."""
        if self.request.options.python or choice.python_in_name(self.image or "") not in (
            None,
            choice.PYTHON,
        ):
            return listed
        if python_version.choose(None, listed.requires_python, None) != choice.PYTHON:
            self.log(
                f"{listed.origin} rules out Python {choice.PYTHON}, which {self.image} is taken "
                "to have; if it has another, set python="
            )
        return replace(listed, requires_python={})

    def _pack(self, listed: JobRequirements) -> JobCode:
        request, call = self.request, self.request.call
        if not request.capabilities.shares_worker_files:
            worker_only = call.bundle_root.absolute().as_uri() if self.image else "file://"
            requirements.refuse_worker_paths(listed, worker_only)
        python = python_version.choose(request.options.python, listed.requires_python, self.image)
        if self.runs_images:
            python_version.check_image(python, self.image)
        sources = Sources(
            call.bundle_root,
            call.airflowignore_syntax,
            working_dir=call.base_dir,
            # Those at the top of the bundle are sent with it, under its own rules.
            packages=[
                path for path in listed.packages if not path.parent.samefile(call.bundle_root)
            ],
            command=request.command,
            dag_zip=call.dag_zip,
        )
        packed = pack(
            call,
            sources,
            for_debugger=request.options.debug,
            job_has_airflow="apache-airflow" in listed.names,
            other_python=None if python == choice.PYTHON else python,
        )
        code = JobCode(python, listed, sources, packed, project=ProjectSetup(listed.uv_settings))
        return replace(code, lines=self.lines_to_install(code))

    def lines_to_install(self, code: JobCode) -> list[str]:
        request, listed = self.request, code.listed
        lines = listed.lines.requirements
        if listed.lock:
            lines = listed.lock.without_foreign_hashes(lines, code.python)
        imports = code.sources.reachable(code.packed.imports)
        inputs = (*code.packed.inputs, *(request.options.volumes or {}).values())
        if any(hub.is_data_set(str(each.source)) for each in inputs):
            imports.add(requirements.HF_INPUT_MARKER)
        # With nothing listed, a job outside an image has the worker's packages. [] asks for none.
        starts_bare = request.options.requirements is None and (
            self.runs_images or code.python != choice.PYTHON or self._worker_lacks(code, imports)
        )
        if (lines or starts_bare) and not request.own_image:
            lines = [*lines, *self._frameworks(listed, imports)]
        return [*listed.lines.options, *lines] if lines else []

    def _worker_lacks(self, code: JobCode, imports: Set[str]) -> bool:
        """Return whether the job cannot do without a framework that the worker does not have."""

        def absent(modules: Set[str]) -> bool:
            names = set(map(project_name, self._frameworks(code.listed, modules)))
            return any(not importlib.util.find_spec(name) for name in names & {"jax", "keras"})

        # Looking for the imports that are sure takes longer, so it comes second.
        return absent(imports) and absent(self._needed(code))

    def _frameworks(self, listed: JobRequirements, imports: Set[str]) -> list[str]:
        hardware = self.request.actual_hardware
        return requirements.frameworks(
            listed, imports, hardware.kind, self.keras_backend, hardware.model
        )

    def _needed(self, code: JobCode) -> set[str]:
        return needed_imports.of_job(self.request.call, code.packed.imports, code.sources)
