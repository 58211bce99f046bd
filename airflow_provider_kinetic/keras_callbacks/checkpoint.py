"""Saving a fit, and resuming it at the step where it stopped."""

from __future__ import annotations

import itertools
import json
import random
import time
import zipfile
from collections import Counter
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import keras
import numpy as np

from airflow_provider_kinetic.exceptions import ConfigurationError, Preempted
from airflow_provider_kinetic.keras_callbacks.variables import (
    describe,
    gathered,
    read_variables,
    to_numpy,
    variable_groups,
    write_variables,
)
from airflow_provider_kinetic.runtime.user.api import (
    commit,
    host_count,
    host_index,
    output_dir,
    preempted,
)

# Set in the `params` that a fit's callbacks share: the epoch and batch at which training goes on.
RESUMED_AT = "kinetic_resumed_at"
_FORMAT_VERSION = 1
_fits_begun: Counter[Path] = Counter()


class Checkpoint(keras.callbacks.Callback):  # type: ignore[misc]
    """Save and ``commit()`` a fit periodically and on preemption, and resume it after a restart.

    After a preemption's save, ``fit`` raises ``Preempted``. A fit that had finished gets its
    weights and history back and is not trained again. List this callback last, so that it saves
    what the others do to the model when training ends.

    :param every: Wall time between saves, as seconds or a ``timedelta``; 0 saves after every step.
        Several hosts share no clock, so there any other value saves after each epoch.
    :param name: The folder in ``output_dir()``. Fits that share a name are told apart by their
        order, so give its own name to a fit that a restart may skip or move.
    """

    def __init__(
        self, every: float | timedelta = timedelta(minutes=5), *, name: str = "checkpoint"
    ) -> None:
        super().__init__()
        seconds = every.total_seconds() if isinstance(every, timedelta) else every
        if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not seconds >= 0:
            raise ConfigurationError(
                f"Checkpoint(every={every!r}) is not a time between saves; give seconds or a "
                "timedelta, 0 or more."
            )
        if not isinstance(name, str) or name in ("", ".", "..") or "/" in name:
            raise ConfigurationError(
                f"Checkpoint(name={name!r}) is not a folder name; give one such as 'warm-up'."
            )
        self._interval = seconds
        self._name = name
        self._fitting = False

    def on_train_begin(self, logs: object = None) -> None:
        model = self.model
        if not model.weights:
            raise ConfigurationError(
                "Checkpoint cannot restore a model that has no weights yet; start it with "
                "keras.Input, or call it on one batch before fit()."
            )
        home = output_dir() / self._name
        _fits_begun[home] += 1
        self._folder = home / f"fit-{_fits_begun[home]}"
        self._position_file = self._folder / f"position-{host_index()}.json"
        # Under a distribution all hosts hold one model, which is stored once.
        self._storing_host = 0 if keras.distribution.distribution() else host_index()
        self._plan = {
            "epochs": self.params["epochs"],
            "steps_per_epoch": self.params["steps"],
            "steps_per_execution": int(model.steps_per_execution),
        }
        self._fitting = True
        self._epoch = self._step = self._steps_to_skip = 0
        self._has_unsaved_steps = False
        self._saved_at = time.monotonic()
        self._real_train_function: Callable[..., Any] | None = None
        self._resume_from = position = self._read_position()
        if position is None:
            return
        # Keras has no public way to move the first epoch; its BackupAndRestore does the same.
        if position["finished"]:
            self._load_variables()
            print(f"{self._label} is of a finished fit, which is not trained again")
            model._initial_epoch = self.params["epochs"]
        else:
            print(f"{self._label} resumes epoch {position['epoch'] + 1} at step {position['step']}")
            model._initial_epoch = position["epoch"]
            self.params[RESUMED_AT] = position["epoch"], position["step"]

    def on_epoch_begin(self, epoch: int, logs: object = None) -> None:
        if self._resume_from:
            self._restore_progress(self._resume_from)
        self._epoch = epoch
        # The epoch's shuffle is drawn after this, so a restart can draw the same one.
        self._random_state = _random_state()

    # Overriding on_train_batch_end instead would make Keras wait for the device at every step.
    # Reading self.model costs too, on JAX, so a step that does not save never does.
    def on_train_batch_begin(self, batch: int, logs: object = None) -> None:
        if self._resume_from:
            self._resume_at(self._resume_from["step"])
            self._resume_from = None
        self._step = batch
        if self._has_unsaved_steps and self._is_due():
            self._save()
        if preempted():
            self._save_and_stop()
        self._step += self._plan["steps_per_execution"]
        if batch >= self._steps_to_skip:
            self._stop_skipping()
            self._has_unsaved_steps = True

    def on_test_begin(self, logs: object = None) -> None:
        if self._fitting:
            groups = variable_groups(self.model)
            changed_by_validation = groups["metrics"] + groups["seeds"]
            self._before_validation = [(each, to_numpy(each)) for each in changed_by_validation]

    def on_test_batch_begin(self, batch: int, logs: object = None) -> None:
        if self._fitting and preempted():
            _ = self.model  # On JAX this hands the running state back to the variables.
            for variable, value in self._before_validation:
                variable.assign(value)
            self._save_and_stop()

    def on_epoch_end(self, epoch: int, logs: object = None) -> None:
        self._stop_skipping()

    def on_train_end(self, logs: object = None) -> None:
        self._fitting = False
        if self._resume_from:
            # Again, as an optimizer with use_ema has just overwritten the weights.
            self._load_variables()
            self._restore_progress(self._resume_from)
        else:
            self._random_state = _random_state()
            self._save(finished=True)

    @property
    def _label(self) -> str:
        return f"Checkpoint {self._name}/{self._folder.name}"

    def _is_due(self) -> bool:
        if self._interval and host_count() > 1:
            return self._step == 0
        return time.monotonic() - self._saved_at >= self._interval

    def _save_and_stop(self) -> None:
        if self._has_unsaved_steps:
            self._save()
        raise Preempted(f"The job is losing its node; {self._label} lets the fit resume.")

    def _save(self, *, finished: bool = False) -> None:
        model = self.model
        self._folder.mkdir(parents=True, exist_ok=True)
        self._position_file.unlink(missing_ok=True)
        groups = variable_groups(model)
        for group, variables in groups.items():
            if host_index() == self._storing_host:
                write_variables(self._file_of(group), variables)
            else:
                for variable in variables:
                    gathered(variable)
        position = {
            "version": _FORMAT_VERSION,
            "finished": finished,
            "epoch": self._epoch,
            "step": self._step,
            "plan": self._plan,
            "variables": {group: list(map(describe, groups[group])) for group in groups},
            "history": {"epoch": model.history.epoch, "history": model.history.history},
            "random_state": self._random_state,
        }
        # Last, so that a save which was cut short is no checkpoint.
        self._position_file.write_text(json.dumps(position, default=lambda array: array.tolist()))
        commit()
        self._has_unsaved_steps = False
        self._saved_at = time.monotonic()

    def _read_position(self) -> dict[str, Any] | None:
        if not self._position_file.exists():
            return None
        try:
            position: dict[str, Any] = json.loads(self._position_file.read_text())
        except ValueError as error:
            raise self._unusable(f"{self._position_file.name} is damaged") from error
        if (version := position.get("version")) != _FORMAT_VERSION:
            raise self._unusable(f"it has format {version}, not {_FORMAT_VERSION}")
        for setting, value in self._plan.items():
            if (saved := position["plan"][setting]) != value:
                raise self._unusable(f"it was saved with {setting}={saved}, not {value}")
        self._saved_variables: dict[str, list[str]] = position["variables"]
        return position

    def _load_variables(self, *, with_metrics: bool = False) -> None:
        model = self.model
        groups = variable_groups(model)
        # TensorFlow builds the optimizer only in the first step.
        is_short = len(groups["optimizer"]) < len(self._saved_variables["optimizer"])
        if is_short and model.optimizer and not model.optimizer.built:
            model.optimizer.build(model.trainable_variables)
            groups = variable_groups(model)
        if not with_metrics:
            del groups["metrics"]
        for group, variables in groups.items():
            for saved, variable in itertools.zip_longest(self._saved_variables[group], variables):
                found = "nothing" if variable is None else describe(variable)
                if saved != found:
                    place = "" if variable is None else f" ({variable.path})"
                    raise self._unusable(
                        f"among its {group} variables it has {saved or 'nothing'} where the model "
                        f"has {found}{place}"
                    )
        for group, variables in groups.items():
            try:
                read_variables(self._file_of(group), variables)
            except (FileNotFoundError, zipfile.BadZipFile) as error:
                raise self._unusable(f"{self._file_of(group).name} is damaged") from error

    def _restore_progress(self, position: dict[str, Any]) -> None:
        model = self.model
        model._initial_epoch = None  # Or a later fit of this model would start there too.
        model.history.epoch = position["history"]["epoch"]
        model.history.history = position["history"]["history"]
        _set_random_state(position["random_state"])

    def _resume_at(self, step: int) -> None:
        """Keras cannot start in mid-epoch, so the steps already trained only use up their data."""
        model = self.model
        is_jax = keras.backend.backend() == "jax"
        if is_jax or not step:
            self._load_variables(with_metrics=step > 0)
        if not step:
            return
        self._steps_to_skip = step
        self._real_train_function = train = model.train_function
        logs = model.get_metrics_result() if is_jax else None

        def skip(*arguments: Any) -> Any:
            nonlocal logs
            if logs is None:
                # TensorFlow builds the metrics only in a real step, which the load then undoes.
                train(*arguments)
                self._load_variables(with_metrics=True)
                logs = model.get_metrics_result()
            elif not list(itertools.islice(arguments[-1], self._plan["steps_per_execution"])):
                raise StopIteration
            return (logs, arguments[0]) if is_jax else logs

        model.train_function = skip

    def _stop_skipping(self) -> None:
        if self._real_train_function is not None:
            self.model.train_function = self._real_train_function
            self._real_train_function, self._steps_to_skip = None, 0

    def _file_of(self, group: str) -> Path:
        return self._folder / f"{group}-{self._storing_host}.npz"

    def _unusable(self, reason: str) -> ConfigurationError:
        return ConfigurationError(
            f"{self._label} does not suit this fit: {reason}. Undo the change to resume. To start "
            "afresh, clear the task or give Checkpoint another name=."
        )


def _random_state() -> dict[str, Any]:
    """Keras shuffles arrays with NumPy's generator, and a PyDataset with Python's."""
    return {"numpy": np.random.get_state(legacy=False), "python": random.getstate()}


def _set_random_state(state: dict[str, Any]) -> None:
    np.random.set_state(state["numpy"])
    version, words, next_gaussian = state["python"]
    random.setstate((version, tuple(words), next_gaussian))
