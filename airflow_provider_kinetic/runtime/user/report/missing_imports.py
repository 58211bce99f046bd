"""Suggests which requirement to add when an import fails in a job."""

from __future__ import annotations

import json
import os
import re
import sys
import traceback

from airflow_provider_kinetic.runtime.contract.protocol import OWN_PACKAGES_VARIABLE

# PyPI project names by top-level module, for projects that are not named after their module.
_PROJECTS = {
    "absl": "absl-py",
    "attr": "attrs",
    "bs4": "beautifulsoup4",
    "Crypto": "pycryptodome",
    "cv2": "opencv-python-headless",
    "dateutil": "python-dateutil",
    "distutils": "setuptools",
    "dotenv": "python-dotenv",
    "faiss": "faiss-cpu",
    "fitz": "pymupdf",
    "git": "gitpython",
    "hydra": "hydra-core",
    "googleapiclient": "google-api-python-client",
    "grpc": "grpcio",
    "jwt": "pyjwt",
    "IPython": "ipython",
    "mpl_toolkits": "matplotlib",
    "orbax": "orbax-checkpoint",
    "PIL": "pillow",
    "pkg_resources": "setuptools<81",
    "psycopg2": "psycopg2-binary",
    "skimage": "scikit-image",
    "sklearn": "scikit-learn",
    "tree": "dm-tree",
    "umap": "umap-learn",
    "vertexai": "google-cloud-aiplatform",
    "yaml": "pyyaml",
}
# Corrections to the project names that _google_project derives from an import.
_GOOGLE_PROJECTS = {
    "google-cloud-secretmanager": "google-cloud-secret-manager",
    "google-oauth2": "google-auth",
    "google-protobuf": "protobuf",
}
_GOOGLE_IMPORT = re.compile(r"\bgoogle((?:(?:\.| import )cloud)?(?:\.| import )\w+)")


def remedy(error: BaseException, origin: str) -> str | None:
    """Return advice on fixing a failed import, or None if no missing package explains the error.

    :param origin: Where the job's requirements came from, such as a file name.
    """
    if not isinstance(error, ImportError) or not error.name:
        return None
    top = error.name.partition(".")[0]
    own: dict[str, str] = json.loads(os.environ.get(OWN_PACKAGES_VARIABLE, "{}"))
    if top in own and isinstance(error, ModuleNotFoundError):
        return own[top]  # A package of that name on an index is a stranger's.
    if top == "google":
        requirement = _google_project(error)
    elif not isinstance(error, ModuleNotFoundError):
        return None
    elif top in sys.stdlib_module_names or top.lstrip("_") in sys.stdlib_module_names:
        return "the job's Python was built without it, so choose another image"
    elif top in sys.modules and top not in _PROJECTS:
        return f"check the name, and the version of {top} in {origin}"
    else:
        requirement = _PROJECTS.get(top, top.replace("_", "-"))
    if requirement is None:
        return None
    if origin.endswith(".toml"):
        return f'add "{requirement}" to the dependencies in {origin}'
    return f"add the line {requirement!r} to {origin}"


def _google_project(error: ImportError) -> str | None:
    """Return the PyPI project for a failed import from ``google``, or None if it is unknown.

    Many projects share that namespace package, so the name is derived from the import statement.
    """
    if not isinstance(error, ModuleNotFoundError) and error.name not in ("google", "google.cloud"):
        return None
    statement = traceback.extract_tb(error.__traceback__)[-1].line
    if not (match := _GOOGLE_IMPORT.search(f"{statement} {error.name}")):
        return None
    project = "google" + re.sub(r"\.| import |_", "-", re.sub(r"_v\d\w*$", "", match[1]))
    return _GOOGLE_PROJECTS.get(project, project)
