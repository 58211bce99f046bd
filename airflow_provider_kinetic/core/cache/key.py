"""Putting a call's key together, and saying how two keys differ."""

from __future__ import annotations

import json
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from airflow_provider_kinetic.core.backends.kubernetes import override
from airflow_provider_kinetic.core.cache.call_parts import CallParts
from airflow_provider_kinetic.core.cache.file_parts import FileParts
from airflow_provider_kinetic.core.cache.input_versions import version_of
from airflow_provider_kinetic.core.cache.values import ValueHasher
from airflow_provider_kinetic.core.config.data import location_text
from airflow_provider_kinetic.core.config.identity import digest
from airflow_provider_kinetic.core.submit.payload import Payload
from airflow_provider_kinetic.runtime.contract.documents import Document
from airflow_provider_kinetic.runtime.contract.retry import LogFn
from airflow_provider_kinetic.runtime.process.masking import MASK
from airflow_provider_kinetic.runtime.stores import Stores

_SURELY_SECRET = re.compile("(?i)SECRET|PASSW(OR)?D|CREDENTIAL|ACCESS_KEY|API_?KEY")
# Under a name such as PAD_TOKEN, only a value that looks random is a secret. In doubt a value
# counts, as a needless miss costs less than a wrong hit.
_MAYBE_SECRET = re.compile("(?i)TOKEN|SIG")
_LOOKS_RANDOM = re.compile(r"[\w.-]{0,99}[^\W_]{20}[\w%=-]*")
_URL_LOGIN = re.compile(r"(?<=://)([^/\s:@]*:)?([^/\s@]+)(?=@)")
_URL_PARAMETER = re.compile(r'([?&][\w.-]+=)([^&#\s"]+)')
# These parts change along with others, and are named only if nothing else did.
_OUTLINES = ("the order of", "the module ")
_NAMES_SHOWN = 5


@dataclass(frozen=True, kw_only=True)
class CacheKey(Document):
    """A digest of each thing that a call's result depends on, by its name in the log."""

    parts: dict[str, str]

    @property
    def digest(self) -> str:
        return digest(sorted(self.parts.items()))

    def has_module(self, name: str) -> bool:
        """Return whether the key covers the module at a path in the job's source folder."""
        return f"the module {name}" in self.parts

    def differences_from(self, earlier: CacheKey) -> str:
        """Return a phrase such as "`tokenize` changed", or '' if the keys are equal."""
        old, new = earlier.parts, self.parts
        changes = {name: "changed" for name in new if old.get(name, new[name]) != new[name]}
        changes |= {name: "is new" for name in new if name not in old}
        changes |= {name: "is no longer used" for name in old if name not in new}
        names = [name for name in changes if not name.startswith(_OUTLINES)] or list(changes)
        shown = ", ".join(f"{name} {changes[name]}" for name in names[:_NAMES_SHOWN])
        more = len(names) - _NAMES_SHOWN
        return f"{shown}, and {more} more" if more > 0 else shown


def key_of(package: Payload, stores: Stores, log: LogFn) -> CacheKey:
    """Return a package's key, or raise ``NoReliableKey``."""
    request = package.request
    call, packed, volumes = request.call, package.packed, request.options.volumes or {}
    hasher = ValueHasher(packed.context, lambda data: version_of(data, package, stores, log))
    parts = {f"the volume {path}": hasher.digest(path, data) for path, data in volumes.items()}
    parts |= _variable_parts(package, hasher)
    definitions = CallParts(hasher)
    definitions.add_call(call, packed)
    files = FileParts(
        package.sources,
        package.files,
        hasher.mentions,
        runs_program=bool(request.command) and not request.command[0].startswith("python"),
        rebuilt={Path(module.source.filename) for module in packed.context.modules},
    )
    files.add_reachable(packed.imports)
    # A settings file may name a definition, and that may import a module.
    definitions.add_unplanned(has_inputs=bool(packed.inputs or volumes))
    files.add_reachable(definitions.imports)
    return CacheKey(parts=definitions.parts | files.parts | parts | _setting_parts(package))


def _variable_parts(package: Payload, hasher: ValueHasher) -> dict[str, str]:
    """Return a part for each variable. Of a secret, only its presence counts."""
    request, variables = package.request, package.variables
    references = {
        name: repr(value)
        for name, value in (request.options.env_vars or {}).items()
        if not isinstance(value, str | int | float | Path)
    }
    parts = {}
    for name, value in (request.conn.env | variables.values | references).items():
        is_secret = name not in references and _is_secret(name, value)
        part = f"the variable {name}"
        parts[part] = hasher.digest(part, "" if is_secret else _without_credentials(value))
    return parts


def _setting_parts(package: Payload) -> dict[str, str]:
    request, environment = package.request, package.environment
    options, conn, capabilities = request.options, request.conn, request.capabilities
    hardware = {
        (each.hardware.name, each.hardware.hosts, each.hardware.processes)
        for each in options.per_accelerator
    }
    lines, listed = sorted(package.requirements(package.variants[0])), environment.listed
    requirements = [lines, listed.lines.constraints, listed.uv_settings]
    settings: dict[str, object] = {
        "the requirements": _without_credentials(json.dumps(requirements)),
        "the Python": environment.python,
        # A rehearsal's result must never stand for the real hardware's.
        "the hardware": [sorted(hardware), capabilities.has_nodes],
        "output_dir": location_text(options.output_dir),
        "the kind of result": [request.call.keep_value, request.call.script_dir is not None],
    }
    if capabilities.runs_images:
        settings["the image"] = request.own_image or conn.base_image
        pods = map(override.seen_by_job, (conn.pod_override, options.pod_override))
        settings["pod_override"] = json.dumps(list(pods), sort_keys=True, default=str)
    elif not lines:
        installed = (path.name for entry in sys.path for path in Path(entry).glob("*.dist-info"))
        settings["the worker's packages"] = sorted(set(installed))
    return {name: digest(value) for name, value in settings.items()}


def _is_secret(name: str, value: str) -> bool:
    if _SURELY_SECRET.search(name):
        return True
    return bool(_MAYBE_SECRET.search(name) and _LOOKS_RANDOM.fullmatch(value))


def _without_credentials(text: str) -> str:
    """Mask the passwords and tokens in URLs. Unlike a log, keep whatever may be a setting."""

    def mask_login(match: re.Match[str]) -> str:
        user, secret = match.groups("")
        return user + MASK if user or _LOOKS_RANDOM.fullmatch(secret) else match[0]

    def mask_parameter(match: re.Match[str]) -> str:
        return match[1] + MASK if _is_secret(match[1], match[2]) else match[0]

    return _URL_PARAMETER.sub(mask_parameter, _URL_LOGIN.sub(mask_login, text))
