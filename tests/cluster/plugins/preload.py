"""Import in the scheduler the libraries that each of its forked tasks would take seconds over.

The provider's own modules, and everything in the triggerer, still load on first use.
"""

import importlib
import sys

LIBRARIES = (
    "aiohttp",
    "google.cloud.storage",
    "airflow.providers.cncf.kubernetes.hooks.kubernetes",
)

if "scheduler" in sys.argv:
    for name in LIBRARIES:
        importlib.import_module(name)
