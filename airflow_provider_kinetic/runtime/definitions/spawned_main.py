"""The ``__main__`` of a process that a script's job starts with ``spawn`` or ``forkserver``.

``multiprocessing`` would run the script again there. This has the script's definitions instead.
"""

from airflow_provider_kinetic.runtime.definitions import call_file
from airflow_provider_kinetic.runtime.definitions.rebuilt_module import REBUILT


def __getattr__(name: str) -> object:
    if name.startswith("__"):
        raise AttributeError(name)
    call_file.rebuild_modules()
    return getattr(REBUILT["__main__"].module, name)
