"""The image builder for GKE, which uses Cloud Build and Artifact Registry."""

from __future__ import annotations

import asyncio
import functools
import re
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from typing import Any, TypeVar

from google.api_core.exceptions import BadRequest, NotFound
from google.cloud.artifactregistry_v1 import ArtifactRegistryClient
from google.cloud.devtools.cloudbuild_v1 import Build, BuildOptions, CloudBuildClient, Secrets
from google.cloud.secretmanager_v1 import Secret, SecretManagerServiceClient, SecretPayload

from airflow_provider_kinetic.core.aio import in_thread
from airflow_provider_kinetic.core.archive import zip_contents
from airflow_provider_kinetic.core.config import gcp_names
from airflow_provider_kinetic.core.config.connection import Site
from airflow_provider_kinetic.core.config.gcp_names import BUILD_SECRET_PREFIX
from airflow_provider_kinetic.core.gcp.clients import ONE_TRY, connect, google_bucket
from airflow_provider_kinetic.core.gcp.errors import api_errors
from airflow_provider_kinetic.core.images.builds import BuildProgress
from airflow_provider_kinetic.core.images.recipe import (
    SECRET_OPTION,
    SECRET_VARIABLE,
    Recipe,
    parse_build_failure,
)
from airflow_provider_kinetic.exceptions import ConfigurationError
from airflow_provider_kinetic.runtime.contract.protocol import Cause, Failure
from airflow_provider_kinetic.runtime.contract.retry import AccessDenied, LogFn
from airflow_provider_kinetic.runtime.contract.store import Store
from airflow_provider_kinetic.runtime.contract.store_layout import image_prefix
from airflow_provider_kinetic.runtime.process.masking import Masker
from airflow_provider_kinetic.runtime.process.terminal import Terminal
from airflow_provider_kinetic.runtime.stores import parse_bucket_uri

T = TypeVar("T")
_ClientClass = Callable[..., AbstractContextManager[T]]

# The timeout for a build's time in the queue, and separately for the build itself.
TIME_LIMIT = timedelta(hours=1)
# Watchers of a build share one status request per this many seconds, to stay in the API's quota.
POLL_SECONDS = 3.0

_BUILD_ROLE = "roles/cloudbuild.builds.editor, and roles/iam.serviceAccountUser on the builder"
_Status = Build.Status
_UNFINISHED = (_Status.STATUS_UNKNOWN, _Status.PENDING, _Status.QUEUED, _Status.WORKING)
_REPOSITORY = re.compile(
    r"(?P<location>[a-z0-9-]+)-docker\.[\w.]+/(?P<project>[^/.]+|[^/]+/[^/]+?)/(?P<name>[^/]+)"
    r"(?P<folder>/.+)?"
)


class CloudBuilder:
    """Builds images with Cloud Build, which pushes them to Artifact Registry."""

    def __init__(self, site: Site, credentials: Callable[[], Any], store: Store) -> None:
        self._site = site
        self._credentials = functools.cache(credentials)
        google_bucket(site, "Cloud Build")
        self._store = store
        self._polls: dict[tuple[object, ...], asyncio.Task[BuildProgress]] = {}

    async def has(self, recipe: Recipe) -> bool:
        return await in_thread(self._has, recipe)

    async def build(self, recipe: Recipe, log: LogFn) -> str:
        return await in_thread(self._start, recipe, log)

    async def progress(self, build: str) -> BuildProgress:
        interval = time.monotonic() // POLL_SECONDS
        key = (interval, asyncio.get_running_loop(), build)
        if key not in self._polls:
            self._polls = {old: poll for old, poll in self._polls.items() if old[0] == interval}
            self._polls[key] = asyncio.create_task(in_thread(self._fetch_progress, build))
        return await asyncio.shield(self._polls[key])

    def _has(self, recipe: Recipe) -> bool:
        parts = _parse_repository(recipe)
        parent = f"projects/{parts['project'].replace('/', ':')}/locations/{parts['location']}"
        repository = f"{parent}/repositories/{parts['name']}"
        package = f"{parts['folder'] or ''}/kinetic".removeprefix("/").replace("/", "%2F")
        tag = f"{repository}/packages/{package}/tags/{recipe.tag}"
        action, role = f"read {recipe.repository}", "roles/artifactregistry.reader"
        with self._connect(ArtifactRegistryClient, "artifactregistry", action, role) as registry:
            try:
                registry.get_tag(name=tag, **ONE_TRY)
            except NotFound:
                # Fail early if the repository is missing, and not at the end of the build.
                registry.get_repository(name=repository, **ONE_TRY)
                return False
        return True

    def _start(self, recipe: Recipe, log: LogFn) -> str:
        """Upload the build context, start the build, and return its name: ``tag/build id``."""
        site, folder = self._site, image_prefix(recipe.tag)
        self._store.write(f"{folder}/context.zip", zip_contents(recipe.context()))
        source = parse_bucket_uri(f"{self._store.uri}/{folder}/context.zip")
        assert source is not None
        step = {"name": "gcr.io/cloud-builders/docker", "env": ["DOCKER_BUILDKIT=1"]}
        arguments = ["build", "--progress=plain", "--tag", recipe.image, "."]
        build = Build(
            source={"storage_source": {"bucket": source.bucket, "object_": source.name}},
            steps=[{**step, "args": arguments}],
            images=[recipe.image],
            timeout=TIME_LIMIT,
            queue_ttl=TIME_LIMIT,
            tags=["kinetic"],
            logs_bucket=f"{self._store.uri}/{folder}",
            options=BuildOptions(
                logging=BuildOptions.LoggingMode.GCS_ONLY,
                log_streaming_option=BuildOptions.LogStreamingOption.STREAM_ON,
            ),
        )
        # The cluster's default repository is created together with a service account for builds.
        if _parse_repository(recipe)["name"] == gcp_names.repository(site.cluster):
            account = gcp_names.account(site.project, site.cluster, "builds")
            build.service_account = f"projects/{site.project}/serviceAccounts/{account}"
        if recipe.secrets:
            secret = {"version_name": self._create_secret(recipe), "env": SECRET_VARIABLE}
            build.available_secrets = Secrets(secret_manager=[secret])
            build.steps[0].secret_env.append(SECRET_VARIABLE)
            build.steps[0].args.insert(1, SECRET_OPTION)
        with self._connect(CloudBuildClient, "cloudbuild", "start a build", _BUILD_ROLE) as builds:
            try:
                started = builds.create_build(project_id=site.project, build=build, **ONE_TRY)
            except BadRequest as error:
                raise ConfigurationError(
                    f"Cloud Build refused the build ({error.message}); check that its account "
                    f"exists and has roles/storage.admin on the bucket {source.bucket}."
                ) from None
        log(f"Cloud Build has taken it up: {started.metadata.build.log_url}")
        return f"{recipe.tag}/{started.metadata.build.id}"

    def _create_secret(self, recipe: Recipe) -> str:
        """Put the index's credentials in an expiring secret, and return the version's name.

        They cannot go in the build itself, because anyone who can see a build sees its fields.
        """
        action, role = "keep the index's credentials for a build", "roles/secretmanager.admin"
        with self._connect(SecretManagerServiceClient, "secretmanager", action, role) as manager:
            secret = manager.create_secret(
                parent=f"projects/{self._site.project}",
                secret_id=f"{BUILD_SECRET_PREFIX}{uuid.uuid4().hex}",
                secret=Secret(replication={"automatic": {}}, ttl=2 * TIME_LIMIT),
                **ONE_TRY,
            )
            payload = SecretPayload(data=recipe.secret.encode())
            return manager.add_secret_version(parent=secret.name, payload=payload, **ONE_TRY).name

    def _fetch_progress(self, name: str) -> BuildProgress:
        tag, _, build_id = name.partition("/")
        with self._connect(CloudBuildClient, "cloudbuild", "follow a build", _BUILD_ROLE) as builds:
            try:
                build = builds.get_build(project_id=self._site.project, id=build_id, **ONE_TRY)
            except NotFound:
                return BuildProgress(True, Failure(Cause.LOST, f"The build {build_id} is gone."))
        # Read the log after the status, so that a finished build's log is complete.
        raw_log = self._store.read(f"{image_prefix(tag)}/log-{build_id}.txt") or b""
        is_over = build.status not in _UNFINISHED
        if not is_over:  # The last line may be incomplete.
            raw_log = raw_log[: raw_log.rfind(b"\n") + 1]
        terminal = Terminal(Masker())
        log = terminal.feed(raw_log) + terminal.close()
        if not is_over or build.status == _Status.SUCCESS:
            ended: Any = build.finish_time
            return BuildProgress(is_over, log=log, ended_at=ended.timestamp() if ended else 0.0)
        detail = build.failure_info.detail or build.status_detail
        reason = f"Cloud Build says {_Status(build.status).name} {detail}".strip()
        return BuildProgress(True, parse_build_failure(log, reason), log)

    @contextmanager
    def _connect(self, kind: _ClientClass[T], service: str, action: str, role: str) -> Iterator[T]:
        """Yield a client for calls that do ``action`` and need ``role``, and translate errors."""
        try:
            with api_errors(action, role), connect(kind, service, self._credentials()) as client:
                yield client
        except AccessDenied:
            self._credentials.cache_clear()  # The connection may have a new key.
            raise


def _parse_repository(recipe: Recipe) -> re.Match[str]:
    """Split an Artifact Registry repository into its location, project, name and folder."""
    if match := _REPOSITORY.fullmatch(recipe.repository):
        return match
    raise ConfigurationError(
        f"On gke, images are kept in Artifact Registry and {recipe.repository!r} is not in it; "
        "write image_repository like 'us-docker.pkg.dev/PROJECT/REPOSITORY'."
    )
