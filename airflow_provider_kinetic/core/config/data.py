"""``Data``, which marks an argument as an input file or folder."""

from __future__ import annotations

import os
import re
from typing import Any, NamedTuple

# Other names that ObjectStoragePath accepts for a scheme.
_SCHEME_ALIASES = {"gcs": "gs", "s3a": "s3", "s3n": "s3", "local": "file"}


# A named tuple, because Airflow renders templates in its fields and adds a dependency for an XCom
# in them.
class Data(NamedTuple):
    """An input file or folder, which the function receives as a local ``str`` path.

    Pass it as an argument, also inside a list, tuple or dict, or as a value of ``volumes``. Each
    host gets its own copy before the function starts, so the original never changes. On a cluster,
    ``disk`` must leave room for it.

    .. code-block:: python

        @task.kinetic
        def count_files(folder: str) -> int:
            return len(os.listdir(folder))


        count_files(kinetic.Data("gs://bucket/corpus/"))

    :param source: A local path, a ``gs://`` or ``s3://`` object or prefix, an
        ``ObjectStoragePath``, a Hugging Face data set such as ``hf://owner/name?split=train``, or
        an upstream task's result that is one of these. A path is relative to the DAG file or, in
        a script, to the working directory. Templated. If it is None, the function gets None, as
        on a first run that has no earlier model.
    :param fuse: On a cluster, mount the input read-only with GKE's Cloud Storage FUSE driver
        instead of copying it. Ignored on the local machine, and not allowed for ``hf://`` or
        ``s3://``.
    """

    source: Any
    fuse: bool = False


def location_text(location: object) -> str | None:
    """Return a path, a URI or an ``ObjectStoragePath`` as text, or None for any other value."""
    # The core cannot import Airflow's class, whose str() has the connection's id in it.
    if hasattr(location, "conn_id") and hasattr(location, "protocol") and hasattr(location, "path"):
        scheme = _SCHEME_ALIASES.get(location.protocol, location.protocol)
        return f"{scheme}://{location.path}" if scheme else str(location.path)
    return str(location) if isinstance(location, str | os.PathLike) else None


def path_in_word(word: str) -> str:
    """Return a text without what may stand before a path, as in ``--data=/tables``."""
    return re.sub(r"^([\w.+-]+=)?(file://)?", "", word)
