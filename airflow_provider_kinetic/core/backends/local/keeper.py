"""A small program that holds a local job's launch document, which has secrets, in its memory.

It is to a local job what the Secret is to a cluster's: after a preemption, any watcher gets the
document from it to start the next attempt. It runs by itself, so it imports nothing of the package.

Usage: ``python keeper.py ATTEMPT_FOLDER FD``, with the document on stdin. ``FD`` is a pipe that
ends when the attempt's runners have exited.
"""

import os
import sys
import time

# The named pipe in the attempt's folder, from which a watcher reads the document.
PIPE = "launch"
# How long a preempted job can be restarted, as on a cluster.
_LIFETIME_SECONDS = 24 * 3600
_POLL_SECONDS = 0.05


def main(folder: str, runners: int) -> None:
    document = sys.stdin.buffer.read()
    os.read(runners, 1)
    from pathlib import Path  # Only now: most jobs are never preempted.

    pipe, deadline = Path(folder, PIPE), time.time() + _LIFETIME_SECONDS
    while any(Path(folder).glob("host-*/scratch/preempted")) and time.time() < deadline:
        try:
            descriptor = os.open(pipe, os.O_WRONLY | os.O_NONBLOCK)
        except OSError:  # Nobody is reading yet.
            time.sleep(_POLL_SECONDS)
            continue
        os.set_blocking(descriptor, True)
        with os.fdopen(descriptor, "wb") as file:
            file.write(document)
        return


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
