"""The Kinetic tab, in Chromium, on an Airflow under a path prefix."""

import io
import json
import random
import re
import shutil
import tarfile
from importlib.metadata import version
from pathlib import Path

import httpx
import pytest
from packaging.version import Version
from playwright.sync_api import expect

from dev.runs import Run
from tests.browser import logged_in, open_tab, open_task, watch_for_problems

MARKUP = "<img src=x onerror=alert(1)>"
# How far to the right the first chart's ink of one colour reaches, as a share of its width.
REACH = """(canvas, [red, green, blue]) => {
    const {data, width} = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    let reach = 0;
    for (let at = 0; at < data.length; at += 4) {
        const distance = Math.hypot(data[at] - red, data[at + 1] - green, data[at + 2] - blue);
        if (data[at + 3] > 100 && distance < 12) reach = Math.max(reach, (at / 4) % width);
    }
    return reach / width;
}"""
ROUTES = ("view", "resources", "provenance", "comparison", "output", "log")
ROUTES += ("differences", "files", "folder", "archive", "lines")
CURVE, RESTART = [0x1F, 0x6F, 0xEB], [0x8B, 0x46, 0xD1]


@pytest.fixture
def page(airflow):
    with logged_in(airflow) as page:
        problems = watch_for_problems(page, airflow)
        yield page
    assert problems == []


@pytest.fixture(scope="module")
def swept(airflow):
    run = Run.trigger(airflow, "swept", run_id="manual__2026-01-01T00:00:00+00:00")
    assert run.wait() == "success"
    return run


def get(airflow, user, path, **query):
    headers = {"Authorization": f"Bearer {airflow.token(user)}"} if user else {}
    return httpx.get(
        f"{airflow.url}/kinetic/{path}", params=query, headers=headers, timeout=120, trust_env=False
    )


def test_running_task_shows_its_curve_its_log_and_a_retry(airflow, page, tmp_path):
    airflow.request("POST", "/variables", {"key": "watched_password", "value": "hunter-0123"})
    run = Run.trigger(airflow, "watched", folder=str(tmp_path))
    open_task(page, run, "train")
    (tmp_path / "1-10").touch()
    expect(page.get_by_text("trained step 10")).to_be_visible()
    (tmp_path / "1-20").touch()
    expect(page.get_by_text("trained step 20")).to_be_visible()

    tab = open_tab(page)
    loss, canvas = tab.locator("figcaption").first, tab.locator("canvas").first
    expect(loss).to_have_text("loss0.05step 20")
    expect(tab.locator("h1 .badge")).to_have_text("running")
    (tmp_path / "1-30").touch()
    expect(loss).to_have_text("loss0.03333step 30")
    assert canvas.evaluate(REACH, CURVE) > 0.9
    assert canvas.evaluate(REACH, RESTART) == 0

    for name in ("end-1", "2-20"):
        (tmp_path / name).touch()
    expect(tab.locator(".attempt .badge")).to_have_text(["failed", "running"])
    expect(loss).to_have_text("loss0.05step 20")
    expect(tab.locator(".attempt").first).to_contain_text(f"ValueError: {MARKUP} ***")
    expect(tab.locator(".attempt").last).to_contain_text("try 2")
    assert 0.4 < canvas.evaluate(REACH, RESTART) < 0.7

    (tmp_path / "end-2").touch()
    expect(tab.locator("h1 .badge")).to_have_text("success")
    expect(tab.locator("#charts .name")).to_have_text(["loss", MARKUP])
    expect(tab.locator("#outputs .row")).to_have_text([f"{MARKUP}.txt2 B"])
    expect(tab.locator("#usage .title")).to_have_text(["CPU", "Memory", "Disk"])
    expect(tab.locator("#account li.preempted")).to_have_text("lost to preemptions0.0 s · 0%")
    expect(tab.locator("#account li.failed")).to_contain_text("lost to failures")
    arguments = tab.locator("#provenance .groups > div", has_text="Arguments")
    expect(arguments.locator("dd")).to_have_text([f'"{tmp_path}"', "***", f'"{MARKUP}"'])
    tab.locator("#provenance summary", has_text="Packages").click()
    expect(tab.locator("#provenance dt", has_text="cloudpickle")).to_be_visible()
    page.context.route("https://wandb.example/**", lambda route: route.fulfill(body="A run"))
    with page.expect_popup() as opened:
        tab.get_by_role("link", name="Weights & Biases run abc123").click()
    assert opened.value.url == "https://wandb.example/team/project/runs/abc123"
    assert run.wait() == "success"
    with page.expect_download() as started:
        tab.get_by_role("link", name="Download the log").click()
    first, second = started.value.path().read_text().split("--- Attempt 2 ---")
    assert "trained step 30" in first
    assert "trained step 20" in second
    assert "hunter-0123" not in first

    tab.get_by_role("button", name="Try 1").click()
    tab.get_by_text("Traceback", exact=True).click()
    expect(tab.locator("#error pre")).to_contain_text('raise ValueError(f"{MARKUP} {password}")')
    expect(tab.locator("h1 .badge")).to_have_text("failed")
    expect(tab.locator("img")).to_have_count(0)


@pytest.mark.full_size
def test_mapped_instance_a_task_of_another_kind_and_the_dark_theme(page, swept):
    open_task(page, swept, "fit", map_index=1)
    tab = open_tab(page)
    expect(tab.locator("#charts b, #values dd")).to_have_text(["4", "NaN"])
    expect(tab.locator("html")).to_have_css("color-scheme", "light")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("html.dark")).to_be_attached()
    expect(tab.locator("html")).to_have_css("color-scheme", "dark")
    open_task(page, swept, "ordinary")
    if Version(version("apache-airflow-core")).release >= (3, 4):
        expect(page.get_by_role("link", name="XCom").first).to_be_visible()
        expect(page.locator("a[href$='/plugin/kinetic']")).to_have_count(0)
    else:
        expect(open_tab(page).locator("#notice")).to_contain_text("does not run on Kinetic")


@pytest.mark.parametrize(
    ("user", "path", "status"),
    [
        *[(None, path, 401) for path in ("static/tab.js", "dags/swept/")],
        *[("guest", path, 403) for path in ("dags/watched/", "dags/~/view")],
        *[("clerk", f"dags/swept/{route}", 403) for route in ROUTES],
        *[("guest", f"dags/watched/{route}", 403) for route in ROUTES],
        *[(None, f"dags/swept/{route}", 401) for route in ROUTES],
        ("guest", "dags/swept/view", 200),
        ("guest", "dags/swept/output", 403),
        ("admin", "static/..%2Froutes.py", 404),
    ],
)
def test_only_who_may_read_a_tasks_log_is_served(airflow, swept, user, path, status):
    query = {"run_id": swept.run_id, "task_id": "fit", "map_index": 0}
    response = get(airflow, user, path, **query, name="model.bin", over="runs")
    assert response.status_code == status
    assert ("job-" in response.text) == (status == 200)


def test_edited_pointer_shows_no_other_tasks_job(airflow, swept):
    entry = {"key": "_kinetic_job", "value": swept.pointer("fit", 0)}
    airflow.request("POST", f"{swept.path}/taskInstances/ordinary/xcomEntries", entry)
    query = {"run_id": swept.run_id, "task_id": "ordinary"}
    view = get(airflow, "admin", "dags/swept/view", **query).json()
    assert view["notice"].startswith("There is no job to show")
    assert get(airflow, "admin", "dags/swept/provenance", **query).json()["sections"] == []


def test_provenance_is_shown_when_the_jobs_records_are_gone(airflow, swept, tmp_path):
    records = airflow.home / "kinetic" / "jobs" / swept.tab("fit", map_index=0)["id"]
    query = {"run_id": swept.run_id, "task_id": "fit", "map_index": 0}
    shutil.move(records, tmp_path / "aside")
    try:
        sections = dict(get(airflow, "guest", "dags/swept/provenance", **query).json()["sections"])
    finally:
        shutil.move(tmp_path / "aside", records)
    assert dict(sections["Arguments"])["rate"] == "1"
    assert dict(sections["Job"])["state"] == "success"


@pytest.fixture(scope="module")
def compared(airflow):
    run = Run.trigger(airflow, "compared")
    assert run.wait() == "success"
    return run


def test_model_is_downloaded_and_the_tab_fits_a_phone(page, compared):
    open_task(page, compared, "tune", map_index=1)
    tab = open_tab(page)
    expect(tab.locator("#values dd")).to_have_text(["0.99997", "16"])
    expect(tab.locator("#outputs .row").first).to_have_text("model.bin1.0 MB")
    assert "2 file(s), 1.0 MB" in compared.summary("tune", map_index=1)[-1]
    for name, content in [
        ("model.bin", random.Random(16).randbytes(999_970)),
        ("report page.html", b"<script>alert(1)</script>"),
    ]:
        with page.expect_download() as started:
            tab.get_by_role("link", name=name).click()
        download = started.value
        assert (download.suggested_filename, download.path().read_bytes()) == (name, content)

    page.goto(tab.owner.element_handle().content_frame().url)
    page.set_viewport_size({"width": 400, "height": 900})
    assert page.locator(".attempt .bar").bounding_box()["width"] > 300
    assert page.evaluate("document.documentElement.scrollWidth") <= 400


@pytest.mark.full_size
def test_failed_job_offers_its_files_and_its_last_commit_and_says_which_is_which(airflow, page):
    run = Run.trigger(airflow, "spoiled")
    assert run.wait() == "failed"
    open_task(page, run, "overwrite")
    outputs = open_tab(page).locator("#outputs, #commit")
    expect(outputs.locator("h2")).to_have_text(["Outputs", "Last commit"])
    expect(outputs.locator("p")).to_contain_text(["may be half-written", "last commit, number 1"])
    downloaded = []
    for link in outputs.get_by_role("link", name="model.bin").all():
        with page.expect_download() as started:
            link.click()
        downloaded.append(started.value.path().read_text())
    assert downloaded == ["ha", "whole"]


def output_of(run, name, map_index=0):
    query = {"run_id": run.run_id, "task_id": "tune", "map_index": map_index, "name": name}
    headers = {"Authorization": f"Bearer {run.stack.token('admin')}"}
    url = f"{run.stack.url}/kinetic/dags/compared/output"
    return httpx.stream("GET", url, params=query, headers=headers, timeout=120, trust_env=False)


def status_of(run, name, map_index=0):
    with output_of(run, name, map_index) as response:
        return response.status_code


def unpack(response):
    with tarfile.open(fileobj=io.BytesIO(response.content)) as archive:
        return archive.getnames()


def test_nothing_but_the_jobs_own_outputs_is_served(airflow, compared):
    own, other = (Path(compared.tab("tune", map_index=n)["output_uri"]) for n in (0, 1))
    first_instance = {"run_id": compared.run_id, "task_id": "tune", "map_index": 0}
    whole = unpack(get(airflow, "admin", "dags/compared/archive", **first_instance))
    assert f"{own.name}/model.bin" in whole
    (own / "link").symlink_to(airflow.home / "airflow.cfg")
    names = [
        f"../{other.name}/model.bin",
        str(other / "model.bin"),
        "link",
        "",
        ".",
        "a\0",
        "x" * 999,
    ]
    assert {status_of(compared, name) for name in names} == {404}
    # The link breaks the archive off. The server may still end its answer as if it were whole.
    with pytest.raises((httpx.RemoteProtocolError, tarfile.ReadError, EOFError)):
        unpack(get(airflow, "admin", "dags/compared/archive", **first_instance))
    with output_of(compared, "report page.html") as response:
        assert response.headers["Content-Type"] == "application/octet-stream"
        assert response.headers["Content-Disposition"].startswith("attachment")

    # A job can rewrite its own record.
    record = airflow.home / "kinetic" / "jobs" / other.name / "attempts" / "000001.json"
    before = record.read_text()
    for place, name in [(airflow.home, "airflow.cfg"), (own, "model.bin"), ("gs://other", "a")]:
        record.write_text(json.dumps(json.loads(before) | {"output_uri": str(place)}))
        assert status_of(compared, name, map_index=1) == 404
    record.write_text(before)


def test_store_that_only_an_edited_pointer_names_opens_no_other_files(airflow, compared, tmp_path):
    pointer = compared.pointer("tune", 3)
    job = Path("jobs", pointer["job_id"])
    shutil.copytree(airflow.home / "kinetic" / job, tmp_path / job)
    (private := tmp_path / "private").mkdir()
    (private / "model.bin").write_bytes(bytes(999_970))
    for document in (tmp_path / job).rglob("*.json"):
        outputs = f"{pointer['store']}/outputs/{job.name}"
        document.write_text(document.read_text().replace(outputs, str(private)))
    path = f"{compared.path}/taskInstances/tune/xcomEntries/_kinetic_job"
    edited = pointer | {"conn_id": "rehearsal", "store": str(tmp_path), "output_dir": str(private)}
    airflow.request("PATCH", path, {"value": edited, "map_index": 3})
    assert compared.tab("tune", map_index=3)["output_uri"] == str(private)
    assert status_of(compared, "model.bin", map_index=3) == 404
    airflow.request("PATCH", path, {"value": pointer, "map_index": 3})
    assert status_of(compared, "model.bin", map_index=3) == 200


@pytest.mark.full_size
def test_error_before_submission_a_moved_store_and_a_cleared_task(airflow, page, tmp_path):
    def set_store(method, path, name):
        extra = json.dumps({"target": "local", "store": str(tmp_path / name)})
        body = {"connection_id": "misplaced", "conn_type": "kinetic", "extra": extra}
        airflow.request(method, path, body)

    set_store("POST", "/connections", "first")
    run = Run.trigger(airflow, "misplaced", corpus=str(tmp_path / "corpus"))
    assert run.wait() == "failed"
    open_task(page, run, "rehearse")
    tab = open_tab(page)
    expect(tab.locator("#error")).to_contain_text(f"ConfigurationError: Data('{tmp_path}/corpus')")

    (tmp_path / "corpus").write_text("text")
    run.clear()
    expect(tab.locator("h1 .badge")).to_have_text(["success", "rehearsal"])
    expect(tab.locator("#headline")).to_contain_text("No TPU was used")
    set_store("PATCH", "/connections/misplaced", "second")
    assert run.wait() == "success"
    assert run.tab("rehearse")["state"] == "success"
    tab.get_by_role("button", name="Recent runs").click()
    expect(tab.locator("#finals .badge")).to_have_text(["success"])
    tab.get_by_role("button", name="This job").click()

    airflow.request("PATCH", "/dags/misplaced", {"is_paused": True})
    run.clear()
    expect(tab.locator("#notice")).to_contain_text(
        "cleared, and has not run again. Its DAG is paused"
    )
    expect(tab.locator("header")).to_be_hidden()
    tab.get_by_role("button", name="Try 2").click()
    expect(tab.locator("#headline")).to_contain_text("The task was cleared after this try.")
    tab.get_by_role("button", name="Try 1").click()
    expect(tab.locator("#error")).to_contain_text("ConfigurationError")


@pytest.mark.full_size
def test_batch_job_shows_its_progress_and_its_shards_files(airflow, page, tmp_path):
    out = airflow.home / "kinetic" / "shouted"  # The tab serves no directory outside the store.
    run = Run.trigger(airflow, "batched", out=str(out), signal=str(tmp_path / "go"))
    open_task(page, run, "shout")
    tab = open_tab(page)
    counts = tab.locator("#shards li")
    expect(counts).to_have_text(["computed2", "reused0", "failed1", "left1"])
    expect(tab.locator("#shards .amount")).to_contain_text("2 of 4 done")
    expect(tab.locator("#facts")).to_contain_text("cpu, 2 workers")
    (tmp_path / "go").touch()
    expect(tab.locator("h1 .badge")).to_have_text("success")
    expect(counts).to_have_text(["computed3", "reused0", "failed1", "left0"])
    expect(tab.locator("#account h2")).to_have_text("Machine time per worker")
    with page.expect_download() as started:
        tab.get_by_role("link", name="Download all").click()
    with tarfile.open(started.value.path()) as archive:
        loud = [archive.extractfile(each).read() for each in archive if each.name.endswith(".txt")]
    assert loud == [b"ONE", b"TWO", b"LAST"]
    assert run.wait() == "success"
    assert "Shards: 3 of 4 done (0 reused), 1 failed" in run.summary("shout")
    log = get(airflow, "admin", "dags/batched/log", run_id=run.run_id, task_id="shout").text
    assert re.search(r"^\[worker \d\] shouted last$", log, re.MULTILINE)
