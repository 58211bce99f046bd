"""Zip files whose bytes depend on their contents alone."""

from __future__ import annotations

import io
import zipfile
from collections.abc import Mapping
from pathlib import Path

import cloudpickle
import packaging

import airflow_provider_kinetic
from airflow_provider_kinetic.runtime.install.preinstalled import VENDOR_FOLDER

# What a job can import of this package.
JOB_MODULES = ("exceptions", "keras_callbacks", "old_paths", "runtime")


def zip_files(files: Mapping[str, Path]) -> bytes:
    return zip_contents({name: path.read_bytes() for name, path in files.items()})


def zip_contents(files: Mapping[str, bytes]) -> bytes:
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
    pickler = Path(cloudpickle.__file__).parent
    versions = Path(packaging.__file__).parent
    ours = [package / "__init__.py"]
    for module in JOB_MODULES:
        ours += [*package.glob(f"{module}.py"), *package.glob(f"{module}/**/*.py")]
    return zip_files(
        {
            "__main__.py": package / "runtime" / "bootstrap.py",
            **{path.relative_to(package.parent).as_posix(): path for path in ours},
            **{f"cloudpickle/{path.name}": path for path in pickler.glob("*.py")},
            **{f"{VENDOR_FOLDER}/packaging/{path.name}": path for path in versions.glob("*.py")},
        }
    )
