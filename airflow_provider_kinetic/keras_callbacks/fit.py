"""A running ``Model.fit``, whose callbacks and data Keras gives no public way to reach."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Iterable
from typing import Any

import keras

from airflow_provider_kinetic.exceptions import ConfigurationError


class Fit:
    """The fit that is calling ``on_train_begin`` of its callback ``leader``."""

    def __init__(self, leader: Any) -> None:
        self._leader = leader
        self._list, self._data = _find_fit(leader)
        self._given_order: list[Any] = list(self._list.callbacks)
        self.others = [callback for callback in self._given_order if callback is not leader]
        self._muted: list[Any] = []

    def surround(self, last: Any) -> None:
        """From the next hook on, call the leader before the others, and ``last`` after them."""
        # Keras is looping over the present list, so ``last`` gets on_train_begin too.
        self._list.callbacks.append(last)
        self._list.callbacks = [self._leader, *self.others, last]

    def restore_order(self) -> None:
        self._list.callbacks = self._given_order

    def mute_others(self) -> None:
        self._muted = self._list.callbacks[1:]
        del self._list.callbacks[1:]

    def unmute_others(self) -> None:
        """Call the others again, starting with the hook that the leader is in."""
        self.wait_for_others()
        self._list.callbacks.extend(self._muted)
        self._muted = []

    def wait_for_others(self) -> None:
        """Wait for the hooks that Keras runs in the background."""
        for future in self._list._futures:
            future.result()

    @property
    def has_continuous_data(self) -> bool:
        """Whether an epoch goes on in the data where the previous one stopped."""
        return bool(self._data.steps_per_epoch)

    def pass_epochs(self, count: int) -> None:
        """Move the data past ``count`` epochs, as its order may depend on how many came before."""
        for _ in range(count):
            # Starting a pass is what shuffles, so one batch is enough for an epoch of known length.
            reads_all = self.has_continuous_data or self._data.num_batches is None
            with self._data.catch_stop_iteration():
                for index, (*_, batches) in enumerate(self._data._enumerate_iterator()):
                    if reads_all or index == 0:
                        self.pass_step(batches)

    def pass_step(self, batches: Iterable[Any]) -> None:
        """Read what one call of ``train_function`` would. Raise ``StopIteration`` at the end."""
        # Since Keras 3.16, JAX gets the batches of one call stacked into one item.
        options = inspect.signature(self._data.data_adapter.get_jax_iterator).parameters
        is_stacked = keras.backend.backend() == "jax" and "super_batch" in options
        if not list(itertools.islice(batches, 1 if is_stacked else self._data.steps_per_execution)):
            raise StopIteration


def _find_fit(callback: Any) -> tuple[Any, Any]:
    """Return the ``CallbackList`` and the ``EpochIterator`` of the fit that has ``callback``."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == "fit":
            callbacks, data = map(frame.f_locals.get, ("callbacks", "epoch_iterator"))
            is_listed = callback in getattr(callbacks, "callbacks", ())
            if is_listed and hasattr(data, "_enumerate_iterator"):
                return callbacks, data
    raise ConfigurationError(
        "Checkpoint cannot find the fit that it is to resume; pass it directly in the callbacks= "
        f"of Keras's own fit(), with Keras 3.7 or newer (this is {keras.__version__})."
    )
