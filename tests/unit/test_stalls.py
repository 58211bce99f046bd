"""Stalled jobs, and the stacks that show where their processes are."""

import asyncio
import dataclasses
import functools
import re
import textwrap
import time
from types import SimpleNamespace

import pytest

from airflow_provider_kinetic.core.reports import resources
from airflow_provider_kinetic.core.submit import prepare
from airflow_provider_kinetic.exceptions import KineticError, Stalled
from airflow_provider_kinetic.runtime.diagnostics.stacks import describe
from airflow_provider_kinetic.runtime.diagnostics.survey import (
    Answer,
    Frame,
    ProcessStacks,
    Replies,
)
from dev.stack import wait_for
from tests.jobs import new_identity

IN_PSUM = [Frame("jax/lax.py", 9, "psum"), Frame("train.py", 40, "step", True, "psum(x)")]
IN_LOADER = [Frame("loader.py", 88, "read", True, "spin()"), Frame("train.py", 30, "step", True)]
IN_QUEUE = [Frame("threading.py", 1, "wait"), Frame("queue.py", 2, "get"), IN_LOADER[1]]


def replies(*hosts, ended=(), unreachable=()):
    def answer(threads):
        process = ProcessStacks(rank=None, is_child=False, program="python", threads=threads)
        return Answer(id="", silence=0, processes=[process])

    return Replies(dict(enumerate(map(answer, hosts))), list(ended), list(unreachable))


def line_of(source, text):
    lines = textwrap.dedent(source).splitlines()
    return next(number for number, line in enumerate(lines, 1) if text in line)


def test_equal_stacks_are_shown_once_and_the_odd_one_first():
    stacks = replies([IN_PSUM], [IN_PSUM], [IN_LOADER], [IN_PSUM])
    assert list(describe.details(stacks)) == [
        "Host 2 is at loader.py:88:",
        '  File "train.py", line 30, in step',
        '  File "loader.py", line 88, in read',
        "    spin()",
        "Hosts 0, 1 and 3 wait in `psum` at train.py:40:",
        '  File "train.py", line 40, in step',
        "    psum(x)",
        '  File "jax/lax.py", line 9, in psum',
    ]


def test_summary_names_the_thread_that_the_odd_host_waits_for():
    library_thread = [Frame("tqdm/_monitor.py", 60, "run")]
    stacks = replies([IN_PSUM, library_thread], *[[IN_PSUM]] * 5, [IN_QUEUE, IN_LOADER], [IN_PSUM])
    assert describe.summary(stacks) == (
        "host 6 waits in `get` at train.py:30; a thread of host 6 is at loader.py:88; "
        "hosts 0-5 and 7 wait in `psum` at train.py:40"
    )


def test_of_two_hosts_the_one_in_the_users_code_comes_first():
    assert describe.summary(replies([IN_PSUM], [IN_LOADER])).startswith("host 1 is at loader.py")


def test_summary_names_hosts_that_gave_no_stack():
    assert describe.summary(replies([IN_PSUM], ended=[1, 2], unreachable=[3])) == (
        "host 3 did not answer; host 0 waits in `psum` at train.py:40; hosts 1 and 2 have ended"
    )


HOLDS_THE_GIL = """
    import ctypes, multiprocessing, subprocess, threading, time
    import airflow_provider_kinetic as kinetic
    def hängt():
        time.sleep(600)
    def main():
        if (kinetic.output_dir() / "step").exists():
            return "resumed"
        (kinetic.output_dir() / "step").touch()
        kinetic.commit()
        for method in ("fork", "spawn"):
            multiprocessing.get_context(method).Process(target=hängt).start()
        threading.Thread(target=hängt).start()
        subprocess.Popen(["sleep", "600"])
        ctypes.PyDLL(None).pthread_mutex_lock(locked := ctypes.create_string_buffer(64))
        ctypes.PyDLL(None).pthread_mutex_lock(locked)
"""


@pytest.mark.slow
def test_native_code_that_holds_the_gil_is_found_and_the_retry_resumes(jobs):
    identity = new_identity(try_number=1)
    with pytest.raises(Stalled) as raised:
        jobs.run(HOLDS_THE_GIL, stall_timeout=3, identity=identity)
    stuck, asleep = (line_of(HOLDS_THE_GIL, text) for text in ("lock(locked)", "time.sleep"))
    assert raised.value.retryable
    assert f"or output for 3 s: host 0 is at dag_file.py:{stuck}" in str(raised.value)
    assert {
        f"A thread of host 0 is at dag_file.py:{asleep}:",
        f"2 children of host 0 are at dag_file.py:{asleep}:",
        "A child of host 0 runs sleep, with no Python stack.",
        f'  File "dag_file.py", line {asleep}, in hängt',
        "    ctypes.PyDLL(None).pthread_mutex_lock(locked)",
    } <= set(jobs.lines)
    assert not any("airflow_provider_kinetic" in line or "tracker" in line for line in jobs.lines)
    retry = dataclasses.replace(identity, try_number=2)
    assert jobs.run(HOLDS_THE_GIL, stall_timeout=3, identity=retry) == "resumed"


@pytest.mark.slow
def test_frames_of_a_busy_thread_are_not_read_without_the_gil(jobs):
    source = """
        import ctypes, threading
        def spin():
            while True:
                sorted(range(9), key=lambda n: -n)
        def main():
            threading.Thread(target=spin, daemon=True).start()
            ctypes.CDLL(None).pthread_mutex_lock(locked := ctypes.create_string_buffer(64))
            ctypes.CDLL(None).pthread_mutex_lock(locked)
    """
    with pytest.raises(Stalled, match=f"is at dag_file.py:{line_of(source, 'lock(locked)')}"):
        jobs.run(source, stall_timeout=1)
    assert not any("in spin" in line for line in jobs.lines)


@pytest.mark.slow
def test_process_that_dropped_the_handlers_is_not_ended_by_a_request_for_its_stacks(jobs):
    source = """
        import signal, threading, time
        def spin():
            while True:
                pass
        def main():
            for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
                signal.signal(number, signal.SIG_DFL)
            threading.Thread(target=spin, daemon=True).start()
            time.sleep(600)
    """
    with pytest.raises(Stalled):
        jobs.run(source, stall_timeout=1)


@pytest.mark.slow
def test_process_that_continues_after_a_pause_reads_no_frames(jobs):
    source = """
        import os, signal
        def main():
            signal.raise_signal(signal.SIGCONT)
            return os.path.getsize(f"{os.environ['KINETIC_SCRATCH_DIR']}/stacks/shared")
    """
    assert jobs.run(source) == 0


@pytest.mark.slow
def test_each_kind_of_progress_on_any_host_keeps_a_slow_job_alive(jobs):
    source = """
        import time
        import airflow_provider_kinetic as kinetic
        def main():
            signs = [
                (0, lambda: kinetic.log_metrics(loss=1)),
                (0, lambda: kinetic.commit(all_hosts=False)),
                (0, lambda: print(".", end="")),
                (1, lambda: kinetic.log_metrics(loss=1)),
            ]
            for host, sign in signs:
                for _ in range(7 if host == 0 else 16):
                    time.sleep(0.5)
                    if kinetic.host_index() == host:
                        sign()
            return "done"
    """
    assert jobs.run(source, hosts=2, stall_timeout=2.5) == "done"
    assert not any("no metric" in line for line in jobs.lines)


@pytest.mark.slow
def test_stall_is_found_among_the_ranks_after_the_first_host_has_ended(jobs):
    source = """
        import os, time
        def main():
            if os.environ["RANK"] == "3":
                time.sleep(600)
    """
    expected = f"rank 3 on host 1 is at dag_file.py:{line_of(source, 'sleep')}; host 0 has ended"
    job = jobs.start(source, hosts=2, processes=2, stall_timeout=3)
    with pytest.raises(Stalled, match=expected):
        jobs.result(job)
    assert {span.stage: span.seconds for span in jobs.report(job).last.spans}["run"] > 3


@pytest.mark.slow
def test_thread_that_saves_after_the_function_has_returned_is_left_to_finish(jobs):
    source = """
        import threading, time
        import airflow_provider_kinetic as kinetic
        def save():
            for size in range(1, 9):
                time.sleep(0.5)
                (kinetic.output_dir() / "model").write_bytes(bytes(size))
            kinetic.log_metrics(saved=1)
        def main():
            threading.Thread(target=save).start()
    """
    job = jobs.start(source, stall_timeout=2.5)
    jobs.result(job)
    report = jobs.report(job)
    assert (report.last.final_summary.outputs, report.last_values) == ({"model": 8}, {"saved": 1})


@pytest.mark.slow
def test_long_silence_logs_the_stacks_and_leaves_the_job_running(jobs, monkeypatch):
    monkeypatch.setattr(prepare, "Launch", functools.partial(prepare.Launch, silence_notice=1))
    source = """
        import os
        def main(signal_file):
            while not os.access(signal_file, os.F_OK): sum(range(10**6))
            return "done"
    """
    notice = r"The job has shown no metric, commit or output for (\d+) s: host 0 is at "
    notice += rf"dag_file.py:{line_of(source, 'while')}\."

    def silences():
        return [int(found[1]) for line in jobs.lines if (found := re.fullmatch(notice, line))]

    with jobs.watching(jobs.start(source, str(jobs.folder / "end"))) as result:
        wait_for("two notices", lambda: len(silences()) >= 2)
        (jobs.folder / "end").touch()
        assert result() == "done"
    # On a busy machine, the first notices come before the function has begun.
    first, second, *_ = silences()
    assert second == 2 * first


@pytest.mark.slow
def test_store_has_the_last_progress_of_any_host_and_tells_output_from_work(jobs, monkeypatch):
    source = """
        import os, time
        import airflow_provider_kinetic as kinetic
        def main(signal_file):
            if os.environ["KINETIC_HOST_INDEX"] == "0":
                kinetic.log_metrics(loss=1)
            while not os.access(signal_file, os.F_OK):
                time.sleep(0.2)
                if os.environ["KINETIC_HOST_INDEX"] == "1":
                    print("still here")
    """
    began_at = time.time()
    job = jobs.start(source, str(jobs.folder / "end"), hosts=2)
    record = job.files.latest_record()

    def progress(record=record):
        return asyncio.run(resources.read(job.files, [record])).progress(record)

    wait_for("output", lambda: (now := progress()) and now.worked_at and now.at > now.worked_at + 1)
    assert began_at < progress().worked_at < progress().at < time.time()
    assert not progress().is_stalled
    with monkeypatch.context() as patch:
        patch.setattr(resources, "time", SimpleNamespace(time=lambda: time.time() + 600))
        assert progress().is_stalled
        assert not progress(dataclasses.replace(record, debug=True)).is_stalled
    (jobs.folder / "end").touch()
    jobs.result(job)
    assert progress() is None


@pytest.mark.slow
def test_stacks_are_logged_before_the_timeout_with_secrets_masked(jobs):
    source = """
        import threading
        def main():
            threading.Event().wait() and "hunter2-hunter2"
    """
    deadline = time.time() + 5
    job = jobs.start(source, deadline=deadline, env_vars={"API_TOKEN": "hunter2-hunter2"})
    with pytest.raises(KineticError, match="execution_timeout"):
        jobs.result(job, deadline=deadline)
    where = f"host 0 waits in `wait` at dag_file.py:{line_of(source, 'wait')}."
    assert f"The task's execution_timeout is about to stop the job: {where}" in jobs.lines
    assert '    threading.Event().wait() and "***"' in jobs.lines


@pytest.mark.slow
def test_environments_own_sitecustomize_still_runs(jobs, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("OWNER = 'the image'")
    source = "def main():\n    import sitecustomize\n    return sitecustomize.OWNER"
    assert jobs.run(source, env_vars={"PYTHONPATH": str(tmp_path / "site")}) == "the image"
