"""The Airflow plugin. Every task's process imports this, so keep it light."""

from __future__ import annotations

import functools
import logging
from typing import Any

from airflow_provider_kinetic.airflow_support.moved_names import AirflowPlugin
from airflow_provider_kinetic.sweeper import listener


class KineticPlugin(AirflowPlugin):
    """Registers the "Kinetic" tab and page, their routes, and the sweeper's listener."""

    name = "kinetic"
    listeners = [listener]  # noqa: RUF012
    external_views = [  # noqa: RUF012
        {
            "name": "Kinetic",
            "destination": "task_instance",
            "url_route": "kinetic",
            # From Airflow 3.4. Going by operators' names would leave out their subclasses.
            "applies_to": {"task.template_fields": ["kinetic_conn_id"]},
            # Relative to the UI's base URL, which includes any path prefix.
            "href": (
                "kinetic/dags/{DAG_ID}/?run_id={RUN_ID}&task_id={TASK_ID}&map_index={MAP_INDEX}"
            ),
        },
        {
            "name": "Kinetic",
            "destination": "nav",
            "url_route": "kinetic-jobs",
            "nav_top_level": True,
            "icon": "kinetic/static/icon.svg",
            "href": "kinetic/jobs/",
        },
    ]

    @functools.cached_property
    def fastapi_apps(self) -> list[Any]:  # type: ignore[override]
        try:
            from airflow_provider_kinetic.ui.routes import app
        except Exception as error:  # It would keep the API server from starting.
            logging.getLogger(__name__).warning("The Kinetic tab is off. %s", error, exc_info=True)
            return []
        return [{"name": "Kinetic", "app": app, "url_prefix": "/kinetic"}]
