"""Building with Cloud Build, into Artifact Registry."""

from __future__ import annotations

import asyncio
import functools
import re
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from google.api_core.exceptions import BadRequest, NotFound
from google.cloud import artifactregistry_v1, secretmanager_v1
from google.cloud.devtools import cloudbuild_v1
from google.cloud.devtools.cloudbuild_v1 import Build, BuildOptions

from airflow_provider_kinetic.core.aio import in_thread
from airflow_provider_kinetic.core.config import gcp_names
from airflow_provider_kinetic.core.config.connection import Site
from airflow_provider_kinetic.core.gcp.clients import ONE_TRY, api_errors, connect
from airflow_provider_kinetic.core.images.base import BuildProgress
from airflow_provider_kinetic.core.images.recipe import (
    SECRET_OPTION,
    SECRET_VARIABLE,
    Recipe,
    parse_build_failure,
)
from airflow_provider_kinetic.core.packaging.archive import zip_contents
from airflow_provider_kinetic.exceptions import ConfigurationError
from airflow_provider_kinetic.runtime.contract.protocol import Cause, Failure
from airflow_provider_kinetic.runtime.contract.retry import AccessDenied, LogFn
from airflow_provider_kinetic.runtime.contract.store import Store
from airflow_provider_kinetic.runtime.contract.store_layout import image_prefix
from airflow_provider_kinetic.runtime.process.masking import Masker
from airflow_provider_kinetic.runtime.process.terminal import Terminal
from airflow_provider_kinetic.runtime.stores import parse_bucket_uri

# For the queue, and again for the build.
TIME_LIMIT = timedelta(hours=1)
# All who follow a build share one look at it in this time, to stay inside the API's quota.
LOOK_SECONDS = 3.0

_BUILD_ROLE = "roles/cloudbuild.builds.editor, and roles/iam.serviceAccountUser on the builder"
_UNDER_WAY = (
    Build.Status.STATUS_UNKNOWN,
    Build.Status.PENDING,
    Build.Status.QUEUED,
    Build.Status.WORKING,
)
_REPOSITORY = re.compile(
    r"(?P<location>[a-z0-9-]+)-docker\.[\w.]+/(?P<project>[^/.]+|[^/]+/[^/]+?)/(?P<name>[^/]+)"
    r"(?P<folder>/.+)?"
)


class CloudBuilder:
    def __init__(self, site: Site, credentials: Callable[[], Any], store: Store) -> None:
        self._site = site
        self._credentials = functools.cache(credentials)
        self._store = store
        self._looks: dict[tuple[object, ...], asyncio.Task[BuildProgress]] = {}

    async def has(self, recipe: Recipe) -> bool:
        return await in_thread(self._has, recipe)

    async def build(self, recipe: Recipe, log: LogFn) -> str:
        return await in_thread(self._start, recipe, log)

    async def progress(self, build: str) -> BuildProgress:
        moment = time.monotonic() // LOOK_SECONDS
        if (key := (moment, asyncio.get_running_loop(), build)) not in self._looks:
            self._looks = {old: look for old, look in self._looks.items() if old[0] == moment}
            self._looks[key] = asyncio.create_task(in_thread(self._look, build))
        return await asyncio.shield(self._looks[key])

    def _has(self, recipe: Recipe) -> bool:
        place = _place(recipe)
        project, package = place["project"].replace("/", ":"), f"{place['folder'] or ''}/kinetic"
        repository = (
            f"projects/{project}/locations/{place['location']}/repositories/{place['name']}"
        )
        tag = f"{repository}/packages/{package[1:].replace('/', '%2F')}/tags/{recipe.tag}"
        kind = artifactregistry_v1.ArtifactRegistryClient
        with (
            self._api_errors(f"read {recipe.repository}", "roles/artifactregistry.reader"),
            connect(kind, "artifactregistry", self._credentials()) as registry,
        ):
            try:
                registry.get_tag(name=tag, **ONE_TRY)
            except NotFound:
                # Or a missing repository would show only at the end of the build.
                registry.get_repository(name=repository, **ONE_TRY)
                return False
        return True

    def _start(self, recipe: Recipe, log: LogFn) -> str:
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
        if _place(recipe)["name"] == gcp_names.repository(site.cluster):  # Made with its builder.
            account = gcp_names.account(site.project, site.cluster, "builds")
            build.service_account = f"projects/{site.project}/serviceAccounts/{account}"
        if recipe.secrets:
            held = {"version_name": self._keep_secret(recipe), "env": SECRET_VARIABLE}
            build.available_secrets = cloudbuild_v1.Secrets(secret_manager=[held])
            build.steps[0].secret_env.append(SECRET_VARIABLE)
            build.steps[0].args.insert(1, SECRET_OPTION)
        with self._api_errors("start a build", _BUILD_ROLE), self._builds() as builds:
            try:
                started = builds.create_build(project_id=site.project, build=build, **ONE_TRY)
            except BadRequest as error:
                raise ConfigurationError(
                    f"Cloud Build refused the build ({error.message}); check that its account "
                    f"exists and has roles/storage.admin on the bucket {source.bucket}."
                ) from None
        log(f"Cloud Build has taken it up: {started.metadata.build.log_url}")
        return f"{recipe.tag}/{started.metadata.build.id}"

    def _keep_secret(self, recipe: Recipe) -> str:
        """Whoever sees a build sees its fields, so credentials go by a secret that expires."""
        kind = secretmanager_v1.SecretManagerServiceClient
        with (
            self._api_errors(
                "keep the index's credentials for a build", "roles/secretmanager.admin"
            ),
            connect(kind, "secretmanager", self._credentials()) as manager,
        ):
            secret = manager.create_secret(
                parent=f"projects/{self._site.project}",
                secret_id=f"kinetic-build-{uuid.uuid4().hex}",
                secret=secretmanager_v1.Secret(replication={"automatic": {}}, ttl=2 * TIME_LIMIT),
                **ONE_TRY,
            )
            payload = secretmanager_v1.SecretPayload(data=recipe.secret.encode())
            return manager.add_secret_version(parent=secret.name, payload=payload, **ONE_TRY).name

    def _look(self, name: str) -> BuildProgress:
        tag, _, build_id = name.partition("/")
        with self._api_errors("follow a build", _BUILD_ROLE), self._builds() as builds:
            try:
                build = builds.get_build(project_id=self._site.project, id=build_id, **ONE_TRY)
            except NotFound:
                return BuildProgress(True, Failure(Cause.LOST, f"The build {build_id} is gone."))
        # After the status, so that the log of a build that is over is whole.
        written = self._store.read(f"{image_prefix(tag)}/log-{build_id}.txt") or b""
        is_over = build.status not in _UNDER_WAY
        terminal = Terminal(Masker())
        log = terminal.feed(written[: None if is_over else written.rfind(b"\n") + 1])
        log += terminal.close()
        if not is_over or build.status == Build.Status.SUCCESS:
            ended: Any = build.finish_time
            return BuildProgress(is_over, log=log, ended_at=ended.timestamp() if ended else 0.0)
        why = (
            f"{Build.Status(build.status).name} {build.failure_info.detail or build.status_detail}"
        )
        return BuildProgress(True, parse_build_failure(log, f"Cloud Build says {why.strip()}"), log)

    def _builds(self) -> cloudbuild_v1.CloudBuildClient:
        return connect(cloudbuild_v1.CloudBuildClient, "cloudbuild", self._credentials())

    @contextmanager
    def _api_errors(self, action: str, role: str) -> Iterator[None]:
        try:
            with api_errors(action, role):
                yield
        except AccessDenied:
            self._credentials.cache_clear()  # The connection may have a new key.
            raise


def _place(recipe: Recipe) -> re.Match[str]:
    if match := _REPOSITORY.fullmatch(recipe.repository):
        return match
    raise ConfigurationError(
        f"On gke, images are kept in Artifact Registry and {recipe.repository!r} is not in it; "
        "write image_repository like 'us-docker.pkg.dev/PROJECT/REPOSITORY'."
    )
