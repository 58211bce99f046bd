"""Chooses a job's container image, and the repository for bundled images."""

from __future__ import annotations

import re
import sys
from collections.abc import Sequence

from airflow_provider_kinetic.core.config import gcp_names
from airflow_provider_kinetic.core.config.connection import ConnectionConfig
from airflow_provider_kinetic.core.config.options import JobOptions
from airflow_provider_kinetic.exceptions import ConfigurationError

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


def image_mode(options: JobOptions, conn: ConnectionConfig) -> str:
    """Return 'prebuilt', 'bundled', or the URI of the user's own image."""
    return options.container_image or ("bundled" if conn.image_repository else "prebuilt")


def python_in_name(image: str) -> str | None:
    """Return the Python version in an image's name, such as ``python:3.13-slim``, if any."""
    match = re.search(r"python[:-]?(3\.\d+)", image)
    return match[1] if match else None


def default_image(conn: ConnectionConfig, python: str = PYTHON) -> str:
    """Return the connection's base image, or else the slim image of a Python."""
    return conn.base_image or f"python:{python}-slim"


def base_image(
    options: JobOptions,
    conn: ConnectionConfig,
    requirements: Sequence[str] = (),
    python: str | None = None,
) -> str:
    """Return the image that a job runs in or is built from, unless the job names its own.

    The full Python image replaces the slim one where the job may need git or a C compiler, as
    Triton does on a GPU.

    :param python: The job's Python, once its project has had a say.
    """
    python = python or options.python or PYTHON
    needs_tools = (
        options.hardware.kind == "gpu"
        or image_mode(options, conn) == "bundled"
        or any("git+" in line for line in requirements)
    )
    if needs_tools and not conn.base_image:
        return f"python:{python}"
    return default_image(conn, python)


def image_repository(conn: ConnectionConfig) -> str:
    """Return the repository for bundled images: the connection's, or the default on GKE."""
    site = conn.site
    if conn.image_repository:
        return conn.image_repository
    # The repository that Kinetic's own CLI creates.
    if site.target == "gke" and site.zone and site.project:
        location, project = gcp_names.registry_location(site.zone), site.project.replace(":", "/")
        return f"{location}-docker.pkg.dev/{project}/{gcp_names.repository(site.cluster)}"
    raise ConfigurationError(
        "A bundled image needs a registry; set image_repository in the connection."
    )
