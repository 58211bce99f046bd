"""The ``__main__`` of the zip that starts every job: ``python bootstrap.zip [STEP] FILE``.

Until it has checked the version, it must run on any Python 3 and import nothing of ours.
"""

import errno
import json
import signal
import sys
from pathlib import Path

# Kubernetes shows this file in the pod's status, the last way out when the store is not.
TERMINATION_LOG = Path("/dev/termination-log")
# A build has only its log to report through.
BUILD_REPORT = "kinetic-build-result: "


def report_failure(cause: str, message: str, retryable: bool, building: bool) -> int:
    failure = {"cause": cause, "message": message[:900], "traceback": "", "retryable": retryable}
    report = json.dumps({"version": 1, "failure": failure}, ensure_ascii=False)
    print(BUILD_REPORT + report if building else message, file=sys.stderr)
    if TERMINATION_LOG.exists() and not building:
        TERMINATION_LOG.write_bytes(report.encode())
    return 1


def main(*arguments: str) -> int:
    if arguments == ("call",):
        from airflow_provider_kinetic.runtime.user import main

        main.main()
        return 0

    # A container's first process ignores a signal for which it has no handler.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    fields, building = json.loads(Path(arguments[-1]).read_bytes()), arguments[0] == "build"
    here, wanted = ".".join(map(str, sys.version_info[:2])), fields["python"]
    if here != wanted:
        message = (
            f"The image has Python {here} and the Airflow worker has Python {wanted}; choose an "
            f"image with Python {wanted}, as a pickled function runs only on the one that made it."
        )
        return report_failure("environment", message, False, building)

    from airflow_provider_kinetic.exceptions import KineticError
    from airflow_provider_kinetic.runtime.contract.protocol import Failure, Launch

    runner = None
    try:
        if building:
            from airflow_provider_kinetic.runtime.install import image_build

            image_build.install(image_build.ImageContents.from_dict(fields))
            return 0

        from airflow_provider_kinetic.runtime.runner.main import Runner

        runner = Runner(Launch.from_dict(fields))
        return 1 if runner.run().failure else 0
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
        failure = Failure.disk_full(error.filename or "the job's files")
        return report_failure(failure.cause, failure.message, failure.retryable, building)
    except KineticError as error:
        failure = runner.clean_failure(Failure.of(error)) if runner else Failure.of(error)
        return report_failure(failure.cause, failure.message, failure.retryable, building)


if __name__ == "__main__":
    given, sys.argv[1:] = sys.argv[1:], []  # The function must not take them for its own.
    sys.exit(main(*given))
