"""Projects and package indexes that a test writes."""

import hashlib
import os
import subprocess
import sys
import textwrap

from uv import find_uv_bin

from tests.jobs import build_wheel


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(textwrap.dedent(text))


def publish(index, name, version, **contents):
    """Add a wheel to a folder that has the layout of a package index."""
    index.mkdir(parents=True, exist_ok=True)
    folder = build_wheel(index / name, name, version, **contents).parent
    links = (
        f'<a href="{path.name}#sha256={hashlib.sha256(path.read_bytes()).hexdigest()}">wheel</a>'
        for path in folder.glob("*.whl")
    )
    (folder / "index.html").write_text("".join(links))


def uv(root, *arguments, python=sys.executable):
    env = os.environ | {"UV_PYTHON": str(python), "UV_PYTHON_DOWNLOADS": "never"}
    command = [find_uv_bin(), *map(str, arguments), "--quiet", "--no-cache"]
    return subprocess.run(command, cwd=root, env=env, check=True, stdout=subprocess.PIPE).stdout
