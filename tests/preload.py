"""A plugin that imports in the scheduler what each of its forked tasks would take seconds over.

Imports are most of a short task's time. The triggerer still loads everything on first use. So do
the provider's own modules at full size, and in the production-shaped Airflow.
"""

import importlib
import os
import sys

LIBRARIES = (
    "aiohttp",
    "google.cloud.storage",
    "airflow.providers.cncf.kubernetes.hooks.kubernetes",
    "airflow.providers.google.assets.gcs",
)
PROVIDER = (
    "airflow_provider_kinetic.decorators",
    "airflow_provider_kinetic.execution.worker",
)

if "scheduler" in sys.argv:
    is_full_size = os.environ.get("KINETIC_TEST_FULL_SIZE") == "1"
    for name in LIBRARIES if is_full_size else LIBRARIES + PROVIDER:
        importlib.import_module(name)
