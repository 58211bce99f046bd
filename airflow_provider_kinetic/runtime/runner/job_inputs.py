"""Giving a host the job's inputs, as the job first had them.

An input is listed while it downloads, so the first listing costs no time. The hosts then agree on
one record, and a host that has seen something else fetches that input again.
"""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from airflow_provider_kinetic.exceptions import ConfigurationError, KineticError
from airflow_provider_kinetic.runtime.contract import hub
from airflow_provider_kinetic.runtime.contract.documents import Document
from airflow_provider_kinetic.runtime.contract.input_pins import (
    InputPin,
    InputPins,
    folder_names,
    pins_key,
    read_pins,
)
from airflow_provider_kinetic.runtime.contract.protocol import Input
from airflow_provider_kinetic.runtime.contract.retry import LogFn
from airflow_provider_kinetic.runtime.contract.scratch import LocalInputs
from airflow_provider_kinetic.runtime.contract.store import ObjectChanged
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles
from airflow_provider_kinetic.runtime.outputs.manifests import has_own_commit
from airflow_provider_kinetic.runtime.runner.input_copies import LARGE_BYTES, MANY_FILES
from airflow_provider_kinetic.runtime.runner.input_download import InputDownloader
from airflow_provider_kinetic.runtime.stores import Stores, is_bucket_uri, listings

# How often an input that changes under its first download is listed again.
_RELISTINGS = 2
_WAY_ON = "or start a new job, as by a clear; resume_from= this job's id goes on from its commit"


@dataclass(frozen=True, kw_only=True)
class _Placed(Document):
    """An input that is complete on this host."""

    pin: InputPin
    path: str


@dataclass
class JobInputs:
    """One host's inputs. A retry, or another process, skips those that are complete."""

    inputs: list[Input]
    folder: Path
    files: JobFiles
    stores: Stores
    log: LogFn
    # A local job's own copies of its local inputs.
    copies: Mapping[Input, Path] = field(default_factory=dict)
    # Returns the commit that a data set's URI names, or '' if the Hub has none.
    find_commit: Callable[[str], str] = lambda _: ""
    # The first attempt whose inputs the job keeps.
    pins_from: int = 0
    # Where each input is, once it is placed.
    paths: dict[Input, Path] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._names = folder_names(self.inputs)

    def prefetch(self) -> None:
        """Download the inputs that are in buckets."""
        earlier = read_pins(self.files, self.pins_from)
        for source in self._names:
            if is_bucket_uri(source.uri):
                self._get(source, earlier)

    def place(self, attempt: int) -> LocalInputs:
        """Fetch every input, agree on them with the other hosts, and return where they are."""
        if not self.inputs:
            return LocalInputs()
        earlier = read_pins(self.files, self.pins_from)
        placed = {source: self._get(source, earlier) for source in self._names}
        pins = {each.pin.source: each.pin for each in placed.values()}
        if earlier:
            self._refuse_new_inputs(list(pins.values()), earlier)
        own = InputPins(inputs=list(pins.values()), is_strict=bool(earlier and earlier.is_strict))
        stored = self.files.create_or_read(pins_key(self.files, attempt), own.to_json())
        agreed = InputPins.from_json(stored)
        for source, each in placed.items():
            if (pin := agreed.of(source.source)) and pin.version != each.pin.version:
                try:
                    placed[source] = self._fetch(source, pin)
                except ObjectChanged as error:
                    raise _unsteady_error(error) from None
            self.paths[source] = Path(placed[source].path)
        return self._local_inputs(placed)

    def own_folders(self) -> list[Path]:
        """Return the folder of each input that has been copied or downloaded for the job."""
        # The function's process writes a data set.
        own = (s for s in self.paths if not s.mounted_at and not hub.is_data_set(s.uri))
        return list(map(self._folder_of, own))

    def _get(self, source: Input, earlier: InputPins | None) -> _Placed:
        """Fetch an input as the job has had it, or else as it is now if the job may."""
        with suppress(FileNotFoundError):
            return _Placed.from_json(self._note(source, "done").read_bytes())
        if earlier and (pin := earlier.of(source.source)):
            try:
                return self._fetch(source, pin)
            except ObjectChanged as error:
                if has_own_commit(self.files):
                    raise ConfigurationError(
                        f"{error}, and the job's last commit was made from it as it was. Put it "
                        f"back, {self._way_on()}."
                    ) from None
                if earlier.is_strict:
                    raise ConfigurationError(
                        f"{error}, so the job cannot be run again as it was; put it back."
                    ) from None
                self.log(f"{error}. The job has no commit, so it takes the input as it is now")
        for _ in range(_RELISTINGS):
            with suppress(ObjectChanged):
                return self._fetch(source, None)
        try:
            return self._fetch(source, None)
        except ObjectChanged as error:
            raise _unsteady_error(error) from None

    def _refuse_new_inputs(self, pins: list[InputPin], earlier: InputPins) -> None:
        """Raise if a retry with other arguments would resume a commit on other data."""
        known = {pin.version for pin in earlier.inputs} - {""}
        new = [pin for pin in pins if not earlier.of(pin.source) and pin.version not in known]
        if new and has_own_commit(self.files):
            raise ConfigurationError(
                f"{new[0].source} is not among the inputs that the job's last commit was made "
                f"from. Give the task its earlier inputs, {self._way_on()}."
            )

    def _way_on(self) -> str:
        return "or clear the task" if self.files.has_begun_shards() else _WAY_ON

    def _fetch(self, source: Input, pin: InputPin | None) -> _Placed:
        """Put an input in place as a pin has it, or with None as it is now."""
        note, folder = self._note(source, "done"), self._folder_of(source)
        for each in (self.folder, folder):
            each.mkdir(parents=True, exist_ok=True)
        note.unlink(missing_ok=True)
        if hub.is_data_set(source.uri):
            placed = _Placed(pin=self._pin_data_set(source, pin), path=str(folder))
        elif pin and bool(pin.listing) == bool(source.digest):  # It has moved to or from a cluster.
            raise ObjectChanged(source.source)
        elif source.mounted_at:
            placed = _Placed(pin=self._pin_mount(source, pin), path=source.mounted_at)
        elif is_bucket_uri(source.uri):
            self._remove_earlier_download(source, folder)
            placed = self._download(source, pin, folder)
        else:
            copy = self.copies.get(source, Path(source.uri))
            placed = _Placed(pin=self._pin_copy(source, pin, copy), path=str(copy))
        (draft := self._note(source, "draft")).write_bytes(placed.to_json())
        draft.replace(note)
        return placed

    def _download(self, source: Input, pin: InputPin | None, folder: Path) -> _Placed:
        """Download an input from a bucket into an empty folder."""
        downloader = InputDownloader(self.stores, self.log, folder, source.is_volume_ready)
        if source.digest:
            pin = pin or _pin_of_upload(source)
            if pin.version != source.digest:
                self.log(f"{source.source} has changed. The job keeps what it first had of it")
            path = downloader.download_upload(pin, is_latest=pin.version == source.digest)
        elif pin:
            path = downloader.download(source.uri, listings.read(self.files, pin))
        else:
            recording = self._record_bucket(source)
            path, pin = downloader.download(source.uri, iter(recording)), recording.pin
        return _Placed(pin=pin, path=str(path))

    def _remove_earlier_download(self, source: Input, folder: Path) -> None:
        """Remove only what a download made, as a pod_override's volume may have other files."""
        note = self._note(source, "before")
        if not note.exists():
            note.write_bytes(b"/".join(os.fsencode(path.name) for path in folder.iterdir()))
        kept = os.fsdecode(note.read_bytes()).split("/")
        for path in [path for path in folder.iterdir() if path.name not in kept]:
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()

    def _pin_mount(self, source: Input, pin: InputPin | None) -> InputPin:
        """A mount shows the bucket as it is, so all that can be done is to compare."""
        if source.digest:
            if pin and pin.version != source.digest:
                raise ObjectChanged(source.source)
            return _pin_of_upload(source)
        if pin is None:
            return self._record_bucket(source).finish()
        now = listings.of_bucket(source.uri, self.stores)
        if (key := listings.first_difference(listings.read(self.files, pin), now)) is not None:
            raise ObjectChanged(source.uri.rstrip("/") + key)
        return pin

    def _pin_copy(self, source: Input, pin: InputPin | None, copy: Path) -> InputPin:
        """List a local job's copy, or check it and remove the files that have been added since."""
        root = os.path.realpath(copy)
        if pin is None:
            by_content = listings.is_within(root, LARGE_BYTES, MANY_FILES)
            keys = listings.local_keys(root)
            listing = (listings.describe_local(root, key, by_content=by_content) for key in keys)
            return listings.Recording(self.files, source, listing).finish()
        if (key := listings.first_changed_file(root, listings.read(self.files, pin))) is not None:
            raise ObjectChanged(source.uri + key)
        if source in self.copies:
            wanted = (info.key for info in listings.read(self.files, pin))
            next_wanted = next(wanted, None)
            for key in listings.local_keys(root):
                if key == next_wanted:
                    next_wanted = next(wanted, None)
                else:
                    (os.rmdir if key.endswith("/") else os.unlink)(root + key)
        return replace(pin, uri=source.uri)

    def _pin_data_set(self, source: Input, pin: InputPin | None) -> InputPin:
        if pin and pin.version:
            if not self.find_commit(uri := hub.at_commit(source.uri, pin.version)):
                raise ObjectChanged(uri)
            return pin
        return InputPin(source=source.source, uri=source.uri, version=self.find_commit(source.uri))

    def _record_bucket(self, source: Input) -> listings.Recording:
        return listings.Recording(self.files, source, listings.of_bucket(source.uri, self.stores))

    def _local_inputs(self, placed: Mapping[Input, _Placed]) -> LocalInputs:
        local = LocalInputs(originals={str(copy): each.uri for each, copy in self.copies.items()})
        for source in self.inputs:
            path = self.paths[source]
            if hub.is_data_set(source.uri):
                local.data_sets[str(path)] = hub.at_commit(source.uri, placed[source].pin.version)
            if source.volume is None:
                local.paths.append(str(self._link_mount(source) if source.mounted_at else path))
            elif not source.is_volume_ready:  # A single file is alone in its folder.
                local.mounts[source.volume] = str(path if path.is_dir() else path.parent)
        return local

    def _link_mount(self, source: Input) -> Path:
        """Return a path to a mounted input, which is the one that a copy would have."""
        folder, mount = self._folder_of(source), Path(source.mounted_at)
        path = folder / InputDownloader.name_of(source.uri)
        if not os.path.lexists(path) and not folder.is_symlink():
            if mount.name == path.name:  # The objects beside it are mounted too.
                folder.rmdir()
                folder.symlink_to(mount.parent)
            else:
                path.symlink_to(mount)
        return path

    def _folder_of(self, source: Input) -> Path:
        is_ready = source.volume and source.is_volume_ready
        return Path(source.volume or "") if is_ready else self.folder / self._names[source]

    def _note(self, source: Input, kind: str) -> Path:
        return self.folder / f"{self._names[source]}.{kind}"


def ask_hub(python: Path, env: Mapping[str, str], uri: str) -> str:
    """Return a data set's commit, through the library and with the token that the function has."""
    code = f"import sys, {hub.__name__} as hub; hub.print_commit(sys.argv[1])"
    asked = subprocess.run([python, "-c", code, uri], env=env, capture_output=True, text=True)
    if asked.returncode:
        reason = asked.stderr.strip().rpartition("\n")[2]
        raise KineticError(
            f"The Hub does not say which commit {uri} is ({reason}); let the job reach it, or set "
            "HF_HUB_OFFLINE=1 to use a cached copy."
        )
    return "".join(re.findall("^[0-9a-f]{40}$", asked.stdout, re.MULTILINE)[-1:])


def _pin_of_upload(source: Input) -> InputPin:
    return InputPin(
        source=source.source,
        uri=source.uri,
        version=source.digest,
        size=source.size,
        objects=source.objects or 0,
        attributes_uri=source.attributes_uri,
    )


def _unsteady_error(error: ObjectChanged) -> KineticError:
    return KineticError(f"{error} while the job fetched it; finish writing it before the task.")
