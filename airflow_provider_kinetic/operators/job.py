"""The operator that runs a function as a job."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, ClassVar

from airflow.sdk import BaseOperator

from airflow_provider_kinetic import links
from airflow_provider_kinetic.core.config.options import (
    DEFAULT_CAPACITY_TIMEOUT,
    DEFAULT_MAX_PREEMPTIONS,
    OPTION_NAMES,
    JobOptions,
    Quantity,
    Requirements,
)
from airflow_provider_kinetic.exceptions import ConfigurationError
from airflow_provider_kinetic.operators import validation
from airflow_provider_kinetic.operators.errors import airflow_errors

if TYPE_CHECKING:
    from airflow.sdk import Context
    from airflow.sdk.definitions.mappedoperator import OperatorPartial

    from airflow_provider_kinetic.core.config.data import Data
    from airflow_provider_kinetic.core.config.env_vars import SecretRef
    from airflow_provider_kinetic.operators.execution import Execution

_TRIGGER_FAILED = "__fail__"
# The trigger keeps the deadline. Airflow's, this much later, is for when no triggerer runs.
_TRIGGER_TIMEOUT_MARGIN = 15


class KineticOperator(BaseOperator):
    """Runs a Python function on an accelerator or this machine, and returns its result as JSON.

    The job options are described in ``docs/options.md``.

    :param python_callable: The function. It gets no Airflow context.
    :param op_args: Its positional arguments. Templated.
    :param op_kwargs: Its keyword arguments. Templated.
    :param kinetic_conn_id: The connection that says where it runs. Templated.
    :param deferrable: Whether to wait in the triggerer. By default it does so on a cluster, unless
        the job succeeds within seconds, and never on the local machine, where a triggerer elsewhere
        could not see the job.
    """

    template_fields: Sequence[str] = (
        "op_args",
        "op_kwargs",
        "kinetic_conn_id",
        *validation.TEMPLATED_OPTIONS,
    )
    template_fields_renderers: ClassVar[dict[str, str]] = {"op_args": "py", "op_kwargs": "py"}
    shallow_copy_attrs: Sequence[str] = ("python_callable", "op_kwargs")
    operator_extra_links = links.LINKS
    ui_color = "#e4f0ff"

    def __init__(
        self,
        *,
        python_callable: Callable[..., Any],
        op_args: Collection[Any] | None = None,
        op_kwargs: Mapping[str, Any] | None = None,
        accelerator: str = "cpu",
        hosts: int | None = None,
        backend: str | None = None,
        spot: bool = False,
        reservation: str | None = None,
        flex_start: bool = False,
        kueue_queue: str | None = None,
        cpu: Quantity | None = None,
        memory: Quantity | None = None,
        disk: Quantity | None = None,
        requirements: Requirements | None = None,
        container_image: str | None = None,
        capture_env_vars: Sequence[str] | None = None,
        env_vars: Mapping[str, str | SecretRef] | None = None,
        volumes: Mapping[str, Data] | None = None,
        output_dir: str | os.PathLike[str] | None = None,
        capacity_timeout: float | timedelta = DEFAULT_CAPACITY_TIMEOUT,
        max_preemptions: int = DEFAULT_MAX_PREEMPTIONS,
        project: str | None = None,
        zone: str | None = None,
        cluster: str | None = None,
        namespace: str | None = None,
        pod_override: Any = None,
        kinetic_conn_id: str = "kinetic_default",
        deferrable: bool | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.python_callable = python_callable
        self.op_args = op_args or ()
        self.op_kwargs = op_kwargs or {}
        self.accelerator = accelerator
        self.hosts = hosts
        self.backend = backend
        self.spot = spot
        self.reservation = reservation
        self.flex_start = flex_start
        self.kueue_queue = kueue_queue
        self.cpu = cpu
        self.memory = memory
        self.disk = disk
        self.requirements = requirements
        self.container_image = container_image
        self.capture_env_vars = capture_env_vars
        self.env_vars = env_vars
        self.volumes = volumes
        self.output_dir = output_dir
        self.capacity_timeout = capacity_timeout
        self.max_preemptions = max_preemptions
        self.project = project
        self.zone = zone
        self.cluster = cluster
        self.namespace = namespace
        self.pod_override = pod_override
        self.kinetic_conn_id = kinetic_conn_id
        self.deferrable = deferrable
        self._execution: Execution | None = None
        # A mapped task is built when it runs, where a wrong option must not be retried.
        with airflow_errors():
            self._check()

    @classmethod
    def partial(cls, **kwargs: Any) -> OperatorPartial:
        """Check the options now, as Airflow builds a mapped task only when it runs."""
        from airflow.sdk.bases import operator

        validation.check_options(kwargs)
        return operator.partial(cls, **kwargs)

    def execute(self, context: Context) -> Any:
        from airflow_provider_kinetic.operators.execution import Execution

        with airflow_errors():
            options = JobOptions(**{name: getattr(self, name) for name in OPTION_NAMES})
            self._execution = Execution(self, context)
            self._execution.start(options)
            defers = self.deferrable
            if defers is None:
                defers = (
                    not self._execution.site.is_local
                    and not self._execution.wait_for_quick_finish()
                )
            # A task that was marked during its start may defer before Airflow gets to kill it.
            self._execution.stop_if_abandoned()
            if defers:
                self._defer(self._execution)
            return self._execution.wait()

    def execute_complete(self, context: Context, event: dict[str, Any]) -> Any:
        from airflow_provider_kinetic.operators.execution import Execution

        with airflow_errors():
            self._execution = Execution(self, context)
            self._execution.attach(event["job_id"], event["site"])
            return self._execution.wait()

    def resume_execution(
        self, next_method: str, next_kwargs: dict[str, Any] | None, context: Context
    ) -> Any:
        """Take the job over from a trigger that failed or timed out; Airflow would orphan it."""
        from airflow_provider_kinetic.operators.execution import Execution

        if next_method != _TRIGGER_FAILED:
            return super().resume_execution(next_method, next_kwargs, context)
        problem = next_kwargs or {}
        details = "".join(problem.get("traceback") or ())
        self.log.warning("%s; waiting in this worker instead\n%s", problem.get("error"), details)
        with airflow_errors():
            self._execution = Execution(self, context)
            self._execution.recover()
            return self._execution.wait()

    def on_kill(self) -> None:
        if self._execution is not None:
            self._execution.stop_if_abandoned()

    def _defer(self, execution: Execution) -> None:
        timeout = None
        if execution.deadline is not None:
            remaining = max(0, execution.deadline - time.time())
            timeout = timedelta(seconds=remaining + _TRIGGER_TIMEOUT_MARGIN)
        self.defer(trigger=execution.trigger(), method_name="execute_complete", timeout=timeout)

    def _check(self) -> None:
        if not callable(self.python_callable):
            raise ConfigurationError("python_callable is not callable; give it a function.")
        validation.check_options(vars(self))
        if isinstance(self.op_args, Collection) and isinstance(self.op_kwargs, Mapping):
            validation.check_needs_no_context(
                self.python_callable, len(self.op_args), self.op_kwargs
            )
