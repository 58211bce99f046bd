"""A Kinetic connection's settings, and the parsing and validation of its fields."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from airflow_provider_kinetic.core.config import gcp_names, node_selectors, option_rules, options
from airflow_provider_kinetic.core.config.cache_volume import CacheVolumeConfig
from airflow_provider_kinetic.core.config.env_vars import NAME
from airflow_provider_kinetic.core.config.node_selectors import Selectors
from airflow_provider_kinetic.core.config.prices import Prices
from airflow_provider_kinetic.exceptions import ConfigurationError
from airflow_provider_kinetic.runtime.contract.documents import Document
from airflow_provider_kinetic.runtime.contract.protocol import LOCAL_PLACE, JobRecord, RecordedSite
from airflow_provider_kinetic.runtime.stores import BUCKET_PREFIXES, is_bucket_uri
from airflow_provider_kinetic.runtime.stores.s3.client import endpoint_in

TARGETS = ("local", "kubernetes", "gke")
DEFAULT_GCP_CONN_ID = "google_cloud_default"
# The fields that a task, a script or a command may override.
OVERRIDABLE_FIELDS = ("project", "zone", "cluster", "namespace")
_SITE_FIELDS = (
    "target",
    "store",
    "namespace",
    "kubernetes_conn_id",
    "gcp_conn_id",
    "aws_conn_id",
    "project",
    "zone",
    "cluster",
)
FIELDS = (
    *_SITE_FIELDS,
    "service_account",
    "base_image",
    "image_repository",
    "env",
    "node_labels",
    "pod_override",
    "cache_volume",
    "prices",
)
_PLACE_TEXT = re.compile(r"the namespace (\S+)(?: of (\S+))?")
# For each image field, the pattern that it must match and an example for the error message.
_IMAGE_FIELDS = {
    "base_image": (r"(?!.*://)\w[\w.:/@-]*", "python:3.11-slim"),
    "image_repository": (r"[\w.-]+(:\d+)?(/[a-z0-9][a-z0-9._-]*)*", "registry.example.com/team"),
}


@dataclass(frozen=True, kw_only=True)
class Site(Document):
    """Where jobs run and where their files are stored: all that is needed to find a job again.

    A site holds no secrets, so it is safe in a trigger's arguments.
    """

    target: str
    store: str
    namespace: str = "default"
    kubernetes_conn_id: str | None = None
    gcp_conn_id: str | None = None
    project: str | None = None
    zone: str | None = None
    cluster: str | None = None
    storage_emulator: str | None = None
    aws_conn_id: str | None = None
    # The S3 server that jobs use, which Airflow uses too unless it has an address of its own.
    s3_endpoint: str | None = None
    # One of ``node_selectors.NAMES``, or ``node_selectors.CUSTOM``.
    node_labels: str = "gke"
    # The Airflow team whose connections those ids name. Two teams may use the same ids.
    team: str | None = None

    @property
    def is_local(self) -> bool:
        return self.target == "local"

    @property
    def place(self) -> str:
        """The site in words. Job records store this text and compare it, so it must not change."""
        cluster = f" of {self.cluster}" if self.target == "gke" else ""
        return LOCAL_PLACE if self.is_local else f"the namespace {self.namespace}{cluster}"

    def recorded(self, fingerprint: str = "") -> RecordedSite:
        """Return the ``location`` for the record of a job that runs at this site."""
        if self.is_local:
            return RecordedSite(target="local", fingerprint=fingerprint)
        return RecordedSite(
            target=self.target,
            namespace=self.namespace,
            kubernetes_conn_id=self.kubernetes_conn_id,
            project=self.project,
            zone=self.zone,
            cluster=self.cluster,
            fingerprint=fingerprint,
        )

    def moved_to(self, record: JobRecord) -> Site:
        """Return the site where an attempt runs, keeping this site's store and credentials."""
        recorded = replace(record.location or self._parse_place(record.place), fingerprint="")
        if recorded == self.recorded():
            return self
        # A pod can rewrite its record, so it must not be able to point Airflow at any cluster.
        is_other_project = recorded.target == "gke" and recorded.project != self.project
        if recorded.target not in TARGETS or is_other_project:
            raise ConfigurationError("it is not in the connection's project")
        overrides = {name: getattr(recorded, name) for name in OVERRIDABLE_FIELDS}
        options.check(overrides)
        conn_id = recorded.kubernetes_conn_id
        return replace(self, target=recorded.target, kubernetes_conn_id=conn_id, **overrides)

    def _parse_place(self, place: str | None) -> RecordedSite:
        """Parse the ``place`` text of an older record, which has no ``location``."""
        if place in (None, self.place):
            return self.recorded()
        if not (match := _PLACE_TEXT.fullmatch(str(place))):
            return RecordedSite(target="local")
        target = "gke" if match[2] else "kubernetes"
        return replace(self.recorded(), target=target, namespace=match[1], cluster=match[2])


@dataclass(frozen=True, kw_only=True)
class ConnectionConfig:
    """A validated connection: its site, and the defaults for jobs that run there."""

    site: Site
    service_account: str | None = None
    base_image: str | None = None
    image_repository: str | None = None
    env: dict[str, str] = field(default_factory=dict, repr=False)
    pod_override: dict[str, Any] | None = field(default=None, repr=False)
    cache_volume: CacheVolumeConfig | None = None
    prices: Prices = field(default_factory=Prices)
    # The selectors, if node_labels is a map.
    node_selectors: Selectors = field(default_factory=dict)
    # Whether env is stored as a JSON string, in which Airflow's API masks no secrets.
    is_env_text: bool = False
    # Whether this is the built-in config that is used when there is no connection.
    is_embedded: bool = False

    @classmethod
    def embedded(cls, home: Path) -> ConnectionConfig:
        """Return the config to use with no connection: local jobs, stored in ``home``."""
        return cls(site=Site(target="local", store=str(home.absolute())), is_embedded=True)

    @classmethod
    def from_fields(cls, conn_id: str, fields: Mapping[str, Any], home: Path) -> ConnectionConfig:
        """Parse and validate a connection's extra.

        Values of '' and None count as unset, because Airflow's form saves empty fields that way.
        """
        stripped = {k: v.strip() if isinstance(v, str) else v for k, v in fields.items()}
        given: dict[str, Any] = {k: v for k, v in stripped.items() if v not in (None, "")}
        try:
            env = _parse_env(given.pop("env", {}))
            pod_override = _parse_pod_override(given.pop("pod_override", {}))
            cache_volume = CacheVolumeConfig.parse(_from_text(given.pop("cache_volume", {})))
            prices = Prices.parse(_from_text(given.pop("prices", {})))
            labels, selectors = node_selectors.parse(_from_text(given.pop("node_labels", "gke")))
            _check_fields(given)
            given["target"] = given.get("target", "").lower()
            if given["target"] not in TARGETS:
                choices = " or ".join(map(repr, TARGETS))
                found = f"the target {given['target']!r}" if given["target"] else "no target"
                raise ValueError(f"has {found}; set its field target to {choices}")
            if given["target"] == "gke":
                if labels != "gke":
                    raise ValueError("has the target 'gke' and other node_labels; leave them out")
                given = _gke_defaults(given) | given
            given["store"] = _parse_store(given, home)
            given |= _parse_image_fields(given)
            options.check({name: given.get(name) for name in OVERRIDABLE_FIELDS})
        except ConfigurationError as problem:
            raise ConfigurationError(f"In the connection {conn_id!r}, {problem}") from None
        except ValueError as problem:
            raise ConfigurationError(f"The connection {conn_id!r} {problem}.") from None
        site_fields = {name: given.pop(name) for name in _SITE_FIELDS if name in given}
        site = Site(
            **site_fields,
            storage_emulator=env.get("STORAGE_EMULATOR_HOST"),
            s3_endpoint=endpoint_in(env),
            node_labels=labels,
        )
        return cls(
            site=site,
            env=env,
            is_env_text=isinstance(fields.get("env"), str),
            pod_override=pod_override,
            cache_volume=cache_volume,
            prices=prices,
            node_selectors=selectors,
            **given,
        )


def _check_fields(given: Mapping[str, object]) -> None:
    for name, value in given.items():
        if name not in FIELDS:
            nearest = option_rules.closest(name, FIELDS)
            others = repr(nearest) if nearest else f"one of {', '.join(FIELDS)},"
            raise ValueError(f"has the unknown field {name!r}; rename it to {others} or drop it")
        if not isinstance(value, str):
            raise ValueError(f"has a {type(value).__name__} for {name}; give text")


def _parse_image_fields(given: Mapping[str, str]) -> dict[str, str]:
    """Return the validated image fields, without trailing slashes."""
    images = {name: given[name].rstrip("/") for name in _IMAGE_FIELDS if name in given}
    for name, value in images.items():
        pattern, example = _IMAGE_FIELDS[name]
        if not re.fullmatch(pattern, value):
            raise ValueError(f"has {value!r} for {name}; write it like {example!r}")
    return images


def _gke_defaults(given: Mapping[str, str]) -> dict[str, str]:
    """Return the default fields for a cluster that Kinetic's own tool created."""
    if missing := [name for name in ("project", "zone", "cluster") if name not in given]:
        raise ValueError(f"has the target 'gke' and no {' or '.join(missing)}; fill that in")
    return {
        "store": f"gs://{gcp_names.bucket(given['project'], given['cluster'])}",
        "service_account": "kinetic",
        "gcp_conn_id": DEFAULT_GCP_CONN_ID,
    }


def _parse_store(given: Mapping[str, str], home: Path) -> str:
    """Return the validated store: a bucket URI, or an absolute path for the local target."""
    store = given.get("store", "")
    if is_bucket_uri(store):
        return store.rstrip("/")
    if given["target"] != "local":
        raise ValueError(
            f"has the store {store!r}; a cluster needs {BUCKET_PREFIXES}bucket[/prefix]"
        )
    store = os.path.expanduser(store or home.absolute())  # noqa: PTH111
    if not store.startswith("/"):
        raise ValueError(
            f"has the store {store!r}; give a directory's absolute path or a {BUCKET_PREFIXES} URI"
        )
    return os.path.normpath(store)


def _from_text(value: object) -> object:
    """Return a field's value, decoded if it is JSON text, as a form's text box saves an object."""
    if isinstance(value, str):
        with suppress(ValueError):
            return json.loads(value)
    return value


def _parse_pod_override(value: object) -> dict[str, Any] | None:
    pod = _from_text(value)
    if not isinstance(pod, dict) or pod.keys() - {"apiVersion", "kind", "metadata", "spec"}:
        raise ValueError('has a pod_override that is no pod; write it as {"spec": {...}}')
    return pod or None


def _parse_env(env: object) -> dict[str, str]:
    parsed = _from_text(env)
    if not isinstance(parsed, dict):
        raise ValueError('has an env that is no JSON object; write it as {"NAME": "value"}')
    for name, value in parsed.items():
        if not NAME.fullmatch(name):
            raise ValueError(
                f"has the variable {name!r} in its env; name it with letters, digits and "
                "underscores only, and no digit first"
            )
        if not isinstance(value, str | int | float):
            raise ValueError(f"has no text, number or flag for {name!r} in its env; give one")
    return {name: v if isinstance(v, str) else json.dumps(v) for name, v in parsed.items()}
