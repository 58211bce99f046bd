"""Default names of a cluster's Google Cloud resources, the same as Kinetic's own CLI uses."""

from __future__ import annotations

# The start of the name of each secret that holds a build's credentials.
BUILD_SECRET_PREFIX = "kinetic-build-"


def bucket(project: str | None, cluster: str | None) -> str:
    """Return the name of the cluster's bucket for job files."""
    return f"{project}-kn-{cluster}-jobs"


def repository(cluster: str | None) -> str:
    """Return the name of the cluster's Artifact Registry repository."""
    return f"kn-{cluster}"


def region(zone: str) -> str:
    """Return the region of a zone. A region is returned unchanged."""
    return "-".join(zone.split("-")[:2])


def registry_location(zone: str) -> str:
    """Return the zone's Artifact Registry multi-region if it has one, or else its region."""
    area = zone.partition("-")[0]
    return area if area in ("us", "europe", "asia") else region(zone)


def account(project: str | None, cluster: str | None, purpose: str) -> str:
    """Return the email of the cluster's service account for a purpose, such as 'nodes'."""
    return f"kn-{cluster}-{purpose}@{project}.iam.gserviceaccount.com"
