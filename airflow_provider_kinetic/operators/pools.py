"""Operators that create and delete a GKE node pool for one DAG run.

Imports inside methods keep the parsing of a DAG file quick.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from airflow.sdk import BaseOperator

from airflow_provider_kinetic.core.config import accelerators
from airflow_provider_kinetic.core.config.identity import RUN_LABEL, run_digest
from airflow_provider_kinetic.core.config.options import JobOptions
from airflow_provider_kinetic.execution import validation
from airflow_provider_kinetic.execution.validation import airflow_errors

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_provider_kinetic.core.gcp.provision.clusters import Gke


class _NodePoolOperator(BaseOperator):
    """Starts a GKE operation on the run's pool, and waits for it in the triggerer or worker."""

    template_fields: Sequence[str] = ("accelerator", "kinetic_conn_id")
    ui_color = "#e4f0ff"
    # What the operator does to the pool: "create" or "delete".
    _verb: str

    def __init__(
        self,
        *,
        accelerator: str,
        kinetic_conn_id: str = "kinetic_default",
        deferrable: bool | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.accelerator = accelerator
        self.kinetic_conn_id = kinetic_conn_id
        self.deferrable = deferrable
        validation.check_options({"accelerator": accelerator})

    def execute(self, context: Context) -> str | None:
        """Create or delete the pool, and return its name, or None on a ``local`` connection."""
        from airflow_provider_kinetic.airflow_support import connections, switches
        from airflow_provider_kinetic.core.backends.registry import capabilities
        from airflow_provider_kinetic.core.gcp.provision.plan import BUSY_TIMEOUT, Busy
        from airflow_provider_kinetic.runtime.contract.retry import REQUEST_POLICY, retry
        from airflow_provider_kinetic.triggers.node_pool import KineticNodePoolTrigger, connect_gke

        if self.deferrable is None:
            self.deferrable = switches.is_on("deferrable")
        with airflow_errors():
            site = connections.read(self.kinetic_conn_id, team=connections.team_in(context)).site
            name = self._pool_name(context)
            if not capabilities(site).has_nodes:
                self.log.info("On the local machine there is no pool to %s", self._verb)
                return None
            gke, action = connect_gke(site), f"{self._verb} the pool {name}"
            log = self.log.info
            log("Asking GKE to %s", action)

            def defer(operation: str, method_name: str, timeout: timedelta | None = None) -> None:
                elapsed = time.time() - context["ti"].start_date.timestamp()
                trigger = KineticNodePoolTrigger(
                    site=site.to_dict(), operation=operation, worker_seconds=elapsed
                )
                self.defer(trigger=trigger, method_name=method_name, timeout=timeout)

            def begin() -> str:
                try:
                    return self._begin_operation(gke, context, action)
                except Busy as busy:
                    if self.deferrable:
                        log("%s Waiting for it to end.", busy)
                        defer(busy.operation, "_execute_again", timedelta(seconds=BUSY_TIMEOUT))
                    raise  # Without deferral, begin_when_free waits in this worker.

            operation = retry(lambda: gke.begin_when_free(begin, log), log, REQUEST_POLICY)
            if self.deferrable and operation:
                defer(operation, "execute_complete")
            return self._finish(gke, operation, name)

    def _execute_again(self, context: Context, event: object = None) -> str | None:
        """Start over, after the operation that kept the cluster busy has ended."""
        return self.execute(context)

    def execute_complete(self, context: Context, event: dict[str, Any] | None = None) -> str | None:
        """Check the operation's result after the trigger has fired, and return the pool's name."""
        from airflow_provider_kinetic.core.config.connection import Site
        from airflow_provider_kinetic.triggers.node_pool import connect_gke

        # If a task is cleared just as it defers, Airflow begins its next try here, with no event.
        if event is None:
            return self.execute(context)
        with airflow_errors():
            gke = connect_gke(Site.from_dict(event["site"]))
            return self._finish(gke, event["operation"], self._pool_name(context))

    def _finish(self, gke: Gke, operation: str, name: str) -> str:
        """Wait for the operation to end, raise if it failed, and return the pool's name."""
        from airflow_provider_kinetic.core.gcp.provision.plan import wait_until

        wait_until(lambda: gke.is_done(operation, f"{self._verb} the pool {name}"), self.log.info)
        if self._verb == "create":  # An earlier try may have started creating the pool.
            wait_until(lambda: gke.is_ready(name), self.log.info)
        return name

    def _pool_name(self, context: Context) -> str:
        """Return a name unique to the DAG run, so that a teardown deletes no other run's nodes."""
        ti = context["ti"]
        return f"{accelerators.parse(self.accelerator).name}-{run_digest(ti.dag_id, ti.run_id)}"

    def _begin_operation(self, gke: Gke, context: Context, action: str) -> str:
        """Start the GKE operation and return its name, or '' if there is nothing to do."""
        raise NotImplementedError


class KineticCreateNodePoolOperator(_NodePoolOperator):
    """Creates a GKE node pool for this DAG run, and returns its name.

    .. code-block:: python

        create = KineticCreateNodePoolOperator(task_id="create_pool", accelerator="gpu-l4")
        delete = KineticDeleteNodePoolOperator(task_id="delete_pool", accelerator="gpu-l4")
        create >> train() >> delete.as_teardown(setups=create)

    Other runs' jobs on a ``gke`` connection stay off the pool, unless they select it or go through
    Kueue. A run can have one pool for each accelerator. On a ``local`` connection the operator does
    nothing and returns None.

    :param accelerator: The nodes' GPU or TPU, such as ``"gpu-l4"`` or ``"tpu-v6e-8"``. Templated.
    :param hosts: For a TPU that is sold as one host or as two, which of them to use.
    :param min_nodes: How many nodes the pool keeps when idle.
    :param max_nodes: The pool's maximum size. By default, the hosts of a multi-host TPU slice, and
        otherwise the largest of 4, ``min_nodes`` and ``hosts``.
    :param spot: Whether the nodes are spot VMs.
    :param reservation: A Compute Engine reservation for the nodes, by its name or its path.
    :param flex_start: Whether the nodes are flex-start VMs.
    :param disk_size: The size of each node's boot disk in GB. By default 300.
    :param node_zone: The nodes' zone. By default, a zone of the cluster's region that offers the
        machine type.
    :param kinetic_conn_id: The connection that names the GKE cluster. Templated.
    :param deferrable: Whether to wait in the triggerer, which frees the worker. By default,
        as ``[kinetic] deferrable`` says.
    """

    _verb = "create"

    def __init__(
        self,
        *,
        hosts: int | None = None,
        min_nodes: int = 0,
        max_nodes: int | None = None,
        spot: bool = False,
        reservation: str | None = None,
        flex_start: bool = False,
        disk_size: int | None = None,
        node_zone: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.hosts = hosts
        self.min_nodes = min_nodes
        self.max_nodes = max_nodes
        self.spot = spot
        self.reservation = reservation
        self.flex_start = flex_start
        self.disk_size = disk_size
        self.node_zone = node_zone
        validation.check_options(vars(self))

    def _begin_operation(self, gke: Gke, context: Context, action: str) -> str:
        from airflow_provider_kinetic.core.gcp.provision.pools import PoolRequest

        ti, name = context["ti"], self._pool_name(context)
        options = JobOptions(accelerator=self.accelerator, hosts=self.hosts, spot=self.spot)
        request = PoolRequest(
            name=name,
            hardware=options.hardware,
            min_nodes=self.min_nodes,
            max_nodes=self.max_nodes,
            reservation=self.reservation,
            flex_start=self.flex_start,
            disk_size=self.disk_size,
            node_zone=self.node_zone,
            labels={RUN_LABEL: run_digest(ti.dag_id, ti.run_id)},
        )
        if gke.is_broken(gke.pool(name)):
            gke.pool_removal(name, "an earlier try left it unusable").apply(self.log.info)
        return gke.begin_pool(request, gke.zone_for(request), action)


class KineticDeleteNodePoolOperator(_NodePoolOperator):
    """Deletes the node pool that this DAG run created for an accelerator, and returns its name.

    .. code-block:: python

        delete = KineticDeleteNodePoolOperator(task_id="delete_pool", accelerator="gpu-l4")
        create >> train() >> delete.as_teardown(setups=create)

    It also succeeds if there is no such pool. On a ``local`` connection it does nothing and
    returns None.

    :param accelerator: The accelerator given to ``KineticCreateNodePoolOperator``. Templated.
    :param kinetic_conn_id: The connection that names the GKE cluster. Templated.
    :param deferrable: Whether to wait in the triggerer, which frees the worker. By default,
        as ``[kinetic] deferrable`` says.
    """

    _verb = "delete"

    def _begin_operation(self, gke: Gke, context: Context, action: str) -> str:
        return gke.begin_pool_removal(self._pool_name(context), action)
