"""A Python of another version than the one that runs the tests."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

OTHER = "3.12" if sys.version_info[:2] == (3, 13) else "3.13"


def offer_other_python(monkeypatch):
    """Let local jobs find `OTHER`, from conda-forge if the machine lacks it. Return its path."""
    monkeypatch.setenv("UV_PYTHON_DOWNLOADS", "never")
    home = Path.home() / ".cache" / "kinetic-tests" / f"python{OTHER}"
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    on_path = shutil.which(f"python{OTHER}")
    found = [
        *pyenv.glob(f"versions/{OTHER}.*/bin/python{OTHER}"),
        *home.glob(f"bin/python{OTHER}"),
        *([Path(on_path)] if on_path and "shims" not in on_path else []),
    ]
    if not found:
        if not shutil.which("micromamba"):
            pytest.skip(f"There is no python{OTHER}, and no micromamba to install it.")
        create = ["micromamba", "create", "-q", "-y", "-p", home, "-c", "conda-forge"]
        subprocess.run([*create, f"python={OTHER}"], check=True)
        found = [home / "bin" / f"python{OTHER}"]
    if not found[0].is_relative_to(pyenv):  # A job looks there by itself.
        monkeypatch.setenv("PATH", f"{os.environ['PATH']}{os.pathsep}{found[0].parent}")
    return found[0]
