"""The ``sitecustomize`` of the bootstrap zip, which every Python that a job starts imports.

It lets the runner ask for the process's stacks, runs the environment's own ``sitecustomize``, and
makes a command's program wait for its debugger. It must suit any Python 3, and imports as little as
it can.
"""

import _signal  # type: ignore[import-not-found]  # The signal module would import enum.
import faulthandler
import os
import sys


def _handle_stack_requests(folder: str) -> None:
    """Dump the stacks at two signals that are ignored by default. Forks inherit the handlers."""

    def dump(*_: object) -> None:
        draft = f"{folder}/draft-{os.getpid()}"
        try:
            with open(draft, "w") as file:  # noqa: PTH123
                faulthandler.dump_traceback(file)
            os.rename(draft, f"{folder}/{os.getpid()}")  # noqa: PTH104
        except OSError:  # It would be raised in the middle of the user's code.
            pass

    faulthandler.register(_signal.SIGURG, os.open(f"{folder}/shared", os.O_WRONLY | os.O_APPEND))
    _signal.signal(_signal.SIGWINCH, dump)
    _signal.siginterrupt(_signal.SIGWINCH, False)


def _run_hidden_sitecustomize() -> None:
    """Import the module of this name that Python would have found without this one."""
    own, own_entry = sys.modules.pop(__name__), __file__.rpartition("/")[0]
    position = sys.path.index(own_entry)
    del sys.path[position]
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.path.insert(position, own_entry)
        sys.modules.setdefault(__name__, own)


if __name__ == "sitecustomize":
    _folder = f"{os.environ.get('KINETIC_SCRATCH_DIR')}/stacks"
    if os.access(f"{_folder}/shared", os.W_OK):
        _handle_stack_requests(_folder)
    _run_hidden_sitecustomize()
    if os.environ.pop("_KINETIC_DEBUG", None):
        from airflow_provider_kinetic.runtime.debugging.listen import wait_for_debugger

        wait_for_debugger()
