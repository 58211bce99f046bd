"""A job's launch and options without their secrets, from which ``jobs rerun`` starts it again.

Any variable may be a secret. So a value is stored only if it is a plain setting, or if the job's
code spells it out and the store has it anyway. Any other is *withheld*: a name stands in its place,
and the person who reruns the job gives the value under that name.
"""

from __future__ import annotations

import functools
import io
import itertools
import json
import re
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Annotated, Any, Literal

from airflow_provider_kinetic.core.backends.base import Mount, Submission
from airflow_provider_kinetic.core.backends.kubernetes import override
from airflow_provider_kinetic.core.config.env_vars import SecretRef
from airflow_provider_kinetic.core.config.options import JobOptions
from airflow_provider_kinetic.core.payload.build import Payload
from airflow_provider_kinetic.runtime.contract import secrets
from airflow_provider_kinetic.runtime.contract.documents import Document
from airflow_provider_kinetic.runtime.contract.protocol import (
    DOTENV_VARIABLE,
    OWN_PACKAGES_VARIABLE,
    Launch,
)
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles
from airflow_provider_kinetic.runtime.install.uv_settings import REFERENCE, map_texts

# The options that shape a job's pods. The launch has what came of the others, and a rerun takes
# its site from the person who starts it.
_OPTIONS = (
    *("accelerator", "hosts", "processes", "backend", "spot", "reservation", "flex_start"),
    *("kueue_queue", "cpu", "memory", "disk", "capacity_timeout", "max_preemptions"),
    *("pod_override", "workers"),
)
# In characters. A shorter secret, such as "postgres", may be a word that the code happens to have.
_NO_CHANCE = 20
_URL = re.compile(r"[\w+]+://\S+")
_SETTING = re.compile(r"(?i)true|false|[-+]?\d{0,7}(\.\d{1,7})?(e-?\d{1,2})?")
_PLACEHOLDER = re.compile(r"<withheld (\w+)>")
_KINDS = {kind: kind for kind in ("variable", "connection", "kubernetes")}
_Kind = Annotated[Literal["variable", "connection", "kubernetes"], _KINDS.__getitem__]


@dataclass(frozen=True, kw_only=True)
class StoredSubmission(Document):
    """What a job was last submitted with. A pod can rewrite it, so it must not be trusted."""

    launch: Launch
    options: dict[str, Any]
    # One for each of the task's accelerators.
    images: list[str]
    mounts: list[Mount]
    # The text of each .env file, by its path.
    dotenv: dict[str, str]
    # The kind and the arguments of each variable's SecretRef.
    references: dict[str, tuple[_Kind, tuple[str, ...]]]
    # What each withheld value is, by its name.
    withheld: dict[str, str]
    # The bytes of those in the pickled call, which has no room for another length.
    lengths: dict[str, int]

    def __post_init__(self) -> None:
        if len(self.images) != max(len(self.launch.variants), 1):
            raise ValueError("it lacks an image for each accelerator")

    @property
    def secret_refs(self) -> dict[str, SecretRef]:
        return {name: SecretRef(*each) for name, each in self.references.items()}

    def on(self, accelerator: str | None, memory: str | None) -> StoredSubmission:
        """Return the submission for one of its accelerators and sizes; by default the first."""
        given = {name: value for name, value in self.options.items() if name in _OPTIONS}
        options = JobOptions(**given)
        names = [each.accelerator_name for each in options.per_accelerator]
        index = names.index(accelerator) if accelerator in names[: len(self.images)] else 0
        sizes = options.memory_sizes
        size = memory if memory in sizes else next(iter(sizes), None)
        chosen = {"accelerator": names[index], "memory": size}
        return replace(
            self,
            launch=replace(self.launch.of_choice(index), variants=[]),
            options=given | chosen,
            images=[self.images[index]],
        )

    def filled(self, values: Mapping[str, str]) -> StoredSubmission:
        """Return the submission with the withheld values in their places."""

        def fill(text: str) -> str:
            return _PLACEHOLDER.sub(lambda match: values.get(match[1], match[0]), text)

        return self.from_dict(map_texts(json.loads(self.to_json()), fill))


def read(files: JobFiles) -> StoredSubmission | None:
    return files.read(StoredSubmission, _key(files))


def write(files: JobFiles, stored: StoredSubmission) -> None:
    files.store.write(_key(files), stored.to_json())


def _key(files: JobFiles) -> str:
    return f"{files.provenance_prefix}/submission.json"


def without_secrets(payload: Payload, submission: Submission) -> StoredSubmission:
    """Return what may be stored of a payload's submission."""
    launch, options, call = submission.launch, payload.request.options, payload.stored_call
    values, variables = _Withholding(payload), payload.variables
    env = {}
    for name, value in variables.values.items():
        if name != DOTENV_VARIABLE:
            is_public = name not in variables.masked and values.is_public(value)
            env[name] = value if is_public else values.withhold_variable(name, value)
    for name, value in call.variables.items():
        label = call.labels[name]
        is_secret = name in call.masked or secrets.is_secret(label, value)
        if (is_secret or not values.is_in_code(value)) and not values.is_spelled_out(value):
            what = "a string in the function's arguments or globals"
            value = values.withhold(label, value, what, has_fixed_length=True)
        env[name] = value
    if advice := launch.function_env.get(OWN_PACKAGES_VARIABLE):
        env[OWN_PACKAGES_VARIABLE] = advice

    def url(match: re.Match[str]) -> str:
        # Code that computes a requirement may have put a token anywhere in its URL.
        is_computed = isinstance(options.requirements, list | tuple)
        if values.has_secret(match[0]) or (is_computed and not values.is_public(match[0])):
            host = re.split(r"[/?#]", match[0].partition("://")[2].rpartition("@")[2])[0]
            return values.withhold("URL", match[0], f"a whole URL of the requirements, at {host}")
        return match[0]

    def pod_text(text: str) -> str:
        return text if values.is_public(text) else values.withhold("POD", text, "in pod_override")

    requirements = {
        name: getattr(launch, name) for name in ("listed", "constraints", "uv_settings")
    }
    pod_override = options.pod_override if payload.request.capabilities.has_nodes else None
    pod = json.loads(json.dumps(override.as_dict(pod_override), default=str))
    return StoredSubmission(
        launch=replace(
            launch,
            **map_texts(requirements, functools.partial(_URL.sub, url)),
            function_env=env,
            runner_env={},
            token="",
            predecessors=[],
        ),
        options={name: _as_json(getattr(options, name)) for name in _OPTIONS}
        | {"pod_override": map_texts(pod, pod_text) or None},
        images=[each.image for each in submission.alternatives or [submission]],
        mounts=list(submission.mounts),
        dotenv={
            path: values.withhold("DOTENV", text, f"the text of {path}")
            for path, text in json.loads(variables.values.get(DOTENV_VARIABLE, "{}")).items()
        },
        references={
            name: (value._kind, value._address)
            for name, value in (options.env_vars or {}).items()
            if isinstance(value, SecretRef)
        },
        withheld=values.descriptions,
        lengths=values.lengths,
    )


def _as_json(option: object) -> object:
    return option.total_seconds() if isinstance(option, timedelta) else option


@dataclass
class _Withholding:
    """Judges the values of one payload, and names those that it withholds."""

    payload: Payload
    descriptions: dict[str, str] = field(default_factory=dict)
    lengths: dict[str, int] = field(default_factory=dict)
    _names: dict[str, str] = field(default_factory=dict, repr=False)

    def is_public(self, text: str) -> bool:
        return not self.has_secret(text) if _SETTING.fullmatch(text) else self.is_in_code(text)

    def is_in_code(self, text: str) -> bool:
        return not self.has_secret(text) and text.encode(errors="replace") in self._code

    def is_spelled_out(self, text: str) -> bool:
        """Return whether the code has a text that is too long to be there by chance."""
        return len(text) >= _NO_CHANCE and text.encode(errors="replace") in self._code

    def has_secret(self, text: str) -> bool:
        logins = {value for _, value in secrets.url_fields(text)} - {"git"}  # As in ssh://git@.
        return not all(map(REFERENCE.fullmatch, logins)) or any(s in text for s in self._secrets)

    def withhold_variable(self, name: str, value: str) -> str:
        self._names.setdefault(value, name)
        self.descriptions[name] = "a variable"
        return f"<withheld {name}>"

    def withhold(self, label: str, value: str, what: str, *, has_fixed_length: bool = False) -> str:
        """Return the placeholder of a value. Its name is like ``label``, unless it has one."""
        if value not in self._names:
            stem = (
                re.sub(r"^[\W\d]+|\W+", "_", label, flags=re.ASCII).strip("_").upper() or "SECRET"
            )
            names = itertools.chain([stem], (f"{stem}_{n}" for n in itertools.count(2)))
            taken = {*self.descriptions, *self.payload.variables.values}
            self._names[value] = next(name for name in names if name not in taken)
            self.descriptions[self._names[value]] = what
        if has_fixed_length:
            self.lengths[self._names[value]] = len(value.encode())
        return f"<withheld {self._names[value]}>"

    @functools.cached_property
    def _secrets(self) -> list[str]:
        known = self.payload.known_secrets()
        return [value for value in known if len(value) >= secrets.SHORTEST_SECRET]

    @functools.cached_property
    def _code(self) -> bytes:
        with zipfile.ZipFile(io.BytesIO(self.payload.source)) as sent:
            return b"\0".join(sent.read(name) for name in sent.namelist() if name.endswith(".py"))
