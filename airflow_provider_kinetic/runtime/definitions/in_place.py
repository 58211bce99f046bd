"""What a function with ``@kinetic.run`` or a task's decorator is inside a job."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any


class InPlaceFunction:
    """Calls its function in this process: a job does not start other jobs."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if isinstance(function, InPlaceFunction):  # Airflow's decorators can be stacked.
            function = function.function
        functools.update_wrapper(self, function)
        self.function: Callable[..., Any] = function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> InPlaceFunction:
        if instance is None:
            return self
        return InPlaceFunction(types.MethodType(self.function, instance))

    def run_async(self, /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Call the function now, and return an object whose ``result()`` returns or raises."""
        future: Future[Any] = Future()
        try:
            future.set_result(self.function(*args, **kwargs))
        except Exception as error:
            future.set_exception(error)
        return future
