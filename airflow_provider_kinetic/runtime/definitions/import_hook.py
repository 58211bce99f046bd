"""Running code right after a module is imported, if it ever is."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any


def after_import(module: str, action: Callable[[Any], None]) -> None:
    """Call ``action`` with a module: now if it has been imported, and else as soon as it is."""
    if module in sys.modules:
        action(sys.modules[module])
    else:
        sys.meta_path.insert(0, _ImportHook(module, action))


class _ImportHook:
    """A ``sys.meta_path`` finder that calls ``action`` right after a module is imported.

    Importing the framework up front instead would freeze settings that the function may still set.
    """

    def __init__(self, module: str, action: Callable[[Any], None]) -> None:
        self._module = module
        self._action = action
        self._is_finding_spec = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self._module or self._is_finding_spec:
            return None
        self._is_finding_spec = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_finding_spec = False
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_with_action(module: Any) -> None:
            execute(module)
            self._action(sys.modules[name])

        spec.loader.exec_module = execute_with_action  # type: ignore[method-assign]
        return spec
