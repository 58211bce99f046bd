"""Keeps the first release's module paths working for the public names that have moved.

Those paths are stored in deferred triggers, XComs, and pickled results and checkpoints.
"""

import functools
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

# The old module, and where its names are now.
MOVED = {
    "core.data": "core.config.data",
    "core.variables": "core.config.env_vars",
    "pool_triggers": "triggers.node_pool",
    "runtime.job": "runtime.user.api",
    "runtime.metrics": "runtime.user.metrics",
    "scripts": "standalone.api",
}


def register() -> None:
    """Make the old paths importable. Each imports its new module when a name is first read."""
    for old_path, new_path in MOVED.items():
        module = module_from_spec(ModuleSpec(f"{__package__}.{old_path}", None))
        vars(module)["__getattr__"] = functools.partial(_read, new_path)
        sys.modules[module.__name__] = module


def _read(new_path: str, name: str) -> object:
    # Tools such as inspect read __file__ from every loaded module, which must import nothing.
    if name.startswith("_"):
        raise AttributeError(name)
    return getattr(import_module(f"{__package__}.{new_path}"), name)
