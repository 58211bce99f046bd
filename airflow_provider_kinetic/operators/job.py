"""The operator that runs a function as a job.

Imports inside methods keep the parsing of a DAG file quick.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import TYPE_CHECKING, Any, ClassVar

from airflow.sdk import BaseOperator, get_current_context

from airflow_provider_kinetic import links
from airflow_provider_kinetic.airflow_support import worker_names
from airflow_provider_kinetic.core.config.options import (
    OPTION_NAMES,
    TEMPLATED_OPTIONS,
    JobOptions,
    Quantity,
    Requirements,
)
from airflow_provider_kinetic.exceptions import ConfigurationError
from airflow_provider_kinetic.execution import context_values, validation
from airflow_provider_kinetic.execution.validation import airflow_errors

if TYPE_CHECKING:
    from airflow.sdk import Context
    from airflow.sdk.definitions.mappedoperator import OperatorPartial
    from jinja2 import Environment

    from airflow_provider_kinetic.core.config.data import Data
    from airflow_provider_kinetic.core.config.env_vars import SecretRef
    from airflow_provider_kinetic.core.payload.call.packing import Call
    from airflow_provider_kinetic.execution.task_try import TaskTry
    from airflow_provider_kinetic.execution.worker import Execution


class KineticOperator(BaseOperator):
    """Runs a Python function on an accelerator or this machine, and returns its result as JSON.

    .. code-block:: python

        KineticOperator(
            task_id="train",
            python_callable=train,
            op_kwargs={"corpus": kinetic.Data("./corpus")},
            accelerator="gpu-l4",
        )

    Options for nodes, pods and images are checked everywhere, and ignored on the local machine.

    :param python_callable: The function. It gets the values of Airflow's context that are plain
        data, such as ``params`` and ``ds``, by its parameters' names.
    :param op_args: Its positional arguments. Templated.
    :param op_kwargs: Its keyword arguments. Templated.
    :param accelerator: The hardware, such as ``"gpu-l4"`` or ``"tpu-v6e-8"``, or a list of
        choices in order of preference. ``KINETIC_ACCELERATOR`` tells the job which it got.
        Templated.
    :param hosts: How many hosts run a CPU or GPU job. For a TPU that is sold as one host or as
        two, which of them to use.
    :param processes: How many processes call the function on each host, each with the variables
        that torchrun sets. ``"auto"`` is one for each GPU. The result is rank 0's.
    :param workers: How many independent hosts share the work of a ``Shards`` argument.
    :param backend: ``"pathways"`` gives even one host the Service of a multi-host job.
    :param spot: Whether to run on spot nodes.
    :param reservation: A reservation to run in: its name or path on GKE, or its id on EC2.
    :param flex_start: Whether to run on flex-start nodes.
    :param kueue_queue: The Kueue local queue that admits the job.
    :param cpu: The cores to request for each host, such as ``4`` or ``"500m"``.
    :param memory: Each host's memory request and limit, such as ``"16Gi"``, or a list of sizes to
        step through after running out of memory.
    :param disk: The disk space to request for each host, such as ``"100Gi"``.
    :param requirements: The packages to install, as a list or the path of a ``requirements.txt``,
        ``pyproject.toml`` or ``uv.lock``. By default, those of such a file beside the DAG file,
        unless ``container_image`` is a URI.
    :param python: The job's Python, such as ``"3.13"``. By default the worker's, unless the
        project's ``requires-python`` rules that out.
    :param container_image: ``"prebuilt"`` installs the requirements when a pod starts, and
        ``"bundled"`` builds them into an image once. It may also be an image's URI. Templated.
    :param capture_env_vars: Variables to copy from the worker, as names or ``"PREFIX*"``.
    :param env_vars: Variables to set, each a string or a ``SecretRef``. Templated.
    :param volumes: Inputs that appear at fixed paths, as ``{"/data": Data(...)}``. Templated.
    :param output_dir: Where ``kinetic.output_dir()`` is saved. By default, a folder of the job's
        own in the connection's store. Templated.
    :param resume_from: The job whose last commit or outputs ``kinetic.output_dir()`` starts with:
        its id, its output location, or ``"previous"`` for this task instance's job before it was
        cleared, if there is one. Templated.
    :param capacity_timeout: The longest wait for a node, in seconds or as a ``timedelta``. It
        starts again whenever another job starts or ends on the same accelerator.
    :param fallback_after: How long to wait for one of several accelerators while no node is on
        its way, in seconds or as a ``timedelta``.
    :param stall_timeout: Fail with ``Stalled`` after this long with no metric, commit or output
        from any host, in seconds or as a ``timedelta``.
    :param debug: Whether to wait up to 10 minutes for a debugger before calling the function.
    :param cache: Whether to reuse the result of an identical earlier call. A ``timedelta`` is the
        greatest age of that result.
    :param max_preemptions: How often the job may restart after a preemption before the try fails.
    :param project: Overrides the connection's Google Cloud project. Templated.
    :param zone: Overrides the connection's zone. Templated.
    :param cluster: Overrides the connection's cluster. Templated.
    :param namespace: Overrides the connection's namespace. Templated.
    :param pod_override: A dict or a ``V1Pod`` to merge over the generated pod.
    :param kinetic_conn_id: The connection that says where the job runs. Templated.
    :param deferrable: Whether to wait in the triggerer. By default it does so on a cluster, unless
        the job succeeds within seconds, and never on the local machine, where a triggerer elsewhere
        could not see the job. A site changes the default with ``[kinetic] deferrable``.
    """

    template_fields: Sequence[str] = ("op_args", "op_kwargs", "kinetic_conn_id", *TEMPLATED_OPTIONS)
    template_fields_renderers: ClassVar[dict[str, str]] = {"op_args": "py", "op_kwargs": "py"}
    shallow_copy_attrs: Sequence[str] = ("python_callable", "op_kwargs")
    operator_extra_links = links.LINKS
    ui_color = "#e4f0ff"

    def __init__(
        self,
        *,
        python_callable: Callable[..., Any] | None = None,
        op_args: Collection[Any] | None = None,
        op_kwargs: Mapping[str, Any] | None = None,
        accelerator: str | Sequence[str] = "cpu",
        hosts: int | None = None,
        processes: int | str = 1,
        workers: int | None = None,
        backend: str | None = None,
        spot: bool = False,
        reservation: str | None = None,
        flex_start: bool = False,
        kueue_queue: str | None = None,
        cpu: Quantity | None = None,
        memory: Quantity | Sequence[Quantity] | None = None,
        disk: Quantity | None = None,
        requirements: Requirements | None = None,
        python: str | None = None,
        container_image: str | None = None,
        capture_env_vars: Sequence[str] | None = None,
        env_vars: Mapping[str, str | SecretRef] | None = None,
        volumes: Mapping[str, Data] | None = None,
        output_dir: str | os.PathLike[str] | None = None,
        resume_from: str | os.PathLike[str] | None = None,
        capacity_timeout: float | timedelta = JobOptions.capacity_timeout,
        fallback_after: float | timedelta = JobOptions.fallback_after,
        stall_timeout: float | timedelta | None = None,
        debug: bool = False,
        cache: bool | timedelta = False,
        max_preemptions: int = JobOptions.max_preemptions,
        project: str | None = None,
        zone: str | None = None,
        cluster: str | None = None,
        namespace: str | None = None,
        pod_override: Any = None,
        kinetic_conn_id: str = "kinetic_default",
        deferrable: bool | None = None,
        **kwargs: Any,
    ) -> None:
        arguments = dict(locals())
        super().__init__(**kwargs)
        self.op_args = op_args = op_args or ()
        self.op_kwargs = op_kwargs = op_kwargs or {}
        for name in OPTION_NAMES:
            setattr(self, name, arguments[name])
        self.kinetic_conn_id = kinetic_conn_id
        self.deferrable = deferrable
        self._execution: Execution | None = None
        # A mapped task is constructed at run time, and an invalid option must not cause a retry.
        with airflow_errors(), self._showing_error_in_tab():
            if not callable(python_callable):
                raise ConfigurationError("python_callable is not callable; give it a function.")
            self.python_callable: Callable[..., Any] = python_callable
            validation.check_options(arguments)
            # A mapped task's operator is not the DAG's own, and its file has been parsed by now.
            if (dag := self.get_dag()) and dag.task_dict.get(self.task_id) is self:
                validation.check_requirements_file(requirements)
            if isinstance(op_args, Collection) and isinstance(op_kwargs, Mapping):
                context_values.requested_keys(python_callable, len(op_args), op_kwargs)

    @classmethod
    def partial(cls, **kwargs: Any) -> OperatorPartial:
        """Check the options at parse time, as Airflow constructs a mapped task only to run it."""
        validation.check_options(kwargs)
        validation.check_requirements_file(kwargs.get("requirements"))
        partial: OperatorPartial = super().partial(**kwargs)
        return partial

    def render_template(
        self,
        content: Any,
        context: Context,
        jinja_env: Environment | None = None,
        seen_oids: set[int] | None = None,
    ) -> Any:
        """Render a templated field. An error says how to pass a template of the job's own."""
        from jinja2 import TemplateError

        try:
            return super().render_template(content, context, jinja_env, seen_oids)
        except TemplateError as error:
            if isinstance(content, str):
                error.add_note(
                    "Airflow renders a task's arguments as templates. Wrap a text that the job is "
                    "to get as it is, such as a chat template, in airflow.sdk.literal()."
                )
            raise

    def execute(self, context: Context) -> Any:
        """Start the job, then defer or wait for its result."""
        from airflow_provider_kinetic.airflow_support import switches
        from airflow_provider_kinetic.execution import upstream_paths
        from airflow_provider_kinetic.execution.tab_notes import TabNotes
        from airflow_provider_kinetic.execution.worker import Execution

        task = self._task_try(context)
        if self.deferrable is None and not switches.is_on("deferrable"):
            self.deferrable = False
        with airflow_errors():
            with (notes := TabNotes(task)).saving_errors():
                request = task.request(self._call)
                if request.capabilities.has_nodes:
                    task.note_inherited_overrides()
                upstream_paths.check(self, context, KineticOperator)
                self._execution = Execution.claim(task, request, notes)
                self._execution.start(request, self.deferrable)
            return self._execution.defer_or_wait(self.deferrable)

    def execute_complete(self, context: Context, event: dict[str, Any] | None = None) -> Any:
        """Return the job's result, after the trigger has reported that the job ended."""
        from airflow_provider_kinetic.execution.worker import Execution

        # If a task is cleared just as it defers, Airflow begins its next try here, with no event.
        if event is None:
            return self._execute_again(context)
        with airflow_errors():
            self._execution = Execution.attach(self._task_try(context), event)
            return self._execution.wait()

    def resume_execution(
        self, next_method: str, next_kwargs: dict[str, Any] | None, context: Context
    ) -> Any:
        """Resume a deferred task. If the trigger failed or timed out, wait in this worker.

        By default Airflow would fail the task and leave the job running.
        """
        from airflow_provider_kinetic.execution.worker import Execution

        if next_method != worker_names.TRIGGER_FAILED:
            return super().resume_execution(next_method, next_kwargs, context)
        failure = next_kwargs or {}
        traceback = "".join(failure.get("traceback") or ())
        self.log.warning("%s; waiting in this worker instead\n%s", failure.get("error"), traceback)
        with airflow_errors():
            self._execution = Execution.recover(self._task_try(context))
            if self._execution.has_started() or not vars(self)["cache"]:
                return self._execution.wait()
        self.deferrable = False  # It has no job, as it was waiting for another task's.
        return self._execute_again(context)

    def on_kill(self) -> None:
        """Stop the job if the task was cleared, marked or deleted, but not on worker shutdown."""
        if self._execution is not None:
            self._execution.stop_if_abandoned()

    def get_openlineage_facets_on_complete(self, task_instance: Any) -> Any:
        """Return the task's inlets and outlets, what its job read and wrote, and its provenance."""
        from airflow_provider_kinetic.execution.lineage import Lineage, provenance_keys

        if (ran := self._execution) is None or ran.record is None:
            return Lineage().for_openlineage(self, {})
        provenance = provenance_keys(ran.job.files, ran.record)
        return Lineage.of(ran.record, ran.outcome).for_openlineage(self, provenance)

    def _execute_again(self, context: Context, event: object = None) -> Any:
        """Start over, as after the job of an identical call has ended."""
        return KineticOperator.execute(self, context)

    def _call(self, context: Context, **common: Any) -> Call:
        """Return what the job runs, given the fields that every kind of call has."""
        from airflow_provider_kinetic.core.payload.call.packing import FunctionCall

        function, args = self.python_callable, tuple(self.op_args)
        values = context_values.for_function(function, len(args), self.op_kwargs, context)
        kwargs = {**self.op_kwargs, **values}
        return FunctionCall(function=function, args=args, kwargs=kwargs, **common)

    @contextmanager
    def _showing_error_in_tab(self) -> Iterator[None]:
        """Save an error of the constructor, if it is that of the mapped task that is running."""
        try:
            yield
        except ConfigurationError as error:
            with suppress(RuntimeError):  # There is no context while a DAG file is parsed.
                if (context := get_current_context())["ti"].task_id == self.task_id:
                    from airflow_provider_kinetic.execution.tab_notes import TabNotes

                    TabNotes(self._task_try(context)).save_error(error)
            raise

    def _task_try(self, context: Context) -> TaskTry:
        from airflow_provider_kinetic.execution.task_try import TaskTry

        return TaskTry(self, context, self.kinetic_conn_id)
