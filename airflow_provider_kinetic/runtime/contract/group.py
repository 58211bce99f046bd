"""The hosts of one job: how they find each other, and how they begin together."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass

from airflow_provider_kinetic.runtime.contract import protocol
from airflow_provider_kinetic.runtime.contract.documents import Document


@dataclass(frozen=True, kw_only=True)
class Group(Document):
    # Host n's name, with "{host}" in the place of n.
    names: str
    jax_port: int = 8476
    torch_port: int = 29500
    # One for all hosts or, where they share a machine, one for each.
    tensorflow_ports: tuple[int, ...] = (2222,)

    @classmethod
    def of(cls, env: Mapping[str, str]) -> Group | None:
        described = env.get(protocol.GROUP_VARIABLE)
        return cls.from_json(described) if described else None

    def name(self, host: int) -> str:
        return self.names.format(host=host)

    def variables(self, host: int, hosts: int) -> dict[str, str]:
        """Return what PyTorch and TensorFlow read. JAX reads no count or index: see ``wiring``."""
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
            # JAX would swallow SIGTERM.
            "JAX_ENABLE_PREEMPTION_SERVICE": "false",
        }
