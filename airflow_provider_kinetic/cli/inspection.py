"""``accelerators`` and ``config``."""

from __future__ import annotations

import functools
from argparse import Namespace
from typing import Any, NamedTuple

from airflow_provider_kinetic.cli.console import settings, show
from airflow_provider_kinetic.core.aio import run_blocking
from airflow_provider_kinetic.core.backends.kubernetes import placement
from airflow_provider_kinetic.core.backends.kubernetes.api import Api, ApiError
from airflow_provider_kinetic.core.backends.registry import capabilities
from airflow_provider_kinetic.core.config import accelerators
from airflow_provider_kinetic.core.config.accelerators import Accelerator
from airflow_provider_kinetic.core.config.connection import FIELDS, Site
from airflow_provider_kinetic.core.gcp.provision import machines
from airflow_provider_kinetic.core.images.choice import default_image
from airflow_provider_kinetic.exceptions import ConfigurationError
from airflow_provider_kinetic.runtime.contract.retry import AccessDenied
from airflow_provider_kinetic.standalone.settings import TerminalCredentials


class Capacity(NamedTuple):
    # A pool's or, outside GKE, a node's.
    name: str
    hardware: Accelerator
    # What a task must set to run there, such as spot=True.
    options: dict[str, Any]


def capacity(site: Site) -> list[Capacity]:
    credentials = TerminalCredentials()
    if not capabilities(site).has_nodes:
        raise ConfigurationError("A local connection has no nodes; it rehearses any accelerator.")
    if site.target == "gke":
        from airflow_provider_kinetic.core.gcp.provision.clusters import Gke

        gke = Gke(site, credentials.google(site))
        pools = [pool for pool in gke.existing_cluster().node_pools if not gke.broken(pool)]
        return [
            Capacity(pool.name, found, _options_for_pool(pool.config))
            for pool in pools
            if (found := machines.of_pool(pool))
        ]
    api = Api(site.namespace, functools.partial(credentials.cluster, site))
    try:
        nodes = run_blocking(api.call("GET", "/api/v1/nodes"))["items"]
    except ApiError:
        raise AccessDenied(
            "These credentials may not list nodes; use an administrator's."
        ) from None
    return [
        Capacity(node["metadata"]["name"], found, _options_for_node(node["metadata"]["labels"]))
        for node in nodes
        if (
            found := machines.of_node(
                node["metadata"].get("labels", {}), node["status"]["capacity"]
            )
        )
    ]


def _options_for_pool(config: Any) -> dict[str, Any]:
    reservation = next(iter(config.reservation_affinity.values), None)
    options = {"spot": config.spot, "flex_start": config.flex_start, "reservation": reservation}
    return {name: value for name, value in options.items() if value}


def _options_for_node(labels: dict[str, str]) -> dict[str, Any]:
    options = {
        "spot": labels.get(placement.SPOT_LABEL) == "true",
        "flex_start": labels.get(placement.FLEX_START_LABEL) == "true",
        "reservation": labels.get(placement.RESERVATION_LABEL),
    }
    return {name: value for name, value in options.items() if value}


def list_accelerators(args: Namespace) -> None:
    available, rows = capacity(settings(args).profile.site) if args.live else [], []
    for hardware in map(accelerators.parse, accelerators.names()[1:]):
        row = {
            "accelerator": hardware.name,
            "hosts": hardware.hosts,
            "chips_per_host": hardware.chips_per_host,
            "topology": hardware.topology,
            "machine_type": machines.machine_type(hardware),
        }
        if not args.live:
            rows.append(row)
        elif where := [
            each.name for each in available if machines.can_run(each.hardware, hardware)
        ]:
            rows.append(row | {"on": " ".join(where)})
    show(
        rows,
        args.output,
        "The cluster has no accelerators; add some with: airflow kinetic pool add",
    )


def config(args: Namespace) -> None:
    found = settings(args)
    profile = found.profile
    values = {**vars(profile.site), **vars(profile), "env": " ".join(profile.env) or None}
    values["base_image"] = (
        default_image(profile) if capabilities(profile.site).runs_images else None
    )
    rows = [
        {"setting": name, "value": values[name], "source": found.sources.get(name, "default")}
        for name in FIELDS
        if values[name] is not None
    ]
    show(rows, args.output)
