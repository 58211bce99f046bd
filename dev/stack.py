"""A real Airflow on loopback, on default settings but for where things are."""

from __future__ import annotations

import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, Self, TypeVar

import httpx

T = TypeVar("T")

# `airflow standalone` would serve logs on every interface.
COMPONENTS = {
    "api-server": [],
    "scheduler": ["--skip-serve-logs"],
    "triggerer": ["--skip-serve-logs"],
    "dag-processor": [],
}
# Airflow writes its audit log on the event loop. If another request holds SQLite's lock just then,
# neither goes on until this one fails, before it has changed anything. Busy workers' requests queue
# up meanwhile, so the next try often meets another.
_TRIES_UNDER_A_LOCK = 12
_LOCK_TIMEOUT = timedelta(seconds=5)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def wait_for(what: str, probe: Callable[[], T | None], timeout: float = 120) -> T:
    began = time.monotonic()
    while not (found := probe()):
        if (waited := time.monotonic() - began) > timeout:
            raise TimeoutError(f"Waited {timeout:.0f} s for {what}.")
        time.sleep(min(0.25 + waited / 20, 1.5))  # A look is not free, and cores are few.
    return found


class Stack:
    def __init__(
        self,
        home: Path,
        dags: Path,
        port: int | None = None,
        env: Mapping[str, str] | None = None,
        prefix: str = "",
        viewers: Sequence[str] = (),
        python: Sequence[str] = (sys.executable,),
    ) -> None:
        """Describe an Airflow. ``python`` is a command that ends with its interpreter's path."""
        self.python = python
        port = port or free_port()
        self.home = home
        self.url = f"http://127.0.0.1:{port}{prefix}"
        self.password = secrets.token_urlsafe(12)
        self._roles = {"admin": "admin"} | dict.fromkeys(viewers, "viewer")
        users = ",".join(map(":".join, self._roles.items()))
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        # After an unhandled error the server drops the connection, so none is used twice.
        limits = httpx.Limits(max_keepalive_connections=0)
        self._api = httpx.Client(base_url=self.url, timeout=120, trust_env=False, limits=limits)
        self.env = {
            # Settings of another Airflow on this machine must not lead here to its database.
            **{name: value for name, value in os.environ.items() if not name.startswith("AIRFLOW")},
            "PATH": os.pathsep.join([str(Path(python[-1]).parent), os.environ["PATH"]]),
            "NO_GCE_CHECK": "true",
            # Or every task would compile the provider again.
            "PYTHONDONTWRITEBYTECODE": "",
            "AIRFLOW_HOME": str(home),
            "AIRFLOW__CORE__DAGS_FOLDER": str(dags),
            "AIRFLOW__CORE__LOAD_EXAMPLES": "false",
            "AIRFLOW__CORE__DAGS_ARE_PAUSED_AT_CREATION": "false",
            "AIRFLOW__CORE__EXECUTION_API_SERVER_URL": f"{self.url}/execution/",
            "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_USERS": users,
            "AIRFLOW__API__HOST": "127.0.0.1",
            "AIRFLOW__API__PORT": str(port),
            "AIRFLOW__API__BASE_URL": self.url,
            "AIRFLOW__API_AUTH__JWT_SECRET": secrets.token_hex(64),
            **(env or {}),
        }

    def __enter__(self) -> Self:
        self.home.mkdir(parents=True, exist_ok=True)
        passwords = self.home / "simple_auth_manager_passwords.json.generated"
        passwords.touch(0o600)
        passwords.write_text(json.dumps(dict.fromkeys(self._roles, self.password)))
        try:
            self._spawn("db", "db", "migrate").wait()
            self._check_running("db", allowed=(0,))
            del self.processes["db"]
            # A task that is launched before the API server answers dies.
            self.start("api-server")
            self.start("dag-processor")
            wait_for("the API server to start", self._is_ready_for_tasks, timeout=300)
            self.start("scheduler")
            self.start("triggerer")
            wait_for("Airflow to start", self._is_healthy, timeout=300)
            self._api.headers["Authorization"] = f"Bearer {self.token('admin')}"
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for process in self.processes.values():
            process.terminate()
        for component in list(self.processes):
            self.stop(component, None)
        self._api.close()

    def start(self, component: str, name: str | None = None, *flags: str) -> None:
        """Start a component; a second one of a kind needs a name of its own."""
        self._spawn(name or component, component, *COMPONENTS[component], *flags)

    def stop(self, component: str, number: signal.Signals | None = signal.SIGTERM) -> None:
        process = self.processes.pop(component)
        if number:
            process.send_signal(number)
        with suppress(subprocess.TimeoutExpired):
            process.wait(15)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()

    def token(self, user: str) -> str:
        login = {"username": user, "password": self.password}
        return str(self._api.post("/auth/token", json=login).json()["access_token"])

    def request(self, method: str, path: str, body: object = None, **query: Any) -> Any:
        url = path if path.startswith(("/ui/", "/kinetic/")) else f"/api/v2{path}"
        accepted = {"Accept": "application/json"}
        for _ in range(_TRIES_UNDER_A_LOCK):
            response = self._api.request(method, url, json=body, params=query, headers=accepted)
            # Airflow 3.2 does not say why it failed, so go by how long it waited.
            was_locked = "Database error" in response.text or response.elapsed >= _LOCK_TIMEOUT
            if not (response.is_server_error and was_locked):
                break
        if response.is_error:
            raise httpx.HTTPStatusError(response.text, request=response.request, response=response)
        return response.json() if response.content else None

    def _spawn(self, name: str, *arguments: str) -> subprocess.Popen[bytes]:
        env = self.env
        if arguments[0] in ("scheduler", "triggerer"):
            # These exit if they time out on SQLite's lock, so they must outwait the API server.
            database = f"sqlite:///{self.home.absolute()}/airflow.db?timeout=60"
            env = {"AIRFLOW__DATABASE__SQL_ALCHEMY_CONN": database} | env
        with (self.home / f"{name}.log").open("ab") as log:
            self.processes[name] = subprocess.Popen(
                [*self.python, "-m", "airflow", *arguments],
                env=env,
                cwd=self.home,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        return self.processes[name]

    def _check_running(self, component: str, allowed: tuple[int | None, ...] = (None,)) -> None:
        if self.processes[component].poll() not in allowed:
            raise RuntimeError(f"airflow {component} failed; see {self.home / component}.log")

    def _health(self) -> dict[str, str]:
        """Return each component's status, or nothing while the API server does not answer."""
        for component in self.processes:
            self._check_running(component)
        try:
            health = self.request("GET", "/monitor/health")
            # The workers' API builds its routes at the first request, for longer than a task waits.
            self._api.get("/execution/health")
        except httpx.HTTPError:
            return {}
        return {name: part["status"] for name, part in health.items()}

    def _is_ready_for_tasks(self) -> bool:
        """Return whether the API server answers, and an earlier run's scheduler counts as dead.

        Only then does a new scheduler run that one's tasks again. Otherwise it would fail them.
        """
        health = self._health()
        return bool(health) and health["scheduler"] != "healthy"

    def _is_healthy(self) -> bool:
        return set(self._health().values()) == {"healthy"}
