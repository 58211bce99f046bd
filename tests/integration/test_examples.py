"""The DAGs in dags/, and real frameworks in a job."""

import re
from pathlib import Path

import pytest

from dev.runs import Run
from tests.examples import DAGS, TINY_GEMMA_PARAMS, assert_learned


def test_digits_model_learns(airflow):
    run = Run.trigger(airflow, "digits")
    assert run.wait(timeout=600) == "success", run.error("train")
    assert run.xcom("evaluate") > 0.9


@pytest.mark.usefixtures("tiny_models")
def test_tiny_gemma_gives_the_taught_answer_only_after_fine_tuning(airflow, tiny_gemma):
    run = Run.trigger(airflow, "lora", preset=tiny_gemma, **TINY_GEMMA_PARAMS)
    assert run.wait(timeout=600) == "success", run.error("fine_tune") + run.error("infer")
    adapter = Path(run.xcom("fine_tune"))
    assert adapter.is_relative_to(airflow.home / "kinetic" / "outputs")
    assert adapter.is_file()
    assert_learned(run.xcom("infer"))


def test_keras_progress_bar_is_thinned_and_jax_values_are_converted(jobs):
    source = """
        def main():
            import time, keras
            import jax.numpy as jnp
            bar = keras.utils.Progbar(400)
            for step in range(1, 401):
                time.sleep(0.02)
                bar.update(step, [("loss", 1 / step)])
            return jnp.float32(0.5), jnp.arange(2, dtype=jnp.bfloat16)
    """
    assert jobs.run(source, requirements=DAGS / "digits" / "requirements.txt") == [0.5, [0, 1]]
    frames = [line for line in jobs.lines if "/400" in line]
    assert 3 <= len(frames) <= 10
    assert frames[-1].startswith("400/400")
    assert not re.search(r"[\x00-\x1f]", "".join(frames))
