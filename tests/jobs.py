"""Real jobs through the core alone, from DAG-like files that a test writes."""

import asyncio
import functools
import importlib
import importlib.util
import sys
import textwrap
import time
import uuid
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from airflow_provider_kinetic.airflow_support.credentials import ConnectionCredentials
from airflow_provider_kinetic.core.client import Client
from airflow_provider_kinetic.core.config.connection import ConnectionConfig
from airflow_provider_kinetic.core.config.env_vars import SecretReaders
from airflow_provider_kinetic.core.config.identity import Identity
from airflow_provider_kinetic.core.config.options import JobOptions
from airflow_provider_kinetic.core.monitor.listener import Listener
from airflow_provider_kinetic.core.payload.build import build_payload
from airflow_provider_kinetic.core.payload.call.packing import FunctionCall
from airflow_provider_kinetic.core.payload.request import Request
from airflow_provider_kinetic.core.reports.report import report, save_final_summary
from airflow_provider_kinetic.core.submit.prepare import prepare
from airflow_provider_kinetic.runtime.contract import values
from airflow_provider_kinetic.runtime.contract.protocol import JobRecord
from airflow_provider_kinetic.runtime.process.log import SETUP_PREFIX


class Jobs:
    def __init__(self, folder, **connection):
        self.folder = folder
        self.bundle = folder / "bundle"
        self.bundle.mkdir()
        self.connection = connection or {"target": "local"}
        self.variables = {}
        self.notes = []
        self.lines = []
        self.listener = Listener(self._note, lambda line: self.lines.append(plain(line)))
        self.started = []

    def __enter__(self):
        self._path = list(sys.path)
        sys.path.append(str(self.bundle))
        return self

    def _note(self, text):
        self.notes.append(plain(text))

    def stop_all(self):
        while self.started:
            asyncio.run(self.started.pop().stop())

    def __exit__(self, *_):
        self.stop_all()
        for name, module in list(sys.modules.items()):
            spec = vars(module).get("__spec__") if hasattr(module, "__dict__") else None
            if str(self.folder) in repr(spec):
                del sys.modules[name]
        sys.path[:] = self._path

    @property
    def profile(self):
        return ConnectionConfig.from_fields("test", self.connection, self.folder / "store")

    @property
    def client(self):
        return Client.connect(self.profile.site, ConnectionCredentials())

    def write(self, name, text):
        path = self.bundle / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        importlib.invalidate_caches()
        return path

    def load(self, source, name="dag_file.py"):
        """Import a file as Airflow does, and return its function `main`."""
        path = self.write(name, source)
        spec = importlib.util.spec_from_file_location(f"unusual_prefix_{uuid.uuid4().hex}", path)
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module.main

    def request(self, function, *args, identity=None, deadline=None, kwargs=None, **options):
        if isinstance(function, str):
            function = self.load(function)
        return Request(
            call=FunctionCall(
                function=function,
                args=args,
                kwargs=kwargs or {},
                bundle_root=self.bundle,
                base_dir=self.bundle,
            ),
            options=JobOptions(**options),
            conn=self.profile,
            identity=identity or new_identity(),
            secrets=SecretReaders(self.variables.__getitem__, None),
            deadline=deadline,
        )

    def prepare(self, function, *args, **options):
        request, client = self.request(function, *args, **options), self.client
        files = client.job(request.identity.job_id()).files
        return prepare(build_payload(request, self._note), files, 1, client.stores, self._note)

    def start(self, function, *args, **options):
        request = self.request(function, *args, **options)

        async def start():
            client = self.client
            job = await client.claim(request.identity, self._note)
            self.started.append(job)
            await client.start(job, request, self._note)
            return job

        return asyncio.run(start())

    def result(self, job, reader="test", deadline=None):
        outcome = asyncio.run(job.wait(self.listener, reader, deadline))
        if outcome.failure:
            raise outcome.failure.to_error()
        return values.plain(outcome.value)

    @contextmanager
    def watching(self, job):
        """Wait for a job in the background, and yield a function that returns its result."""
        with ThreadPoolExecutor(1) as pool:
            try:
                yield functools.partial(pool.submit(self.result, job).result, timeout=240)
            finally:
                asyncio.run(job.stop())

    def report(self, job):
        record = job.files.latest_record()
        asyncio.run(save_final_summary(job, record, None))
        return asyncio.run(report(job.files, record))

    def run(self, function, *args, **options):
        return self.result(self.start(function, *args, **options))


def bytes_under(folder):
    """Return the bytes of every file under a folder, and of every member of a zip."""
    found = []
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError):  # A job may be running.
            found.append(path.read_bytes() if path.is_file() else b"")
            if path.is_file() and zipfile.is_zipfile(path):
                with zipfile.ZipFile(path) as archive:
                    found += map(archive.read, archive.namelist())
    return b"\n".join(found)


def plain(line):
    return line.replace(SETUP_PREFIX, "", 1)


def new_identity(**fields):
    return Identity(slot=uuid.uuid4().hex, **fields)


def new_record(**fields):
    usual = {"job_id": "job-1", "attempt": 1, "slot": "slot", "accelerator": "cpu", "hosts": 1}
    limits = {"submitted_at": time.time(), "capacity_timeout": 600, "max_preemptions": 10}
    return JobRecord(**{**usual, **limits, "output_uri": "", **fields})


def build_wheel(folder: Path, name, version, source="", metadata=""):
    """Make a real package that installs with no network."""
    folder.mkdir(exist_ok=True)
    info = f"{name}-{version}.dist-info"
    with zipfile.ZipFile(path := folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}.py", f"VERSION = {version!r}\n{source}")
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{metadata}"
        wheel.writestr(f"{info}/METADATA", metadata)
        wheel.writestr(
            f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        if "def main" in source:
            wheel.writestr(f"{info}/entry_points.txt", f"[console_scripts]\n{name} = {name}:main\n")
        wheel.writestr(f"{info}/RECORD", "")
    return path
