"""The state of a module's global generator or context, in a form that any version of it reads."""

from __future__ import annotations

import sys
from typing import Any

_ACCESSORS = {
    "random": ("getstate", "setstate"),
    "numpy.random": ("get_state", "set_state"),
    "torch": ("get_rng_state", "set_rng_state"),
    "decimal": ("getcontext", "setcontext"),
}
# In a job: the modules whose state came from the worker. A script takes it back with the result.
SHARED: list[str] = []


def get_state(module: str) -> Any:
    state = getattr(sys.modules[module], _ACCESSORS[module][0])()
    if module == "numpy.random":
        return state[0], state[1].tolist(), *state[2:]
    return state.tolist() if module == "torch" else state


def set_state(module: str, state: Any) -> None:
    imported = sys.modules[module]
    value = imported.ByteTensor(state) if module == "torch" else state
    getattr(imported, _ACCESSORS[module][1])(value)
