"""All that the store has on what made a job, put together for people and for programs."""

from __future__ import annotations

import glob
import hashlib
import io
import re
import shlex
import time
import zipfile
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from fnmatch import fnmatchcase
from typing import Any, NamedTuple, TypeVar

from airflow_provider_kinetic.core.config.identity import JOB_ID, no_such_job
from airflow_provider_kinetic.core.monitor.outcome import should_restart, state_of
from airflow_provider_kinetic.core.payload.environment.projects import METADATA_FOLDER
from airflow_provider_kinetic.core.provenance import documents
from airflow_provider_kinetic.core.provenance.documents import Code, Ending, InputSource, Provenance
from airflow_provider_kinetic.core.reports.outputs import size_text
from airflow_provider_kinetic.core.submit import stored_submission
from airflow_provider_kinetic.core.submit.stored_submission import StoredSubmission
from airflow_provider_kinetic.exceptions import ConfigurationError, KineticError
from airflow_provider_kinetic.runtime.contract import left_behind
from airflow_provider_kinetic.runtime.contract.documents import UnreadableDocument
from airflow_provider_kinetic.runtime.contract.input_pins import InputPin, read_pins
from airflow_provider_kinetic.runtime.contract.pins import ImagePin, PackagePins
from airflow_provider_kinetic.runtime.contract.protocol import Result
from airflow_provider_kinetic.runtime.contract.store import Store
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles, source_key
from airflow_provider_kinetic.runtime.outputs.manifests import format_names
from airflow_provider_kinetic.runtime.process.masking import MASK

T = TypeVar("T")
# A text for each name, such as a version for each package.
Section = dict[str, str]

_SOURCE_KEY = re.compile(r"sources/([0-9a-f]{64})\.zip")


class SentFile(NamedTuple):
    """One file of a job's code."""

    content: bytes
    is_executable: bool = False


@dataclass(frozen=True, kw_only=True)
class JobProvenance:
    """A job's provenance with its pins. For a cache hit, it is that of the job which ran."""

    files: JobFiles
    given: Provenance
    ending: Ending | None
    submission: StoredSubmission | None
    packages: PackagePins | None
    image: ImagePin | None
    inputs: list[tuple[InputSource, InputPin | None]]
    # What a reader must know of it, such as that a part was never recorded.
    notes: list[str]

    @classmethod
    def read(cls, store: Store, job_id: str) -> JobProvenance:
        """Return a job's provenance, or raise ``ConfigurationError`` if the store has none."""
        notes: list[str] = []

        def part(read: Callable[[JobFiles], T]) -> T | None:
            try:
                return read(files)
            except UnreadableDocument as error:  # It must not hide the other parts.
                notes.append(f"{str(error).partition(';')[0]}.")
                return None

        files = JobFiles(store, job_id)
        given = _given(files)
        if given.cached_from:
            notes.append(f"{job_id} was a cache hit. Its result is that of {given.cached_from}.")
            given = _given(files := JobFiles(store, given.cached_from))
        packages, pins = part(PackagePins.latest), part(read_pins)
        if given.call_digest is None:
            notes.append(
                f"{files.job_id} is of an earlier release, which recorded no arguments, git "
                "commit, packages or versions of inputs."
            )
        elif packages is None:
            notes.append(f"{files.job_id} has not got as far as to record its packages and inputs.")
        ending = documents.read_ending(files)
        if ending is None or ending.attempt < given.attempt:
            ending = part(_ending_by_records)
        return cls(
            files=files,
            given=given,
            ending=ending,
            submission=part(stored_submission.read),
            packages=packages,
            image=part(ImagePin.latest),
            inputs=[(each, _pin_of(each, pins.inputs if pins else [])) for each in given.inputs],
            notes=notes,
        )

    @property
    def variables(self) -> Section | None:
        """The task's own variables. For a value that the store lacks, its reference or a mask."""
        if (stored := self.submission) is None:
            return None
        values = stored.launch.function_env.items()
        own = {name: value for name, value in values if not name.startswith("_KINETIC_")}
        masked = dict.fromkeys(own.keys() & stored.withheld.keys(), MASK)
        references = {name: f"{MASK} from {ref!r}" for name, ref in stored.secret_refs.items()}
        return dict(sorted((own | masked | references).items()))

    def locked_requirements(self) -> str | None:
        """Return a requirements file of exact versions, with the indexes that have no secret."""
        if self.packages is None:
            return None
        listed = self.submission.launch.listed if self.submission else []
        indexes = [line for line in listed if line.startswith("--") and "<withheld" not in line]
        header = [f"# {name}: {text}" for name, text in self.sections()["Environment"].items()]
        lines = "".join(f"{' '.join(line.split())}\n" for line in (*header, *indexes))
        return lines + self.packages.locked_requirements

    def to_dict(self) -> dict[str, Any]:
        """Return it as plain JSON, with None for what is unknown."""
        given, ending, image = asdict(self.given), self.ending, self.image
        for name in ("slot", "attempt", "call_digest", "cached_from"):
            del given[name]
        for code in filter(None, (given["code"], *given["earlier_code"])):
            del code["unsent"]
        return given | {
            "state": ending and ending.state,
            "ended_at": (ending and ending.ended_at) or None,
            "hardware": (ending or self.given).hardware,
            "image": image.image if image else self.given.image,
            "image_digest": (image and image.digest) or None,
            "python": (self.packages or self.given).python,
            "variables": self.variables,
            "packages": self.packages and self.packages.versions,
            "inputs": [
                asdict(each) | {n: getattr(pin, n, None) for n in ("version", "objects", "size")}
                for each, pin in self.inputs
            ],
            "notes": self.notes,
        }

    def sections(self) -> dict[str, Section]:
        """Return it as text, by title. What was not recorded has no section."""
        given, facts, code = self.given, self.to_dict(), self.given.code
        image, digest = facts["image"], facts["image_digest"]
        processes = self.submission.launch.processes if self.submission else 1
        sections: dict[str, Any] = {
            "Job": {
                "id": given.job_id,
                "of": ", ".join(f"{k} {v}" for k, v in given.owner.items() if v != "-1"),
                "submitted": _moment(given.submitted_at),
                "state": facts["state"],
                "ended": facts["ended_at"] and _moment(facts["ended_at"]),
                "outputs": given.output_uri,
                "rerun of": given.rerun_of,
            },
            "Code": code and {
                "function": given.function,
                "command": shlex.join(given.command),
                "bundle version": code.bundle_version,
                "git commit": _commit(code),
                "files": f"sha256 {code.source_digest[:12]}",
                "in earlier tries": "; ".join(
                    _commit(each) or f"sha256 {each.source_digest[:12]}"
                    for each in given.earlier_code
                ),
            },
            "Arguments": given.arguments if given.call_digest else None,
            "Variables": self.variables,
            "Inputs": {
                **{each.label: _input(each, pin) for each, pin in self.inputs},
                "resumed from": given.resumed_from and str(given.resumed_from),
            },
            "Environment": {
                "hardware": facts["hardware"],
                "processes": f"{processes} on each host" if processes > 1 else None,
                "place": given.place,
                "image": f"{image.partition('@')[0]}@{digest}" if digest else image,
                "Python": facts["python"],
            },
            "Packages": self.packages and {
                each.name: f"{each.version} {each.url} {each.commit or each.content}".strip()
                for each in sorted(self.packages.distributions, key=lambda each: each.name)
            },
        }  # fmt: skip
        return {
            title: {name: text for name, text in section.items() if text}
            for title, section in sections.items()
            if section is not None
        }

    def source(self) -> dict[str, SentFile]:
        """Return the job's files by their paths, or raise ``KineticError`` to say why not."""
        store, job_id = self.files.store, self.files.job_id
        if (code := self.given.code) is None:
            raise KineticError(f"The code of {job_id} is unknown, as an earlier release ran it.")
        archive = store.read(source_key(code.source_digest))
        if archive is None or hashlib.sha256(archive).hexdigest() != code.source_digest:
            raise KineticError(f"The code of {job_id} is no longer in {store.uri} as it was sent.")
        with zipfile.ZipFile(io.BytesIO(archive)) as sent:
            files = {
                each.filename: SentFile(sent.read(each), bool(each.external_attr >> 16 & 0o100))
                for each in sent.infolist()
                if not each.is_dir()
            }
        files |= {
            name: SentFile(text.encode(errors="replace")) for name, text in code.unsent.items()
        }
        ours = (left_behind.TABLE, METADATA_FOLDER)
        return {name: file for name, file in files.items() if name.split("/")[0] not in ours}


def _given(files: JobFiles) -> Provenance:
    """Return a job's own document or, for a job of an earlier release, what its records say."""
    job_id, store = files.job_id, files.store
    is_id = re.fullmatch(JOB_ID, job_id)
    given = documents.read(files) if is_id else None
    if given is None and (record := is_id and files.latest_record()):
        given = Provenance.of_record(record)
    if given is None and is_id and store.list(f"outputs/{job_id}", 1):
        raise ConfigurationError(
            f"Of {job_id} only the outputs are left, in {files.default_output_uri}. An earlier "
            "release ran it, which kept no provenance, and its records have been pruned."
        )
    if given is None:
        raise no_such_job(job_id, store.uri)
    if given.code is None:
        # Tries may have sent different code, and nothing says which was the last.
        digests = [found[1] for found in map(_SOURCE_KEY.fullmatch, files.used()) if found]
        given = replace(given, code=Code(source_digest=digests[0]) if len(digests) == 1 else None)
    return replace(given, job_id=job_id)


def _ending_by_records(files: JobFiles) -> Ending | None:
    """Return the end of a job that no watcher has finished with, or the hardware that it is on."""
    if (record := files.latest_record()) is None:
        return None
    outcome = files.outcome(record.attempt)
    if outcome is None or should_restart(record, outcome):
        return Ending.of(record, Result(), "not ended")
    return Ending.of(record, outcome, state_of(record, outcome))


def _pin_of(given: InputSource, pins: list[InputPin]) -> InputPin | None:
    pattern = glob.escape(given.source).replace(glob.escape(MASK), "*")
    return next((pin for pin in pins if fnmatchcase(pin.source, pattern)), None)


def _moment(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(min(abs(seconds), 1e11)))


def _commit(code: Code) -> str | None:
    if code.commit and code.changed is None:
        return f"{code.commit} (git could not be asked if the files differed)"
    if code.commit and code.changed:
        return f"{code.commit}, with changes to {format_names(code.changed)}"
    return code.commit


def _input(given: InputSource, pin: InputPin | None) -> str:
    parts = [given.source]
    if pin and pin.version:
        parts.append(f"version {pin.version[:12]}")
    if pin and pin.objects:
        parts.append(f"{pin.objects} file(s), {size_text(pin.size)}")
    if shards := given.shards:
        fitting = f" that fit {shards.pattern}" if shards.pattern != "*" else ""
        parts.append(f"{shards.count:,} shard(s){fitting}; listing {shards.listing[:12]}")
    if given.made_by:
        parts.append(f"made by {', '.join(given.made_by)}")
    return "; ".join(parts)
