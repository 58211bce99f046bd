"""One watch of a namespace, shared by every job that waits in it."""

from __future__ import annotations

import asyncio
import json
import logging
import random
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any

from airflow_provider_kinetic.core.backends.kubernetes import names
from airflow_provider_kinetic.core.backends.kubernetes.api import Api, Rejected
from airflow_provider_kinetic.exceptions import KineticError
from airflow_provider_kinetic.runtime.contract.retry import Unavailable, backoff_delays

log = logging.getLogger(__name__)

# The server ends each watch after about this long, and the next one brings a fresh token.
WATCH_SECONDS = 300
# The server sends a bookmark every minute, so a longer silence is a dead connection.
SILENCE_SECONDS = 90.0
_ITEMS_A_TURN = 100
_OURS = {"labelSelector": names.selector(names.MANAGED_BY)}
# Events carry no labels, and only they tell of quotas, autoscaling and image pulls.
_RESOURCES = {"jobs": _OURS, "pods": _OURS, "events": {}}


@dataclass
class View:
    """What the cluster holds of one Job, each kind by UID."""

    jobs: dict[str, Any] = field(default_factory=dict)
    pods: dict[str, Any] = field(default_factory=dict)
    events: dict[str, Any] = field(default_factory=dict)
    # A deleted pod's last state may be all that says why it went.
    departed: dict[str, Any] = field(default_factory=dict)
    waiters: set[asyncio.Event] = field(default_factory=set)

    def notify(self) -> None:
        for waiter in self.waiters:
            waiter.set()


class NamespaceWatch:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._views: dict[str, View] = {}
        self._listed: set[str] = set()
        self._trouble: dict[str, KineticError] = {}

    @classmethod
    @asynccontextmanager
    async def running(cls, api: Api) -> AsyncIterator[NamespaceWatch]:
        watch = cls(api)
        async with api.session.use():
            tasks = [asyncio.create_task(watch._follow(resource)) for resource in _RESOURCES]
            try:
                yield watch
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)

    @property
    def is_current(self) -> bool:
        return {"jobs", "pods"} <= self._listed

    @property
    def trouble(self) -> KineticError | None:
        """Return why Jobs or pods cannot be seen now. Events are only nice to have."""
        return self._trouble.get("jobs") or self._trouble.get("pods")

    @contextmanager
    def subscribe(self, job_name: str) -> Iterator[tuple[View, asyncio.Event]]:
        view, changed = self._views.setdefault(job_name, View()), asyncio.Event()
        view.waiters.add(changed)
        try:
            yield view, changed
        finally:
            view.waiters.remove(changed)
            self._forget_if_empty(job_name)

    async def _follow(self, resource: str) -> None:
        version, waits = "", backoff_delays()
        while True:
            began = time.monotonic()
            try:
                version = await self._watch(resource, version or await self._list(resource))
            except Exception as error:
                version = ""
                if not isinstance(error, KineticError):
                    log.exception("Watching %s failed", resource)
                    error = Unavailable(f"The cluster's {resource} cannot be read ({error!r}).")
                if not (isinstance(error, Rejected) and error.status == HTTPStatus.GONE):
                    self._trouble[resource] = error
                    self._notify_all()
            if time.monotonic() - began > SILENCE_SECONDS / 2:
                waits = backoff_delays()
            await asyncio.sleep(next(waits))

    async def _list(self, resource: str) -> str:
        items, version = await self._api.list_all(resource, **_RESOURCES[resource])
        present = {item["metadata"]["uid"] for item in items}
        for view in list(self._views.values()):
            for uid, item in list(getattr(view, resource).items()):
                if uid not in present:
                    self._apply(resource, item, deleted=True)
        for count, item in enumerate(items, 1):
            self._apply(resource, item, deleted=False)
            if count % _ITEMS_A_TURN == 0:
                await asyncio.sleep(0)
        self._listed.add(resource)
        self._trouble.pop(resource, None)
        self._notify_all()
        return version

    async def _watch(self, resource: str, version: str) -> str:
        """Follow changes until the server ends the watch; return where to go on, or '' to list."""
        seconds = round(WATCH_SECONDS * random.uniform(1, 1.5))
        stream = self._api.stream(
            self._api.path(resource),
            seconds + 30 if resource == "events" else SILENCE_SECONDS,
            watch="true",
            allowWatchBookmarks="true",
            resourceVersion=version,
            timeoutSeconds=str(seconds),
            **_RESOURCES[resource],
        )
        async with aclosing(stream):
            async for lines in stream:
                for change in map(json.loads, lines):
                    if change["type"] == "ERROR":  # Most often 410: the version is too old.
                        return ""
                    version = change["object"]["metadata"]["resourceVersion"]
                    if change["type"] != "BOOKMARK":
                        self._apply(resource, change["object"], change["type"] == "DELETED")
                await asyncio.sleep(0)
        return version

    def _apply(self, resource: str, item: Any, deleted: bool) -> None:
        subject = item["involvedObject"] if resource == "events" else item["metadata"]
        if (job_name := names.job_of(subject.get("name", ""))) is None:
            return
        item["metadata"].pop("managedFields", None)
        view, uid = self._views.setdefault(job_name, View()), item["metadata"]["uid"]
        getattr(view, resource).pop(uid, None)
        if not deleted:
            getattr(view, resource)[uid] = item
        elif resource == "pods":
            view.departed[uid] = item
        view.notify()
        self._forget_if_empty(job_name)

    def _forget_if_empty(self, job_name: str) -> None:
        view = self._views[job_name]
        if not (view.waiters or view.jobs or view.pods or view.events):
            del self._views[job_name]

    def _notify_all(self) -> None:
        for view in self._views.values():
            view.notify()
