"""Jobs in pods, from an Airflow whose components share no disk."""

import hashlib
import importlib
import json
import pickle
import shutil
import time
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect

from dev.runs import Run
from dev.stack import wait_for
from tests.browser import open_tab, open_task
from tests.cluster import images
from tests.cluster.production.deployment import COMMANDS
from tests.examples import DAGS, TINY_GEMMA_PARAMS, assert_learned
from tests.sizes import TINY_MODEL_ENV

PRINTED = [*(f"epoch {number}" for number in range(100)), "waiting"]


@pytest.fixture(scope="module")
def acme():
    """The jobs' own package, in plain Python. It takes seconds to import."""
    return importlib.import_module("tests.cluster.production.repository.src.acme")


@pytest.fixture
def extra(fields, s3_fields):
    return {**fields, **s3_fields, "kubernetes_conn_id": "cluster"}


@pytest.fixture
def production(deployment, namespace, extra, minio, acme):
    minio.boto().put_object(Bucket="models", Key="base.pkl", Body=pickle.dumps(acme.new_model()))
    deployment.set_connection("cluster", **json.loads(namespace.connection()))
    for name in COMMANDS.keys() - deployment.processes.keys():
        deployment.start(name)
    deployment.set_connection("kinetic_default", conn_type="kinetic", extra=extra)
    yield deployment
    namespace.await_empty()


def allow(run, step, order=b""):
    """Let the run's training begin or end."""
    run.stack.minio.boto().put_object(Bucket="models", Key=f"{run.run_id}/{step}", Body=order)


def component_that_logged(run, text):
    """Wait until a component has a line of the run's on its own disk, and return its name."""

    def find():
        assert not run.final_state(), run.error("fine_tune")
        disks = run.stack.disks
        for file in disks.glob(f"*/home/airflow/logs/*/run_id={run.run_id}/*/*.log"):
            if text in file.read_text():
                return file.relative_to(disks).parts[0]
        return None

    return wait_for(f"the line {text!r}", find, 400)


def destroy_worker_and_triggerer(run, after_line):
    """Destroy the two that have logged for `fine_tune`, and return their names."""
    wait_for("a trigger", lambda: run.final_state() or run.task("fine_tune")["triggerer_job"], 300)
    task, airflow = run.task("fine_tune"), run.stack
    assert task["state"] == "deferred", run.error("fine_tune")
    hosts = task["hostname"], task["triggerer_job"]["hostname"]
    names = [airflow.component_at(host) for host in hosts]
    allow(run, "begin")
    component_that_logged(run, after_line)
    time.sleep(5)  # Until the triggerer has saved how far it got, so that no other repeats it.
    for name in names:
        airflow.destroy(name)
    return names


def from_tab(run, user, route, task_id="fine_tune", **query):
    airflow = run.stack
    headers = {"Authorization": f"Bearer {airflow.token(user)}"} if user else {}
    query |= {"run_id": run.run_id, "task_id": task_id}
    url = f"{airflow.url}/kinetic/dags/{run.dag_id}/{route}"
    return httpx.get(url, params=query, headers=headers, timeout=120, trust_env=False)


def last_lines(run, task_id):
    """Return what the provider logged after the task had resumed, but for the summary."""
    entries = run.log(task_id)
    resumed_at = max(n for n, e in enumerate(entries) if e["event"] == "::group::Pre Execute")
    said = (e["event"] for e in entries[resumed_at:] if e.get("filename") == "log_tail.py")
    return [line for text in said for line in text.split("\n")]


def lineage(run, task_id, kind):
    """Return the inputs and the outputs of a task's one event of a kind, as URIs."""
    (event,) = (e for e in run.stack.lineage(run, task_id) if e["eventType"] == kind)
    return tuple(
        [f"{dataset['namespace']}/{dataset['name']}" for dataset in event[side]]
        for side in ("inputs", "outputs")
    )


def test_pair_loses_nothing_with_a_worker_and_a_triggerer(production, acme, browse):
    run = Run.trigger(production, "pair")
    destroy_worker_and_triggerer(run, after_line="waiting")
    allow(run, "end")
    plain = acme.new_model()
    for _ in range(100):
        acme.train_one_epoch(plain)
    assert run.wait(600) == "success", run.error("fine_tune") + run.error("infer")
    assert run.xcom("infer") == acme.predict(plain)
    assert run.task("fine_tune")["try_number"] == 1

    model = run.xcom("fine_tune")
    outputs = model.removesuffix("/model.pkl")
    assert "epoch 0" not in json.dumps(run.log("fine_tune"))  # It went with the triggerer.
    tail = last_lines(run, "fine_tune")
    assert [line for line in tail if line in PRINTED][-10:] == PRINTED[-10:]
    assert outputs.rpartition("/")[2] in "".join(line for line in tail if "s3://jobs/" in line)
    whole = from_tab(run, "viewer", "log").text.splitlines()
    assert [line for line in whole if line in PRINTED] == PRINTED

    assert lineage(run, "fine_tune", "COMPLETE") == (
        ["s3://models/labels", "s3://models/base.pkl"],
        ["s3://models/digits", outputs, model],
    )
    assert lineage(run, "infer", "COMPLETE")[0] == [model]
    facet = production.lineage(run, "infer")[-1]["run"]["facets"]["kinetic_job"]
    provenance = json.loads(production.minio.read(facet["provenance_uri"]))
    assert provenance["job_id"] == facet["job_id"]
    assert [each["made_by"] for each in provenance["inputs"]] == [[outputs.rpartition("/")[2]]]
    assert len(provenance["code"]["bundle_version"]) == 40

    downloads = [from_tab(run, user, "output", name="model.pkl") for user in (None, "viewer")]
    assert [response.status_code for response in downloads] == [401, 403]
    page = browse()
    open_task(page, run, "fine_tune")
    tab = open_tab(page)
    expect(tab.locator("h1 .badge")).to_have_text("success")
    with page.expect_download() as download:
        tab.get_by_role("link", name="model.pkl").click()
    assert Path(download.value.path()).read_bytes() == production.minio.read(model)


@pytest.mark.full_size
def test_missing_connection_fails_and_trains_in_no_worker(production):
    production.request("DELETE", "/connections/kinetic_default")
    run = Run.trigger(production, "cached")
    assert run.wait() == "failed"
    assert "kinetic_default" in run.error("count")
    assert list(production.disks.glob("worker-*/home/airflow/kinetic")) == []


@pytest.mark.full_size
def test_retry_on_another_worker_takes_over_and_a_failure_has_no_output(production, namespace):
    run = Run.trigger(production, "blocking")
    allow(run, "begin")
    production.destroy(component_that_logged(run, "waiting"))
    (pod,) = namespace.get("pods", "job-id")
    component_that_logged(run, "Attaching to job-")
    assert namespace.get("pods", "job-id")[0]["metadata"]["uid"] == pod["metadata"]["uid"]
    allow(run, "end", b"fail")
    assert run.wait() == "failed"
    wait_for("the log's upload", lambda: "The test said so." in run.error("fine_tune", 2))
    assert [line for line in run.job_lines("fine_tune", 2) if line in PRINTED] == PRINTED
    events = production.lineage(run, "fine_tune")
    assert events[-1]["eventType"] == "FAIL"
    assert [dataset["name"] for dataset in events[-1]["inputs"]] == ["labels", "base.pkl"]
    assert [dataset["name"] for dataset in events[-1]["outputs"]] == ["digits"]


@pytest.mark.full_size
def test_job_is_stopped_though_its_own_triggerer_is_gone(production, namespace):
    run = Run.trigger(production, "pair")
    destroy_worker_and_triggerer(run, after_line="waiting")
    production.request("PATCH", run.path, {"state": "failed"})
    namespace.await_empty()
    wait_for("the tab to say so", lambda: run.tab("fine_tune")["state"] == "stopped")


@pytest.mark.full_size
def test_cache_holds_across_commits_until_one_changes_the_code(production):
    def count():
        run = Run.trigger(production, "cached")
        assert run.wait() == "success", run.error("count")
        return run.xcom("count"), run.tab("count")["is_cached"]

    assert count() == (3, False)
    (production.repository / "README.md").write_text("News")
    production.publish("cached")
    assert count() == (3, True)
    module = production.repository / "lib" / "counting.py"
    module.write_text(module.read_text().replace("text.split()", "text"))
    production.publish("cached")
    assert count() == (len("one two three\n"), False)


@pytest.mark.full_size
def test_lora_example_learns_though_a_worker_and_a_triggerer_are_lost(
    production, extra, image, tiny_gemma, tmp_path
):
    file = shutil.copytree(DAGS / "lora", production.repository / "dags" / "lora") / "lora.py"
    source = file.read_text().replace("import Param,", "import Asset, Param,")
    outlet = 'outlets=[Asset("s3://models/adapter")]'
    file.write_text(source.replace(")\ndef fine_tune", f", {outlet})\ndef fine_tune"))
    production.publish("lora")
    preset = Path(tiny_gemma)
    content = b"".join(file.read_bytes() for file in sorted(preset.rglob("*.*")))
    version = hashlib.sha256(content).hexdigest()
    with_preset = images.with_folder("gemma", image, preset, "/preset", tmp_path, version)
    extra |= {"base_image": with_preset, "env": extra["env"] | TINY_MODEL_ENV}
    production.set_connection("kinetic_default", conn_type="kinetic", extra=extra)
    run = Run.trigger(production, "lora", preset="/preset", **TINY_GEMMA_PARAMS)
    destroy_worker_and_triggerer(run, after_line="Epoch 1/")
    assert run.wait(900) == "success", run.error("fine_tune") + run.error("infer")
    assert_learned(run.xcom("infer"))
    assert "Epoch 60/60" in last_lines(run, "fine_tune")
    whole = from_tab(run, "viewer", "log").text.splitlines()
    epochs = [line for line in whole if line.startswith("Epoch ")]
    assert epochs == [f"Epoch {number}/60" for number in range(1, 61)]
    inputs, outputs = lineage(run, "fine_tune", "COMPLETE")
    (corpus,) = set(inputs) - {run.xcom("fetch")}
    assert corpus.endswith("/dags/lora/corpus")
    assert (outputs[0], outputs[-1]) == ("s3://models/adapter", run.xcom("fine_tune"))
