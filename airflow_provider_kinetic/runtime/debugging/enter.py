"""The bootstrap zip's step ``exec``, which runs a person's command beside the function."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from airflow_provider_kinetic.runtime.contract.scratch import Scratch


def run(words: list[str]) -> NoReturn:
    """Run a command with the function's variables, Python and folder, once it has those."""
    scratch, env = Scratch.own(), dict(os.environ)
    os.chdir(scratch.work if scratch.work.exists() else scratch.root)
    with suppress(OSError):
        pid = scratch.process(0).pid.read_text()
        variables = os.fsdecode(Path(f"/proc/{pid}/environ").read_bytes()).split("\0")
        env |= dict(each.split("=", 1) for each in variables if "=" in each)
        roots = scratch.read_instructions().import_roots
        folders = [env.get("PYTHONPATH", ""), *(str(scratch.source / root) for root in roots)]
        env["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    try:
        os.execvpe(words[0], words, env)
    except OSError as error:
        print(f"{words[0]} cannot be run in the job: {error.strerror}", file=sys.stderr)
        sys.exit(127)
