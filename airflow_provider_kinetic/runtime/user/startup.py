"""The ``sitecustomize`` of the bootstrap zip, which every Python that a job starts imports.

It lets the runner ask for the process's stacks, keeps code from overlooking files that were not
sent, guards a GPU job's frameworks, runs the environment's own ``sitecustomize``, and makes a
command's program wait for its debugger. It must suit any Python 3, and imports as little as it can.
"""

import _signal  # type: ignore[import-not-found]  # The signal module would import enum.
import faulthandler
import os
import sys

# The reasons for which a file of the job's own folders stays behind without the user's asking.
_OF_OWN_FILES = ("CREDENTIALS", "OVER_LIMIT", "UNREADABLE")


def _handle_stack_requests(folder: str) -> None:
    """Dump the stacks at the runner's signals. Forks inherit the handlers."""

    def dump(*_: object) -> None:
        draft = f"{folder}/draft-{os.getpid()}"
        try:
            with open(draft, "w") as file:  # noqa: PTH123
                faulthandler.dump_traceback(file)
            os.rename(draft, f"{folder}/{os.getpid()}")  # noqa: PTH104
        except OSError:  # It would be raised in the middle of the user's code.
            pass

    shared = os.open(f"{folder}/shared", os.O_WRONLY | os.O_APPEND)
    faulthandler.register(_signal.SIGURG, shared, all_threads=True)
    # Not SIGCONT, which ends a commit's pause and reaches any thread. A handler that interrupts
    # one of oneDNN's kernels, as in JAX on a CPU, corrupts the heap.
    if sys.platform == "linux":
        faulthandler.register(_signal.SIGRTMAX - 1, shared, all_threads=False)
    _signal.signal(_signal.SIGWINCH, dump)
    _signal.siginterrupt(_signal.SIGWINCH, False)


def _link_target(path: "str | os.PathLike[str]") -> str:
    """Return where a link leads, or "" for anything else."""
    try:
        return os.fsdecode(os.readlink(path))  # noqa: PTH115 - it may be bytes
    except (OSError, TypeError, ValueError):
        return ""


def _let_links_exist(folder: str) -> None:
    """Make ``exists`` and ``is_file`` answer as on the worker for a link that leads into a folder.

    Otherwise code that tests a file before it opens it would skip it, and succeed on the rest.
    """
    import functools
    import genericpath
    import pathlib

    def widen(name: str, *owners: object) -> None:
        test = getattr(owners[0], name)

        @functools.wraps(test)
        def widened(path: str, **options: bool) -> bool:
            return test(path, **options) or _link_target(path).startswith(f"{folder}/")

        for owner in owners:
            setattr(owner, name, widened)

    for name in ("exists", "isfile"):
        widen(name, os.path, genericpath)
    for name in ("exists", "is_file"):
        widen(name, pathlib.Path)


def _keep_links_from_being_skipped(folder: str) -> None:
    """Make code notice the links for files that are missing from the job's own folders.

    ``ConfigParser.read`` and the like take an ``OSError`` for a file that was never there.
    """
    folders = tuple(f"{folder}/{reason}/" for reason in _OF_OWN_FILES)
    if not any(map(os.path.isdir, folders)):
        return

    def is_missing(path: "str | os.PathLike[str]") -> bool:
        target = _link_target(path)
        return target.startswith(folders) and not os.access(target, os.F_OK)

    def refuse_reading(event: str, arguments: "tuple[str, object, int]") -> None:
        if event == "open" and not arguments[2] & os.O_CREAT and is_missing(arguments[0]):
            raise RuntimeError(f"The job cannot read {os.path.abspath(arguments[0])!r}")  # noqa: PTH100

    class Link(os.PathLike):  # type: ignore[type-arg]
        """A ``DirEntry`` that says it is a file."""

        def __init__(self, entry: "os.DirEntry[str]") -> None:
            self._entry = entry

        def __getattr__(self, name: str) -> object:
            return getattr(self._entry, name)

        def __fspath__(self) -> str:
            return self._entry.path

        def is_file(self, *, follow_symlinks: bool = True) -> bool:
            return follow_symlinks

    class Entries:
        """What ``os.scandir`` returns, with a ``Link`` for each of these links."""

        def __init__(self, path: "str | None" = None) -> None:
            self._entries = scandir(path)
            self.close = self._entries.close

        def __next__(self) -> object:
            entry = next(self._entries)
            return Link(entry) if entry.is_symlink() and is_missing(entry.path) else entry

        def __iter__(self) -> "Entries":
            return self

        __enter__ = __iter__

        def __exit__(self, *_: object) -> None:
            self.close()

    scandir, os.scandir = os.scandir, Entries  # type: ignore[assignment]
    os.supports_fd.add(Entries)
    if hasattr(sys, "addaudithook"):
        sys.addaudithook(refuse_reading)


def _refuse_partial_listing(event: str, arguments: "tuple[str | int | None, ...]") -> None:
    """An audit hook that fails the listing of a folder for whose files there are no links."""
    if event not in ("os.listdir", "os.scandir") or isinstance(arguments[0], int):
        return
    folder = os.fsdecode(arguments[0] or ".")
    is_import = "importlib" in sys._getframe(1).f_code.co_filename
    if not is_import and os.path.islink(f"{folder}/FILES-NOT-SENT"):  # noqa: PTH114
        # glob and os.walk would take an OSError for an empty folder.
        raise RuntimeError(f"The job cannot list {os.path.abspath(folder)!r}")  # noqa: PTH100


def _guard_frameworks(driver_cuda: str) -> None:
    try:
        from airflow_provider_kinetic.runtime.user.set_up import tensorflow_guard, torch_guard
    except (SyntaxError, TypeError):  # A tool of the image may have a very old Python.
        return
    torch_guard.install(driver_cuda)
    tensorflow_guard.install()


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
    _folder = f"{os.environ.get('KINETIC_SCRATCH_DIR')}/left-behind"
    if os.access(f"{_folder}/has-links", os.F_OK):
        _let_links_exist(_folder)
        _keep_links_from_being_skipped(_folder)
    if os.access(f"{_folder}/has-unlisted", os.F_OK) and hasattr(sys, "addaudithook"):
        sys.addaudithook(_refuse_partial_listing)
    if "_KINETIC_DRIVER_CUDA" in os.environ:
        _guard_frameworks(os.environ["_KINETIC_DRIVER_CUDA"])
    _run_hidden_sitecustomize()
    if os.environ.pop("_KINETIC_DEBUG", None):
        from airflow_provider_kinetic.runtime.debugging.listen import wait_for_debugger

        wait_for_debugger()
