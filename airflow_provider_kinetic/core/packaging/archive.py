"""Building reproducible zip files, including the bootstrap zip that starts a job."""

from __future__ import annotations

import io
import zipfile
from collections.abc import Mapping
from pathlib import Path

import cloudpickle
import packaging

import airflow_provider_kinetic
from airflow_provider_kinetic.runtime.install.preinstalled import VENDOR_FOLDER

# The modules of this package that are shipped with every job.
JOB_MODULES = ("exceptions", "keras_callbacks", "old_paths", "runtime")


def zip_files(files: Mapping[str, Path]) -> bytes:
    """Return a zip of files on disk, given by their names in the archive."""
    return zip_contents({name: path.read_bytes() for name, path in files.items()})


def zip_contents(files: Mapping[str, bytes]) -> bytes:
    """Return a zip whose bytes depend only on these names and contents."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in sorted(files.items()):
            entry = zipfile.ZipInfo(name)
            entry.external_attr = 0o644 << 16
            archive.writestr(entry, data, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def bootstrap_zip() -> bytes:
    """Return the runner and the libraries that it needs, as a zip that Python can run."""
    package = Path(airflow_provider_kinetic.__file__).parent
    files = {"__main__.py": package / "runtime" / "bootstrap.py"}
    for module in ("__init__", *JOB_MODULES):
        for path in (*package.glob(f"{module}.py"), *package.glob(f"{module}/**/*.py")):
            files[path.relative_to(package.parent).as_posix()] = path
    for path in Path(cloudpickle.__file__).parent.glob("*.py"):
        files[f"cloudpickle/{path.name}"] = path
    for path in Path(packaging.__file__).parent.glob("*.py"):
        files[f"{VENDOR_FOLDER}/packaging/{path.name}"] = path
    return zip_files(files)
