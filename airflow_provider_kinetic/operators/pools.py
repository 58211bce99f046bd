"""Operators that make a GKE node pool for one DAG run, and remove it."""

from __future__ import annotations

import time
from collections.abc import Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NoReturn

from airflow.sdk import BaseOperator

from airflow_provider_kinetic.core.config import accelerators
from airflow_provider_kinetic.core.config.identity import RUN_LABEL, run_digest
from airflow_provider_kinetic.core.config.options import JobOptions
from airflow_provider_kinetic.operators import validation
from airflow_provider_kinetic.operators.errors import airflow_errors

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_provider_kinetic.core.gcp.provision.clusters import Gke


class _NodePoolOperator(BaseOperator):
    template_fields: Sequence[str] = ("accelerator", "kinetic_conn_id")
    ui_color = "#e4f0ff"
    _verb: str

    def __init__(
        self,
        *,
        accelerator: str,
        kinetic_conn_id: str = "kinetic_default",
        deferrable: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.accelerator = accelerator
        self.kinetic_conn_id = kinetic_conn_id
        self.deferrable = deferrable
        validation.check_options({"accelerator": accelerator})

    def execute(self, context: Context) -> str | None:
        from airflow_provider_kinetic.airflow_support import connections
        from airflow_provider_kinetic.core.backends.registry import capabilities
        from airflow_provider_kinetic.core.gcp.provision.plan import BUSY_TIMEOUT, Busy
        from airflow_provider_kinetic.runtime.contract.retry import REQUEST_POLICY, retry
        from airflow_provider_kinetic.triggers import node_pool

        with airflow_errors():
            site, name = connections.read(self.kinetic_conn_id).site, self._name(context)
            if not capabilities(site).has_nodes:
                self.log.info("On the local machine there is no pool to %s", self._verb)
                return None
            gke, action = node_pool.gke_of(site), f"{self._verb} the pool {name}"
            self.log.info("Asking GKE to %s", action)

            def begin() -> str:
                try:
                    return self._begin(gke, context, action)
                except Busy as busy:
                    if not self.deferrable:
                        raise
                    self.log.info("%s Waiting for it to end.", busy)
                    timeout = timedelta(seconds=BUSY_TIMEOUT)
                    self._wait_for(busy.operation, gke, context, "_execute_again", timeout)

            operation = retry(
                lambda: gke.begin_when_free(begin, self.log.info), self.log.info, REQUEST_POLICY
            )
            if self.deferrable and operation:
                self._wait_for(operation, gke, context, "execute_complete")
            return self._finish(gke, operation, name)

    def _execute_again(self, context: Context, event: dict[str, Any]) -> str | None:
        """Go on once the change that kept the cluster busy has ended."""
        return self.execute(context)

    def execute_complete(self, context: Context, event: dict[str, Any]) -> str:
        from airflow_provider_kinetic.core.config.connection import Site
        from airflow_provider_kinetic.triggers import node_pool

        with airflow_errors():
            gke = node_pool.gke_of(Site.from_dict(event["site"]))
            return self._finish(gke, event["operation"], self._name(context))

    def _wait_for(
        self,
        operation: str,
        gke: Gke,
        context: Context,
        then: str,
        timeout: timedelta | None = None,
    ) -> NoReturn:
        from airflow_provider_kinetic.triggers.node_pool import KineticNodePoolTrigger

        trigger = KineticNodePoolTrigger(
            site=gke.site.to_dict(),
            operation=operation,
            worker_seconds=time.time() - context["ti"].start_date.timestamp(),
        )
        self.defer(trigger=trigger, method_name=then, timeout=timeout)

    def _finish(self, gke: Gke, operation: str, name: str) -> str:
        from airflow_provider_kinetic.core.gcp.provision.plan import wait_until

        wait_until(lambda: gke.is_done(operation, f"{self._verb} the pool {name}"), self.log.info)
        self._confirm(gke, name)
        return name

    def _name(self, context: Context) -> str:
        """Name a pool that is the run's own, so that its teardown takes no other run's nodes."""
        ti = context["ti"]
        return f"{accelerators.parse(self.accelerator).name}-{run_digest(ti.dag_id, ti.run_id)}"

    def _begin(self, gke: Gke, context: Context, action: str) -> str:
        raise NotImplementedError

    def _confirm(self, gke: Gke, name: str) -> None:
        """Wait for what an earlier try began."""


class KineticCreateNodePoolOperator(_NodePoolOperator):
    """Makes a node pool for this DAG run, and returns its name. On ``local`` it does nothing.

    Kinetic jobs of other runs stay off its nodes.

    :param accelerator: What its nodes have. Templated.
    :param hosts: Settles a TPU shape that exists with two host counts.
    :param min_nodes: How many nodes it keeps when idle.
    :param max_nodes: How many it may grow to. By default a slice's hosts, or else four.
    :param spot: Whether the nodes are spot VMs.
    :param reservation: The reservation that they use, by its name or its path.
    :param flex_start: Whether they are flex-start VMs.
    :param disk_size: Each node's disk in GB. By default 300.
    :param node_zone: Their zone. By default one of the cluster's region that has the machine.
    :param kinetic_conn_id: The connection. Templated.
    :param deferrable: Whether to wait in the triggerer.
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

    def _begin(self, gke: Gke, context: Context, action: str) -> str:
        from airflow_provider_kinetic.core.gcp.provision.pools import PoolRequest

        ti, name = context["ti"], self._name(context)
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
        if gke.broken(gke.pool(name)):
            gke.pool_removal(name, "an earlier try left it unusable").apply(self.log.info)
        return gke.begin_pool(request, gke.zone_for(request), action)

    def _confirm(self, gke: Gke, name: str) -> None:
        from airflow_provider_kinetic.core.gcp.provision.plan import wait_until

        wait_until(lambda: gke.is_ready(name), self.log.info)


class KineticDeleteNodePoolOperator(_NodePoolOperator):
    """Removes the pool that this DAG run made for an accelerator, if there is one.

    :param accelerator: As given to ``KineticCreateNodePoolOperator``. Templated.
    :param kinetic_conn_id: The connection. Templated.
    :param deferrable: Whether to wait in the triggerer.
    """

    _verb = "delete"

    def _begin(self, gke: Gke, context: Context, action: str) -> str:
        return gke.begin_pool_removal(self._name(context), action)
