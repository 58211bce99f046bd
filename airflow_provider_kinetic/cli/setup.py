"""``init`` and ``down``."""

from __future__ import annotations

import functools
import json
from argparse import Namespace
from typing import Any

from airflow.models import Connection
from sqlalchemy import delete, select

from airflow_provider_kinetic.airflow_support import connections
from airflow_provider_kinetic.cli.console import confirm_and_carry_out, echo, settings
from airflow_provider_kinetic.cli.database import database
from airflow_provider_kinetic.core.config.connection import ConnectionConfig
from airflow_provider_kinetic.core.gcp.provision.plan import MADE_BY_INIT_TEXT, Step
from airflow_provider_kinetic.core.gcp.provision.setup import Setup
from airflow_provider_kinetic.core.images.choice import image_repository
from airflow_provider_kinetic.exceptions import ConfigurationError
from airflow_provider_kinetic.runtime.contract.retry import LogFn
from airflow_provider_kinetic.standalone.settings import (
    GKE_DEFAULTS,
    TerminalCredentials,
    has_connection,
    place,
    use_airflows_database,
)


def init(args: Namespace) -> None:
    use_airflows_database()
    given, _ = place(vars(args))
    additions: dict[str, dict[str, Any]] = {}
    if has_connection(args.conn_id):
        profile = connections.profile(args.conn_id, connections.fields(args.conn_id), {})
        if profile.site.target != "gke" or any(
            vars(profile.site)[n] != v for n, v in given.items()
        ):
            raise ConfigurationError(
                f"The connection {args.conn_id!r} is for another place; choose a new --conn-id, or "
                "first undo it with down."
            )
    elif "project" not in given:
        raise ConfigurationError("There is no project; give --project, or set KINETIC_PROJECT.")
    else:
        extra = GKE_DEFAULTS | given
        profile = connections.profile(args.conn_id, extra, {})
        extra["image_repository"] = image_repository(profile)
        additions[args.conn_id] = {"conn_type": "kinetic", "extra": json.dumps(extra)}
    if (google := profile.site.gcp_conn_id) == "google_cloud_default" and not has_connection(
        google
    ):
        additions[google] = {"conn_type": "google_cloud_platform"}
    if additions:
        _made_by_init(args.conn_id)  # Fails now, and not after the cluster is paid for.
    # The connection comes first, so that down can undo an init that failed halfway.
    steps = [
        Step(f"Add the connection {conn_id}", functools.partial(_add, conn_id, fields))
        for conn_id, fields in additions.items()
    ]
    if confirm_and_carry_out(steps + _setup(profile).init(), args, "Everything is set up already."):
        echo("Next: airflow kinetic pool add --accelerator gpu-l4")
        echo("And then: airflow kinetic doctor --run --accelerator gpu-l4")


def down(args: Namespace) -> None:
    found = settings(args)
    steps = _setup(found.profile).down()
    stored = connections.profile(args.conn_id, connections.fields(args.conn_id), {}).site
    is_its_cluster = all(
        vars(stored)[name] == vars(found.profile.site)[name]
        for name in ("project", "zone", "cluster")
    )
    if is_its_cluster and _made_by_init(args.conn_id):
        steps.append(
            Step(f"Remove the connection {args.conn_id}", functools.partial(_remove, args.conn_id))
        )
    confirm_and_carry_out(steps, args, "Nothing here was made by init, so nothing is removed.")


def _setup(profile: ConnectionConfig) -> Setup:
    credentials = TerminalCredentials().google(profile.site)
    return Setup(profile.site, profile.service_account or "kinetic", credentials)


def _made_by_init(conn_id: str) -> bool:
    with database() as session:
        described = session.scalar(select(Connection.description).filter_by(conn_id=conn_id))
    return bool(described == MADE_BY_INIT_TEXT)


def _add(conn_id: str, fields: dict[str, Any], _: LogFn) -> None:
    with database() as session:
        session.add(Connection(conn_id=conn_id, description=MADE_BY_INIT_TEXT, **fields))


def _remove(conn_id: str, _: LogFn) -> None:
    with database() as session:
        session.execute(delete(Connection).filter_by(conn_id=conn_id))
