"""What the log says, as a GPU job starts, of limits that no rehearsal on one machine shows."""

from __future__ import annotations

import re

from airflow_provider_kinetic.core.backends.base import Submission
from airflow_provider_kinetic.core.backends.kubernetes import node_labels

# In a pod_override, the signs of EFA, GPUDirect and InfiniBand.
_FAST_NETWORK = re.compile(r"vpc\.amazonaws\.com/efa|networking\.gke\.io/interfaces|rdma")


def gpu_notes(submission: Submission) -> list[str]:
    options, conn, notes = submission.options, submission.conn, []
    overrides = f"{conn.pod_override} {options.pod_override}"
    if (
        submission.record.hosts > 1
        and not submission.record.shards
        and not _FAST_NETWORK.search(overrides)
    ):
        notes.append(
            "The hosts' GPUs will talk over plain TCP, which can be many times slower than EFA or "
            "GPUDirect. One host with more GPUs avoids that; see docs/guides/eks.md."
        )
    if node_labels.of_connection(conn).has_nodes_on_demand and not (options.cpu or options.memory):
        notes.append(
            "With no cpu= or memory=, the job gets the cheapest machine that has its GPUs. With "
            "one GPU, that may be 4 cores and 16 GiB."
        )
    base = submission.recipe.base if submission.recipe else submission.image
    if base.startswith("python:") and any(
        "deepspeed" in x.lower() for x in submission.launch.listed
    ):
        notes.append(
            "Warning: DeepSpeed compiles its fused and offloaded optimizers with nvcc, which the "
            f"image {base} lacks, and may look for it on import. Use one with the CUDA toolkit."
        )
    return notes
