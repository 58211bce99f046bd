"""A callback for Hugging Face's ``Trainer``, and the checkpoint from which to resume it."""

from __future__ import annotations

import inspect
import json
import os
import re
import shutil
from collections.abc import Mapping
from datetime import timedelta
from numbers import Real
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback

from airflow_provider_kinetic.exceptions import ConfigurationError, Preempted
from airflow_provider_kinetic.integrations import _host_files, _torch_ranks
from airflow_provider_kinetic.runtime.contract.group import Ranks
from airflow_provider_kinetic.runtime.contract.scratch import Scratch
from airflow_provider_kinetic.runtime.user.api import output_dir
from airflow_provider_kinetic.runtime.user.checkpoint_settings import SaveTimer
from airflow_provider_kinetic.runtime.user.metrics import log_values

__all__ = ["KineticCallback", "last_checkpoint"]

_CHECKPOINT = re.compile(r"checkpoint-(\d+)")
# A file in each checkpoint, with what the Trainer needs to resume and does not save.
_PROGRESS = "kinetic_progress.json"
# What FSDP's sharded state dict and DeepSpeed write in a checkpoint.
_SHARDS = ("*/*.distcp", "global_step*/*_states.pt")


class KineticCallback(TrainerCallback):  # type: ignore[misc]
    """Logs a ``Trainer``'s metrics, commits each checkpoint, and saves one on a preemption notice.

    It also saves when training ends, and a ``Trainer`` that resumes from there takes no more steps.
    On several hosts, it gives each the checkpoint that ``load_best_model_at_end`` loads.

    .. code-block:: python

        # Inside the task's function:
        import airflow_provider_kinetic as kinetic
        from airflow_provider_kinetic.integrations import transformers as integration

        arguments = TrainingArguments(output_dir=kinetic.output_dir(), save_total_limit=1)
        trainer = Trainer(model, arguments, callbacks=[integration.KineticCallback()])
        trainer.train(resume_from_checkpoint=integration.last_checkpoint())

    :param every: The longest wall time between checkpoints, as seconds or a ``timedelta``. By
        default it is five minutes, or longer if saving would take over 5% of training. Those
        that ``save_strategy`` asks for are saved too.
    :raises ConfigurationError: If ``every`` is invalid. From ``train``, if the ``Trainer`` saves
        outside both ``output_dir()`` and the working directory, or has ``save_only_model``.
    :raises Preempted: From ``train``, after the save on preemption. Do not catch it.
    """

    def __init__(self, every: float | timedelta | None = None) -> None:
        self._timer = SaveTimer(every, "KineticCallback")
        self._is_stopping = False
        self._saved_step: int | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        folder = Path(args.output_dir).resolve()
        if Scratch.current() and not _host_files.is_committed(folder):
            raise ConfigurationError(
                f"The Trainer saves to {args.output_dir}, which no restart would get back; give "
                "TrainingArguments output_dir=kinetic.output_dir(), a folder in that, or a "
                "relative path."
            )
        if args.save_only_model:
            raise ConfigurationError(
                "With save_only_model=True a checkpoint has no optimizer, so a restart would train "
                "another model; remove it, and set save_total_limit to keep the outputs small."
            )
        if state.is_world_process_zero and not state.global_step and _checkpoints(folder):
            print(
                "Warning: the Trainer starts afresh, though it has a checkpoint. To resume, pass "
                "resume_from_checkpoint=last_checkpoint() to train()."
            )
        self._trainer = _calling_trainer()
        self._has_finished = False
        self._resumed_at = 0
        self._borrowed_files: list[Path] = []
        self._eval_on_start = args.eval_on_start
        self._shares_best = args.load_best_model_at_end and Ranks.own().hosts > 1
        if self._shares_best:
            # No hook comes between the last save and this load in every release of Transformers.
            self._trainer._load_best_model = self._load_best_model
        # From its own checkpoint, the function is going on with a training on purpose.
        if state.global_step and state.global_step != self._saved_step:
            self._resume(args, state, control)
        self._timer.restart()

    def on_log(
        self, args: Any, state: Any, control: Any, logs: Mapping[str, Any] | None = None, **_: Any
    ) -> None:
        if state.is_world_process_zero:
            numbers = {name: v for name, v in (logs or {}).items() if isinstance(v, Real)}
            log_values(state.global_step, numbers)
        self._timer.begin_save()

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._timer.begin_save()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # No hook marks the start of a save, so each one that can be the last before it does.
        self._timer.begin_save()
        # Resumed from here, the Trainer would leave out the end of the epoch and its evaluation.
        if not (control.should_training_stop or float(state.epoch).is_integer()):
            self._save_if_due(control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._timer.begin_save()
        if self._has_finished:
            control.should_log = control.should_evaluate = control.should_save = False
            return
        self._save_if_due(control)
        is_saved = self._saved_step == state.global_step and not control.should_evaluate
        if control.should_training_stop and not is_saved:
            control.should_save = True

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._save_progress(args, state, control)
        if self._shares_best:
            _agree_on_best_checkpoint(args, state)
        _delete_old_checkpoints(args, state)
        checkpoint = _progress_file(args, state).parent
        _torch_ranks.commit_together(
            is_first_on_host=state.is_local_process_zero,
            wait=self._is_stopping,
            sharded=any(any(checkpoint.glob(pattern)) for pattern in _SHARDS),
        )
        self._timer.end_save()
        if self._is_stopping:
            raise Preempted(f"The job is losing its node, and resumes at step {state.global_step}.")

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        args.eval_on_start = self._eval_on_start
        if self._has_finished:
            del self._trainer.get_batch_samples
        if self._resumed_at:
            del self._trainer.log
        if self._shares_best:
            del self._trainer._load_best_model
        # This also waits for the ranks that are still loading the best model.
        _delete_old_checkpoints(args, state)
        for path in self._borrowed_files:
            path.unlink(missing_ok=True)

    def _log(self, logs: dict[str, float], *arguments: Any, **options: Any) -> None:
        """Stand in for the ``Trainer``'s method, which divides all steps by this attempt's time."""
        trainer = self._trainer
        for name in logs.keys() & {"train_samples_per_second", "train_steps_per_second"}:
            share = 1 - self._resumed_at / max(trainer.state.global_step, 1)
            logs[name] = round(logs[name] * share, 3)
        type(trainer).log(trainer, logs, *arguments, **options)

    def _load_best_model(self) -> None:
        """Stand in for the ``Trainer``'s method, and first give every host the files it reads."""
        trainer, state = self._trainer, self._trainer.state
        _agree_on_best_checkpoint(trainer.args, state)
        self._borrowed_files = _host_files.share(
            Path(state.best_model_checkpoint),
            is_first_on_host=state.is_local_process_zero,
            ignore="optimizer",
        )
        type(trainer)._load_best_model(trainer)

    def _save_progress(self, args: Any, state: Any, control: Any) -> None:
        trainer = self._trainer
        self._saved_step = state.global_step
        progress = {
            "max_steps": state.max_steps,
            "has_finished": bool(control.should_training_stop),
            "logged_at": trainer._globalstep_last_logged,
            "logged_loss": trainer._total_loss_scalar,
            "unlogged_losses": _torch_ranks.from_all(float(getattr(trainer, "_tr_loss", 0))),
            "trl_tokens": int(getattr(trainer, "_total_train_tokens", 0)),
            "trl_unlogged_metrics": {
                name: [float(value) for value in values]
                for name, values in _unlogged_trl_metrics(trainer).items()
                if all(isinstance(value, Real) for value in values)
            },
        }
        file = _progress_file(args, state)
        if args.should_save and file.parent.is_dir():
            file.write_text(json.dumps(progress))

    def _resume(self, args: Any, state: Any, control: Any) -> None:
        """Restore what the ``Trainer`` does not, and keep it from training on if it had ended."""
        trainer, file = self._trainer, _progress_file(args, state)
        progress = json.loads(file.read_text()) if file.exists() else {}
        args.eval_on_start = False
        # The Trainer forgets a best checkpoint whose path is of another job's output_dir().
        saved = file.with_name("trainer_state.json")
        best = saved.exists() and json.loads(saved.read_text()).get("best_model_checkpoint")
        if best and (moved := Path(args.output_dir, Path(best).name)).is_dir():
            state.best_model_checkpoint = str(moved)
        _restore_callbacks(trainer.callback_handler.callbacks, state.stateful_callbacks)
        if progress and hasattr(trainer, "_tr_loss"):
            losses = progress["unlogged_losses"]
            trainer._tr_loss += losses[args.process_index % len(losses)]
            trainer._total_loss_scalar = progress["logged_loss"]
            trainer._globalstep_last_logged = progress["logged_at"]
            trainer._initial_global_step = 0  # train_loss is the mean of the steps since then.
            self._resumed_at, trainer.log = state.global_step, self._log
        if hasattr(trainer, "_total_train_tokens"):
            trainer._total_train_tokens = progress.get("trl_tokens", 0)
        _unlogged_trl_metrics(trainer).update(progress.get("trl_unlogged_metrics", {}))
        was_stopped = progress.get("has_finished") and progress["max_steps"] == state.max_steps
        if was_stopped or state.global_step >= state.max_steps:
            if state.is_world_process_zero:
                print(f"The Trainer had finished at step {state.global_step}, and trains no more")
            self._has_finished = control.should_training_stop = True
            # The Trainer looks at should_training_stop only after a step, so give it no batch.
            trainer.get_batch_samples = lambda *_, **__: ([], None)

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
        default, it is the folder in ``output_dir()`` or the working directory that has checkpoints.
    :raises ConfigurationError: If no folder is given, and several have checkpoints.
    """
    if folder is None:
        states = list(output_dir().rglob("checkpoint-*/trainer_state.json"))
        if scratch := Scratch.current():
            # A checkpoint there that the callback did not save is one of the user's source files.
            states += scratch.work.resolve().rglob(f"checkpoint-*/{_PROGRESS}")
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


def _calling_trainer() -> Any:
    """Return the ``Trainer`` that is calling a hook, which it does not pass to it."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if isinstance(caller := frame.f_locals.get("self"), Trainer):
            return caller
    raise ConfigurationError("KineticCallback has no Trainer; pass it in a Trainer's callbacks=.")


def _unlogged_trl_metrics(trainer: Any) -> dict[str, list[float]]:
    """Return the values that a TRL trainer will average at its next log. Others have none."""
    if not any(base.__module__.startswith("trl.") for base in type(trainer).__mro__):
        return {}
    metrics: dict[str, list[float]] = getattr(trainer, "_metrics", {}).get("train", {})
    return metrics


def _agree_on_best_checkpoint(args: Any, state: Any) -> None:
    """Take rank 0's best checkpoint, as the ``Trainer`` overlooks one that is not on its host."""
    best = state.best_model_checkpoint
    if name := _torch_ranks.from_all(best and os.path.relpath(best, args.output_dir))[0]:
        state.best_model_checkpoint = str(Path(args.output_dir, name))


def _delete_old_checkpoints(args: Any, state: Any) -> None:
    """Delete this host's part of the checkpoints that ``save_total_limit`` deleted on rank 0."""
    own = _checkpoints(Path(args.output_dir))
    kept = _torch_ranks.from_all({path.name for path in own})[0]
    if state.is_local_process_zero:
        for path in own:
            if path.name not in kept:
                shutil.rmtree(path)


def _progress_file(args: Any, state: Any) -> Path:
    return Path(args.output_dir, f"checkpoint-{state.global_step}", _PROGRESS)


def _restore_callbacks(callbacks: list[Any], saved_by_class: Mapping[str, Any]) -> None:
    """Restore such state as ``EarlyStoppingCallback``'s, which by default is saved but not read."""
    for name, saved in saved_by_class.items():
        owners = [callback for callback in callbacks if type(callback).__name__ == name]
        # Several callbacks of one class add their states to a list at each save.
        states = saved if isinstance(saved, list) else [saved]
        for callback, state in zip(reversed(owners), reversed(states), strict=False):
            vars(callback).update(state.get("attributes", {}))


def _checkpoints(folder: Path) -> list[Path]:
    """Return a ``Trainer``'s checkpoint folders, oldest first."""
    matches = (_CHECKPOINT.fullmatch(path.name) for path in folder.glob("checkpoint-*/"))
    return [folder / m[0] for m in sorted(filter(None, matches), key=lambda m: int(m[1]))]
