"""Keras callbacks for checkpoints and metrics in a job.

Import them inside the task's function, because the Airflow worker need not have Keras installed.
"""

try:
    import keras  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "keras":
        raise
    raise ModuleNotFoundError(
        "keras_callbacks needs Keras, which is not installed here. Import it inside the task "
        "function and list keras in the requirements, or install 'airflow-provider-kinetic[keras]'",
        name="keras",
    ) from None

from airflow_provider_kinetic.keras_callbacks.checkpoint import Checkpoint
from airflow_provider_kinetic.keras_callbacks.metrics import Metrics

__all__ = ["Checkpoint", "Metrics"]
