"""The plain attributes of a callback: numbers, text, arrays, tensors and containers of them."""

from __future__ import annotations

import hashlib
import inspect
import io
import pickle
from collections import deque
from types import SimpleNamespace
from typing import Any

import keras
import numpy as np

# The packages whose values hold nothing that ends with the process.
_PLAIN_PACKAGES = {"builtins", "collections", "datetime", "decimal", "numpy", "pathlib", "random"}
# A callback that monitors a metric holds one of the first two; the third rebuilds a tensor.
_KERAS_FUNCTIONS = (keras.ops.less, keras.ops.greater, keras.ops.convert_to_tensor)


class _PlainPickler(pickle.Pickler):
    """Refuses a value that is not plain, such as a model or an open file."""

    def reducer_override(self, value: Any) -> Any:
        if any(value is function for function in _KERAS_FUNCTIONS):
            return NotImplemented
        is_variable = hasattr(value, "assign") or getattr(value, "requires_grad", False)
        if keras.ops.is_tensor(value) and not is_variable and not isinstance(value, np.ndarray):
            return keras.ops.convert_to_tensor, (keras.ops.convert_to_numpy(value),)
        is_code = inspect.isclass(value) or inspect.isroutine(value)
        package = str((value if is_code else type(value)).__module__).partition(".")[0]
        if package not in _PLAIN_PACKAGES or isinstance(value, np.memmap):
            raise pickle.PicklingError(f"{type(value).__name__} is not plain")
        return NotImplemented


def fingerprint(value: object) -> bytes | int:
    """Return a hash of a plain value, and the identity of any other."""
    digest = hashlib.sha256()
    try:
        _PlainPickler(SimpleNamespace(write=digest.update), protocol=5).dump(value)
    except Exception:  # A value's own way of pickling may raise anything.
        return id(value)
    return digest.digest()


def dump(value: object) -> bytes:
    """Return a plain value as a pickle."""
    _PlainPickler(file := io.BytesIO(), protocol=5).dump(value)
    return file.getvalue()


def assign(owner: object, name: str, value: Any) -> None:
    """Set an attribute. A container is refilled, since the user's code may hold it too."""
    current = vars(owner).get(name)
    is_same_type = type(current) is type(value)
    if is_same_type and isinstance(current, list | deque):
        current.clear()
        current.extend(value)
    elif is_same_type and isinstance(current, dict | set):
        current.clear()
        current.update(value)
    else:
        setattr(owner, name, value)
