"""Choosing a job's files without packing or running a call."""

import os

from airflow_provider_kinetic import Data
from airflow_provider_kinetic.core.payload.call.packing import FunctionCall
from airflow_provider_kinetic.core.payload.files.selection import Selector


def selection_of(sources, imported=(), installed=(), data=(), **fields):
    call = FunctionCall(function=int, bundle_root=sources.root, base_dir=sources.work, **fields)
    return Selector(call, sources, set(imported), map(Data, data)).select(set(installed))


def sent(sources, *args, **kwargs):
    """Return the paths of what travels, as the job's working directory sees them."""
    return {_seen(sources, name) for name in selection_of(sources, *args, **kwargs).sent}


def left(sources, *args, **kwargs):
    """Return the reason for each path that stays behind."""
    names = selection_of(sources, *args, **kwargs).left_behind
    return {_seen(sources, name): reason.name.lower() for name, reason in names.items()}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
        if text.startswith("#!"):
            (folder / name).chmod(0o755)


def _seen(sources, name):
    return os.path.relpath(f"/job/{name}", f"/job/{sources.working_dir}")
