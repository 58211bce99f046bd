"""Giving every host and attempt of a job the packages of its first start."""

from __future__ import annotations

import hashlib
import json
import os
import platform
import shutil
import sys
import sysconfig
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from airflow_provider_kinetic.exceptions import EnvironmentSetupError, KineticError
from airflow_provider_kinetic.runtime.contract.name_lists import first_few
from airflow_provider_kinetic.runtime.contract.pins import (
    Distribution,
    ImagePin,
    PackagePins,
    differences,
)
from airflow_provider_kinetic.runtime.contract.protocol import Packages
from airflow_provider_kinetic.runtime.contract.retry import SET_UP_POLICY, retry
from airflow_provider_kinetic.runtime.contract.scratch import Scratch
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles
from airflow_provider_kinetic.runtime.diagnostics.this_host import ThisHost
from airflow_provider_kinetic.runtime.install import distributions, environments
from airflow_provider_kinetic.runtime.install.constraints import narrow
from airflow_provider_kinetic.runtime.install.environments import Environment
from airflow_provider_kinetic.runtime.install.installer import Installer
from airflow_provider_kinetic.runtime.outputs.manifests import has_own_commit
from airflow_provider_kinetic.runtime.runner import storage_clients
from airflow_provider_kinetic.runtime.stores import Stores

T = TypeVar("T")

_MOST_NAMED = 8
_WAYS_ON = (
    "The job keeps the packages of its first start. Put back what is gone, change the requirements "
    "to go on with other versions, or clear the task to start afresh."
)


class MixedImages(Exception):
    """Another host of the attempt has another image. The message says how they differ."""


class PinnedPackages:
    """Prepares a host's environment, and records its packages unless another host has.

    Hosts that start together all install at once, rather than wait for one of them. The first to
    finish decides, and a host that got other versions installs again.

    :param connect: Reaches the store, which a first attempt does only after it has installed.
    """

    def __init__(self, host: ThisHost, installer: Installer, connect: Callable[[], None]) -> None:
        self._host, self._installer, self._connect = host, installer, connect
        launch = host.launch
        self._spec = environments.install_spec(launch)
        self._earlier_attempts = range(launch.pins_from, host.attempt)
        hardware = json.dumps([launch.frameworks, launch.device, platform.machine()])
        self._hardware = hashlib.sha256(hardware.encode()).hexdigest()
        # Taken now, as the runner later adds a storage client that the function does not get.
        self._own_path = sys.path[1:]
        self._in_image: list[Distribution] | None = None
        self._recorder: threading.Thread | None = None

    def prepare(self, before_install: Callable[[], None]) -> Environment:
        """Return the job's environment, with the store reached."""
        launch, installer = self._host.launch, self._installer
        installs, earlier = launch.packages in (Packages.CACHED, Packages.INSTALLED), None
        if launch.packages is Packages.INSTALLED:
            self._in_image = self._find(Environment())
        if installs and self._earlier_attempts and not environments.is_ready(launch, installer):
            earlier = self._fetch_earlier()
        environment = self._install(earlier, before_install)
        self._connect()
        if launch.has_container and self._earlier_attempts:
            self._retry(lambda: self._check_unpinned_image(environment))
        if not installs and launch.hosts == 1:  # Nothing depends on it, so nothing waits for it.
            self._recorder = threading.Thread(target=self._record, args=[environment], daemon=True)
            self._recorder.start()
            return environment
        if installs and (earlier is None or earlier.hardware == self._hardware):
            environment = self._match(earlier or self._retry(self._read_earlier), environment)
        if (agreed := self._retry(lambda: self._propose(environment))) is None:
            return environment
        is_group = launch.has_container and launch.hosts > 1
        if is_group and (changes := self._image_changes(agreed, environment)):
            raise MixedImages(changes)  # A watcher may see it too late.
        return self._match(agreed, environment) if installs else environment

    def wait(self) -> None:
        """Wait until the packages have been recorded."""
        if self._recorder:
            self._recorder.join()

    def _install(
        self,
        pins: PackagePins | None,
        before_install: Callable[[], None] = lambda: None,
        present: Sequence[Distribution] = (),
    ) -> Environment:
        """Install the requirements, at the versions in ``pins`` if there are any."""
        host, spec = self._host, self._spec
        if pins:
            # An earlier install may have replaced some of the image's own packages.
            wanted = pins.distributions if present else pins.installed
            spec = narrow(spec, wanted, self._installer.env, present)
        shutil.rmtree(host.scratch.packages, ignore_errors=True)
        try:
            return environments.prepare(
                host.launch, spec, self._installer, host.scratch.packages, before_install
            )
        except EnvironmentSetupError as error:
            if pins is None:
                raise
            if pins.hardware == self._hardware or error.retryable:
                raise self._lost(str(error), error.retryable) from None
        host.log.info("The earlier attempt's versions cannot all be had with these frameworks")
        return self._install(None)

    def _match(self, pins: PackagePins | None, environment: Environment) -> Environment:
        """Return an environment that has these pins, installing again if this one does not."""
        present = self._find(environment) if pins else []
        if pins is None or not (changes := _changes(pins.distributions, present)):
            return environment
        self._host.log.info(f"Installing the job's pinned versions, as these differ: {changes}")
        if self._in_image is not None and not environment.extra_packages:
            # pip takes another commit of the same version for the one that it has.
            kept = {each.name for each in pins.distributions if not each.url}
            names = [each.name for each in present if each.is_installed and each.name not in kept]
            self._installer.uninstall(names, self._spec)
        environment = self._install(pins, present=present)
        changes = _changes(pins.distributions, self._find(environment))
        if changes and pins.hardware == self._hardware:
            raise self._lost(f"The job's packages have changed ({changes}).", False)
        return environment

    def _image_changes(self, pins: PackagePins, environment: Environment) -> str:
        """Return how this image differs from the one that gave pins on the same hardware, or ''."""
        if pins.hardware != self._hardware:
            return ""
        if pins.python != environment.version:
            return f"Python {pins.python} -> {environment.version}"
        own = [each for each in self._find(environment) if not each.is_installed]
        theirs = [each for each in pins.distributions if not each.is_installed]
        return _changes(theirs, own, of_all=True)

    def _check_unpinned_image(self, environment: Environment) -> None:
        """Raise if a commit would resume on a tag that moved before anyone saw its digest."""
        files = self._host.files
        if any(ImagePin.newest_first(files, self._earlier_attempts)) or not has_own_commit(files):
            return
        if (pins := self._read_earlier()) and (changes := self._image_changes(pins, environment)):
            error = EnvironmentSetupError(
                f"The image's tag has moved since the job's last commit ({changes}), and no "
                "watcher saw its first digest. To go on with the new image, give a new job "
                f"resume_from={files.job_id!r}."
            )
            error.retryable = False
            raise error

    def _lost(self, problem: str, retryable: bool) -> EnvironmentSetupError:
        self._connect()
        error = EnvironmentSetupError(f"{problem} {_WAYS_ON}")
        # The retry of a job with no commit takes the versions that there are then.
        error.retryable = retryable or not self._retry(self._host.files.has_commits)
        return error

    def _record(self, environment: Environment) -> None:
        try:
            self._retry(lambda: self._propose(environment))
        except (KineticError, OSError) as error:
            self._host.log.info(f"The list of the job's packages could not be stored: {error}")

    def _propose(self, environment: Environment) -> PackagePins | None:
        """Store this host's packages as the attempt's, or return those of a host that was first."""
        files, request = self._host.files, self._host.launch.request_digest
        own = PackagePins(
            python=environment.version,
            distributions=self._find(environment),
            request=request,
            hardware=self._hardware,
        )
        key = PackagePins.key(files, self._host.attempt)
        if not files.store.create(key, own.to_json()):
            return files.read(PackagePins, key)
        last = next(PackagePins.newest_first(files, self._earlier_attempts), None)
        if last and (changes := _changes(last.distributions, own.distributions, of_all=True)):
            self._host.log.info(f"Packages have changed since the earlier attempt: {changes}")
        return None

    def _find(self, environment: Environment) -> list[Distribution]:
        """Return what the function can import, with what this job installed marked as such."""
        extra = [environment.extra_packages] if environment.extra_packages else []
        given = filter(None, self._installer.env.get("PYTHONPATH", "").split(os.pathsep))
        site = [*self._own_path, *map(sysconfig.get_path, ("purelib", "platlib"))]
        own = {each.name for each in distributions.find(extra)}
        if self._host.launch.packages is Packages.CACHED:
            site = list(map(str, environment.python.parents[1].glob("lib/*/site-packages")))
            # Its pip comes with the machine's Python.
            own = {each.name for each in distributions.find(site)} - {"pip"}
        found = distributions.find([*extra, *given, *site])
        if self._in_image is not None:
            own |= differences(self._in_image, found).keys()
        mask = self._host.log.mask
        return [replace(each, url=mask(each.url), is_installed=each.name in own) for each in found]

    def _read_earlier(self) -> PackagePins | None:
        files, request = self._host.files, self._host.launch.request_digest
        return _earlier(files, self._earlier_attempts, request, self._hardware)

    def _fetch_earlier(self) -> PackagePins | None:
        """Return the earlier attempts' pins, or None if there are none or they cannot be read yet.

        A process reads them, because the installer may replace the storage client's files under
        whoever has imported them.
        """
        launch, scratch = self._host.launch, self._host.scratch
        clients = storage_clients.install_missing([launch.store], launch, self._installer, scratch)
        order = [launch.store, launch.job_id, launch.pins_from, self._host.attempt]
        order += [launch.request_digest, self._hardware]
        command = [sys.executable, "-Wignore", sys.path[0], "pins", json.dumps(order)]
        self._installer.supervisor.run(command, storage_clients.env_with(clients), cwd=Path("/"))
        return PackagePins.from_json(scratch.pins.read_bytes()) if scratch.pins.exists() else None

    def _retry(self, action: Callable[[], T]) -> T:
        return retry(action, self._host.log.info, SET_UP_POLICY)


def main(order: str) -> None:
    """Copy the earlier attempts' pins to the scratch directory. The runner reports any error."""
    store, job_id, first, attempt, request, hardware = json.loads(order)
    with suppress(KineticError):
        files = JobFiles(Stores().open(store), job_id)
        if pins := _earlier(files, range(first, attempt), request, hardware):
            Scratch.own().pins.write_bytes(pins.to_json())


def _earlier(files: JobFiles, attempts: range, request: str, hardware: str) -> PackagePins | None:
    """Return the last pins for a request, with what only this hardware had before them."""
    found = None
    for pins in PackagePins.newest_first(files, attempts):
        if pins.request in (request, ""):
            found = found or pins
            more = [each for each in pins.installed if each.name not in found.versions]
            found = replace(found, distributions=[*found.distributions, *more])
            if pins.hardware == hardware:
                break
    return found


def _changes(pins: list[Distribution], present: list[Distribution], *, of_all: bool = False) -> str:
    """Return in words which packages are at another version than their pin, or '' if none is.

    :param of_all: Whether the packages of the image or the worker count too.
    """
    pinned = {each.name: each for each in pins}
    pairs = [(pinned[each.name], each) for each in present if each.name in pinned]
    names = {new.name for old, new in pairs if of_all or old.is_installed or new.is_installed}
    # One commit's version changes when its repository gains a tag.
    names -= {new.name for old, new in pairs if new.commit and new.commit == old.commit}
    texts = [text for name, text in differences(pins, present).items() if name in names]
    return first_few(texts, _MOST_NAMED)
