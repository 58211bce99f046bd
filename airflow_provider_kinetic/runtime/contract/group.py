"""The ranks and addresses of a job's processes, and the variables that frameworks read."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass

from airflow_provider_kinetic.runtime.contract import protocol
from airflow_provider_kinetic.runtime.contract.documents import Document


@dataclass(frozen=True)
class Ranks:
    """Where one process stands among those that call a job's function."""

    host: int = 0
    hosts: int = 1
    local_rank: int = 0
    per_host: int = 1

    @classmethod
    def own(cls) -> Ranks:
        """Return this process's. A process that the function starts has its parent's."""
        return cls(
            int(os.environ.get(protocol.HOST_INDEX_VARIABLE, 0)),
            int(os.environ.get(protocol.HOST_COUNT_VARIABLE, 1)),
            int(os.environ.get(protocol.LOCAL_RANK_VARIABLE, 0)),
            int(os.environ.get(protocol.PROCESSES_VARIABLE, 1)),
        )

    @property
    def rank(self) -> int:
        return self.host * self.per_host + self.local_rank

    @property
    def world_size(self) -> int:
        return self.hosts * self.per_host

    def variables(self) -> dict[str, str]:
        """Return the variables that ``own`` reads. Unlike ``RANK``, no launcher sets them."""
        return {
            protocol.HOST_INDEX_VARIABLE: str(self.host),
            protocol.HOST_COUNT_VARIABLE: str(self.hosts),
            protocol.LOCAL_RANK_VARIABLE: str(self.local_rank),
            protocol.PROCESSES_VARIABLE: str(self.per_host),
        }


@dataclass(frozen=True, kw_only=True)
class Group(Document):
    """The host names and ports through which the processes of a job connect to each other."""

    # The template of a host's name, in which "{host}" stands for its rank.
    names: str
    jax_port: int = 8476
    torch_port: int = 29500
    agreement_port: int = 29499
    # One port for all hosts or, if they share a machine, one port for each host.
    tensorflow_ports: tuple[int, ...] = (2222,)

    @classmethod
    def of(cls, env: Mapping[str, str]) -> Group | None:
        """Return the group that the environment describes, or None if it describes none."""
        group_json = env.get(protocol.GROUP_VARIABLE)
        return cls.from_json(group_json) if group_json else None

    def name(self, host: int) -> str:
        """Return the network name of the host with this rank."""
        return self.names.format(host=host)

    def variables(self, ranks: Ranks, job_id: str) -> dict[str, str]:
        """Return torchrun's environment variables, and TensorFlow's, for one process.

        JAX reads no host count or rank from the environment, so ``framework_hooks`` sets it up.
        """
        variables = {
            "MASTER_ADDR": self.name(0),
            "MASTER_PORT": self.torch_port,
            "RANK": ranks.rank,
            "WORLD_SIZE": ranks.world_size,
            "LOCAL_RANK": ranks.local_rank,
            "LOCAL_WORLD_SIZE": ranks.per_host,
            "GROUP_RANK": ranks.host,
            "GROUP_WORLD_SIZE": ranks.hosts,
            "NODE_RANK": ranks.host,
            "ROLE_RANK": ranks.rank,
            "ROLE_WORLD_SIZE": ranks.world_size,
            # By this, Lightning knows that its processes exist, and checks their number.
            "TORCHELASTIC_RUN_ID": job_id,
            "TORCH_NCCL_ASYNC_ERROR_HANDLING": 1,
            # With this service on, JAX would swallow SIGTERM.
            "JAX_ENABLE_PREEMPTION_SERVICE": "false",
        }
        if ranks.per_host > 1:
            variables["OMP_NUM_THREADS"] = 1  # Or each process would start a thread for each core.
        else:
            variables["TF_CONFIG"] = self._tensorflow_config(ranks)
        return {name: str(value) for name, value in variables.items()}

    def _tensorflow_config(self, ranks: Ranks) -> str:
        ports = self.tensorflow_ports
        workers = [f"{self.name(n)}:{ports[n % len(ports)]}" for n in range(ranks.hosts)]
        task = {"type": "worker", "index": ranks.host}
        return json.dumps({"cluster": {"worker": workers}, "task": task})
