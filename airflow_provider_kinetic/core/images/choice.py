"""Which image a job runs in, and where a bundled one is kept."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from airflow_provider_kinetic.core.config import gcp_names
from airflow_provider_kinetic.core.config.connection import ConnectionConfig
from airflow_provider_kinetic.core.config.options import JobOptions
from airflow_provider_kinetic.exceptions import ConfigurationError

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


def image_mode(options: JobOptions, profile: ConnectionConfig) -> str:
    """Return 'prebuilt', 'bundled', or the URI of the user's own image."""
    return options.container_image or ("bundled" if profile.image_repository else "prebuilt")


def default_image(profile: ConnectionConfig) -> str:
    return profile.base_image or f"python:{PYTHON}-slim"


def base_image(
    options: JobOptions, profile: ConnectionConfig, requirements: Sequence[str] = ()
) -> str:
    """Return the image on which a job runs or is built, unless it names its own.

    A slim image has no C compiler, which Triton needs on a GPU, and no git.
    """
    needs_tools = (
        options.hardware.kind == "gpu"
        or image_mode(options, profile) == "bundled"
        or any("git+" in line for line in requirements)
    )
    if needs_tools and not profile.base_image:
        return f"python:{PYTHON}"
    return default_image(profile)


def image_repository(profile: ConnectionConfig) -> str:
    site = profile.site
    if profile.image_repository:
        return profile.image_repository
    if site.target == "gke" and site.zone and site.project:  # Where Kinetic's own tool makes one.
        location, project = gcp_names.registry_location(site.zone), site.project.replace(":", "/")
        return f"{location}-docker.pkg.dev/{project}/{gcp_names.repository(site.cluster)}"
    raise ConfigurationError(
        "A bundled image needs a registry; set image_repository in the connection."
    )
