"""The environment variables of the installer and of each user process."""

from __future__ import annotations

import os
import pwd
from contextlib import suppress
from pathlib import Path

from airflow_provider_kinetic.runtime.contract import protocol
from airflow_provider_kinetic.runtime.contract.group import Group, Ranks
from airflow_provider_kinetic.runtime.contract.protocol import Launch
from airflow_provider_kinetic.runtime.install.environments import Environment
from airflow_provider_kinetic.runtime.runner import devices


def of_process(launch: Launch, ranks: Ranks) -> dict[str, str]:
    """Return the variables of one of the host's processes. Later entries win."""
    group = Group.of(os.environ)
    env = {
        "KERAS_BACKEND": "jax",
        **({"JAX_PLATFORMS": launch.jax_platforms} if launch.jax_platforms else {}),
        **(group.variables(ranks, launch.job_id) if group else {}),
        # Without this, Accelerate runs each process by itself where it finds no GPU.
        **(
            {"ACCELERATE_USE_CPU": "true"}
            if group and ranks.world_size > 1 and not launch.device
            else {}
        ),
        **os.environ,
        **launch.function_env,
        "PYTHONUNBUFFERED": "1",
        "PYTHONIOENCODING": "utf-8:backslashreplace",
        "PYTHONFAULTHANDLER": "1",
        protocol.ACCELERATOR_VARIABLE: launch.accelerator,
        protocol.OUTPUT_URI_VARIABLE: launch.output_uri,
        **ranks.variables(),
    }
    if launch.shards and ranks.per_host > 1:
        env = {"OMP_NUM_THREADS": "1", **env, "LOCAL_RANK": "0", **_own_gpus(launch, ranks, env)}
    if seed := env.get(protocol.HASH_SEED_VARIABLE):
        env.setdefault("PYTHONHASHSEED", str(int(seed) + int(env[protocol.ATTEMPT_VARIABLE])))
    if launch.lists_imports:  # The bytecode beside a module shows that a process imported it.
        env.pop("PYTHONDONTWRITEBYTECODE", None)
        env.pop("PYTHONPYCACHEPREFIX", None)
    return env | devices.driver_paths(env)


def _own_gpus(launch: Launch, ranks: Ranks, env: dict[str, str]) -> dict[str, str]:
    """Return the variable that shows an independent process only its share of the host's GPUs."""
    if launch.device != "gpu":
        return {}
    count = launch.chips_per_host if launch.has_container else ranks.per_host
    gpus = (env.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(count)))).split(",")
    return {"CUDA_VISIBLE_DEVICES": ",".join(gpus[ranks.local_rank % len(gpus) :: ranks.per_host])}


def with_packages(env: dict[str, str], environment: Environment, bootstrap: str) -> dict[str, str]:
    """Return ``env`` with the job's Python, its packages and this package on the search paths."""
    modules = [bootstrap, environment.extra_packages, env.get("PYTHONPATH")]
    programs = [str(environment.python.parent), env.get("PATH", os.defpath)]
    if environment.extra_packages:
        programs.insert(0, str(environment.extra_packages / "bin"))
    return {
        **env,
        "PATH": os.pathsep.join(programs),
        "PYTHONPATH": os.pathsep.join(str(entry) for entry in modules if entry),
    }


def ensure_home(spare_home: Path) -> None:
    """Give the job a user name and a home directory, which a locked-down container lacks.

    ``HOME`` moves to ``spare_home`` if it cannot be written, as libraries keep caches there.
    """
    try:
        pwd.getpwuid(os.getuid())
    except KeyError:  # PyTorch cannot compile for a user who has no name.
        os.environ.setdefault("USER", "kinetic")
    home = Path(os.path.expanduser("~"))  # noqa: PTH111 - unlike Path's, it never raises
    if os.access(home, os.W_OK):
        return
    (spare_home / ".cache").mkdir(parents=True, exist_ok=True)
    if home.is_absolute() and home != Path("/"):
        # The image may have settings and downloaded models there.
        _link_children(home / ".cache", spare_home / ".cache")
        _link_children(home, spare_home)
    os.environ["HOME"] = str(spare_home)


def _link_children(source: Path, target: Path) -> None:
    with suppress(OSError):  # The folder is missing, or another user's.
        for child in source.iterdir():
            with suppress(FileExistsError):
                (target / child.name).symlink_to(child)
