"""``@task.kinetic``."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, overload

from airflow.sdk import BaseOperator
from airflow.sdk.bases.decorator import DecoratedOperator, Task, _TaskDecorator

from airflow_provider_kinetic.operators import KineticOperator, validation

if TYPE_CHECKING:
    from airflow_provider_kinetic.core.config.data import Data
    from airflow_provider_kinetic.core.config.env_vars import SecretRef
    from airflow_provider_kinetic.core.config.options import Quantity, Requirements

__all__ = ["kinetic_task"]

P = ParamSpec("P")
R = TypeVar("R")

_ACCEPTED_NAMES = {
    *inspect.signature(BaseOperator.__init__).parameters,
    *inspect.signature(KineticOperator.__init__).parameters,
    "on_failure_fail_dagrun",
} - {"self", "kwargs"}


class _KineticDecoratedOperator(DecoratedOperator, KineticOperator):
    custom_operator_name = "@task.kinetic"
    # DecoratedOperator's would hide these.
    template_fields = KineticOperator.template_fields

    def __init__(
        self, *, python_callable: Callable[..., Any], op_args: Any, op_kwargs: Any, **kwargs: Any
    ) -> None:
        call = {"python_callable": python_callable, "op_args": op_args, "op_kwargs": op_kwargs}
        super().__init__(kwargs_to_upstream=call, **call, **kwargs)


class _KineticTaskDecorator(_TaskDecorator[P, R, _KineticDecoratedOperator]):
    """Checks options on decoration and ``.override()``, as a mapped task is built only to run."""

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()  # type: ignore[no-untyped-call]
        validation.check_names(self.kwargs, _ACCEPTED_NAMES)
        validation.check_options(self.kwargs)


@overload
def kinetic_task(python_callable: Callable[P, R]) -> Task[P, R]: ...


@overload
def kinetic_task(
    *,
    accelerator: str = ...,
    hosts: int | None = ...,
    backend: str | None = ...,
    spot: bool = ...,
    reservation: str | None = ...,
    flex_start: bool = ...,
    kueue_queue: str | None = ...,
    cpu: Quantity | None = ...,
    memory: Quantity | None = ...,
    disk: Quantity | None = ...,
    requirements: Requirements | None = ...,
    container_image: str | None = ...,
    capture_env_vars: Sequence[str] | None = ...,
    env_vars: Mapping[str, str | SecretRef] | None = ...,
    volumes: Mapping[str, Data] | None = ...,
    output_dir: str | os.PathLike[str] | None = ...,
    capacity_timeout: float | timedelta = ...,
    max_preemptions: int = ...,
    project: str | None = ...,
    zone: str | None = ...,
    cluster: str | None = ...,
    namespace: str | None = ...,
    pod_override: Any = ...,
    kinetic_conn_id: str = ...,
    deferrable: bool | None = ...,
    multiple_outputs: bool | None = ...,
    **kwargs: Any,
) -> Callable[[Callable[P, R]], Task[P, R]]: ...


def kinetic_task(
    python_callable: Callable[..., Any] | None = None,
    *,
    multiple_outputs: bool | None = None,
    **kwargs: Any,
) -> Any:
    """Turn a function into a task that runs as a job. This is ``task.kinetic``, with types.

    It takes the options of ``KineticOperator`` and of any Airflow task.
    """
    if python_callable is not None and not callable(python_callable):
        raise TypeError(f"Options go by name: @task.kinetic(accelerator={python_callable!r}).")
    # Left out, it is inferred from the return annotation.
    outputs: dict[str, Any] = (
        {} if multiple_outputs is None else {"multiple_outputs": multiple_outputs}
    )

    def decorate(function: Callable[..., Any]) -> Any:
        return _KineticTaskDecorator(
            function=function,
            operator_class=_KineticDecoratedOperator,
            kwargs=dict(kwargs),
            **outputs,
        )

    return decorate if python_callable is None else decorate(python_callable)
