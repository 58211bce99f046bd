"""The ``accelerators`` and ``config`` commands, and the listing of a cluster's accelerators."""

from __future__ import annotations

import functools
from argparse import Namespace
from typing import Any

from airflow_provider_kinetic.cli.console import settings, show
from airflow_provider_kinetic.core.aio import run_blocking
from airflow_provider_kinetic.core.backends.kubernetes import node_labels
from airflow_provider_kinetic.core.backends.kubernetes.api import Api, ApiError
from airflow_provider_kinetic.core.backends.kubernetes.node_labels import Offer
from airflow_provider_kinetic.core.backends.registry import capabilities
from airflow_provider_kinetic.core.config import accelerators
from airflow_provider_kinetic.core.config.connection import FIELDS, ConnectionConfig
from airflow_provider_kinetic.core.config.node_selectors import key_of
from airflow_provider_kinetic.core.gcp.provision import pools
from airflow_provider_kinetic.core.images.choice import default_image
from airflow_provider_kinetic.exceptions import ConfigurationError
from airflow_provider_kinetic.runtime.contract.retry import AccessDenied
from airflow_provider_kinetic.standalone.settings import TerminalCredentials


def capacity(conn: ConnectionConfig) -> list[Offer]:
    """Return the cluster's usable accelerator pools or, outside GKE, its accelerator nodes."""
    site, credentials = conn.site, TerminalCredentials()
    if not capabilities(site).has_nodes:
        raise ConfigurationError("A local connection has no nodes; it rehearses any accelerator.")
    if site.target == "gke":
        from airflow_provider_kinetic.core.gcp.provision.clusters import Gke

        gke = Gke(site, credentials.google(site))
        usable = [pool for pool in gke.existing_cluster().node_pools if not gke.is_broken(pool)]
        return [
            Offer(pool.name, hardware, _options_for_pool(pool.config))
            for pool in usable
            if (hardware := pools.pool_accelerator(pool))
        ]
    api = Api(site.namespace, functools.partial(credentials.cluster, site))
    try:
        nodes = run_blocking(api.call("GET", "/api/v1/nodes"))["items"]
    except ApiError:
        message = "These credentials may not list nodes; use an administrator's."
        raise AccessDenied(message) from None
    return list(node_labels.offers_of(nodes, node_labels.of_connection(conn)))


def _options_for_pool(config: Any) -> dict[str, Any]:
    reservation = next(iter(config.reservation_affinity.values), None)
    options = {"spot": config.spot, "flex_start": config.flex_start, "reservation": reservation}
    return {name: value for name, value in options.items() if value}


def list_accelerators(args: Namespace) -> None:
    """Print every GPU and TPU name or, with ``--live``, those that the cluster can run."""
    available = capacity(settings(args).conn) if args.live else []
    rows = []
    for hardware in accelerators.all_shapes():
        row = {
            "accelerator": hardware.name,
            "hosts": hardware.hosts,
            "chips_per_host": hardware.chips_per_host,
            "topology": hardware.topology,
            "machine_type": pools.machine_type(hardware),
        }
        names = [pool.name for pool in available if hardware.runs_on(pool.hardware)]
        if names:
            rows.append(row | {"on": " ".join(names)})
        elif not args.live and hardware == accelerators.parse(hardware.name):  # Each name once.
            rows.append(row)
    when_empty = "The cluster has no accelerators; add some with: airflow kinetic pool add"
    show(rows, args.output, when_empty)


def config(args: Namespace) -> None:
    """Print each setting and its source. For ``env``, print only the variables' names."""
    loaded = settings(args)
    conn = loaded.conn
    values = {**vars(conn.site), **vars(conn), "env": " ".join(conn.env) or None}
    runs_images = capabilities(conn.site).runs_images
    values["pod_override"] = "set" if conn.pod_override else None  # It may hold secrets.
    prices = conn.prices.per_hour.items()
    listed = [f"{key_of(each)} {price:g}" for each, price in prices]
    values["prices"] = f"{', '.join(listed)} ({conn.prices.currency} an hour)" if listed else None
    values["prices"] = conn.prices.problem or values["prices"]
    labels = " ".join(conn.node_selectors) or conn.site.node_labels
    values["node_labels"] = labels if capabilities(conn.site).has_nodes else None
    values["base_image"] = default_image(conn) if runs_images else None
    rows = [
        {"setting": name, "value": values[name], "source": loaded.sources.get(name, "default")}
        for name in FIELDS
        if values[name] is not None
    ]
    show(rows, args.output)
