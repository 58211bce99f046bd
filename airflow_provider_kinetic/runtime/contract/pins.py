"""The packages and the image that each attempt ran with, which the attempts after it get too.

A pod can write these documents. So they only select a version of what the task itself names, and
nothing is ever fetched from an address in them.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Annotated, ClassVar, Self

from airflow_provider_kinetic.runtime.contract.documents import Document, matching
from airflow_provider_kinetic.runtime.contract.protocol import Cause, Failure
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles

# The number under which a new job is given the pins of another.
SEED = 0
WORD = r"\w[\w.+!-]*"
DIGEST = r"sha256:[0-9a-f]{64}"

_Word = Annotated[str, matching(f"({WORD})?")]


@dataclass(frozen=True)
class Distribution:
    """A package that the function could import."""

    # Normalised, as in "scikit-learn".
    name: _Word
    version: _Word
    # For one from git or an archive: its address, without credentials, a query or a revision.
    url: Annotated[str, matching(r"\S*")] = ""
    commit: _Word = ""
    # For one from an archive: a digest of its Python files.
    content: _Word = ""
    # Whether the job installed it, and did not find it in its image or on the worker.
    is_installed: bool = False

    def __str__(self) -> str:
        """Return its line in a locked requirements file."""
        if not self.url:
            return f"{self.name}=={self.version}"
        address, mark, fragment = self.url.partition("#")
        return f"{self.name} @ {address}{self.commit and '@'}{self.commit}{mark}{fragment}"


@dataclass(frozen=True, kw_only=True)
class _Pin(Document):
    """A document that is written once for each attempt."""

    FOLDER: ClassVar[str]

    @classmethod
    def key(cls, files: JobFiles, attempt: int) -> str:
        return f"{files.provenance_prefix}/pins/{cls.FOLDER}/{attempt:06}.json"

    @classmethod
    def newest_first(cls, files: JobFiles, attempts: range | None = None) -> Iterator[Self]:
        """Yield the documents of these attempts, or of all."""
        if attempts == range(0):  # A first attempt makes no request.
            return
        keys = files.store.list(f"{files.provenance_prefix}/pins/{cls.FOLDER}")
        for key in sorted(keys, reverse=True):
            number = re.fullmatch(r".*/(\d+)\.json", key)
            is_wanted = number and (attempts is None or int(number[1]) in attempts)
            if is_wanted and (pin := files.read(cls, key)):
                yield pin

    @classmethod
    def latest(cls, files: JobFiles) -> Self | None:
        """Return the document of the last attempt that has one."""
        return next(cls.newest_first(files), None)


@dataclass(frozen=True, kw_only=True)
class PackagePins(_Pin):
    """An attempt's Python and packages, as its first host to be ready had them."""

    FOLDER = "packages"

    # In full, as in "3.12.4".
    python: str
    distributions: list[Distribution]
    # A digest of the requirements, Python and image that the task asked for. A seed has none.
    request: str = ""
    # A digest of the kind of machine, and of the frameworks that were added for it.
    hardware: str = ""

    @property
    def versions(self) -> dict[str, str]:
        return {each.name: each.version for each in self.distributions}

    @property
    def installed(self) -> list[Distribution]:
        return [each for each in self.distributions if each.is_installed]

    @property
    def locked_requirements(self) -> str:
        """A requirements file of what the job installed or, if that is nothing, of all it had."""
        return "".join(f"{each}\n" for each in self.installed or self.distributions)


@dataclass(frozen=True, kw_only=True)
class ImagePin(_Pin):
    """The image that an attempt's pods ran, as their nodes reported it."""

    FOLDER = "images"

    # As the task names it.
    image: str
    # Empty if the nodes did not get the image from the repository in that name.
    digest: Annotated[str, matching(f"({DIGEST})?")] = ""


def mixed_images(difference: str) -> Failure:
    """Return the failure of an attempt whose hosts got different images for one name."""
    return Failure(
        Cause.MIXED_IMAGES,
        f"The job's hosts have different images under one name ({difference}); name the image by "
        "its digest.",
    )


def seed(original: JobFiles, new: JobFiles) -> None:
    """Give a new job the pins of another's last attempt. Its launch needs ``pins_from=SEED``."""
    packages = PackagePins.latest(original)
    for pin in (packages and replace(packages, request=""), ImagePin.latest(original)):
        if pin:
            new.store.create(pin.key(new, SEED), pin.to_json())


def differences(before: Iterable[Distribution], after: Iterable[Distribution]) -> dict[str, str]:
    """Return a phrase, such as "numpy 2.1 -> 2.2", for the name of each package that differs."""

    def describe(each: Distribution) -> str:
        return f"{each.version} {(each.commit or each.content)[:10]}".strip()

    old, new = ({each.name: describe(each) for each in side} for side in (before, after))
    return {
        name: f"{name} {old.get(name, 'none')} -> {new.get(name, 'none')}"
        for name in sorted({name for name, _ in old.items() ^ new.items()})
    }
