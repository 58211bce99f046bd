"""Setting up JAX and TensorFlow in the function's process, if and when it uses them."""

from __future__ import annotations

import functools
import importlib.util
import inspect
import os
import sys
import threading
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any

from airflow_provider_kinetic.runtime.contract import protocol
from airflow_provider_kinetic.runtime.contract.group import Group
from airflow_provider_kinetic.runtime.user.api import host_count, host_index

_DAY = 24 * 3600
_HINT_SECONDS = 30.0
_HINT = (
    "The function has returned on this host, which waits for the others. If they are stuck, check "
    "that all take the same number of steps."
)


class _AfterImport:
    """Importing a framework early would fix settings that the function has yet to make."""

    def __init__(self, module: str, action: Callable[[Any], None]) -> None:
        self._module = module
        self._action = action
        self._is_looking = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self._module or self._is_looking:
            return None
        self._is_looking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_looking = False
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_then_act(module: Any) -> None:
            execute(module)
            self._action(sys.modules[name])

        spec.loader.exec_module = execute_then_act  # type: ignore[method-assign]
        return spec


class FrameworkHooks:
    def __init__(self) -> None:
        self._process_id = os.getpid()
        self._leave_jax: Callable[[], None] | None = None
        self._has_compared_numbers = False
        if group := Group.of(os.environ):
            sys.meta_path.insert(0, _AfterImport("jax", functools.partial(self._wire_jax, group)))
        if protocol.VIRTUAL_DEVICES_VARIABLE in os.environ:
            sys.meta_path.insert(0, _AfterImport("tensorflow", _split_cpu))

    def leave(self) -> None:
        """Wait for the other hosts, as JAX aborts all that are still at work when one exits."""
        if self._leave_jax:
            hint = threading.Timer(_HINT_SECONDS, print, [_HINT])
            hint.daemon = True
            hint.start()
            self._leave_jax()
            hint.cancel()

    def _wire_jax(self, group: Group, jax: Any) -> None:
        initialize, bridge = jax.distributed.initialize, sys.modules["jax._src.xla_bridge"]
        signature, address = inspect.signature(initialize), f"{group.name(0)}:{group.jax_port}"
        ours: dict[str, Any] = {
            "coordinator_address": address,
            "num_processes": host_count(),
            "process_id": host_index(),
            # On Kubernetes it would ask the API server, for which a pod has no token.
            "cluster_detection_method": "deactivate",
            # One host often works for long without the others, to prepare data or save the model.
            "initialization_timeout": _DAY,
            "shutdown_timeout_seconds": _DAY,
        }

        @functools.wraps(initialize)
        def join(*args: Any, **kwargs: Any) -> None:
            if self._leave_jax:
                return
            given = signature.bind(*args, **kwargs).arguments
            chosen = {name: value for name, value in ours.items() if name in signature.parameters}
            chosen |= {name: value for name, value in given.items() if value is not None}
            if chosen["coordinator_address"].startswith("127.0.0.1:"):
                chosen.setdefault("coordinator_bind_address", chosen["coordinator_address"])
            self._leave_jax = jax.distributed.shutdown
            initialize(**chosen)

        # At the first use of a device, as another framework may import JAX on one host alone.
        start_backends = getattr(bridge, "backends", None)

        def join_then_start() -> Any:
            if os.getpid() == self._process_id:
                join()
            backends = start_backends()  # type: ignore[misc]
            if not self._has_compared_numbers:
                self._has_compared_numbers = True
                _compare_numbers(jax.process_index())
            return backends

        jax.distributed.initialize = join
        if start_backends is None:
            join()
        else:
            vars(bridge)["backends"] = join_then_start


def _compare_numbers(process_index: int) -> None:
    """On a TPU, JAX numbers the hosts by their place in the slice, whatever it is told."""
    if process_index == 0 and host_index() != 0:
        print(
            f"Warning: jax.process_index() is 0 on host {host_index()}. The task's result and "
            "metrics are those of host 0, so choose the host that returns and logs them with "
            "kinetic.host_index().",
            file=sys.stderr,
        )


def _split_cpu(tensorflow: Any) -> None:
    config, count = tensorflow.config, int(os.environ[protocol.VIRTUAL_DEVICES_VARIABLE])
    devices = [config.LogicalDeviceConfiguration()] * count
    config.set_logical_device_configuration(config.list_physical_devices("CPU")[0], devices)
