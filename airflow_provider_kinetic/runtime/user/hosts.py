"""``host_index()`` and ``host_count()``: which of a job's hosts this process runs on."""

import os

from airflow_provider_kinetic.runtime.contract import protocol


def host_index() -> int:
    """Return this host's rank in the job, from 0 to ``host_count() - 1``.

    On a TPU, ``jax.process_index()`` can differ from this rank.

    .. code-block:: python

        import airflow_provider_kinetic as kinetic

        if kinetic.host_index() == 0:
            (kinetic.output_dir() / "labels.txt").write_text("cat dog")

    :return: The rank. It is 0 outside a job.
    """
    return int(os.environ.get(protocol.HOST_INDEX_VARIABLE, 0))


def host_count() -> int:
    """Return the number of hosts in the job. Each runs the function, in each process.

    .. code-block:: python

        import airflow_provider_kinetic as kinetic

        shards = [f"train-{number}.parquet" for number in range(8)]
        own_shards = shards[kinetic.host_index() :: kinetic.host_count()]

    :return: The number of hosts. It is 1 outside a job.
    """
    return int(os.environ.get(protocol.HOST_COUNT_VARIABLE, 1))
