"""What goes with a cluster, named as Kinetic's own tool names it."""

from __future__ import annotations


def bucket(project: str | None, cluster: str | None) -> str:
    return f"{project}-kn-{cluster}-jobs"


def repository(cluster: str | None) -> str:
    return f"kn-{cluster}"


def region(zone: str) -> str:
    """Return the region of a zone, or of a region."""
    return "-".join(zone.split("-")[:2])


def registry_location(zone: str) -> str:
    """Artifact Registry has only three multi-regions."""
    area = zone.partition("-")[0]
    return area if area in ("us", "europe", "asia") else region(zone)


def account(project: str | None, cluster: str | None, purpose: str) -> str:
    return f"kn-{cluster}-{purpose}@{project}.iam.gserviceaccount.com"
