"""The connection to S3. boto3 is imported on first use."""

from __future__ import annotations

import importlib
import os
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from airflow_provider_kinetic.exceptions import ConfigurationError

# The first release that has both conditional writes and checksums by default.
MIN_BOTO3 = (1, 36)
# How often boto3 tries one request. The caller's retry policy covers longer outages.
ATTEMPTS = 3
# The same for a part of a large file, where a failure would undo much work.
PART_ATTEMPTS = 12
_CONNECTIONS = 32
_ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL")


@dataclass(frozen=True)
class S3Access:
    """How to reach an S3 server. What is None comes from the standard ``AWS_*`` variables."""

    # A ``boto3.Session``, which renews credentials that expire.
    session: Any = None
    endpoint_url: str | None = None
    # The path of a CA bundle, or False to accept any certificate.
    verify: bool | str | None = None
    # A ``botocore.config.Config``.
    config: Any = None


def endpoint_in(env: Mapping[str, str]) -> str | None:
    """Return the S3 endpoint that a set of environment variables names, if any."""
    return next(filter(None, map(env.get, _ENDPOINT_VARIABLES)), None)


class S3Client:
    """A connection to one S3 server, for any bucket.

    :param default_endpoint: The server to use if neither ``access`` nor the environment names one.
    """

    def __init__(
        self, access: Callable[[], S3Access] = S3Access, default_endpoint: str | None = None
    ) -> None:
        self._read_access = access
        self._default_endpoint = default_endpoint
        self._lock = threading.RLock()
        self._access: S3Access | None = None
        self._clients: dict[tuple[bool, bool], Any] = {}

    @staticmethod
    def is_installed() -> bool:
        """Return whether a recent boto3 is there, without importing it."""
        from importlib import metadata

        importlib.invalidate_caches()
        try:
            major, minor = metadata.version("boto3").split(".")[:2]
        except metadata.PackageNotFoundError:
            return False
        return (int(major), int(minor)) >= MIN_BOTO3

    def get(self, *, in_parts: bool = False, create_only: bool = False) -> Any:
        """Return a boto3 client, which is made on first use.

        :param in_parts: Whether it is for a large file, and so retries for longer.
        :param create_only: Whether its writes fail if the object exists.
        """
        with self._lock:
            if (in_parts, create_only) not in self._clients:
                self._clients[in_parts, create_only] = self._connect(in_parts, create_only)
            return self._clients[in_parts, create_only]

    def reset(self) -> None:
        """Read the credentials again for the next call, as a denied key may have been replaced."""
        with self._lock:
            self._access = None
            self._clients.clear()

    def has_console(self) -> bool:
        return self._resolved().endpoint_url is None

    def job_variables(self, given: Mapping[str, str], *, runs_on_worker: bool) -> dict[str, str]:
        """Return the variables that lead a job to this server, where ``given`` does not.

        A pod never gets Airflow's credentials. A job on the worker could read them anyway.
        """
        access = self._resolved()
        variables = self._worker_variables(access, given) if runs_on_worker else {}
        if access.endpoint_url and not endpoint_in(given):
            variables[_ENDPOINT_VARIABLES[0]] = access.endpoint_url
            if region := access.session.region_name:
                variables["AWS_DEFAULT_REGION"] = region
        return variables

    @staticmethod
    def _worker_variables(access: S3Access, given: Mapping[str, str]) -> dict[str, str]:
        variables = {"AWS_CA_BUNDLE": access.verify} if isinstance(access.verify, str) else {}
        if given.keys() & {"AWS_ACCESS_KEY_ID", "AWS_PROFILE"}:
            return variables
        inherited = {
            name: value
            for name, value in os.environ.items()
            if name.startswith("AWS_") and name not in _ENDPOINT_VARIABLES
        }
        key = access.session.get_credentials()
        if key and key.method == "explicit":  # Any other kind would expire in the job.
            inherited.pop("AWS_SESSION_TOKEN", None)
            variables |= {"AWS_ACCESS_KEY_ID": key.access_key}
            variables |= {"AWS_SECRET_ACCESS_KEY": key.secret_key}
            variables |= {"AWS_SESSION_TOKEN": key.token} if key.token else {}
        return inherited | variables

    def _resolved(self) -> S3Access:
        """Return the access with its session and endpoint filled in."""
        with self._lock:
            if self._access is None:
                access = self._read_access()
                endpoint = access.endpoint_url or endpoint_in(os.environ) or self._default_endpoint
                session = access.session or _default_session()
                self._access = replace(access, session=session, endpoint_url=endpoint)
            return self._access

    def _connect(self, in_parts: bool, create_only: bool) -> Any:
        from botocore.config import Config

        access = self._resolved()
        attempts = PART_ATTEMPTS if in_parts else ATTEMPTS
        config = Config(
            connect_timeout=10,
            read_timeout=60,
            max_pool_connections=_CONNECTIONS,
            retries={"mode": "standard", "total_max_attempts": attempts},
            # Over plain HTTP, boto3 would hash each part for its signature, as well as for its
            # checksum. Over HTTPS it never does.
            s3={"payload_signing_enabled": False} if in_parts else None,
        )
        try:
            client = access.session.client(
                "s3",
                endpoint_url=access.endpoint_url,
                verify=access.verify,
                config=config.merge(access.config) if access.config else config,
            )
        except ValueError as error:
            raise ConfigurationError(
                f"The S3 client cannot be made ({error}); write an endpoint like "
                "https://s3.example.com:9000."
            ) from None
        if create_only:  # boto3's transfer manager has no argument for this condition.
            for operation in ("PutObject", "CompleteMultipartUpload"):
                client.meta.events.register(f"provide-client-params.s3.{operation}", _if_absent)
        return client


def _if_absent(params: dict[str, Any], **_: object) -> None:
    params["IfNoneMatch"] = "*"


def _default_session() -> Any:
    from boto3 import Session

    # Unlike Amazon's other libraries, boto3 reads only AWS_DEFAULT_REGION.
    return Session(region_name=os.environ.get("AWS_REGION") or None)
