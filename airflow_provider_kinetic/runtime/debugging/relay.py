"""The runner's part in ``debug=True``: providing debugpy, and sharing its status with all."""

from __future__ import annotations

import subprocess
import threading
import time
from contextlib import suppress

from airflow_provider_kinetic.exceptions import KineticError
from airflow_provider_kinetic.runtime.debugging.listen import DebuggerStatus
from airflow_provider_kinetic.runtime.diagnostics.this_host import ThisHost
from airflow_provider_kinetic.runtime.install import environments
from airflow_provider_kinetic.runtime.install.environments import Environment
from airflow_provider_kinetic.runtime.install.installer import Installer

_POLL_INTERVAL = 0.5
# Seconds for which other hosts wait beyond the debugger's own timeout, as host 0 starts later.
_EXTRA_WAIT = 120.0


def prepare(host: ThisHost, environment: Environment, installer: Installer) -> None:
    """On host 0, get ready for a debugger. On the others, wait until one has attached.

    A host that went ahead would give up on host 0 before a person had the time to attach.
    """
    if host.number == 0:
        _provide_debugpy(host, environment, installer)
        threading.Thread(target=_upload_status, args=[host], daemon=True).start()
        return
    deadline = time.monotonic() + host.launch.debug_timeout + _EXTRA_WAIT
    while time.monotonic() < deadline and not installer.supervisor.is_stopped:
        with suppress(KineticError):
            status = host.files.read(DebuggerStatus, host.files.debugger_key(host.attempt))
            if status and not status.is_waiting:
                return
        time.sleep(_POLL_INTERVAL)


def _provide_debugpy(host: ThisHost, environment: Environment, installer: Installer) -> None:
    if environment.extra_packages and (environment.extra_packages / "debugpy").is_dir():
        return
    probe = [str(environment.python), "-c", "import debugpy"]
    if subprocess.run(probe, env=installer.env, capture_output=True, check=False).returncode:
        host.log.info("Installing debugpy, which the job lacks")
        origin = "the requirements, as debug=True needs debugpy or an index"
        spec = environments.install_spec(host.launch).from_same_index("debugpy", origin)
        installer.install_into_folder(spec, host.scratch.debugpy, "--quiet")


def _upload_status(host: ThisHost) -> None:
    uploaded = None
    while uploaded is None or uploaded.is_waiting:
        time.sleep(_POLL_INTERVAL)
        if (status := DebuggerStatus.load(host.scratch)) and status != uploaded:
            with suppress(KineticError):
                host.files.store.write(host.files.debugger_key(host.attempt), status.to_json())
                uploaded = status
