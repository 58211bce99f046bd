"""Saving a Keras model's variables to ``.npz`` files, and loading them back."""

from __future__ import annotations

import zipfile
from pathlib import Path
from typing import Any

import keras
import numpy as np


def variable_groups(model: Any) -> dict[str, list[Any]]:
    """Return the model's variables by group.

    Each group is saved in its own file, so that a commit does not upload a frozen base model again.
    """
    weight_ids = set(map(id, model.weights))
    return {
        "trainable": model.trainable_weights,
        "non-trainable": model.non_trainable_weights,
        "seeds": [variable for variable in model.variables if id(variable) not in weight_ids],
        "optimizer": model.optimizer.variables if model.optimizer else [],
        "metrics": model.metrics_variables,
    }


def describe(variable: Any) -> str:
    """Return a variable's dtype and shape, as in ``float32[3, 4]``.

    The path is left out, because its numbering depends on how many layers the process has created.
    """
    return f"{variable.dtype}{list(variable.shape)}"


def gather(variable: Any) -> Any:
    """Return a variable's full value. If it is sharded across hosts, all hosts must call this."""
    value = variable.value
    if getattr(value, "is_fully_addressable", True) or value.is_fully_replicated:
        return value
    mesh = keras.distribution.distribution().device_mesh
    replicated = keras.distribution.TensorLayout([None] * value.ndim, mesh)
    return keras.distribution.distribute_tensor(value, replicated)


def to_numpy(variable: Any) -> Any:
    # Copy it: on PyTorch the array shares memory with the variable.
    return np.array(keras.ops.convert_to_numpy(gather(variable)))


def write_variables(path: Path, variables: list[Any]) -> None:
    """Write an ``.npz`` file. Unlike ``np.savez``, hold only one variable in memory at a time."""
    with zipfile.ZipFile(path, "w") as archive:
        for index, variable in enumerate(variables):
            array = to_numpy(variable)
            if array.dtype.isbuiltin == 2:  # Store dtypes that .npy lacks (bfloat16) as raw bytes.
                array = array.view(f"V{array.itemsize}")
            with archive.open(zipfile.ZipInfo(f"{index}.npy"), "w", force_zip64=True) as file:
                np.save(file, array, allow_pickle=False)


def read_variables(path: Path, variables: list[Any]) -> None:
    """Assign the arrays that ``write_variables`` saved to the variables, in order."""
    with zipfile.ZipFile(path) as archive:
        for index, variable in enumerate(variables):
            with archive.open(f"{index}.npy") as file:
                array = np.load(file, allow_pickle=False)
            variable.assign(array.view(variable.dtype) if array.dtype.kind == "V" else array)
