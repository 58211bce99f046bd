"""JAX on several hosts, with nothing set up by the function."""

import dataclasses
import functools
import os
import re
import signal
import time

import pytest

from airflow_provider_kinetic.core.backends.local import emulation
from airflow_provider_kinetic.exceptions import (
    ConfigurationError,
    KineticError,
    RemoteError,
    Stalled,
)
from dev.stack import wait_for
from tests.contracts.backends import remains
from tests.examples import DAGS
from tests.jobs import new_identity

TOGETHER = """
    import os, time
    import airflow_provider_kinetic as kinetic
    def meet():
        from jax.experimental.multihost_utils import process_allgather
        return process_allgather(kinetic.host_index()).tolist()
"""
LOADER = """\
import os, threading
(LOCK := threading.Lock()).acquire()
def batch(step, host):
    if (step, host, os.environ["KINETIC_ATTEMPT"]) == (2, 2, "1"):
        LOCK.acquire()
"""


@pytest.fixture
def start(jobs):
    return functools.partial(jobs.start, requirements=DAGS / "digits" / "requirements.txt")


@pytest.mark.first_case_only
@pytest.mark.parametrize(
    "own_call", ["", "jax.distributed.initialize()", "keras.distribution.initialize()"]
)
def test_jax_sees_the_whole_slice(jobs, start, own_call):
    source = f"""{TOGETHER}
    def main():
        import jax, keras
        {own_call}
        return meet(), jax.local_device_count(), jax.device_count()
    """
    assert jobs.result(start(source, accelerator="tpu-v6e-8")) == [[0, 1], 4, 8]


def test_host_that_imports_jax_and_never_uses_it_waits_for_nobody(jobs, start):
    source = (
        f"{TOGETHER}\n    def main(): return kinetic.host_index() or __import__('jax').__name__"
    )
    assert jobs.result(start(source, hosts=2)) == "jax"


def test_one_host_of_four_fails_and_all_stop_with_its_error(jobs, start):
    source = f"""{TOGETHER}
    def main():
        meet()
        if kinetic.host_index() == 2:
            print(time.time())
            raise ValueError("a bad batch")
        while True:
            meet()
    """
    job = start(source, hosts=4)
    with pytest.raises(RemoteError, match="^ValueError: a bad batch\\s+On host 2 of 4"):  # noqa: RUF043
        jobs.result(job)
    failed_at = next(float(line[9:]) for line in jobs.lines if line.startswith("[host 2] 1"))
    print("Seconds:", took := time.time() - failed_at)
    assert took < 30  # JAX by itself would wait for 300.
    assert remains(job) == set()


def test_host_stuck_in_its_loader_is_named_and_the_retry_finishes(jobs, start):
    jobs.write("loader.py", LOADER)
    source = f"""{TOGETHER}
    import loader
    def main():
        saved = kinetic.output_dir() / f"step-{{kinetic.host_index()}}"
        first = int(saved.read_text()) if saved.exists() else 0
        if first == 0:
            start_up = threading.Thread(target=report_until, args=[has_met := threading.Event()])
            start_up.start()
            meet()
            has_met.set()
        for step in range(first, 4):
            loader.batch(step, kinetic.host_index())
            meet()
            saved.write_text(str(step + 1))
            kinetic.commit()
        return first
    import threading
    def report_until(event):
        "On a busy machine, importing JAX may take longer than the stall timeout."
        while not event.wait(1):
            kinetic.log_metrics(importing=1)
    """
    identity = new_identity()
    with pytest.raises(Stalled) as raised:
        jobs.result(start(source, hosts=3, stall_timeout=5, identity=identity))
    expected = (
        r"for 5 s: host 2 is at loader.py:5; hosts 0 and 1 wait in `process_allgather` at dag"
    )
    assert re.search(expected, str(raised.value))
    assert any(re.search(expected, line) for line in jobs.lines)
    assert "[host 0]     LOCK.acquire()" in jobs.lines
    retry = dataclasses.replace(identity, try_number=2)
    assert jobs.result(start(source, hosts=3, stall_timeout=120, identity=retry)) == 2


def test_host_that_has_returned_keeps_its_outputs_when_another_fails(jobs, start):
    source = f"""{TOGETHER}
    def main():
        (kinetic.output_dir() / str(kinetic.host_index())).write_text("saved")
        meet()
        if kinetic.host_index():
            time.sleep(1)
            raise ValueError("late")
    """
    job = start(source, hosts=2)
    with pytest.raises(RemoteError, match=r"^ValueError: late"):
        jobs.result(job)
    assert job.files.store.read(f"outputs/{job.files.job_id}/0") == b"saved"


def test_sigterm_still_reaches_the_function(jobs, start, tmp_path):
    source = f"""{TOGETHER}
    def main(folder):
        import signal
        signal.signal(signal.SIGTERM, lambda *_: (print("told"), os._exit(1)))
        meet()
        open(f"{{folder}}/runner-{{os.getppid()}}", "w").close()
        time.sleep(600)
    """
    job = start(source, str(tmp_path), hosts=2, max_preemptions=0)
    wait_for("both hosts", lambda: len(list(tmp_path.glob("runner-*"))) == 2)
    os.kill(int(next(tmp_path.glob("runner-*")).name[7:]), signal.SIGTERM)
    with pytest.raises(KineticError, match="process"):
        jobs.result(job)
    assert any(line.endswith("] told") for line in jobs.lines)


def test_slice_that_the_machine_cannot_hold_is_refused(jobs, monkeypatch):
    monkeypatch.setattr(emulation, "MEMORY_PER_HOST", 2**50)
    with pytest.raises(ConfigurationError, match=r"too large to rehearse.*at most 1 host"):
        jobs.start("def main(): pass", accelerator="tpu-v6e-16")


def test_result_and_metrics_of_jaxs_process_0_count_on_any_host(jobs, start):
    source = """
        import airflow_provider_kinetic as kinetic
        def main():
            import jax
            # As a TPU slice may number its hosts.
            jax.distributed.initialize(process_id=1 - kinetic.host_index())
            if jax.process_index() == 0:
                kinetic.log_metrics(3, loss=0.5)
                return f"the model of host {kinetic.host_index()}"
    """
    assert jobs.result(job := start(source, hosts=2)) == "the model of host 1"
    assert jobs.report(job).metrics == {"loss": ([(3, 0.5)], [])}
