"""The interface of image builders."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from airflow_provider_kinetic.runtime.contract.protocol import Failure
from airflow_provider_kinetic.runtime.contract.retry import LogFn

if TYPE_CHECKING:
    from airflow_provider_kinetic.core.images.recipe import Recipe


@dataclass(frozen=True)
class BuildProgress:
    """The state of a remote build, with its whole log so far."""

    is_over: bool
    failure: Failure | None = None
    log: list[str] = field(default_factory=list)
    # When a successful build ended, as a Unix time. 0 means unknown.
    ended_at: float = 0.0


class Builder(Protocol):
    """Builds bundled images and pushes them to the registry."""

    async def has(self, recipe: Recipe) -> bool:
        """Return whether the image is already in the registry."""

    async def build(self, recipe: Recipe, log: LogFn) -> str | None:
        """Build and push the image and return None, or start a remote build and return its name."""

    async def progress(self, build: str) -> BuildProgress:
        """Return the state of the remote build with this name."""
