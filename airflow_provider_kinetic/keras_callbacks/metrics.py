"""The ``Metrics`` callback, which passes Keras's training logs to ``log_metrics()``."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Real
from typing import Any

import keras

from airflow_provider_kinetic.runtime.user.metrics import log_values


class Metrics(keras.callbacks.Callback):  # type: ignore[misc]
    """Keras callback that records the metrics of ``fit`` with ``log_metrics()``.

    Training metrics are logged after each step, as Keras's running mean over the epoch, and
    validation metrics after each epoch. A point's step is the number of batches trained so far, so
    curves continue across restarts. Metrics that are not a single number are skipped.

    .. code-block:: python

        # Inside the task's function:
        import airflow_provider_kinetic as kinetic
        from airflow_provider_kinetic.keras_callbacks import Metrics

        model.fit(x, y, epochs=10, callbacks=[Metrics()])
        kinetic.log_metrics(test_loss=model.evaluate(x_test, y_test, return_dict=True)["loss"])

    :param prefix: Text to put before each metric name. Give each fit of a job its own prefix, to
        keep their curves apart.
    """

    # Lets Keras call this callback asynchronously, instead of waiting for the device at each step.
    async_safe = True

    def __init__(self, *, prefix: str = "") -> None:
        super().__init__()
        self._prefix = prefix

    def on_train_begin(self, logs: object = None) -> None:
        # Batches trained before the current epoch, or None while that is unknown.
        self._steps_before: int | None = None

    def on_epoch_begin(self, epoch: int, logs: object = None) -> None:
        self._batches = 0
        # With a generator and an initial_epoch, the epoch's length is unknown until it ends.
        if self._steps_before is None and (self.params["steps"] or not epoch):
            self._steps_before = epoch * (self.params["steps"] or 0)

    def on_train_batch_end(self, batch: int, logs: Mapping[str, Any] | None = None) -> None:
        batches_done = min(batch + 1, self.params["steps"] or batch + 1)
        self._batches = max(self._batches, batches_done)
        if self._steps_before is not None:
            self._log(self._steps_before + batches_done, logs)

    def on_epoch_end(self, epoch: int, logs: Mapping[str, Any] | None = None) -> None:
        batches = self._batches or self.params["steps"] or 0
        before = epoch * batches if self._steps_before is None else self._steps_before
        self._steps_before = before + batches
        self._log(self._steps_before, logs)

    def _log(self, step: int, logs: Mapping[str, Any] | None) -> None:
        # A metric with one value per class cannot be drawn as a single curve.
        scalars = {name: value for name, value in (logs or {}).items() if isinstance(value, Real)}
        log_values(step, {f"{self._prefix}{name}": value for name, value in scalars.items()})
