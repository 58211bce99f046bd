"""Testing your own tasks: ``job()`` for unit tests, and ``check_resume`` for checkpoints."""

from __future__ import annotations

import os
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

from airflow_provider_kinetic.runtime.contract.protocol import OUTPUT_URI_VARIABLE
from airflow_provider_kinetic.runtime.user import metrics, rehearsal

__all__ = ["check_resume", "job"]


@contextmanager
def job() -> Iterator[rehearsal.StandInJob]:
    """Stand in for a job, while a test calls a task's function in its own process.

    .. code-block:: python

        with kinetic.testing.job() as job:
            job.preempt(after=2)  # The third call of preempted() returns True.
            train.function(steps=10)
            assert (job.output_dir / "checkpoint.json").exists()

    :return: A context whose value has ``output_dir``, a new folder that is deleted at the end;
        ``metrics``, as ``{name: {step: value}}``; the number of ``commits``; and ``preempt()``.
    """
    with (
        tempfile.TemporaryDirectory(prefix="kinetic-job-") as folder,
        mock.patch.dict(os.environ, {OUTPUT_URI_VARIABLE: folder}),
        mock.patch.object(metrics, "_names", set()),
        mock.patch.object(rehearsal, "stand_in", rehearsal.StandInJob(Path(folder))) as stand_in,
    ):
        yield stand_in


def check_resume(task: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """Check that a task which is preempted in mid-run ends as it does when it is left alone.

    It runs as local jobs in a temporary store, whatever its connection. Metrics, the result and
    the output files are compared. A warning lists any difference that was not taken for a fault.

    .. code-block:: python

        kinetic.testing.check_resume(train, steps=20)

    :param task: A function, with ``@task.kinetic``, with ``kinetic.run`` or with neither.
    :param args: Its positional arguments. Choose them so that it takes seconds.
    :param kwargs: Its keyword arguments, including any that Airflow's context would give.
    :raises AssertionError: If the resumed run differs, fails, never committed or started over, or
        if the task is too random to tell.
    :raises KineticError: If the task fails when it is left alone.
    """
    # Imported here, as job() needs neither the core nor Airflow.
    from airflow_provider_kinetic.testing import comparison, runs

    __tracebackhide__ = True
    with tempfile.TemporaryDirectory(prefix="kinetic-check-") as folder:
        run = runs.LocalTask(task, args, kwargs, Path(folder).resolve()).run
        alone = run()
        plan = runs.plan_preemption(alone)
        resumed = run(plan)
        runs.check_restart(alone, resumed, plan)
        found = comparison.Comparison(resumed, alone, alone)
        if found.problem:
            found = comparison.Comparison(resumed, alone, run())
    if found.problem:
        raise AssertionError(f"The task was preempted {plan}. {found.problem}")
    if found.doubts:
        doubts = "\n  ".join(found.doubts)
        warnings.warn(f"check_resume passed, but did not count:\n  {doubts}", stacklevel=2)
