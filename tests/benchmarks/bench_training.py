"""`make bench`: what the provider costs and saves a training job, on the local machine."""

import json
import os
import shutil
import signal
import statistics
import subprocess
import time
from pathlib import Path

import psutil
import pytest

from dev.runs import Run
from dev.stack import Stack, wait_for
from tests.examples import DAGS, PARSE_ONCE, assert_learned

pytestmark = pytest.mark.timeout(3600)

PAIRS, TURNS, TURN_SECONDS = 5, 20, 0.7
STEPS = """
def main(stem):
    import json, os, pathlib, sys, time
    import keras, numpy as np
    layers = [keras.layers.Dense(1024, "relu") for _ in range(3)]
    model = keras.Sequential([keras.Input([256]), *layers, keras.layers.Dense(1)])
    model.compile("adam", "mse")
    x, steps = np.ones((256, 256), "float32"), []
    while not os.path.exists(f"{stem}.stop"):
        began = time.monotonic()
        model.train_on_batch(x, x[:, :1])
        steps.append((began, time.monotonic()))
        if len(steps) == 20:
            pathlib.Path(f"{stem}.ready").write_text(f"{os.getpid()} {sys.executable}")
    pathlib.Path(f"{stem}.steps").write_text(json.dumps(steps))
"""


class Trainer:
    """A process that trains only in its turns, so that both sides meet the same noise."""

    def __init__(self, stem, with_parent):
        self._stem, self._turns = stem, []
        ready = stem.with_suffix(".ready")
        said = wait_for("training to start", lambda: ready.exists() and ready.read_text(), 600)
        process_id, self.python = said.split(maxsplit=1)
        process = psutil.Process(int(process_id))
        self._processes = [process, *[process.parent()] * with_parent]
        self._signal(signal.SIGSTOP)

    def take_turn(self):
        self._signal(signal.SIGCONT)
        began = time.monotonic()
        time.sleep(TURN_SECONDS)
        self._turns.append((began, time.monotonic()))
        self._signal(signal.SIGSTOP)

    def stop(self):
        self._stem.with_suffix(".stop").touch()
        self._signal(signal.SIGCONT)

    def mean_milliseconds(self):
        steps = json.loads(self._stem.with_suffix(".steps").read_text())
        whole = (e - b for b, e in steps if any(s < b and e < t for s, t in self._turns))
        return 1000 * statistics.mean(whole)

    def _signal(self, number):
        for process in self._processes:
            process.send_signal(number)


def step_times(jobs, folder):
    """Return a step's time in a job, whose runner runs in its turns alone, and outside one."""
    folder.mkdir()
    job = jobs.start(STEPS, str(folder / "job"), requirements=DAGS / "digits" / "requirements.txt")
    inside = Trainer(folder / "job", with_parent=True)
    with subprocess.Popen([inside.python, "-c", f"{STEPS}\nmain({str(folder / 'direct')!r})"]):
        direct = Trainer(folder / "direct", with_parent=False)
        for trainer in (inside, direct) * TURNS:
            trainer.take_turn()
        inside.stop()
        direct.stop()
    jobs.result(job)
    return inside.mean_milliseconds(), direct.mean_milliseconds()


def test_training_step(jobs, record, monkeypatch, tmp_path):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    pairs = [step_times(jobs, tmp_path / str(number)) for number in range(PAIRS)]
    inside, direct = map(statistics.median, zip(*pairs, strict=True))
    excesses = [ours / theirs - 1 for ours, theirs in pairs]
    excess = statistics.median(excesses)
    ours = f"{inside:.1f} ms, {excess:+.1%} ({min(excesses):+.1%} to {max(excesses):+.1%})"
    record("A training step", f"Run directly: {direct:.1f} ms", ours, "+1%", excess <= 0.01)


def test_second_run_of_the_lora_pair(record, tmp_path):
    caches = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
    # Ours starts empty. Downloads are no part of the measure.
    env = {"HF_HOME": str(caches / "huggingface"), "UV_CACHE_DIR": str(caches / "uv")}
    env |= PARSE_ONCE | {"XDG_CACHE_HOME": str(tmp_path / "cache")}

    def pair():
        run = Run.trigger(stack, "lora")
        assert run.wait(timeout=1800) == "success", run.error("fine_tune") + run.error("infer")
        assert_learned(run.xcom("infer"))
        tasks = ("fetch", "fine_tune", "infer")
        installs = sum("Installing" in line for task in tasks for line in run.job_lines(task))
        shared = [path for path in store.glob("*/*") if path.parent.name in ("sources", "data")]
        stamps = {(path, path.stat().st_mtime_ns) for path in shared}
        return installs, stamps, sum(run.task(task)["duration"] for task in tasks)

    with Stack(tmp_path / "home", DAGS, env=env) as stack:
        store = stack.home / "kinetic"
        first_installs, first_stamps, _ = pair()
        installs, stamps, warm = pair()
        shutil.rmtree(tmp_path / "cache" / "airflow-provider-kinetic" / "jax")
        *_, cold = pair()
    # One bundle of code has the corpus, and the other is for the task that fetches the model.
    assert (first_installs, len(first_stamps)) == (1, 2)
    sent = len(stamps - first_stamps)
    ours = f"{installs} installs, {sent} uploads; {warm:.0f} s, or {cold:.0f} s without JAX's cache"
    record("The LoRA pair again", "", ours, "none; a gain", not installs + sent and warm < cold)
