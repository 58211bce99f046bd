"""Keeps a GPU job from running its model on the CPU because TensorFlow cannot use the GPU.

Such a TensorFlow may still load data for another framework, which needs no trainable variable.
Every Python that the job starts imports this module, so it must suit older ones too.
"""

from __future__ import annotations

import functools
import os
from typing import Any

from airflow_provider_kinetic.exceptions import ConfigurationError
from airflow_provider_kinetic.runtime.definitions.import_hook import after_import

_ALLOW_VARIABLE = "KINETIC_TENSORFLOW_ON_CPU"


def install() -> None:
    """Guard TensorFlow if it is imported."""
    after_import("tensorflow", _guard)


def _guard(tf: Any) -> None:
    if not hasattr(tf, "Variable"):  # A module of the user's may have this name.
        return
    # Every way to build or load a model calls tf.Variable, and so its metaclass.
    metaclass: Any = type(tf.Variable)
    create = metaclass.__call__

    @functools.wraps(create)
    def create_or_refuse(*args: Any, **kwargs: Any) -> Any:
        variable = create(*args, **kwargs)
        if variable.trainable and variable.dtype.is_floating:
            _require_gpu(tf)
        return variable

    metaclass.__call__ = create_or_refuse


def _require_gpu(tf: Any) -> None:
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if is_hidden or os.environ.get(_ALLOW_VARIABLE) == "1":
        return
    if not tf.config.list_physical_devices("GPU"):
        raise ConfigurationError(
            f"TensorFlow {tf.__version__} cannot use the job's GPU; require tensorflow[and-cuda], "
            "in a version for the node's driver. If this model is meant to run on the CPU, set "
            f"{_ALLOW_VARIABLE}=1 in env_vars."
        )
