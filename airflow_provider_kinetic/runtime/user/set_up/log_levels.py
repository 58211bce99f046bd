"""Logging in a job: the user's code logs at INFO, as in an Airflow task, and libraries do not."""

from __future__ import annotations

import logging
import sys
from pathlib import Path
from types import FrameType

from airflow_provider_kinetic.runtime.user.set_up.users_files import is_users

# Modules whose functions only pass on a call to a logger.
_LOGGING_MODULES = ("logging", "absl.logging", __name__)


class _DefaultLevel(int):
    """The root logger's level, until the code sets one."""


def show_users_info(source: Path) -> None:
    """Enable INFO for calls from the user's files, wherever no level has been chosen.

    A level for each logger would not do, as the user's loggers may have any name. No handler is
    added, so ``logging.basicConfig()`` works as usual.

    :param source: The folder with the user's files.
    """
    is_enabled_by_level = logging.Logger.isEnabledFor

    def is_enabled(logger: logging.Logger, level: int) -> bool:
        if is_enabled_by_level(logger, level):
            return True
        if level < logging.INFO or logger.disabled or logger.manager.disable >= level:
            return False
        is_default = isinstance(logger.getEffectiveLevel(), _DefaultLevel)
        return is_default and is_users(_caller().f_code.co_filename, source)

    def is_shown(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.WARNING or is_users(record.pathname, source)

    logging.root.setLevel(_DefaultLevel(logging.WARNING))
    logging.Logger.isEnabledFor = is_enabled  # type: ignore[assignment, method-assign]
    # This handler prints what no other handler takes.
    if logging.lastResort:
        logging.lastResort.setLevel(logging.INFO)
        logging.lastResort.addFilter(is_shown)


def _caller() -> FrameType:
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__") in _LOGGING_MODULES:
        frame = frame.f_back
    return frame
