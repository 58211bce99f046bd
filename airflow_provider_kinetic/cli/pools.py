"""The commands ``pool add``, ``pool list`` and ``pool remove``."""

from __future__ import annotations

import functools
from argparse import Namespace

from google.cloud.container_v1 import NodePool

from airflow_provider_kinetic.cli.console import confirm_and_carry_out, settings, show
from airflow_provider_kinetic.core.config.identity import digest
from airflow_provider_kinetic.core.config.options import JobOptions
from airflow_provider_kinetic.core.gcp.provision import pools
from airflow_provider_kinetic.core.gcp.provision.clusters import Gke
from airflow_provider_kinetic.core.gcp.provision.plan import Step, wait_until
from airflow_provider_kinetic.core.gcp.provision.pools import PoolRequest
from airflow_provider_kinetic.exceptions import ConfigurationError
from airflow_provider_kinetic.standalone.settings import TerminalCredentials


def add(args: Namespace) -> None:
    """Create a node pool unless it exists. A broken pool of the same name is replaced."""
    request, gke = _request(args), _gke(args)
    name, pool = request.name, gke.pool(request.name)
    steps = []
    if gke.is_broken(pool):
        steps.append(gke.pool_removal(name, "it is unusable"))
    elif pool and pool.status == NodePool.Status.STOPPING:
        wait_until_gone = functools.partial(wait_until, lambda: gke.pool(name) is None)
        steps.append(Step(f"Wait until the old pool {name} is gone", wait_until_gone))
    if pool is None or steps:
        zone = gke.zone_for(request)
        begin = functools.partial(gke.begin_pool, request, zone)
        steps.append(gke.step(f"Create the pool {name}: {_describe(request, zone)}", begin))
    elif pool.status == NodePool.Status.PROVISIONING:
        wait_until_ready = functools.partial(wait_until, lambda: gke.is_ready(name))
        steps.append(Step(f"Wait for the pool {name}", wait_until_ready))
    else:
        min_nodes, max_nodes = _size_limits(pool)
        if (min_nodes, max_nodes) != (args.min_nodes, args.max_nodes or max_nodes):
            raise ConfigurationError(f"The pool {name} exists with other limits; remove it first.")
    confirm_and_carry_out(steps, args, f"The pool {name} is there already.")


def _request(args: Namespace) -> PoolRequest:
    options = {name: vars(args)[name] for name in ("accelerator", "hosts", "spot", "reservation")}
    hardware = JobOptions(**options).hardware
    # The same flags give the same name, so repeating the command adds no second pool.
    name_parts = [hardware.chips_per_host, hardware.spot, args.reservation]
    name_parts += [value for value in (args.flex_start, args.disk_size, args.node_zone) if value]
    return PoolRequest(
        name=f"{hardware.name}-{digest(*name_parts)[:4]}",
        hardware=hardware,
        min_nodes=args.min_nodes,
        max_nodes=args.max_nodes,
        reservation=args.reservation,
        flex_start=args.flex_start,
        disk_size=args.disk_size,
        node_zone=args.node_zone,
    )


def _describe(request: PoolRequest, zone: str) -> str:
    """Describe the pool's nodes and their cost, for the plan that the user confirms."""
    machine = pools.machine_type(request.hardware)
    if request.hardware.spot or request.flex_start:
        machine = f"{'spot' if request.hardware.spot else 'flex-start'} {machine}"
    cost = "paid for even when idle" if request.min_nodes else "paid for only while jobs run"
    if request.reservation:
        cost = f"from the reservation {request.reservation}, which is paid for even when idle"
    nodes = f"{request.min_nodes} to {request.effective_max_nodes} {machine} node(s)"
    return f"{nodes} in {zone}, each with a disk of {request.disk_gb} GB, {cost}"


def _size_limits(pool: NodePool) -> tuple[int, int]:
    """Return the pool's minimum and maximum node count."""
    if pool.autoscaling.enabled:
        return pool.autoscaling.min_node_count, pool.autoscaling.max_node_count
    return pool.initial_node_count, pool.initial_node_count


def list_pools(args: Namespace) -> None:
    rows = [
        {
            "name": pool.name,
            "accelerator": hardware.name if (hardware := pools.pool_accelerator(pool)) else None,
            "machine_type": pool.config.machine_type,
            "min_nodes": pool.autoscaling.min_node_count if pool.autoscaling.enabled else None,
            "max_nodes": pool.autoscaling.max_node_count or None,
            "spot": pool.config.spot,
            "reservation": " ".join(pool.config.reservation_affinity.values) or None,
            "status": NodePool.Status(pool.status).name.lower(),
            "flex_start": pool.config.flex_start,
            "disk_gb": pool.config.disk_size_gb or None,
            "zones": " ".join(pool.locations),
        }
        for pool in _gke(args).existing_cluster().node_pools
    ]
    show(rows, args.output, "The cluster has no pools.")


def remove(args: Namespace) -> None:
    """Delete a node pool, after a warning about what runs on it."""
    gke = _gke(args)
    if (pool := gke.pool(args.name)) is None:
        raise ConfigurationError(f"There is no pool {args.name!r}; see: airflow kinetic pool list")
    warning = "jobs on it are preempted"
    if not pools.pool_accelerator(pool):
        warning = "THE CLUSTER MAY NEED IT for its own pods"
    confirm_and_carry_out([gke.pool_removal(args.name, warning)], args, "")


def _gke(args: Namespace) -> Gke:
    site = settings(args).conn.site
    return Gke(site, TerminalCredentials().google(site))
