"""``@task.kinetic``."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, Protocol, TypeVar, overload

from airflow.sdk import BaseOperator
from airflow.sdk.bases.decorator import DecoratedOperator, Task, task_decorator_factory

from airflow_provider_kinetic.execution import validation
from airflow_provider_kinetic.operators import KineticOperator

__all__ = ["kinetic_task"]

P = ParamSpec("P")
R = TypeVar("R")
Options = ParamSpec("Options")

_ACCEPTED_NAMES = {
    *inspect.signature(BaseOperator.__init__).parameters,
    *inspect.signature(KineticOperator.__init__).parameters,
    "on_failure_fail_dagrun",
} - {"self", "kwargs"}


class _KineticDecoratedOperator(DecoratedOperator, KineticOperator):
    """The operator behind ``@task.kinetic``. Serialized DAGs store its name."""

    custom_operator_name = "@task.kinetic"
    # DecoratedOperator's would hide these.
    template_fields = KineticOperator.template_fields

    def __init__(
        self, *, python_callable: Callable[..., Any], op_args: Any, op_kwargs: Any, **kwargs: Any
    ) -> None:
        call = {"python_callable": python_callable, "op_args": op_args, "op_kwargs": op_kwargs}
        super().__init__(kwargs_to_upstream=call, **call, **kwargs)


def _checked(task: Any, options: dict[str, Any]) -> Any:
    """Check options now and on each ``.override()``, as a mapped task is built only to run."""
    validation.check_names(options, _ACCEPTED_NAMES)
    validation.check_options(options)
    override, partial = task.override, task.partial
    task.override = lambda **changes: _checked(override(**changes), options | changes)
    task.partial = lambda **arguments: _checked(partial(**arguments), options)
    task.expand = _checking_requirements(task.expand, options)
    task.expand_kwargs = _checking_requirements(task.expand_kwargs, options)
    return task


def _checking_requirements(expand: Callable[..., Any], options: dict[str, Any]) -> Any:
    def checked(*args: Any, **kwargs: Any) -> Any:
        validation.check_requirements_file(options.get("requirements"))
        return expand(*args, **kwargs)

    return checked


class _TypedDecorator(Protocol[Options]):
    """The two ways to call ``kinetic_task``, for type checkers and editors."""

    @overload
    def __call__(self, python_callable: Callable[P, R]) -> Task[P, R]: ...  # type: ignore[overload-overlap]

    @overload
    def __call__(
        self, *args: Options.args, **kwargs: Options.kwargs
    ) -> Callable[[Callable[P, R]], Task[P, R]]: ...


def _takes_options_of(
    operator: Callable[Options, Any],
) -> Callable[[Any], _TypedDecorator[Options]]:
    """Give a decorator the types of an operator's arguments. It changes nothing at run time."""
    return lambda decorator: decorator


@_takes_options_of(KineticOperator)
def kinetic_task(
    python_callable: Callable[..., Any] | None = None,
    *,
    multiple_outputs: bool | None = None,
    **kwargs: Any,
) -> Any:
    """Turn a function into a task that runs as a job. This is ``task.kinetic``, with types.

    .. code-block:: python

        @kinetic.kinetic_task(accelerator="tpu-v6e-8", requirements=["keras"])
        def train(corpus):
            ...
            return kinetic.output_dir() / "model.keras"

        model = train(kinetic.Data("./corpus"))

    :param python_callable: The function, when the decorator is used without parentheses.
    :param multiple_outputs: Whether each key of a returned dict becomes an XCom. By default, this
        follows the function's return annotation.
    :param kwargs: The options of ``KineticOperator``, and those of any Airflow task.
    """
    if python_callable is not None and not callable(python_callable):
        raise TypeError(f"Options go by name: @task.kinetic(accelerator={python_callable!r}).")

    def decorate(function: Callable[..., Any]) -> Any:
        task = task_decorator_factory(
            function,
            multiple_outputs=multiple_outputs,
            decorated_operator_class=_KineticDecoratedOperator,
            **kwargs,
        )
        return _checked(task, kwargs)

    return decorate if python_callable is None else decorate(python_callable)
