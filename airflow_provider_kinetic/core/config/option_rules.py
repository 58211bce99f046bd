"""The rules that an option's value must meet, each with the words for its error message."""

import difflib
import math
import os
import re
from collections.abc import Callable, Collection, Mapping
from datetime import timedelta
from typing import Any, NamedTuple

from airflow_provider_kinetic.core.config.data import Data, location_text
from airflow_provider_kinetic.core.config.env_vars import NAME
from airflow_provider_kinetic.core.config.identity import JOB_ID

MAX_HOSTS = 4096
MAX_PROCESSES = 64
MAX_WORKERS = 256
# The most accelerators or memory sizes in a list.
MAX_CHOICES = 8

_QUANTITY = re.compile(r"(\d+(\.\d*)?|\.\d+)(m|k|[KMGTPE]i|[MGTPE])?", re.ASCII)
_NAME = r"[a-zA-Z0-9](?:[\w.-]{0,61}[a-zA-Z0-9])?"
_LABEL_VALUE = re.compile(_NAME, re.ASCII)
# A Compute Engine reservation's name or resource path.
RESERVATION_PATH = re.compile(
    rf"(?:projects/(?P<project>{_NAME})/reservations/)?(?P<name>{_NAME})"
    rf"(?:/reservationBlocks/(?P<blocks>{_NAME})"
    rf"(?:/reservationSubBlocks/(?P<subblocks>{_NAME}))?)?",
    re.ASCII,
)
_DNS_LABEL = re.compile(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?")

# Above the likeness of "gpu" and "cpu", and no higher than that of "spto" and "spot".
_MIN_LIKENESS = 0.75


class Rule(NamedTuple):
    """A test of an option's value, and what the error message asks for if it fails."""

    is_valid: Callable[[Any], bool]
    expected: str
    # The error message then gives only the value's type.
    may_hold_secrets: bool = False


def closest(name: str, known: Collection[str]) -> str | None:
    """Return the known name that is spelt nearly alike or has the same first words, if any."""
    name = name.lower()
    related = [k for k in known if name.startswith(f"{k}_") or k.startswith(f"{name}_")]
    matches = difflib.get_close_matches(name, known, n=1, cutoff=_MIN_LIKENESS)
    matches = matches or difflib.get_close_matches(name, related, n=1, cutoff=0)
    return matches[0] if matches else None


def to_seconds(duration: float | timedelta) -> float:
    return duration.total_seconds() if isinstance(duration, timedelta) else float(duration)


def _is_duration(value: Any) -> bool:
    is_time = isinstance(value, int | float | timedelta) and not isinstance(value, bool)
    return is_time and 0 < to_seconds(value) < math.inf


def _is_quantity(value: object) -> bool:
    match = _QUANTITY.fullmatch(str(value)) if isinstance(value, str | int | float) else None
    return match is not None and float(match[1]) > 0


def _is_size(value: object) -> bool:
    # "512m" is half a byte and 16 is sixteen bytes: valid to Kubernetes, and never meant.
    text = str(value)
    return _is_quantity(value) and (text[-1] in "ikMGTPE" or (text.isdigit() and len(text) > 6))


def _is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike) and bool(str(value).strip())


def _matching(pattern: re.Pattern[str] | str) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, str) and bool(re.fullmatch(pattern, value))


def _list_of(is_valid: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list | tuple) and all(map(is_valid, value))


def _one_or_several(is_valid: Callable[[Any], bool]) -> Callable[[Any], bool]:
    is_list = _list_of(is_valid)
    return lambda value: is_valid(value) or (is_list(value) and 0 < len(value) <= MAX_CHOICES)


def _up_to(most: int) -> Rule:
    return Rule(lambda n: type(n) is int and 0 < n <= most, f"a whole number from 1 to {most}")


def to_bytes(size: object) -> float:
    """Return the number of bytes in a size that ``SIZE`` accepts."""
    match = _QUANTITY.fullmatch(str(size))
    assert match is not None
    unit = match[3] or " "
    return float(match[1]) * (1024.0 if "i" in unit else 1000.0) ** " KMGTPE".index(unit[0].upper())


def _is_volumes(value: object) -> bool:
    return isinstance(value, Mapping) and all(
        isinstance(path, str) and path.startswith("/") and isinstance(data, Data)
        for path, data in value.items()
    )


def _is_requirements(value: object) -> bool:
    return _is_path(value) or _list_of(lambda line: isinstance(line, str))(value)


def _is_pod(value: object) -> bool:
    return isinstance(value, Mapping) or type(value).__name__ == "V1Pod"


ACCELERATOR = Rule(
    _one_or_several(lambda value: isinstance(value, str)),
    f"a name such as 'gpu-l4', or a list of up to {MAX_CHOICES}",
)
BACKEND = Rule(_matching("gke|pathways"), "'gke' or 'pathways'")
CORES = Rule(_is_quantity, "a number of cores such as 4 or '500m'")
CACHE = Rule(
    lambda value: isinstance(value, bool) or (isinstance(value, timedelta) and _is_duration(value)),
    "True, False, or the greatest age as a positive timedelta",
)
COUNT = Rule(lambda value: type(value) is int and value >= 0, "a whole number from 0 up")
DNS_NAME = Rule(_matching(_DNS_LABEL), "a name of up to 63 lower-case letters, digits and '-'")
DURATION = Rule(_is_duration, "a positive number of seconds or a timedelta")
ENV_VARS = Rule(lambda value: isinstance(value, Mapping), "a dict of names to values", True)
FLAG = Rule(lambda value: isinstance(value, bool), "True or False")
HOSTS = _up_to(MAX_HOSTS)
IMAGE = Rule(_matching(r"\w[\w.:/@-]*"), "'prebuilt', 'bundled' or an image's URI")
LABEL = Rule(_matching(_LABEL_VALUE), "a name of up to 63 letters, digits, '-', '_' and '.'")
MEMORY = Rule(
    _one_or_several(_is_size), f"a size such as '512Mi' or '16Gi', or a list of up to {MAX_CHOICES}"
)
OUTPUT_DIR = Rule(lambda value: _is_path(location_text(value)), "a bucket's URI or a directory")
POD = Rule(_is_pod, "a dict or a V1Pod", may_hold_secrets=True)
PROCESSES = Rule(
    lambda n: n == "auto" or (type(n) is int and 0 < n <= MAX_PROCESSES),
    f"a whole number from 1 to {MAX_PROCESSES}, or 'auto' for one for each GPU",
)
PROJECT = Rule(_matching(r"[a-z0-9][a-z0-9.:-]*"), "a Google Cloud project's id")
PYTHON = Rule(_matching(r"3\.(1[1-9]|[2-9][0-9])"), "a version from '3.11' up, as text like '3.13'")
REQUIREMENTS = Rule(_is_requirements, "a list of requirements or the path of a file")
RESERVATION = Rule(
    _matching(RESERVATION_PATH),
    "a reservation's name or, for a shared one, 'projects/PROJECT/reservations/NAME'",
)
RESUME_FROM = Rule(
    lambda value: _matching(rf"\s*(previous|{JOB_ID}|(\w+:/)?/.+|None|)\s*")(location_text(value)),
    "a job's id, the URI or absolute path of a job's outputs, 'previous' or None",
)
SIZE = Rule(_is_size, "a size such as '512Mi' or '16Gi'")
VARIABLE_NAMES = Rule(
    _list_of(_matching(rf"{NAME.pattern}\*?|\*")),
    "a list of names or prefixes, such as ['HF_TOKEN', 'KAGGLE_*']",
)
VOLUMES = Rule(_is_volumes, "a dict such as {'/data': Data('./data/')}")
WORKERS = _up_to(MAX_WORKERS)
ZONE = Rule(_matching(_DNS_LABEL), "a zone or region such as 'us-central1-a'")
