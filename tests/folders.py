"""A folder with times, execute bits and links, and what a program can see of one."""

import os
from pathlib import Path


def make_checkpoints(folder):
    for name in ("epoch-6/weights", "epoch-7/weights", "epoch-7/run", "serve.sh", "a, 模型%.bin"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    (folder / "empty").mkdir()
    for name in ("serve.sh", "epoch-7/run"):
        (folder / name).chmod(0o755)
    links = {
        "latest": "epoch-7",
        "best": "latest",
        "model": "a, 模型%.bin",
        "epoch-7/alias": "weights",
        "epoch-7/previous": "../epoch-6",
    }
    for name, text in links.items():
        (folder / name).symlink_to(text)
    for age, path in enumerate(sorted(folder.rglob("*"))):
        os.utime(path, ns=(0, 10**18 - age * 1_000_000_007), follow_symlinks=False)


def look(path):
    """Return a link's text, a folder's time, or a file's bytes, time and execute bit."""
    if path.is_symlink():
        return str(path.readlink())
    if path.is_dir():
        return path.stat().st_mtime_ns
    return path.read_bytes(), path.stat().st_mtime_ns, bool(path.stat().st_mode & 0o100)


def looks(folder):
    paths = (Path(top, name) for top, folders, files in os.walk(folder) for name in folders + files)
    return {str(path.relative_to(folder)): look(path) for path in paths}


def bytes_by_name(folder):
    """Return every file that a reader who follows links finds."""
    walk = os.walk(folder, followlinks=True)
    paths = (Path(top, name) for top, _, files in walk for name in files)
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}
