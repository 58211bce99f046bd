"""The function of the job that ``doctor --run`` starts."""

from __future__ import annotations

import io
import os
import tempfile
from pathlib import Path

from airflow_provider_kinetic.exceptions import EnvironmentSetupError
from airflow_provider_kinetic.runtime.install.installer import Installer, InstallSpec
from airflow_provider_kinetic.runtime.process.log import JobLog
from airflow_provider_kinetic.runtime.process.masking import Masker, url_credentials
from airflow_provider_kinetic.runtime.process.supervisor import Supervisor


def probe() -> str:
    """Install a tiny package as a job's requirements are, and return the error or ''.

    The runner has by now checked the device and read the store, and its result will be a write.
    """
    with tempfile.TemporaryDirectory() as name:
        folder, masker = Path(name), Masker(url_credentials(list(os.environ.values())))
        installer = Installer(
            Supervisor(JobLog(io.BytesIO(), masker, folder), None), os.environ, folder
        )
        spec = InstallSpec(
            ["six"], [], "the index in the connection's env, such as UV_DEFAULT_INDEX"
        )
        try:
            installer.install_here(spec, "--target", folder / "packages")
        except EnvironmentSetupError as error:
            return str(error)
    return ""
