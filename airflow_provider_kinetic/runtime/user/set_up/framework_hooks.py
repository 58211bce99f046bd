"""Import hooks that configure JAX, Orbax and TensorFlow if and when the function imports them."""

from __future__ import annotations

import functools
import inspect
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from airflow_provider_kinetic.exceptions import ConfigurationError
from airflow_provider_kinetic.runtime.contract import protocol
from airflow_provider_kinetic.runtime.contract.group import Group, Ranks
from airflow_provider_kinetic.runtime.contract.scratch import Scratch
from airflow_provider_kinetic.runtime.definitions.import_hook import after_import

_DAY_SECONDS = 24 * 3600
# How long a finished host waits for the others before it prints the hint.
_WAIT_HINT_SECONDS = 30.0
_WAIT_HINT = (
    "The function has returned on this host, which waits for the others. If they are stuck, check "
    "that all take the same number of steps."
)


class FrameworkHooks:
    """Installs the import hooks for JAX and Orbax in a group, and TensorFlow's virtual devices."""

    def __init__(self) -> None:
        self._process_id = os.getpid()
        self._shutdown_jax: Callable[[], None] | None = None
        if group := Group.of(os.environ):
            after_import("jax", functools.partial(self._patch_jax, group))
        if Ranks.own().hosts > 1:
            after_import("orbax.checkpoint", _guard_orbax)
        if protocol.VIRTUAL_DEVICES_VARIABLE in os.environ:
            after_import("tensorflow", _create_virtual_cpus)

    def wait_for_other_hosts(self) -> None:
        """Shut down distributed JAX, if it was started. This blocks until all hosts do the same.

        If one host simply exited, JAX would abort the hosts that are still working.
        """
        if self._shutdown_jax:
            hint = threading.Timer(_WAIT_HINT_SECONDS, print, [_WAIT_HINT])
            hint.daemon = True
            hint.start()
            self._shutdown_jax()
            hint.cancel()

    def _patch_jax(self, group: Group, jax: Any) -> None:
        """Make JAX join the other hosts when it first uses a device.

        ``jax.distributed.initialize`` is wrapped too, so that the user's own call gets defaults.
        """
        initialize = jax.distributed.initialize
        signature = inspect.signature(initialize)
        ranks = Ranks.own()
        defaults: dict[str, Any] = {
            "coordinator_address": f"{group.name(0)}:{group.jax_port}",
            "num_processes": ranks.world_size,
            "process_id": ranks.rank,
            "local_device_ids": [ranks.local_rank] if ranks.per_host > 1 else None,
            # On Kubernetes, detection queries the API server, and the pod has no token for that.
            "cluster_detection_method": "deactivate",
            # One host often works alone for a long time, to prepare data or save the model.
            "initialization_timeout": _DAY_SECONDS,
            "shutdown_timeout_seconds": _DAY_SECONDS,
        }

        @functools.wraps(initialize)
        def initialize_once(*args: Any, **kwargs: Any) -> None:
            if self._shutdown_jax:
                return
            passed = signature.bind(*args, **kwargs).arguments
            options = {name: defaults[name] for name in defaults if name in signature.parameters}
            options |= {name: value for name, value in passed.items() if value is not None}
            if options["coordinator_address"].startswith("127.0.0.1:"):
                options.setdefault("coordinator_bind_address", options["coordinator_address"])
            self._shutdown_jax = jax.distributed.shutdown
            initialize(**options)

        # Initialize at the first use of a device, not at import: another framework may import JAX
        # on only one host.
        bridge = sys.modules["jax._src.xla_bridge"]
        start_backends = getattr(bridge, "backends", None)

        def initialize_and_start_backends() -> Any:
            if os.getpid() == self._process_id:
                initialize_once()
            return start_backends()  # type: ignore[misc]

        jax.distributed.initialize = initialize_once
        if start_backends is None:
            initialize_once()
        else:
            vars(bridge)["backends"] = initialize_and_start_backends


def _guard_orbax(orbax: Any) -> None:
    """Refuse an asynchronous save to ``output_dir()``, in which hosts would wait for each other."""
    save = orbax.AsyncCheckpointer.save

    @functools.wraps(save)
    def checked_save(self: Any, directory: Any, *args: Any, **kwargs: Any) -> Any:
        is_shared = getattr(self, "_primary_host", None) is not None
        has_all_hosts = not getattr(self, "_active_processes", None)
        is_local = Path(directory).resolve().is_relative_to(Scratch.own().outputs.resolve())
        if is_shared and has_all_hosts and is_local:
            raise ConfigurationError(
                "Orbax needs a folder that all hosts share, and each has its own output_dir(); use "
                "checkpoint_manager() of airflow_provider_kinetic.integrations.orbax."
            )
        return save(self, directory, *args, **kwargs)

    orbax.AsyncCheckpointer.save = checked_save


def _create_virtual_cpus(tensorflow: Any) -> None:
    """Split the CPU into one logical TensorFlow device for each emulated chip."""
    config = tensorflow.config
    count = int(os.environ[protocol.VIRTUAL_DEVICES_VARIABLE])
    devices = [config.LogicalDeviceConfiguration()] * count
    config.set_logical_device_configuration(config.list_physical_devices("CPU")[0], devices)
