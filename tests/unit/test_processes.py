"""The threads and processes that a function starts, when it returns and when it is stopped."""

import asyncio
import os
import signal
import time
from pathlib import Path

import psutil
import pytest

from airflow_provider_kinetic.exceptions import KineticError, RemoteError
from dev.stack import wait_for

pytestmark = pytest.mark.slow

SAVES_IN_THE_BACKGROUND = """
    import multiprocessing, os, signal, subprocess, threading, time
    from pathlib import Path
    import airflow_provider_kinetic as kinetic

    def save(path, crashes=False):
        for line in range(6):
            with path.open("a") as file:
                file.write(f"{line}\\n")
            time.sleep(0.5)
            if crashes:
                os.kill(os.getpid(), signal.SIGKILL)

    def main():
        path = %s / "model"
        path.touch()
        %s
        return path
"""
THREAD = "threading.Thread(target=save, args=[path], name='saver').start()"
SHELL = "['sh', '-c', 'for n in 0 1 2 3 4 5; do echo $n >> $0; sleep 0.5; done', path]"


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize(
    ("folder", "saving", "named"),
    [
        ("kinetic.output_dir()", THREAD, "the thread 'saver'"),
        ("Path.cwd()", THREAD, "the thread 'saver'"),
        (
            "kinetic.output_dir()",
            "multiprocessing.Process(target=save, args=[path]).start()",
            "Process-1",
        ),
        ("kinetic.output_dir()", f"subprocess.Popen({SHELL}, start_new_session=True)", "sh (pid"),
    ],
    ids=["thread", "thread in the working directory", "multiprocessing", "child"],
)
def test_save_that_outlasts_the_function_is_waited_for(jobs, folder, saving, named):
    model = jobs.run(SAVES_IN_THE_BACKGROUND % (folder, saving))
    assert Path(model).read_text().split() == list("012345")
    assert sum("Waiting" in line and named in line for line in jobs.lines) == 1


def test_process_that_dies_while_its_thread_saves_is_no_success(jobs):
    saving = "threading.Thread(target=save, args=[path, True]).start()"
    with pytest.raises(RemoteError, match=r"signal 9 .* before the threads and processes"):
        jobs.run(SAVES_IN_THE_BACKGROUND % ("kinetic.output_dir()", saving))


def test_thread_that_never_ends_holds_the_job_only_until_its_timeout(jobs):
    source = "import threading\ndef main(): threading.Thread(target=threading.Event().wait).start()"
    job = jobs.start(source, deadline=time.time() + 3)
    with pytest.raises(KineticError, match="execution_timeout"):
        jobs.result(job)


def test_idle_process_that_is_left_is_killed_and_named(jobs):
    source = """
        import subprocess
        def main():
            return subprocess.Popen(["/bin/sleep", "600"], start_new_session=True, env={}).pid
    """
    pid = jobs.run(source)
    assert not is_running(pid)
    assert any("Killing" in line and f"sleep (pid {pid})" in line for line in jobs.lines)


@pytest.mark.parametrize("ending", ["cancelled", "its runner is killed"])
def test_nothing_outlives_a_local_job(jobs, tmp_path, ending):
    source = """
        import os, re, subprocess
        from pathlib import Path
        import airflow_provider_kinetic as kinetic
        def main(note):
            kinetic.preempted()
            child = subprocess.Popen(["sleep", "600"], start_new_session=True)
            Path(note).write_text(f"{os.getppid()} {os.getpid()} {child.pid}")
            re.match(r"(a+)+$", "a" * 60 + "b")  # It holds the GIL.
    """
    job = jobs.start(source, str(note := tmp_path / "pids"))
    pids = [
        int(pid) for pid in wait_for("them", lambda: note.exists() and note.read_text()).split()
    ]
    if ending == "cancelled":
        asyncio.run(job.stop())
    else:
        os.kill(pids[0], signal.SIGKILL)
        with pytest.raises(KineticError, match="without a result"):
            jobs.result(job)
    wait_for("all to end", lambda: not any(map(is_running, pids)), timeout=10)


FAILS_IN_THE_BACKGROUND = """
    import multiprocessing, threading, time
    import airflow_provider_kinetic as kinetic

    def save(delay):
        (kinetic.output_dir() / "model").write_text("half")
        time.sleep(delay)
        raise OSError("the model is too large")

    def main():
        %s
        return "done"
"""


@pytest.mark.parametrize(
    ("saving", "message"),
    [
        ("threading.Thread(target=save, args=[0.3]).start()", "thread .* failed: OSError: the mod"),
        ("(t := threading.Thread(target=save, args=[0])).start(); t.join()", "failed: OSError"),
        ("threading.Thread(target=open, args=['a/b', 'w']).start()", "FileNotFoundError"),
        (
            "multiprocessing.Process(target=save, args=[1]).start()",
            "Process-1.* code 1",
        ),
    ],
    ids=["after the return", "joined", "a library's function", "multiprocessing"],
)
def test_save_that_fails_in_the_background_is_no_success(jobs, saving, message):
    with pytest.raises(RemoteError, match=message):
        jobs.run(FAILS_IN_THE_BACKGROUND % saving)


def test_failure_of_a_daemon_a_librarys_thread_or_a_joined_process_fails_nothing(jobs):
    ways = [
        "(t := threading.Thread(target=save, args=[0], daemon=True)).start(); t.join()",
        "exec(compile('threading.Thread(target=save, args=[0]).start()', '/lib.py', 'exec'))",
        "(p := multiprocessing.get_context('spawn').Process(target=int, args='x')).start()",
        "p.join()",
    ]
    assert jobs.run(FAILS_IN_THE_BACKGROUND % "; ".join(ways)) == "done"
    assert jobs.lines.count("OSError: the model is too large") == 2
