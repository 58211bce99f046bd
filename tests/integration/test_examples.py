"""The DAGs in dags/, and real frameworks in a job."""

import json
import re
import shutil
from pathlib import Path

import pytest

from airflow_provider_kinetic import Data
from dev.runs import Run
from dev.stack import wait_for
from tests.browser import logged_in
from tests.examples import DAGS, TINY_GEMMA_PARAMS, assert_learned
from tests.sizes import TINY_MODEL_ENV


def test_digits_model_learns(airflow):
    run = Run.trigger(airflow, "digits")
    assert run.wait(timeout=600) == "success", run.error("train")
    assert run.xcom("evaluate") > 0.9
    assert {len(metric["steps"]) > 1 for metric in run.tab("train")["metrics"]} == {True}


def test_every_examples_params_have_a_type_and_a_default(airflow):
    wait_for(
        "the examples", lambda: airflow.request("GET", "/dags", dag_id_pattern="retrain")["dags"]
    )
    dags = airflow.request("GET", "/dags", limit=100)["dags"]
    examples = [dag["dag_id"] for dag in dags if not dag["relative_fileloc"].startswith("tests/")]
    assert len(examples) > 10
    for dag_id in examples:
        for name, param in (
            airflow.request("GET", f"/dags/{dag_id}/details")["params"] or {}
        ).items():
            assert param["schema"].get("type"), (dag_id, name)
            assert param["value"] is not None, (dag_id, name)


@pytest.mark.full_size
def test_trigger_form_sends_edited_learning_rates_as_numbers(airflow):
    with logged_in(airflow) as page:
        page.route("**/dagRuns", lambda route: route.abort())
        page.goto(f"{airflow.url}/dags/retrain")
        page.get_by_test_id("trigger-dag-button").click()
        editor = page.locator("#element_learning_rates .view-lines")
        editor.click()
        for key in ("Control+End", "ArrowUp", "End"):
            page.keyboard.press(key)
        page.keyboard.insert_text("5")
        page.get_by_role("spinbutton").fill("3")
        # Up to Airflow 3.3 this is a box that starts ticked, and later one of three choices.
        keep_paused = page.get_by_text("Keep paused")
        (keep_paused if keep_paused.count() else page.get_by_text("Unpause")).click()
        with page.expect_request("**/dagRuns") as sent:
            page.get_by_test_id("trigger-dag-submit").click()
        conf = sent.value.post_data_json["conf"]
    assert conf == {"accelerator": "cpu", "learning_rates": [0.001, 0.015], "epochs": 3}


@pytest.mark.usefixtures("tiny_models")
def test_tiny_gemma_gives_the_taught_answer_only_after_fine_tuning(airflow, tiny_gemma):
    run = Run.trigger(airflow, "lora", preset=tiny_gemma, **TINY_GEMMA_PARAMS)
    assert run.wait(timeout=600) == "success", run.error("fine_tune") + run.error("infer")
    adapter = Path(run.xcom("fine_tune"))
    assert adapter.is_relative_to(airflow.home / "kinetic" / "outputs")
    assert adapter.is_file()
    assert Path(run.xcom("fetch"), "model.weights.h5").is_file()
    assert_learned(run.xcom("infer"))


PLAIN_EMBEDDING = """
    import io, pathlib
    def main(model_name, folder):
        import numpy as np
        from sentence_transformers import SentenceTransformer

        model, saved = SentenceTransformer(model_name), {}
        for file in pathlib.Path(folder).rglob("*.txt"):
            np.save(buffer := io.BytesIO(), model.encode(file.read_text().splitlines()))
            saved[f"{file.relative_to(folder)}/vectors.npy"] = buffer.getvalue().hex()
        return saved
"""


@pytest.mark.full_size
@pytest.mark.usefixtures("tiny_models")
def test_embeddings_equal_a_plain_loops_and_a_later_run_makes_only_the_new(airflow, jobs, tmp_path):
    first = Run.trigger(airflow, "embed_documents")
    assert first.wait(timeout=600) == "success", first.error("fetch") + first.error("embed")

    documents = shutil.copytree(DAGS / "embed/documents", tmp_path / "documents")
    (documents / "trains.txt").write_text("The night train has no dining car.\n")
    later = Run.trigger(airflow, "embed_documents", documents=str(documents))
    assert later.wait(timeout=600) == "success", later.error("embed")
    assert any(line.startswith("Cache hit") for line in later.job_lines("fetch"))
    assert "5 of 5 done (4 reused)" in " ".join(later.job_lines("embed"))

    outputs = Path(later.xcom("embed"))
    index = map(json.loads, (outputs / "_index.jsonl").read_text().splitlines())
    assert [line["value"] for line in index] == [3, 3, 3, 3, 1]
    options = {"requirements": DAGS / "embed/requirements.txt", "env_vars": TINY_MODEL_ENV}
    model_name = "sentence-transformers/all-MiniLM-L6-v2"
    expected = jobs.run(PLAIN_EMBEDDING, model_name, Data(documents), **options)
    found = {str(f.relative_to(outputs)): f.read_bytes().hex() for f in outputs.rglob("*.npy")}
    assert found == expected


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
