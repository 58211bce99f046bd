"""A stand-in on loopback for Cloud Build, Artifact Registry and Secret Manager.

Requests and answers pass through the real clients' types. A test says how a build is carried out.
"""

import tempfile
import threading
import uuid
import zipfile
from datetime import UTC, datetime
from io import BytesIO
from urllib.parse import unquote

from google.cloud import artifactregistry_v1, secretmanager_v1
from google.cloud.devtools.cloudbuild_v1 import Build

from airflow_provider_kinetic.runtime.stores import Stores
from tests.testbed.routes import Routed, as_json

REPOSITORY = "us-docker.testbed.local/my-project/kn-my-cluster"
_REPOSITORY_NAME = "projects/my-project/locations/us/repositories/kn-my-cluster"
_METADATA = "type.googleapis.com/google.devtools.cloudbuild.v1.BuildOperationMetadata"


class CloudBuild(Routed):
    def __init__(self, storage, carry_out):
        """`carry_out(build, folder, env)` yields the log's lines, and raises OSError to fail."""
        super().__init__()
        self.storage, self.carry_out = storage, carry_out
        self.builds, self.images, self.secrets = {}, set(), {}

    def environment(self):
        services = ("CLOUDBUILD", "ARTIFACTREGISTRY", "SECRETMANAGER")
        return {f"CLOUDSDK_API_ENDPOINT_OVERRIDES_{service}": self.url for service in services}

    def routes(self):
        return [
            ("POST /v1/projects/my-project/builds", self.create_build),
            ("GET /v1/projects/my-project/builds/(.+)", self.get_build),
            (f"GET /v1/{_REPOSITORY_NAME}", self.get_repository),
            (f"GET /v1/{_REPOSITORY_NAME}/packages/([^/]+)/tags/(.+)", self.get_tag),
            ("POST /v1/projects/my-project/secrets", self.create_secret),
            ("POST /v1/(projects/1/secrets/.+):addVersion", self.add_version),
        ]

    def get_repository(self):
        return as_json(artifactregistry_v1.Repository(name=_REPOSITORY_NAME))

    def get_tag(self, package, tag):
        if f"{REPOSITORY}/{unquote(package)}:{tag}" in self.images:
            return as_json(artifactregistry_v1.Tag(name=tag))
        return None

    def create_secret(self, body):
        secret = secretmanager_v1.Secret.from_json(body)
        secret.name = f"projects/1/secrets/{uuid.uuid4().hex}"
        self.secrets[secret.name] = secret
        return as_json(secret)

    def add_version(self, name, body):
        request = secretmanager_v1.AddSecretVersionRequest.from_json(body)
        self.secrets[f"{name}/versions/1"] = request.payload.data.decode()
        return as_json(secretmanager_v1.SecretVersion(name=f"{name}/versions/1"))

    def create_build(self, body):
        build = Build.from_json(body)
        build.id, build.status = str(uuid.uuid4()), Build.Status.QUEUED
        self.builds[build.id] = build
        operation = {"name": build.id, "metadata": {"@type": _METADATA, "build": as_json(build)}}
        threading.Thread(target=self.work, args=[build], daemon=True).start()
        return operation

    def get_build(self, build_id):
        return as_json(self.builds[build_id]) if build_id in self.builds else None

    def work(self, build):
        source = build.source.storage_source
        bucket, _ = Stores(gs=self.storage).open_bucket(f"gs://{source.bucket}")
        logs, log_name = Stores(gs=self.storage).open_bucket(
            f"{build.logs_bucket}/log-{build.id}.txt"
        )
        held = build.available_secrets.secret_manager
        known = {secret.env: self.secrets[secret.version_name] for secret in held}
        env, log = {name: known[name] for name in build.steps[0].secret_env}, ""
        build.status, ending = Build.Status.WORKING, Build.Status.SUCCESS
        with tempfile.TemporaryDirectory() as parent:
            zipfile.ZipFile(BytesIO(bucket.read(source.object_))).extractall(f"{parent}/workspace")
            try:
                for line in self.carry_out(build, f"{parent}/workspace", env):
                    logs.write(log_name, (log := log + line).encode())
                self.images.update(build.images)
            except OSError as error:
                build.failure_info, ending = {"detail": str(error)}, Build.Status.FAILURE
        build.finish_time, build.status = datetime.now(UTC), ending
