"""What the checkpoint callbacks share: their ``every=`` and their ``name=``."""

from __future__ import annotations

import time
from datetime import timedelta

from airflow_provider_kinetic.exceptions import ConfigurationError
from airflow_provider_kinetic.runtime.contract.group import Ranks
from airflow_provider_kinetic.runtime.user import agreement

DEFAULT_INTERVAL = timedelta(minutes=5)


class SaveTimer:
    """Says when ``every`` has passed on rank 0's clock, at the same step in every process.

    :param owner: The name of the callback, for the error if ``every`` is invalid.
    """

    def __init__(self, every: float | timedelta, owner: str) -> None:
        seconds = every.total_seconds() if isinstance(every, timedelta) else every
        if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not seconds >= 0:
            raise ConfigurationError(
                f"{owner}(every={every!r}) is not a time between saves; give seconds or a "
                "timedelta, 0 or more."
            )
        self._interval = seconds
        self.restart()

    def restart(self) -> None:
        self._started_at = time.monotonic()

    def is_due(self) -> bool:
        """Return whether to save now. Every process must ask equally often."""
        if not self._interval:
            return True
        has_passed = time.monotonic() - self._started_at >= self._interval
        return agreement.agree(agreement.SAVE, has_passed and Ranks.own().rank == 0)


def checkpoint_name(name: str, owner: str) -> str:
    """Return the ``name=`` of the callback ``owner``, or raise if it cannot name a folder."""
    if not isinstance(name, str) or name in ("", ".", "..") or "/" in name:
        raise ConfigurationError(
            f"{owner}(name={name!r}) is not a folder name; give one such as 'warm-up'."
        )
    return name
