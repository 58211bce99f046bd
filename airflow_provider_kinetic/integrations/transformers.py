"""A callback for Hugging Face's ``Trainer``, and the checkpoint from which to resume it."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Mapping
from datetime import timedelta
from numbers import Real
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from airflow_provider_kinetic.exceptions import ConfigurationError, Preempted
from airflow_provider_kinetic.integrations import _torch_ranks
from airflow_provider_kinetic.runtime.contract.scratch import Scratch
from airflow_provider_kinetic.runtime.user.api import output_dir
from airflow_provider_kinetic.runtime.user.checkpoint_settings import DEFAULT_INTERVAL, SaveTimer
from airflow_provider_kinetic.runtime.user.metrics import log_values

__all__ = ["KineticCallback", "last_checkpoint"]

_CHECKPOINT = re.compile(r"checkpoint-(\d+)")


class KineticCallback(TrainerCallback):  # type: ignore[misc]
    """Logs a ``Trainer``'s metrics, commits each checkpoint, and saves one on a preemption notice.

    .. code-block:: python

        # Inside the task's function:
        import airflow_provider_kinetic as kinetic
        from airflow_provider_kinetic.integrations import transformers as integration

        arguments = TrainingArguments(output_dir=kinetic.output_dir(), save_total_limit=1)
        trainer = Trainer(model, arguments, callbacks=[integration.KineticCallback()])
        trainer.train(resume_from_checkpoint=integration.last_checkpoint())

    :param every: The longest wall time between checkpoints, as seconds or a ``timedelta``. Those
        that ``save_strategy`` asks for are saved too.
    :raises ConfigurationError: If ``every`` is invalid. From ``train``, if the ``Trainer`` saves
        outside ``output_dir()``.
    :raises Preempted: From ``train``, after the save on preemption. Do not catch it.
    """

    def __init__(self, every: float | timedelta = DEFAULT_INTERVAL) -> None:
        self._timer = SaveTimer(every, "KineticCallback")
        self._is_stopping = False

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        folder = Path(args.output_dir).resolve()
        if Scratch.current() and not folder.is_relative_to(output_dir().resolve()):
            raise ConfigurationError(
                f"The Trainer saves to {args.output_dir}, which no restart would get back; give "
                "TrainingArguments output_dir=kinetic.output_dir(), or a folder in that."
            )
        if state.is_world_process_zero and not state.global_step and _checkpoints(folder):
            print(
                "Warning: the Trainer starts afresh, though it has a checkpoint. To resume, pass "
                "resume_from_checkpoint=last_checkpoint() to train()."
            )
        self._timer.restart()

    def on_log(
        self, args: Any, state: Any, control: Any, logs: Mapping[str, Any] | None = None, **_: Any
    ) -> None:
        if state.is_world_process_zero:
            numbers = {name: v for name, v in (logs or {}).items() if isinstance(v, Real)}
            log_values(state.global_step, numbers)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # Resumed from here, the Trainer would leave out the end of the epoch and its evaluation.
        if not (control.should_training_stop or float(state.epoch).is_integer()):
            self._save_if_due(control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._save_if_due(control)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # save_total_limit deletes only rank 0's old checkpoints, and each host has a part of them.
        own = _checkpoints(Path(args.output_dir))
        kept = _torch_ranks.from_all({path.name for path in own})[0]
        if state.is_local_process_zero:
            for path in own:
                if path.name not in kept:
                    shutil.rmtree(path)
        _torch_ranks.commit_together(
            is_first_on_host=state.is_local_process_zero, wait=self._is_stopping
        )
        self._timer.restart()
        if self._is_stopping:
            raise Preempted(f"The job is losing its node, and resumes at step {state.global_step}.")

    def _save_if_due(self, control: Any) -> None:
        is_stopping, is_due = _torch_ranks.poll(self._timer)
        self._is_stopping |= is_stopping
        if self._is_stopping or is_due:
            control.should_save = True


def last_checkpoint(folder: str | os.PathLike[str] | None = None) -> str | None:
    """Return the checkpoint to pass as ``resume_from_checkpoint``, or None to start afresh.

    .. code-block:: python

        # Inside the task's function:
        from airflow_provider_kinetic.integrations.transformers import last_checkpoint

        trainer.train(resume_from_checkpoint=last_checkpoint(trainer.args.output_dir))

    :param folder: The ``Trainer``'s ``output_dir``. It is needed only if the job has several; by
        default, it is the folder in ``output_dir()`` that has checkpoints.
    :raises ConfigurationError: If no folder is given, and several have checkpoints.
    """
    if folder is None:
        states = output_dir().rglob("checkpoint-*/trainer_state.json")
        folders = sorted({state.parents[1] for state in states})
        if len(folders) > 1:
            raise ConfigurationError(
                f"Both {folders[0]} and {folders[1]} have checkpoints; pass the Trainer's folder, "
                "as in last_checkpoint(trainer.args.output_dir)."
            )
        folder = folders[0] if folders else output_dir()
    # The state is the last file that a Trainer writes.
    whole = [path for path in _checkpoints(Path(folder)) if (path / "trainer_state.json").exists()]
    return str(whole[-1]) if whole else None


def _checkpoints(folder: Path) -> list[Path]:
    """Return a ``Trainer``'s checkpoint folders, oldest first."""
    matches = (_CHECKPOINT.fullmatch(path.name) for path in folder.glob("checkpoint-*/"))
    return [folder / m[0] for m in sorted(filter(None, matches), key=lambda m: int(m[1]))]
