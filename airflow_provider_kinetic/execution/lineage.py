"""Tells OpenLineage, and any other reader of Airflow's lineage, what a job read and wrote."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

from airflow.sdk import BaseOperator

from airflow_provider_kinetic.airflow_support.moved_names import get_hook_lineage_collector
from airflow_provider_kinetic.core.provenance import documents
from airflow_provider_kinetic.execution.upstream_paths import leaves
from airflow_provider_kinetic.hooks import KineticHook
from airflow_provider_kinetic.runtime.contract import values
from airflow_provider_kinetic.runtime.contract.protocol import JobRecord, Result
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles

# As many as Airflow's lineage collector takes by default.
_MAX_OUTPUTS = 100


@dataclass(frozen=True)
class Lineage:
    """The paths and URIs that a job read and wrote."""

    inputs: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, record: JobRecord, outcome: Result | None) -> Lineage:
        """Return a job's inputs and, if it succeeded, its outputs and the paths that it returned.

        A later task's input is what was returned, so that joins the two in a lineage graph.
        """
        if outcome is None or outcome.failure:
            return cls(record.inputs)
        texts = (leaf for leaf in leaves(values.plain(outcome.value)) if isinstance(leaf, str))
        returned = [text for text in texts if text.startswith(f"{record.output_uri}/")]
        return cls(record.inputs, [record.output_uri, *returned][:_MAX_OUTPUTS])

    def collect(self, conn_id: str) -> None:
        """Register the locations with Airflow's hook lineage collector."""
        # Making the collector imports other providers' hooks, which takes a third of a second.
        if not _may_have_reader():
            return
        collector, hook = get_hook_lineage_collector(), KineticHook(conn_id)
        for location in self.inputs:
            collector.add_input_asset(hook, uri=_as_uri(location))
        for location in self.outputs:
            collector.add_output_asset(hook, uri=_as_uri(location))

    def for_openlineage(self, operator: BaseOperator, provenance: dict[str, str]) -> Any:
        """Return the locations as an ``OperatorLineage``, after the task's inlets and outlets.

        OpenLineage adds those itself only for an operator that reports nothing.

        :param provenance: What ``provenance_keys`` has returned, if the task has a job.
        """
        from airflow.providers.openlineage.extractors import ExtractorManager, OperatorLineage

        def datasets(declared: list[Any], locations: list[str]) -> list[Any]:
            converted = map(ExtractorManager.convert_to_ol_dataset, declared)
            by_name: dict[tuple[str, str], Any] = {}
            for dataset in (*filter(None, converted), *map(_as_dataset, locations)):
                by_name.setdefault((dataset.namespace, dataset.name.rstrip("/")), dataset)
            return list(by_name.values())

        return OperatorLineage(
            inputs=datasets(operator.inlets, self.inputs),
            outputs=datasets(operator.outlets, self.outputs),
            run_facets={"kinetic_job": _run_facet(provenance)} if provenance else {},
        )


def provenance_keys(files: JobFiles, record: JobRecord) -> dict[str, str]:
    """Return the id of the job that made a result, and where its provenance is."""
    maker = JobFiles(files.store, record.origin.job_id) if record.origin else files
    return {"job_id": maker.job_id, "provenance_uri": documents.uri_of(maker)}


def _run_facet(fields: dict[str, str]) -> Any:
    import attrs
    from openlineage.client.facet_v2 import RunFacet

    return attrs.make_class("KineticJobRunFacet", list(fields), (RunFacet,))(**fields)


def _may_have_reader() -> bool:
    """Return whether a plugin may read the collector."""
    try:
        from airflow.sdk.plugins_manager import get_hook_lineage_readers_plugins
    except ImportError:  # Airflow 3.1 cannot be asked.
        return True
    return bool(get_hook_lineage_readers_plugins())


def _as_uri(location: str) -> str:
    """Return a path or URI as a percent-encoded URI, as an asset's URI must be ASCII."""
    return Path(location).as_uri() if location.startswith("/") else quote(location, safe=":/?=&")


def _as_dataset(location: str) -> Any:
    """Name a location as OpenLineage's conventions do, so that it joins other tasks' data sets."""
    from openlineage.client.event_v2 import Dataset

    if location.startswith("/"):
        return Dataset(namespace="file", name=location)
    scheme, _, rest = location.partition("://")
    bucket, _, key = rest.partition("/")
    return Dataset(namespace=f"{scheme}://{bucket}", name=key.rstrip("/") or "/")
