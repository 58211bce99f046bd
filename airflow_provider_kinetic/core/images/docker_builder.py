"""The image builder that runs buildah or Docker on the worker."""

from __future__ import annotations

import asyncio
import os
import shutil
import subprocess
import tempfile
import uuid
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from airflow_provider_kinetic.core.aio import in_thread
from airflow_provider_kinetic.core.images.builds import BuildProgress
from airflow_provider_kinetic.core.images.recipe import (
    SECRET_OPTION,
    SECRET_VARIABLE,
    Recipe,
    parse_build_failure,
)
from airflow_provider_kinetic.exceptions import ConfigurationError
from airflow_provider_kinetic.runtime.contract.retry import LogFn
from airflow_provider_kinetic.runtime.process.log import SETUP_PREFIX
from airflow_provider_kinetic.runtime.process.masking import Masker
from airflow_provider_kinetic.runtime.process.terminal import Terminal


class DockerBuilder:
    """Builds images with buildah or Docker, using that tool's own registry logins."""

    async def has(self, recipe: Recipe) -> bool:
        # Fall back to a pull, the only command that honours the settings for insecure registries.
        flags = ["--policy=always"] if _tool() == "buildah" else []
        return await _has_manifest(recipe.image) or await _succeeds("pull", *flags, recipe.image)

    async def build(self, recipe: Recipe, log: LogFn) -> None:
        last_lines: deque[str] = deque(maxlen=100)

        def show(line: str) -> None:
            last_lines.append(line)
            log(SETUP_PREFIX + line)

        env = {"DOCKER_BUILDKIT": "1", "BUILDKIT_PROGRESS": "plain", SECRET_VARIABLE: recipe.secret}
        with tempfile.TemporaryDirectory(prefix="kinetic-build-") as parent:
            context = await in_thread(_write_context, recipe, Path(parent, "context"))
            # Use the host's network, so the build can reach any package index that the worker can.
            build = ["build", "--network=host", "--no-cache", SECRET_OPTION, "--tag", recipe.image]
            for command in ([*build, str(context)], ["push", "--quiet", recipe.image]):
                if await _run(command, show, env):
                    raise parse_build_failure(
                        list(last_lines), f"{_tool()} {command[0]} failed"
                    ).to_error()
        await _succeeds("rmi", recipe.image)  # Local copies would fill the worker's disk.

    async def progress(self, build: str) -> BuildProgress:
        """Report the build as over, since a local build ends with the task that runs it."""
        return BuildProgress(is_over=True)


def _tool() -> str:
    """Return the build command to use: 'buildah' or 'docker'."""
    # Prefer buildah: Docker's client is often installed without a running daemon.
    for tool in ("buildah", "docker"):
        if shutil.which(tool):
            return tool
    raise ConfigurationError(
        "A bundled image needs buildah or docker on the worker's PATH; install one, or set "
        "container_image='prebuilt'."
    )


async def _has_manifest(image: str) -> bool:
    """Return whether the registry has the image's manifest, without pulling the image."""
    if _tool() == "docker":
        return await _succeeds("manifest", "inspect", image)
    # buildah's `manifest inspect` reads only manifest lists, so add the image to a temporary list.
    probe = f"localhost/kinetic-probe-{uuid.uuid4().hex}"
    try:
        return await _succeeds("manifest", "create", probe, f"docker://{image}")
    finally:
        await _succeeds("manifest", "rm", probe)


def _write_context(recipe: Recipe, folder: Path) -> Path:
    folder.mkdir()
    for name, data in recipe.context().items():
        (folder / name).write_bytes(data)
    for path in (folder, *folder.iterdir()):  # The image's user may not be root.
        path.chmod(0o755)
    return folder


async def _succeeds(*arguments: str) -> bool:
    return await _run(list(arguments), lambda _: None, {}) == 0


async def _run(arguments: list[str], show: LogFn, env: Mapping[str, str]) -> int:
    """Run the build tool, pass each line of its output to ``show``, and return its exit code."""
    process = await asyncio.create_subprocess_exec(
        _tool(),
        *arguments,
        env={**os.environ, **env},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    assert process.stdout is not None
    terminal = Terminal(Masker())  # The install step masks the credentials itself.
    try:
        while data := await process.stdout.read(1 << 16):
            for line in terminal.feed(data):
                show(line)
        for line in terminal.close():
            show(line)
        return await process.wait()
    finally:
        with suppress(ProcessLookupError):
            process.terminate()
