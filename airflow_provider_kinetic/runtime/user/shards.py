"""``Shards``, which marks an argument as work that a task's workers share."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

# In a job, the items of a list. The function is not given them, or a result could depend on all.
_items: list[Any] = []


# A named tuple, because Airflow renders templates in its fields and adds a dependency for an XCom
# in them.
class Shards(NamedTuple):
    """Many files or items, which the task's ``workers`` share. Pass it as an argument.

    .. code-block:: python

        @task.kinetic(workers=4)
        def count_words(documents: kinetic.Shards) -> Path:
            documents.map(lambda file, out: len(file.read_text().split()))
            return kinetic.output_dir()


        count_words(kinetic.Shards("gs://bucket/corpus/", "*.txt"))

    :param source: A folder, a ``gs://`` or ``s3://`` prefix, a list of items, or an upstream task's
        result that is one of these. Templated.
    :param pattern: Which files count, at any depth. A pattern with a slash must match the whole
        path in the folder, and ``**`` stands for any folders.
    """

    source: Any
    pattern: str = "*"

    def map(self, function: Callable[[Any, Path], object], max_failed: int = 0) -> Path:
        """Call ``function(item, out)`` for each shard that this worker takes.

        The files in ``out`` go to the outputs, under the shard's name, and what the function
        returns goes to ``_index.jsonl`` there. Outside a job this is a plain loop over a list or a
        local folder.

        :param function: Gets a file's local ``Path`` or a list's item, and an empty folder.
        :param max_failed: How many shards may fail before the task does. Each is tried twice.
        :return: ``output_dir()``, for the task to return. It holds no shard's files in a job.
        """
        # Imported here, as every parse of a DAG file imports this module.
        from airflow_provider_kinetic.runtime.user import shard_loop

        return shard_loop.run(self.source, self.pattern, _items, function, max_failed)


def in_job(items: list[Any]) -> Shards:
    """Return what stands for the task's ``Shards`` in the job. Stored calls name this function."""
    _items[:] = items
    return Shards(None)
