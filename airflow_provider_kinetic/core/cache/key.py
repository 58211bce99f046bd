"""Putting a call's key together, and saying how two keys differ."""

from __future__ import annotations

import ast
import hashlib
import io
import json
import sys
import zipfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from airflow_provider_kinetic.core.backends.kubernetes import override
from airflow_provider_kinetic.core.cache.call_parts import CallParts
from airflow_provider_kinetic.core.cache.entry import Premises
from airflow_provider_kinetic.core.cache.inputs import Inputs
from airflow_provider_kinetic.core.cache.values import ValueHasher
from airflow_provider_kinetic.core.config.data import location_text
from airflow_provider_kinetic.core.config.env_vars import SecretRef
from airflow_provider_kinetic.core.config.identity import digest
from airflow_provider_kinetic.core.payload.build import Payload
from airflow_provider_kinetic.core.payload.imports import parse
from airflow_provider_kinetic.runtime.contract import left_behind
from airflow_provider_kinetic.runtime.contract.documents import Document
from airflow_provider_kinetic.runtime.contract.retry import LogFn
from airflow_provider_kinetic.runtime.stores import Stores

# Raised whenever a release changes what counts, so that no entry of looser rules is used.
_RULES = 2
# These parts change along with others, and are named only if nothing else did.
_ORDERS = "the order of"
_NAMES_SHOWN = 5
_CONNECTIONS_ENV = "the connection's env"
_SHARDS = "the list of shards"


@dataclass(frozen=True, kw_only=True)
class CacheKey(Document):
    """A digest of each thing that a call's result depends on, by its name in the log."""

    parts: dict[str, str]
    rules: int = 1

    @property
    def digest(self) -> str:
        return digest(self.rules, sorted(self.parts.items()))

    @property
    def digest_for_shards(self) -> str:
        """The digest of all that one shard's result depends on, besides the shard."""
        parts = {n: part for n, part in self.parts.items() if n not in (_SHARDS, "output_dir")}
        return digest("shards", self.rules, sorted(parts.items()))

    def differences_from(self, earlier: CacheKey) -> str:
        """Return a phrase such as "`tokenize` changed", or '' if the keys are equal."""
        if earlier.rules != self.rules:
            return "this release of the provider compares calls by other rules"
        old, new = earlier.parts, self.parts
        changes = {name: "changed" for name in new if old.get(name, new[name]) != new[name]}
        changes |= {name: "is new" for name in new if name not in old}
        changes |= {name: "is no longer used" for name in old if name not in new}
        names = [name for name in changes if not name.startswith(_ORDERS)] or list(changes)
        shown = ", ".join(f"{name} {changes[name]}" for name in names[:_NAMES_SHOWN])
        more = len(names) - _NAMES_SHOWN
        return f"{shown}, and {more} more" if more > 0 else shown


def key_of(payload: Payload, stores: Stores, log: LogFn) -> tuple[CacheKey, Premises]:
    """Return a call's key and what that takes for granted, or raise ``NoReliableKey``."""
    request, inputs = payload.request, Inputs(payload, stores, log)
    hasher = ValueHasher(payload, inputs)
    definitions = CallParts(request.call, payload.packed, hasher)
    parts = definitions.parts | _variable_parts(payload, hasher) | _setting_parts(payload, hasher)
    for path, data in (request.options.volumes or {}).items():
        parts[f"the volume {path}"] = hasher.digest(path, data)
    if payload.shards:
        parts[_SHARDS] = payload.shards.contents
    if request.resumed_from:
        parts["what it resumes from"] = request.resumed_from.digest
    files, dag_files = _file_digests(payload.source)
    parts |= _left_behind_parts(payload)
    for module, whole in definitions.whole_modules().items():
        name = payload.sources.relative(module.source.filename) or module.job_name
        # A job can tell that it used more of a file only if it has that file.
        (dag_files if name in files else files)[name] = whole
    parts |= {f"the file {name}": files[name] for name in files if name not in dag_files}
    # Any other input is uploaded, which checks that it is still what has been read here.
    stamps = {k: v for k, v in inputs.stamps.items() if request.capabilities.may_open(k)}
    return CacheKey(parts=parts, rules=_RULES), Premises(input_stamps=stamps, dag_files=dag_files)


def key_of_code(payload: Payload, inputs: Inputs) -> CacheKey:
    """Return a key of a call, its variables and its files, but not of where it runs."""
    hasher = ValueHasher(payload, inputs)
    definitions = CallParts(payload.request.call, payload.packed, hasher)
    parts = definitions.parts | _variable_parts(payload, hasher)
    parts.pop(_CONNECTIONS_ENV, None)
    files, dag_files = _file_digests(payload.source)
    own = files.keys() - dag_files.keys()
    return CacheKey(parts=parts | {f"the file {name}": files[name] for name in own})


def _left_behind_parts(payload: Payload) -> dict[str, str]:
    """Return a part for each folder with files that are not sent, as a job sees their names."""
    folders = defaultdict(list)
    for name, reason in payload.selection.left_behind.items():
        if left_behind.has_link(reason.name):
            folders[PurePosixPath(name).parent].append(name)
    return {f"the list of unsent files in {key}/": digest(names) for key, names in folders.items()}


def _file_digests(source: bytes) -> tuple[dict[str, str], dict[str, str]]:
    """Return the digests of the user's files in a job's zip, and of the DAG files among them."""
    files, dag_files = {}, {}
    with zipfile.ZipFile(io.BytesIO(source)) as archive:
        for entry in archive.infolist():
            name, content = entry.filename, archive.read(entry)
            tree = parse(content) if name.endswith(".py") else None
            if tree:  # Of its comments, only the line that names an interpreter has an effect.
                interpreter = content.partition(b"\n")[0] if content.startswith(b"#!") else b""
                content = interpreter + ast.dump(tree).encode()
            files[name] = digest(entry.external_attr, hashlib.sha256(content).hexdigest())
            if tree and any(map(_imports_dag, tree.body)):
                dag_files[name] = files[name]
    files.pop(left_behind.TABLE, None)
    return files, dag_files


def _imports_dag(node: ast.stmt) -> bool:
    if not isinstance(node, ast.ImportFrom) or (node.module or "").partition(".")[0] != "airflow":
        return False
    return any(alias.name in ("DAG", "dag") for alias in node.names)


def _variable_parts(payload: Payload, hasher: ValueHasher) -> dict[str, str]:
    """Return a part for each variable. Of a ``SecretRef``, only what it refers to counts."""
    request = payload.request
    given = (request.options.env_vars or {}).items()
    references = {name: repr(value) for name, value in given if isinstance(value, SecretRef)}
    own = payload.variables.values | references
    parts = {
        f"the variable {name}": hasher.digest(name, value, is_private=name not in references)
        for name, value in own.items()
    }
    # One part for all, as each private digest takes a twentieth of a second.
    if shared := sorted(item for item in request.conn.env.items() if item[0] not in own):
        parts[_CONNECTIONS_ENV] = hasher.digest("env", repr(shared), is_private=True)
    return parts


def _setting_parts(payload: Payload, hasher: ValueHasher) -> dict[str, str]:
    request, environment = payload.request, payload.environment
    options, conn, capabilities = request.options, request.conn, request.capabilities
    shapes = (each.hardware for each in options.per_accelerator)
    hardware = {(each.name, each.hosts, each.processes) for each in shapes}
    if payload.shards:  # How many share the work does not change what becomes of a shard.
        hardware = {(name, 1, 1) for name, _, _ in hardware}
    lines, listed = sorted(payload.requirements(payload.variants[0])), environment.listed
    settings: dict[str, object] = {
        "the requirements": [lines, listed.lines.constraints, listed.uv_settings],
        "the Python": environment.python,
        # A rehearsal's result must never stand for the real hardware's.
        "the hardware": [sorted(hardware), capabilities.has_nodes],
        "the working directory": [payload.sources.working_dir, payload.sources.import_roots],
        "output_dir": location_text(options.output_dir),
        "the kind of result": [request.call.keep_value, request.call.script_dir is not None],
    }
    if capabilities.runs_images:
        settings["the image"] = request.own_image or conn.base_image
        pods = list(map(override.seen_by_job, (conn.pod_override, options.pod_override)))
        settings["pod_override"] = pods if any(pods) else None
    elif not lines:
        installed = (path.name for entry in sys.path for path in Path(entry).glob("*.dist-info"))
        settings["the worker's packages"] = sorted(set(installed))
    parts = {}
    for name, value in settings.items():
        text = json.dumps(value, sort_keys=True, default=str)
        # A URL or a container's variable may hold a password.
        is_private = "://" in text or (name == "pod_override" and value is not None)
        parts[name] = hasher.digest(name, text.encode(), is_private=is_private)
    return parts
