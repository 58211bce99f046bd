"""Entry point of every job and image build: the ``__main__`` of ``bootstrap.zip``.

Usage: ``python bootstrap.zip [STEP] FILE``. The step ``build`` installs an image's packages,
``call`` runs the user process, ``prefetch`` downloads ahead, ``pins`` fetches the pinned versions,
``exec`` runs a person's command, and by default it starts the runner.

Until it has checked the Python version, this module must run on any Python 3 and must not import
the rest of the package.
"""

import atexit
import errno
import gc
import json
import signal
import sys
from pathlib import Path

# Kubernetes copies this file into the pod's status, which works even if the store is unreachable.
TERMINATION_LOG = Path("/dev/termination-log")
# Prefix of the log line that reports a failed build. A build's log is its only channel.
BUILD_REPORT = "kinetic-build-result: "


def report_failure(cause: str, message: str, retryable: bool, building: bool) -> int:
    """Report a failure through stderr and the termination log, and return the exit code."""
    failure = {"cause": cause, "message": message[:900], "traceback": "", "retryable": retryable}
    report = json.dumps({"version": 1, "failure": failure}, ensure_ascii=False)
    print(BUILD_REPORT + report if building else message, file=sys.stderr)
    if TERMINATION_LOG.exists() and not building:
        TERMINATION_LOG.write_bytes(report.encode())
    return 1


def main(*arguments: str) -> int:
    if arguments == ("call",):
        gc.disable()  # These imports make no garbage.
        from airflow_provider_kinetic.runtime.user import main

        gc.enable()
        main.main()
        return 0

    # Looking for garbage would take a sixth of the runner's imports, and most of its exit.
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)

    if arguments == ("prefetch",):
        from airflow_provider_kinetic.runtime.runner import prefetch

        prefetch.main()
        return 0

    if arguments[0] == "pins":
        from airflow_provider_kinetic.runtime.runner import pinned_packages

        pinned_packages.main(arguments[1])
        return 0

    if arguments[0] == "exec":
        from airflow_provider_kinetic.runtime.debugging import enter

        enter.run(list(arguments[1:]))

    # A container's first process ignores a signal for which it has no handler.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    fields = json.loads(Path(arguments[-1]).read_bytes())
    building = arguments[0] == "build"
    actual, needed = ".".join(map(str, sys.version_info[:2])), fields["python"]
    # On the local machine the runner has the worker's Python, and gets another for the function.
    if actual != needed and fields.get("packages") != "cached":
        remedy = f"choose an image with Python {needed} as python3"
        if sys.version_info >= (3, 11):  # noqa: UP036
            remedy += f", or give the task python={actual!r}"
        message = f"The image has Python {actual} and the job needs Python {needed}; {remedy}."
        return report_failure("environment", message, False, building)

    from airflow_provider_kinetic.exceptions import KineticError
    from airflow_provider_kinetic.runtime.contract.protocol import Failure, Launch

    runner = None
    try:
        if building:
            from airflow_provider_kinetic.runtime.install import image_build

            image_build.install(image_build.ImageContents.from_dict(fields))
            return 0

        from airflow_provider_kinetic.runtime.runner.main import run
        from airflow_provider_kinetic.runtime.runner.runner import Runner

        launch, kind = Launch.from_dict(fields), Runner
        if launch.shards:
            from airflow_provider_kinetic.runtime.runner.worker import Worker

            kind = Worker
        runner = kind(launch)
        return run(runner)
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
        failure = Failure.disk_full(error.filename or "the job's files")
    except KineticError as error:
        failure = runner.clean_failure(Failure.of(error)) if runner else Failure.of(error)
    return report_failure(failure.cause, failure.message, failure.retryable, building)


if __name__ == "__main__":
    command_line = sys.argv[1:]
    del sys.argv[1:]  # The user's function must not parse these as its own arguments.
    sys.exit(main(*command_line))
