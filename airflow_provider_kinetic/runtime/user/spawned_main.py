"""The ``__main__`` of a process that a job's function starts by running its main module again.

Under ``multiprocessing``'s ``spawn`` it has a script's definitions. Run with ``python -m``, as by
Lightning for each further device, it calls the function again.
"""

import sys

from airflow_provider_kinetic.runtime.definitions import call_file
from airflow_provider_kinetic.runtime.definitions.rebuilt_module import REBUILT


def __getattr__(name: str) -> object:
    if not name.startswith("__"):
        call_file.rebuild_modules()
        if "__main__" in REBUILT:
            return getattr(REBUILT["__main__"].module, name)
    raise AttributeError(name)


if __name__ == "__main__":
    del sys.path[0]  # The working directory, which the first process does not import from.
    from airflow_provider_kinetic.runtime.user.main import call_again

    call_again()
