"""What differs between the provenance of two jobs."""

from __future__ import annotations

import difflib
from collections.abc import Mapping
from dataclasses import dataclass, field

from airflow_provider_kinetic.core.payload.inputs import input_upload
from airflow_provider_kinetic.core.provenance.arguments import NOT_RECORDED
from airflow_provider_kinetic.core.reports.provenance import JobProvenance, SentFile
from airflow_provider_kinetic.exceptions import KineticError
from airflow_provider_kinetic.runtime.contract.input_pins import InputPin
from airflow_provider_kinetic.runtime.contract.store import Store
from airflow_provider_kinetic.runtime.outputs.manifests import format_names
from airflow_provider_kinetic.runtime.process.masking import MASK
from airflow_provider_kinetic.runtime.shards import shard_list
from airflow_provider_kinetic.runtime.stores import listings

# The lines of a larger file are not compared, which could take minutes.
_MAX_TEXT_BYTES = 2**20
_MOST_OBJECTS = 20


@dataclass(frozen=True)
class Difference:
    """One thing that two jobs do not have alike. A job that lacks it has None."""

    section: str
    name: str
    a: str | None
    b: str | None
    # A file's changed lines, or an input's changed files.
    details: list[str] = field(default_factory=list)


def between(a: JobProvenance, b: JobProvenance) -> tuple[list[Difference], list[str]]:
    """Return the differences, and sentences about what could not be compared."""
    found, notes, unknown = [], [*a.notes, *b.notes], []
    of_a, of_b = a.sections(), b.sections()
    # A job of an earlier release has only some names of these sections.
    are_alike = bool(a.given.call_digest) == bool(b.given.call_digest)
    for title in [title for title in of_a if title in of_b and title != "Job"]:
        for name in of_a[title] | of_b[title]:
            old, new = of_a[title].get(name), of_b[title].get(name)
            if (title, name) == ("Code", "files") or not (are_alike or (old and new)):
                continue
            if old != new:
                objects = _objects(a, b, name) if title == "Inputs" else []
                found.append(Difference(title, name, old, new, objects))
            elif old and (MASK in old or NOT_RECORDED in old):
                unknown.append(name)
    if unknown:
        notes.append(f"These may differ too, as their values are not kept: {format_names(unknown)}")
    try:
        found += _files(a.source(), b.source())
    except KineticError as error:
        notes.append(f"The files cannot be compared. {error}")
    return found, list(dict.fromkeys(notes))


def _files(a: dict[str, SentFile], b: dict[str, SentFile]) -> list[Difference]:
    def summary(file: SentFile | None) -> str | None:
        return file and f"{len(file.content)} bytes{', executable' * file.is_executable}"

    return [
        Difference("Files", name, summary(old), summary(new), _lines(old, new))
        for name in sorted(a | b)
        if (old := a.get(name)) != (new := b.get(name))
    ]


def _lines(*versions: SentFile | None) -> list[str]:
    """Return the hunks of a unified diff, or nothing for a file that is large or no text."""
    contents = [each.content if each else b"" for each in versions]
    if any(len(each) > _MAX_TEXT_BYTES or b"\0" in each for each in contents):
        return []
    old, new = (each.decode(errors="replace").splitlines() for each in contents)
    return list(difflib.unified_diff(old, new, n=2, lineterm=""))[2:]


def _objects(a: JobProvenance, b: JobProvenance, name: str) -> list[str]:
    """Return the first files that were added to an input, removed or changed."""
    sides: list[Mapping[str, object]] = []
    for job in (a, b):
        given, pin = next((each for each in job.inputs if each[0].label == name), (None, None))
        try:
            if given and given.shards:
                shards = shard_list.read(job.files, given.shards.listing)
                sides.append({each.name: (each.size, each.key) for each in shards})
            elif pin and pin.listing:
                listing = listings.read(job.files, pin)
                sides.append({each.key[1:]: (each.size, each.version) for each in listing})
            elif pin and (uploaded := _uploaded(job.files.store, pin)):
                sides.append(uploaded)
            else:
                return []
        except KineticError:  # The versions still say that the two differ.
            return []
    old, new = sides
    keys = sorted({key for key, _ in old.items() ^ new.items() if key and not key.endswith("/")})
    lines = [
        f"{'added' if key not in old else 'changed' if key in new else 'removed'}: {key}"
        for key in keys[:_MOST_OBJECTS]
    ]
    return lines + [f"and {len(keys) - _MOST_OBJECTS} more"] * (len(keys) > _MOST_OBJECTS)


def _uploaded(store: Store, pin: InputPin) -> dict[str, str]:
    """Return the digest of each file of an upload, unless it is pruned.

    A bucket's versions would not do: a large file that was copied there has another ETag.
    """
    if not pin.attributes_uri.startswith(f"{store.uri}/"):
        return {}
    return input_upload.stored_digests(store, pin.attributes_uri.removeprefix(f"{store.uri}/"))
