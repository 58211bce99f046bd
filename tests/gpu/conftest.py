"""Jobs on this machine's GPU, through the core alone. It needs neither Airflow nor an index."""

import asyncio
import importlib.util
import sys
import textwrap
import uuid
from pathlib import Path

import pytest

from airflow_provider_kinetic.core.client import Client
from airflow_provider_kinetic.core.config.connection import ConnectionConfig
from airflow_provider_kinetic.core.config.env_vars import SecretReaders
from airflow_provider_kinetic.core.config.identity import Identity
from airflow_provider_kinetic.core.config.options import JobOptions
from airflow_provider_kinetic.core.monitor.listener import Listener
from airflow_provider_kinetic.core.payload.call.packing import FunctionCall
from airflow_provider_kinetic.core.payload.request import Request
from airflow_provider_kinetic.core.reports import resources
from airflow_provider_kinetic.runtime.contract import values


class NoCredentials:
    def google(self, site):
        raise AssertionError("A local job needs none.")

    cluster = s3 = google


class GpuJobs:
    """Each run is the next try of one task, with this Python's own packages."""

    def __init__(self, folder):
        self.folder, self.lines = folder, []
        self.new_task()
        (folder / "bundle").mkdir()

    def new_task(self):
        self._slot, self._tries = uuid.uuid4().hex, 0

    def run(self, source, *args, **options):
        self._tries += 1
        bundle = self.folder / "bundle"
        request = Request(
            call=FunctionCall(
                function=self._load(source), args=args, bundle_root=bundle, base_dir=bundle
            ),
            options=JobOptions(**{"accelerator": "gpu-l4", **options}),
            conn=ConnectionConfig.from_fields("test", {"target": "local"}, self.folder / "store"),
            identity=Identity(slot=self._slot, try_number=self._tries),
            secrets=SecretReaders(None, None),
        )
        outcome = asyncio.run(self._run(request))
        if outcome.failure:
            raise outcome.failure.to_error()
        return values.plain(outcome.value)

    async def _run(self, request):
        client = Client.connect(request.conn.site, NoCredentials())
        job = await client.claim(request.identity, self.lines.append)
        await client.start(job, request, self.lines.append)
        outcome = await job.wait(Listener(self.lines.append, self.lines.append), "test")
        self.resources = await resources.read(job.files, [job.files.latest_record()])
        return outcome

    def _load(self, source):
        (path := self.folder / "bundle" / "dag_file.py").write_text(textwrap.dedent(source))
        spec = importlib.util.spec_from_file_location(f"unusual_prefix_{uuid.uuid4().hex}", path)
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module.main


@pytest.fixture
def local_jobs(tmp_path, monkeypatch):
    # --confcutdir leaves out the conftest.py that sets these.
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    jobs = GpuJobs(tmp_path)
    yield jobs
    print(*jobs.lines, sep="\n")


@pytest.fixture
def gpu_jobs(local_jobs):
    if not Path("/dev/nvidiactl").exists():
        pytest.skip("This machine has no NVIDIA GPU.")
    return local_jobs
