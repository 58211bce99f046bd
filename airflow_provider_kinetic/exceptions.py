"""The exceptions with which a Kinetic task fails.

There is one type for each cause, so that a retry policy or a callback can tell them apart.
"""

__all__ = [
    "CapacityTimeout",
    "ConfigurationError",
    "EnvironmentSetupError",
    "KineticError",
    "OutOfMemory",
    "PackagingError",
    "Preempted",
    "RemoteError",
    "Stalled",
]


class KineticError(Exception):
    """Base class of the errors that this provider raises.

    It is raised directly for failures that have no subclass, such as a lost job or a storage error.

    :ivar retryable: Whether a retry could succeed. If False, the task fails at once, without using
        its remaining Airflow retries.
    """

    retryable: bool = True


class RemoteError(KineticError):
    """The task's function raised an exception, or its process exited without returning.

    For an exception, the message starts with the original type and message, followed by the
    remote traceback. Airflow retries the task.
    """


class OutOfMemory(KineticError):
    """The job ran out of host or accelerator memory.

    Use smaller batches, a larger ``memory=`` or a larger accelerator. Airflow retries the task.
    """


class Preempted(KineticError):
    """The job was preempted more than ``max_preemptions`` times.

    Airflow retries the task, and the retry starts from the last ``commit()``.

    Inside a job, the checkpoint callbacks and Orbax's manager also raise this to stop training when
    the node is being preempted. That counts as one preemption, and the job restarts as usual.
    """


class Stalled(KineticError):
    """The job showed no metric, commit or output for ``stall_timeout``.

    The message says where its processes were, and the log has their stacks. Airflow retries the
    task, and the retry starts from the last ``commit()``.
    """


class CapacityTimeout(KineticError):
    """The job could not be scheduled within ``capacity_timeout``.

    No suitable node became available, or the job stayed queued. It is also raised when other jobs
    keep the namespace's quota of Jobs or Secrets used up. Airflow retries the task.
    """


class EnvironmentSetupError(KineticError):
    """The job's image, packages or accelerator could not be set up.

    For example, the image is missing, a requirement cannot be installed, or the function imports a
    module that is not installed. Airflow retries the task only if the cause may be temporary, such
    as an unreachable package index or a faulty node.
    """


class PackagingError(KineticError):
    """The function or an argument cannot be sent to the job, or its result cannot be sent back.

    For example, an argument cannot be pickled, or the result cannot be converted to JSON or is
    larger than 1 MiB. Airflow does not retry the task.
    """

    retryable = False


class ConfigurationError(KineticError):
    """A task option, an input or the connection is invalid.

    Inside a job, ``log_metrics()`` and the callbacks also raise this for invalid arguments.
    Airflow does not retry the task.
    """

    retryable = False
