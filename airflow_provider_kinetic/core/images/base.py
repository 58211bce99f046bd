"""What is asked of something that builds images."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from airflow_provider_kinetic.runtime.contract.protocol import Failure
from airflow_provider_kinetic.runtime.contract.retry import LogFn

if TYPE_CHECKING:
    from airflow_provider_kinetic.core.images.recipe import Recipe


@dataclass(frozen=True)
class BuildProgress:
    is_over: bool
    failure: Failure | None = None
    log: list[str] = field(default_factory=list)
    ended_at: float = 0.0


class Builder(Protocol):
    async def has(self, recipe: Recipe) -> bool:
        """Say whether the registry holds the image."""

    async def build(self, recipe: Recipe, log: LogFn) -> str | None:
        """Build and push the image, or start that elsewhere and return the build's name."""

    async def progress(self, build: str) -> BuildProgress:
        """Look at a build that was started elsewhere."""
