"""Building reproducible zip files, including the bootstrap zip that starts a job."""

from __future__ import annotations

import ast
import functools
import hashlib
import importlib.util
import io
import json
import marshal
import stat
import subprocess
import sys
import zipfile
from collections.abc import Mapping, Set
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType

import cloudpickle
import packaging

import airflow_provider_kinetic
from airflow_provider_kinetic.runtime.contract.left_behind import TABLE, Reason
from airflow_provider_kinetic.runtime.install.environments import VENDOR_FOLDER, cache_root

# The modules of this package that are shipped with every job.
JOB_MODULES = ("dag_files", "exceptions", "integrations", "keras_callbacks", "runtime")
# Folders and modules that get no bytecode.
_SELDOM_IMPORTED = {
    *(VENDOR_FOLDER, "accelerators", "debugging", "integrations", "keras_callbacks", "stacks"),
    *("checkpoint_settings", "command", "dag_files", "image_build", "probe", "__main__"),
}
# What any Python that a job starts may import, and so needs the source of.
_FOR_EVERY_PYTHON = {"user", "__init__", "exceptions", "import_hook"}
# The large modules of ``packaging`` that reading a requirement does not need.
_UNUSED_IN_PACKAGING = {"dependency_groups", "direct_url", "metadata", "pylock", "ranges"}
# The flags of a .pyc that is never compared with its source (PEP 552), and its unused hash.
_UNCHECKED = (1).to_bytes(4, "little") + bytes(8)
# Loads a dict of marshalled code from stdin, and writes it back as this Python keeps it.
_RELOAD = """
import marshal, sys
given = marshal.loads(sys.stdin.buffer.read())
marshal.dump({n: marshal.dumps(marshal.loads(c)) for n, c in given.items()}, sys.stdout.buffer)
"""


def zip_files(files: Mapping[str, Path], left_behind: Mapping[str, Reason]) -> bytes:
    """Return a zip of files and empty folders, given by their names in the archive.

    Of a file's permissions it keeps only whether the file is executable.

    :param left_behind: The reason for each file that the job gets only a link for.
    """
    folders = {name for name, path in files.items() if path.is_dir()}
    contents = {name: path.read_bytes() for name, path in files.items() if name not in folders}
    executable = {name for name in contents if files[name].stat().st_mode & stat.S_IXUSR}
    if left_behind:
        contents[TABLE] = json.dumps({name: why.name for name, why in left_behind.items()}).encode()
    return zip_contents(contents | {f"{name}/": b"" for name in folders}, executable)


def zip_contents(files: Mapping[str, bytes], executable: Set[str] = frozenset()) -> bytes:
    """Return a zip whose bytes depend only on the names, the contents and which are executable."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in sorted(files.items()):
            entry = zipfile.ZipInfo(name)
            entry.external_attr = (0o755 if name in executable or entry.is_dir() else 0o644) << 16
            archive.writestr(entry, data, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


@functools.cache
def bootstrap_zip(*, with_docstrings: bool = True) -> bytes:
    """Return the runner and the libraries that it needs, as a zip that Python can run."""
    read = Path.read_bytes if with_docstrings else _without_docstrings
    return zip_contents({name: read(path) for name, path in _bootstrap_files().items()})


def _without_docstrings(path: Path) -> bytes:
    """Return a module's source with empty docstrings. Its lines keep their numbers."""
    lines = path.read_bytes().splitlines()
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(
            node
        ):
            first, last = node.body[0].lineno - 1, node.body[0].end_lineno or 0
            blanks = [b""] * (last - first - 1)
            lines[first:last] = [lines[first][: node.body[0].col_offset] + b'""', *blanks]
    return b"\n".join(lines)


@functools.cache
def compiled_bootstrap_zip(*, with_all_source: bool = True) -> bytes:
    """Return the bootstrap zip with this Python's bytecode, which makes a job start sooner.

    :param with_all_source: False saves room, if the job is sure to have this Python. Of the
        compiled modules, only those that users' Pythons import then keep their source.
    """
    # Making it takes a tenth of a second, and each task has a process of its own.
    kind = "whole" if with_all_source else "small"
    name = f"bootstrap-{sys.implementation.cache_tag}-{kind}"
    paths = [Path(__file__), *_bootstrap_files().values()]
    sources = b"".join(bytes(path) + path.read_bytes() for path in paths)
    with suppress(OSError, RuntimeError):  # The user may have no home directory.
        checksum, _, archive = (cache_root() / name).read_bytes().partition(b"\n")
        if checksum == _checksum(sources, archive):
            return archive
    archive = _compile_bootstrap(with_all_source)
    with suppress(OSError, RuntimeError):  # A reader that finds it half written makes its own.
        cache_root().mkdir(parents=True, exist_ok=True)
        (cache_root() / name).write_bytes(_checksum(sources, archive) + b"\n" + archive)
    return archive


def _checksum(sources: bytes, archive: bytes) -> bytes:
    return hashlib.sha256(sources + archive).hexdigest().encode()


def _compile_bootstrap(with_all_source: bool) -> bytes:
    files, compiled = {}, {}
    for name, path in _bootstrap_files().items():
        parts = name.removesuffix(".py").split("/")
        is_compiled = _SELDOM_IMPORTED.isdisjoint(parts)
        if with_all_source or not is_compiled or _FOR_EVERY_PYTHON.intersection(parts):
            files[name] = path.read_bytes()
        if is_compiled:
            compiled[name] = _bytecode(path, f"bootstrap.zip/{name}", with_docs=name in files)
    for name, code in (compiled if with_all_source else _without_columns(compiled)).items():
        files[f"{name}c"] = importlib.util.MAGIC_NUMBER + _UNCHECKED + code
    return zip_contents(files)


def _without_columns(compiled: dict[str, bytes]) -> dict[str, bytes]:
    """Return bytecode without the columns that a traceback underlines, a quarter of its size."""
    # Only an option of the interpreter drops them.
    command = [sys.executable, "-I", "-S", "-X", "no_debug_ranges", "-c", _RELOAD]
    return dict(marshal.loads(subprocess.check_output(command, input=marshal.dumps(compiled))))


def _bootstrap_files() -> dict[str, Path]:
    package = Path(airflow_provider_kinetic.__file__).parent
    files = {}
    for module in ("__init__", *JOB_MODULES):
        for path in (*package.glob(f"{module}.py"), *package.glob(f"{module}/**/*.py")):
            files[path.relative_to(package.parent).as_posix()] = path
    for name, module in (("__main__", "bootstrap"), ("sitecustomize", "user/startup")):
        files[f"{name}.py"] = files.pop(f"{package.name}/runtime/{module}.py")
    for path in Path(cloudpickle.__file__).parent.glob("*.py"):
        files[f"cloudpickle/{path.name}"] = path
    for path in Path(packaging.__file__).parent.glob("*.py"):
        if path.stem not in _UNUSED_IN_PACKAGING:
            files[f"{VENDOR_FOLDER}/packaging/{path.name}"] = path
    return files


def _bytecode(source: Path, shown_as: str, *, with_docs: bool) -> bytes:
    """Return a module's marshalled code. Another version of Python ignores it and reads the source.

    :param shown_as: The file's name in tracebacks, in place of its path on this machine.
    :param with_docs: False leaves out docstrings and assertions, to save room in a Secret.
    """
    if with_docs:  # The loader reads __pycache__ if that is current.
        code = SourceFileLoader(source.stem, str(source)).get_code(source.stem)
    else:
        code = compile(source.read_bytes(), shown_as, "exec", dont_inherit=True, optimize=2)
    assert code is not None
    return marshal.dumps(_renamed(code, shown_as))


def _renamed(code: CodeType, filename: str) -> CodeType:
    constants = (_renamed(c, filename) if isinstance(c, CodeType) else c for c in code.co_consts)
    return code.replace(co_filename=filename, co_consts=tuple(constants))
