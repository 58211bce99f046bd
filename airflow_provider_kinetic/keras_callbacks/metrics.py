"""Passing what a fit reports on to ``log_metrics()``."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Real
from typing import Any

import keras

from airflow_provider_kinetic.keras_callbacks.checkpoint import RESUMED_AT
from airflow_provider_kinetic.runtime.user.metrics import log_values


class Metrics(keras.callbacks.Callback):  # type: ignore[misc]
    """Log a fit's metrics after each step, and its validation metrics after each epoch.

    A point's step is the number of batches trained so far, which a restart does not change.

    :param prefix: Put before each name, to keep the curves of several fits in one job apart.
    """

    # Or Keras would wait for the device at every step.
    async_safe = True

    def __init__(self, *, prefix: str = "") -> None:
        super().__init__()
        self._prefix = prefix

    def on_train_begin(self, logs: object = None) -> None:
        self._steps_before: int | None = None

    def on_epoch_begin(self, epoch: int, logs: object = None) -> None:
        self._epoch = epoch
        self._batches = 0
        # A resumed fit on a generator learns how long its epochs are only at the end of one.
        if self._steps_before is None and (self.params["steps"] or not epoch):
            self._steps_before = epoch * (self.params["steps"] or 0)

    def on_train_batch_end(self, batch: int, logs: Mapping[str, Any] | None = None) -> None:
        done = min(batch + 1, self.params["steps"] or batch + 1)
        self._batches = max(self._batches, done)
        is_replayed = (self._epoch, batch) < self.params.get(RESUMED_AT, (0, 0))
        if self._steps_before is not None and not is_replayed:
            self._log(self._steps_before + done, logs)

    def on_epoch_end(self, epoch: int, logs: Mapping[str, Any] | None = None) -> None:
        before = epoch * self._batches if self._steps_before is None else self._steps_before
        self._steps_before = before + self._batches
        self._log(self._steps_before, logs)

    def _log(self, step: int, logs: Mapping[str, Any] | None) -> None:
        # A metric with a value for each class has no one curve.
        scalars = ((name, v) for name, v in (logs or {}).items() if isinstance(v, Real))
        log_values(step, {f"{self._prefix}{name}": value for name, value in scalars})
