"""The install step of a bundled image's build. It runs the same code as a starting pod."""

from __future__ import annotations

import json
import os
import sys
import sysconfig
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from airflow_provider_kinetic.exceptions import EnvironmentSetupError
from airflow_provider_kinetic.runtime.contract.documents import Document
from airflow_provider_kinetic.runtime.contract.secrets import url_credentials
from airflow_provider_kinetic.runtime.install import environments
from airflow_provider_kinetic.runtime.install.installer import Installer, InstallSpec
from airflow_provider_kinetic.runtime.install.uv_settings import Settings
from airflow_provider_kinetic.runtime.process.log import JobLog
from airflow_provider_kinetic.runtime.process.masking import Masker
from airflow_provider_kinetic.runtime.process.supervisor import Supervisor
from airflow_provider_kinetic.runtime.stores import STORE_KINDS

# The build secret with the index credentials: a JSON object of environment variables.
SECRET_ID = "kinetic"
SECRET_FILE = Path("/run/secrets", SECRET_ID)
# These are left out of an image's tag, so that images which were built with them stay in use.
DEFAULT_STORES = ["gs"]


@dataclass(frozen=True, kw_only=True)
class ImageContents(Document):
    """What to install in a bundled image. Credentials come separately, in a build secret."""

    python: str
    requirements: list[str]
    constraints: list[str]
    requirements_origin: str
    env: dict[str, str]
    uv_settings: Settings = field(default_factory=dict)
    # The kinds of store whose clients the image gets.
    stores: list[str] = field(default_factory=lambda: list(DEFAULT_STORES))


class _BuildLog(JobLog):
    """A log that writes plain lines to stdout."""

    def write(self, lines: list[str]) -> None:
        sys.stdout.buffer.write("".join(f"{line}\n" for line in lines).encode())
        sys.stdout.buffer.flush()


def install(contents: ImageContents) -> None:
    """Install the requirements and the storage client, leaving no credentials in the image."""
    secrets: dict[str, str] = json.loads(SECRET_FILE.read_text()) if SECRET_FILE.exists() else {}
    mask = Masker([*secrets.values(), *url_credentials(secrets.values())])
    spec = InstallSpec(
        contents.requirements,
        contents.constraints,
        contents.requirements_origin,
        contents.uv_settings,
    )
    spare_folder = environments.BUNDLED_PACKAGES
    with tempfile.TemporaryDirectory() as workspace:
        supervisor = Supervisor(_BuildLog(sys.stdout.buffer, mask, Path(workspace)), None)
        env = {"UV_COMPILE_BYTECODE": "1", **os.environ, **contents.env, **secrets}
        installer = Installer(supervisor, env, Path(workspace))
        try:
            environments.add_to_image(spec, installer, spare_folder)
            for scheme in contents.stores:
                environments.provide_storage_client(
                    STORE_KINDS[scheme], spec, installer, environments.BUNDLED_CLIENT
                )
        except EnvironmentSetupError as error:
            error.args = (mask(str(error)),)
            raise
    # For a package installed from a URL, direct_url.json records the URL with any credentials.
    for folder in (sysconfig.get_path("purelib"), spare_folder):
        for record in Path(folder).glob("*.dist-info/direct_url.json"):
            if (masked := mask(record.read_text())) != record.read_text():
                record.write_text(masked)
