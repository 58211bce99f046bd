"""The network addresses of a multi-host job, and the variables that frameworks read them from."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass

from airflow_provider_kinetic.runtime.contract import protocol
from airflow_provider_kinetic.runtime.contract.documents import Document


@dataclass(frozen=True, kw_only=True)
class Group(Document):
    """The host names and ports through which the hosts of a job connect to each other."""

    # The template of a host's name, in which "{host}" stands for its rank.
    names: str
    jax_port: int = 8476
    torch_port: int = 29500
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

    def variables(self, host: int, hosts: int) -> dict[str, str]:
        """Return the environment variables for distributed PyTorch and TensorFlow on one host.

        JAX reads no host count or rank from the environment, so ``framework_hooks`` sets it up.
        """
        ports = self.tensorflow_ports
        workers = [f"{self.name(n)}:{ports[n % len(ports)]}" for n in range(hosts)]
        tensorflow = {"cluster": {"worker": workers}, "task": {"type": "worker", "index": host}}
        return {
            "MASTER_ADDR": self.name(0),
            "MASTER_PORT": str(self.torch_port),
            "WORLD_SIZE": str(hosts),
            "RANK": str(host),
            "LOCAL_RANK": "0",
            "TF_CONFIG": json.dumps(tensorflow),
            # With this service on, JAX would swallow SIGTERM.
            "JAX_ENABLE_PREEMPTION_SERVICE": "false",
        }
