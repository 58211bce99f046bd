"""A job's files, log, provenance and stacks in the tab."""

import hashlib
import json
import os
import random
import re
import signal
import subprocess
import tarfile
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import psutil
import pytest
from playwright.sync_api import expect

from dev.runs import Run
from dev.stack import wait_for
from tests.browser import open_tab, open_task
from tests.folders import bytes_by_name
from tests.sizes import IS_FULL_SIZE

MARKUP = "<img src=x onerror=alert(1)>"
MODEL = {
    f"{part}/{name}": f"{part} {name}".encode()
    for part in ("encoder", "decoder", "tokenizer", "vae")
    for name in ("config.json", *(f"weights-{number}.bin" for number in range(6)))
} | {"serve.sh": b"#!/bin/sh", f"{MARKUP}/{MARKUP}.html": b"<script>alert(1)</script>"}


def start_runs(deployment):
    return SimpleNamespace(
        moved=Run.trigger(deployment, "moved_aside"),
        earlier=Run.trigger(deployment, "files", label="plain"),
        export=Run.trigger(deployment, "files", label=MARKUP),
        hanging=Run.trigger(deployment, "hanging"),
    )


@pytest.fixture(scope="module")
def exported(runs):
    for run in (runs.earlier, runs.export):
        assert run.wait() == "success", run.error("export")
    return runs.export


def visit(page, run, task_id):
    open_task(page, run, task_id)
    return open_tab(page)


def download(link):
    with link.page.expect_download() as started:
        link.click()
    return started.value


def unpacked(link, target):
    """Download an archive, and return the one folder that tar makes of it."""
    target.mkdir()
    archive = download(link)
    subprocess.run(["tar", "xf", archive.path()], cwd=target, check=True)
    (folder,) = target.iterdir()
    assert archive.suggested_filename == f"{folder.name}.tar.gz"
    return folder


def request(run, task_id, route, user="admin", method="GET", headers=None, **query):
    headers = {"Authorization": f"Bearer {run.stack.token(user)}", **(headers or {})}
    query |= {"run_id": run.run_id, "task_id": task_id}
    url = f"{run.stack.url}/kinetic/dags/{run.dag_id}/{route}"
    return httpx.stream(method, url, params=query, headers=headers, timeout=120, trust_env=False)


def status_of(*args, **options):
    with request(*args, **options) as response:
        return response.status_code


def test_model_folder_comes_as_one_archive(exported, browse, tmp_path):
    assert any("DEFERRED" in entry["event"] for entry in exported.log("export"))
    outputs = visit(browse(), exported, "export").locator("#outputs")
    expect(outputs.locator(".row code")).to_have_text(["empty/", "latest/", "model/"])
    model = unpacked(outputs.get_by_role("link", name="Download model/"), tmp_path / "model")
    assert (model.name, bytes_by_name(model)) == ("model", MODEL)
    assert [path.name for path in model.rglob("*.*") if os.access(path, os.X_OK)] == ["serve.sh"]
    whole = unpacked(outputs.get_by_role("link", name="Download all"), tmp_path / "all")
    assert (str((whole / "latest").readlink()), (whole / "empty").is_dir()) == ("model", True)
    assert bytes_by_name(whole / "model") == MODEL

    for folder in ("model/", f"{MARKUP}/"):
        outputs.get_by_text(folder, exact=True).click()
    page = download(outputs.get_by_role("link", name=f"{MARKUP}.html"))
    assert page.path().read_bytes() == b"<script>alert(1)</script>"


def test_viewer_reads_the_log_and_what_differs_and_gets_no_file(exported, runs, browse):
    tab = visit(browse("viewer"), exported, "export")
    expect(tab.locator("#outputs")).to_contain_text("needs the right to edit this DAG")
    expect(tab.locator("#outputs a")).to_have_count(0)
    assert status_of(exported, "export", "archive", "viewer") == 403

    tab.get_by_role("heading", name="Log", exact=True).click()
    lines = tab.locator("#log-lines")
    expect(lines).to_contain_text(f"line 2999 {MARKUP}")
    tab.get_by_role("button", name="Start").click()
    expect(lines).to_contain_text(f"line 0 {MARKUP}")
    read, later = lines.text_content(), tab.get_by_role("button", name="Later")
    while later.is_enabled():
        shown = tab.locator("#log-controls span").text_content()
        later.click()
        expect(tab.locator("#log-controls span")).not_to_have_text(shown)
        read += f"\n{lines.text_content()}"
    assert re.findall(r"^line (\d+) ", read, re.MULTILINE) == list(map(str, range(3000)))

    tab.get_by_text("What differs from the previous run").click()
    expect(tab.locator(".differences a")).to_have_text(runs.earlier.run_id)
    expect(tab.locator(".differences dt")).to_have_text(["Arguments: label"])
    expect(tab.locator(".differences dd")).to_have_text(f'"plain" → "{MARKUP}"')
    expect(tab.locator("img")).to_have_count(0)


def test_only_who_may_download_sees_the_lines_of_a_changed_file(exported, runs, browse):
    minio = exported.stack.minio
    key = f"ui/provenance/{runs.earlier.tab('export')['id']}/job.json"
    before = minio.read(f"s3://jobs/{key}")
    edited = json.loads(before)
    edited["code"]["unsent"] = {"notes.txt": f"private {MARKUP}"}
    minio.boto().put_object(Bucket="jobs", Key=key, Body=json.dumps(edited))
    tab = visit(browse(), exported, "export")
    tab.get_by_text("What differs from the previous run").click()
    expect(tab.locator(".differences .removed")).to_have_text(f"-private {MARKUP}")
    with request(exported, "export", "differences", "viewer") as response:
        seen = response.read()
    minio.boto().put_object(Bucket="jobs", Key=key, Body=before)
    assert (b"notes.txt" in seen, b"private" in seen) == (True, False)


@pytest.mark.full_size
def test_long_folder_is_cut_short_and_a_name_is_found_by_its_start(exported, runs, browse):
    folder = runs.earlier.tab("export")["output_uri"].removeprefix("s3://jobs/")
    boto, keys = exported.stack.minio.boto(), [f"{folder}/shards/{n:03}/out" for n in range(510)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda key: boto.put_object(Bucket="jobs", Key=key), keys))
    outputs = visit(browse(), runs.earlier, "export").locator("#outputs")
    outputs.get_by_text("shards/", exact=True).click()
    expect(outputs).to_contain_text("Only the first 500 are listed.")
    outputs.get_by_label("Names that start with").fill("509")
    expect(outputs.locator(".level code")).to_have_text(["509/"])


def test_hung_jobs_show_their_last_progress_and_stacks(runs, browse):
    page, run = browse(), runs.hanging
    tab = visit(page, run, "silent")
    expect(tab.locator("#last-progress")).to_have_text(re.compile(r"^Last reported [^,]+ ago$"))
    tab.get_by_role("button", name="Show the stacks").click()
    expect(tab.locator("#stacks p")).to_contain_text("host 0 waits in `wait` at files.py")
    expect(tab.locator("#stacks pre")).to_contain_text("wait()  # <b>silently</b>")

    tab = visit(page, run, "printing")
    expect(tab.locator("#last-progress")).to_contain_text("but only output. Last metric or commit")
    tab.get_by_role("button", name="Show the stacks").click()
    expect(tab.locator("#stacks pre")).to_contain_text("wait()  # while a thread prints")

    own_page = {"X-Requested-With": "Kinetic"}
    assert status_of(run, "silent", "stacks", "viewer", "POST", own_page) == 403
    assert status_of(run, "silent", "stacks", "admin", "POST") == 403
    assert status_of(run, "silent", "stacks", "admin", "GET", own_page) == 405


def test_commit_of_a_deferred_task_is_downloaded_before_and_after_a_mark(runs, browse, tmp_path):
    run = runs.hanging
    wait_for("the task to defer", lambda: run.task("printing")["state"] == "deferred")
    tab = visit(browse(), run, "printing")
    commit = unpacked(tab.locator("#commit").get_by_text("Download all"), tmp_path / "running")
    assert bytes_by_name(commit) == {"checkpoint/step": b"100"}
    run.stack.request("PATCH", run.path, {"state": "failed"})
    expect(tab.locator("h1 .badge")).to_have_text("stopped")
    expect(tab.locator("#progress")).to_be_hidden()
    expect(tab.locator("#outputs")).to_contain_text("This is the job's last commit, number 1.")
    outputs = unpacked(tab.locator("#outputs").get_by_text("Download all"), tmp_path / "stopped")
    assert bytes_by_name(outputs) == {"checkpoint/step": b"100"}


def test_files_of_a_failed_and_of_a_cleared_try_are_downloaded(runs, browse, tmp_path):
    run = runs.moved
    assert run.wait() == "failed"
    run.clear()
    tab = visit(browse(), run, "train")
    expect(tab.locator("h1 .badge")).to_have_text("success")
    left = run.stack.minio.boto().list_objects_v2(Bucket="models", Prefix="moved-aside/")
    assert [each["Key"] for each in left["Contents"]] == [f"moved-aside/{run.run_id}/try-3/model"]
    for number in (1, 2, 3):
        tab.get_by_role("button", name=f"Try {number}").click()
        expect(tab.locator("#outputs .row code")).to_have_text([f"try-{number}/"])
        folder = unpacked(tab.get_by_role("link", name="Download all"), tmp_path / str(number))
        assert bytes_by_name(folder) == {f"try-{number}/model": b"made in try %d" % number}


def test_large_archive_has_the_right_bytes_and_leaves_the_servers_memory_flat(
    runs, exported, deployment, tmp_path
):
    run, mebibytes = runs.earlier, 1024 if IS_FULL_SIZE else 160
    folder = run.tab("export")["output_uri"].removeprefix("s3://jobs/")
    boto, source, digests = deployment.minio.boto(), random.Random(0), {}
    # Half of it is one file, and the rest is in files that are small enough to be read ahead.
    for number, size in enumerate([mebibytes // 2, *[1] * (mebibytes // 2)]):
        content = b"".join(source.randbytes(2**20) for _ in range(size))
        boto.put_object(Bucket="jobs", Key=f"{folder}/large/{number}", Body=content)
        digests[f"large/{number}"] = hashlib.sha256(content).digest()
    server = psutil.Process(deployment.processes["api-server"].pid).children(recursive=True)
    sizes = [sum(each.memory_info().rss for each in server)]
    with (
        request(run, "export", "archive", name="large") as response,
        (tmp_path / "archive").open("wb") as file,
    ):
        for block in response.iter_raw(2**22):
            file.write(block)
            sizes.append(sum(each.memory_info().rss for each in server))
    growth, seconds = (max(sizes) - sizes[0]) / 2**20, response.elapsed.total_seconds()
    print(f"{mebibytes} MiB in {seconds:.1f} s; the API server grew by {growth:.0f} MiB")
    with tarfile.open(tmp_path / "archive") as archive:
        files = ((each.name, archive.extractfile(each)) for each in archive if each.isfile())
        assert {name: hashlib.file_digest(f, "sha256").digest() for name, f in files} == digests
    (tmp_path / "archive").unlink()
    assert growth < 80


@pytest.mark.full_size
def test_site_without_downloads_offers_none(exported, deployment, browse, monkeypatch):
    def restart():
        deployment.stop("api-server", signal.SIGKILL)
        deployment.start("api-server")
        health = f"{deployment.url}/api/v2/monitor/health"
        wait_for("Airflow", lambda: httpx.get(health, timeout=120, trust_env=False).is_success)

    variables, switch = deployment.variables, {"AIRFLOW__KINETIC__DOWNLOADS": "false"}
    monkeypatch.setattr(deployment, "variables", lambda name: variables(name) | switch)
    restart()
    try:
        tab = visit(browse(), exported, "export")
        tab.locator("#outputs").get_by_text("model/", exact=True).click()
        expect(tab.get_by_text("serve.sh")).to_be_visible()
        expect(tab.locator("#outputs")).to_contain_text("Downloads are turned off")
        expect(tab.locator("a[download]")).to_have_count(0)
        for route in ("output", "archive", "log"):
            assert status_of(exported, "export", route, name="model/serve.sh") == 403
    finally:
        monkeypatch.undo()
        restart()
