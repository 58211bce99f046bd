"""A real MinIO server with the buckets `jobs` and `models`. `make minio` installs it."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import boto3
import httpx
import pytest
from botocore.config import Config

from airflow_provider_kinetic.runtime.stores import Stores
from airflow_provider_kinetic.runtime.stores.s3.client import S3Access, S3Client
from dev.stack import free_port, wait_for

KEY_ID = "kinetic-test"


def program(release="minio"):
    """Return the path of a release in this environment, or else of the `minio` on the PATH."""
    found = shutil.which("minio", path=Path(sys.prefix, release, "bin"))
    if not found and release == "minio":
        found = shutil.which("minio")
    return found or pytest.skip("MinIO is not installed; run `make minio`.")


class Minio:
    def __init__(self, folder, host="127.0.0.1", release="minio"):
        self.url = f"http://{host}:{free_port()}"
        self.secret = "first-secret-0123"
        self._command = [program(release), "server", "--quiet", str(folder)]
        self._command += ["--address", self.url.removeprefix("http://")]

    def __enter__(self):
        self.start()
        for bucket in ("jobs", "models"):
            self.boto().create_bucket(Bucket=bucket)
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        settings = {"ROOT_USER": KEY_ID, "ROOT_PASSWORD": self.secret, "UPDATE": "off"}
        settings |= {"BROWSER": "off", "CALLHOME_ENABLE": "off", "PROMETHEUS_AUTH_TYPE": "public"}
        self._spawn(["env", *(f"MINIO_{k}={v}" for k, v in settings.items()), *self._command])

        def is_ready():
            try:
                return httpx.get(f"{self.url}/minio/health/cluster", trust_env=False).is_success
            except httpx.TransportError:
                return False

        wait_for("MinIO", is_ready)

    def _spawn(self, command):
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self._process = subprocess.Popen(command, env={"PATH": os.defpath}, **quiet)

    def stop(self):
        self._process.kill()
        self._process.wait()

    def _signal(self, number):
        self._process.send_signal(number)

    @contextmanager
    def frozen(self):
        """Make the server hang: it accepts connections, and answers nothing until this ends."""
        self._signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._signal(signal.SIGCONT)

    @property
    def keys(self):
        return {"AWS_ACCESS_KEY_ID": KEY_ID, "AWS_SECRET_ACCESS_KEY": self.secret}

    @property
    def env(self):
        return {**self.keys, "AWS_ENDPOINT_URL": self.url, "AWS_EC2_METADATA_DISABLED": "true"}

    def connection(self, **extra):
        """Return an Airflow connection of the type `aws`."""
        login = {"login": KEY_ID, "password": self.secret}
        return {"conn_type": "aws", **login, "extra": {"endpoint_url": self.url, **extra}}

    def boto(self):
        """Return a plain client, by which a test sees the server without the product."""
        session = boto3.Session(KEY_ID, self.secret)
        return session.client("s3", endpoint_url=self.url, config=Config(max_pool_connections=16))

    def read(self, uri):
        bucket, _, key = uri.removeprefix("s3://").partition("/")
        return self.boto().get_object(Bucket=bucket, Key=key)["Body"].read()

    def stores(self, **others):
        client = S3Client(lambda: S3Access(boto3.Session(KEY_ID, self.secret), self.url))
        return Stores(s3=client, **others)
