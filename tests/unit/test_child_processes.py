"""What SIGTERM does to the processes that a function has started."""

import asyncio
import os
import signal
from pathlib import Path

import pytest

from airflow_provider_kinetic.core.monitor import last_commit
from airflow_provider_kinetic.exceptions import KineticError
from dev.stack import wait_for
from tests.unit.test_processes import is_running

pytestmark = pytest.mark.slow

# Writes a line for each SIGTERM, and takes a while to save after the first.
PROGRAM = """
    import os, signal, sys, time
    def note(text):
        with open(sys.argv[1], "a") as file:
            file.write(text + "\\n")
    def main():
        told = []
        signal.signal(signal.SIGTERM, lambda *_: (told.append(1), note("told")))
        note(str(os.getpid()))
        while not told:
            time.sleep(0.02)
        time.sleep(0.6)
        if "commit" in sys.argv:
            import airflow_provider_kinetic as kinetic
            (kinetic.output_dir() / "checkpoint").write_text("last step")
            kinetic.commit()
        note("saved")
        print("saved", os.path.basename(sys.argv[1]))
    if __name__ == "__main__":
        main()
"""


def start(jobs, source, names):
    """Start a job, and return it and its runner's pid once the named programs are running."""
    jobs.write("program.py", PROGRAM)
    job = jobs.start(source, str(jobs.folder), max_preemptions=0)
    wait_for("the programs", lambda: all(lines(jobs, name) for name in names))
    (pid_file,) = jobs.folder.glob("store/processes/*/host-0/pid")
    return job, int(pid_file.read_text().split()[0])


def lines(jobs, name):
    file = jobs.folder / name
    return file.read_text().split() if file.exists() else []


def test_every_process_of_a_cancelled_job_is_told_once_and_has_time_to_save(jobs):
    jobs.write("scripts/launch.sh", 'python program.py "$1"\necho done')
    source = """
        import multiprocessing, subprocess, sys, time
        def work(file):
            import program
            sys.argv[1:] = [file]
            program.main()
        def main(folder):
            program = [sys.executable, "program.py"]
            fork = multiprocessing.get_context("fork")
            fork.Process(target=work, args=[f"{folder}/fork"]).start()
            subprocess.Popen([*program, f"{folder}/session"], start_new_session=True)
            subprocess.Popen(["bash", "scripts/launch.sh", f"{folder}/grandchild"])
            subprocess.run(["sh", "-c", 'python program.py "$0" &', f"{folder}/daemon"])
            deaf = 'trap "" TERM; echo $$ > "$0"; exec sleep 600'
            subprocess.Popen(["sh", "-c", deaf, f"{folder}/deaf"])
            subprocess.run([*program, f"{folder}/child"])
    """
    names = ["fork", "session", "grandchild", "daemon", "child"]
    job, _ = start(jobs, source, [*names, "deaf"])
    pids = [int(lines(jobs, name)[0]) for name in [*names, "deaf"]]
    asyncio.run(job.stop())
    assert {name: lines(jobs, name)[1:] for name in names} == {n: ["told", "saved"] for n in names}
    wait_for("all to end", lambda: not any(map(is_running, pids)), timeout=10)


def test_handler_keeps_its_pool_and_an_interrupted_program_is_no_success(jobs):
    source = """
        import multiprocessing, signal, subprocess, sys
        from concurrent.futures import ProcessPoolExecutor
        def main(folder):
            pools = [
                ProcessPoolExecutor(1, multiprocessing.get_context(method))
                for method in ("fork", "spawn")
            ]
            [pool.submit(abs, 0).result() for pool in pools]
            signal.signal(signal.SIGTERM, lambda *_: None)
            subprocess.run([sys.executable, "program.py", f"{folder}/child"], check=True)
            print("pools", [pool.submit(abs, -7).result() for pool in pools])
            subprocess.run(["sh", "-c", "sleep 0.5; echo uploaded"], check=True)
            return "half a model"
    """
    job, runner = start(jobs, source, ["child"])
    os.kill(runner, signal.SIGTERM)
    with pytest.raises(KineticError):
        jobs.result(job)
    assert {"saved child", "pools [7, 7]", "uploaded"} <= set(jobs.lines)


def test_children_of_a_function_that_polls_are_told_when_it_has_ended(jobs):
    source = """
        import subprocess, sys, time
        import airflow_provider_kinetic as kinetic
        def main(folder):
            kinetic.preempted()
            subprocess.Popen([sys.executable, "program.py", f"{folder}/child", "commit"])
            while not kinetic.preempted():
                time.sleep(0.02)
            time.sleep(0.5)
            print("lines", len(open(f"{folder}/child").readlines()))
    """
    job, runner = start(jobs, source, ["child"])
    os.kill(runner, signal.SIGTERM)
    with pytest.raises(KineticError):
        jobs.result(job)
    assert {"lines 1", "saved child"} <= set(jobs.lines)
    assert lines(jobs, "child")[1:] == ["told", "saved"]
    export = last_commit.exported(job.files, job.files.latest_record())
    assert Path(export.uri, "checkpoint").read_text() == "last step"
