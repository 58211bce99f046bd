"""The Airflow listener that starts the sweeper in a triggerer.

Every Airflow process imports this, so keep it light.
"""

from __future__ import annotations

import threading
from typing import Any

from airflow.listeners import hookimpl

# Seconds to wait until Airflow has set the component's job_type and a triggerer has forked its
# trigger runner.
_START_DELAY = 5.0


@hookimpl
def on_starting(component: Any) -> None:
    """Start a daemon thread that runs the sweeper if the component turns out to be a triggerer."""
    if hasattr(component, "job_type"):
        thread = threading.Timer(_START_DELAY, _sweep_if_triggerer, [component])
        thread.name, thread.daemon = "kinetic-sweeper", True
        thread.start()


def _sweep_if_triggerer(component: Any) -> None:
    if component.job_type == "TriggererJob":
        from airflow_provider_kinetic.sweeper.loop import Sweeper

        Sweeper().run()
