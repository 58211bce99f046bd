"""Inputs that reach the function as paths."""

from __future__ import annotations

from typing import Any, NamedTuple


# A named tuple, because Airflow renders its fields and draws an edge from an XCom in one.
class Data(NamedTuple):
    """An input file or folder, for which the function gets a ``str`` path.

    :param source: A local path (relative to the DAG file), a ``gs://`` object or prefix, an
        ``hf://`` data set, or an upstream task's result. Templated.
    :param fuse: On a cluster, mount it read-only with GKE's FUSE driver instead of copying it.
    """

    source: Any
    fuse: bool = False
