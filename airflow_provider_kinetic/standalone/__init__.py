"""Running jobs from a script, a notebook or the command line, outside any Airflow task."""

import importlib
import logging
import sys


def _import_airflow() -> None:
    """Import Airflow without its set-up of logging, which would close a script's own handlers."""
    root, to_close = logging.getLogger(), vars(logging)["_handlerList"]
    handlers, level, known = root.handlers[:], root.level, to_close[:]
    to_close.clear()
    root.handlers.clear()
    try:
        importlib.import_module("airflow.sdk")
    finally:
        root.handlers[:] = handlers
        root.setLevel(level)
        to_close[:0] = known
        logging.captureWarnings(False)


if "airflow" not in sys.modules:
    _import_airflow()
