"""The tab's "Recent runs" and "All instances", and what its address keeps."""

import json
import re
from datetime import datetime, timedelta
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import pytest
from playwright.sync_api import expect

from dev.runs import Run
from dev.stack import wait_for
from tests.browser import open_tab, open_task, tab_of

# How much of a canvas's height lies between the highest and the lowest ink of one colour.
SPREAD = """(canvas, [red, green, blue]) => {
    const {width, height} = canvas;
    const {data} = canvas.getContext("2d").getImageData(0, 0, width, height);
    const rows = [];
    for (let at = 0; at < data.length; at += 4) {
        const distance = Math.hypot(data[at] - red, data[at + 1] - green, data[at + 2] - blue);
        if (data[at + 3] > 100 && distance < 12) rows.push(Math.floor(at / 4 / width));
    }
    return rows.length && (rows.at(-1) - rows[0]) / height;
}"""
SECOND_LINE, THIRD_LINE = [0xD9, 0x65, 0x0B], [0x17, 0x80, 0x3D]
ROUTES = ("view", "resources", "provenance", "comparison", "differences", "files", "lines", "log")
NIGHTS = {
    "good": {},
    "typo": {"accelerator": "gpu-l44"},
    "flaky": {"is_flaky": True},
    "manual__2026-01-01T00:00:00+00:00": {"accelerator": "tpu-v9"},
}


def start_runs(deployment):
    baseline = Run.trigger(deployment, "baseline", "first")
    nights = {name: Run.trigger(deployment, "nightly", name, **NIGHTS[name]) for name in NIGHTS}
    return SimpleNamespace(baseline=baseline, nights=nights)


@pytest.fixture(scope="module", autouse=True)
def sweep(runs, deployment):
    assert runs.baseline.wait() == "success", runs.baseline.error("fit", map_index=0)
    return Run.trigger(deployment, "sweep")


@pytest.fixture(scope="module")
def nights(runs):
    assert [run.wait() for run in runs.nights.values()] == ["success", "failed"] * 2
    return runs.nights


def column(tab, number):
    return tab.locator(f"#finals tr:not(.note) td:nth-child({number})")


def test_address_keeps_the_try_view_metric_and_order_and_times_are_airflows(nights, browse):
    page = browse(timezone_id="America/Los_Angeles")
    open_task(page, nights["flaky"], "train")
    tab = open_tab(page)
    tab.get_by_role("button", name="Try 1").click()
    tab.get_by_role("button", name="Recent runs").click()
    tab.get_by_label("Metric").select_option("accuracy")
    tab.get_by_role("button", name="params.is_flaky").click()
    expect(tab.locator("#curves .name")).to_have_text(["flaky", "good"])

    page.get_by_role("button", name=re.compile(r"^-0[78]:00$")).click()
    page.get_by_role("dialog").get_by_role("combobox").fill("Asia/Tokyo")
    page.get_by_role("option", name="Asia/Tokyo").first.click()
    good = nights["good"]
    began = datetime.fromisoformat(good.stack.request("GET", good.path)["run_after"])
    in_tokyo = f"{began.astimezone(ZoneInfo('Asia/Tokyo')):%Y-%m-%d %H:%M:%S}"
    expect(column(tab, 2).first).to_have_text(in_tokyo)

    page.reload()
    expect(tab.locator("#curves .title")).to_have_text("accuracy")
    expect(tab.locator("th[aria-sort]")).to_have_text("params.is_flaky")
    expect(column(tab, 4)).to_have_text(["False", "True", "–", "–"])  # noqa: RUF001
    expect(column(tab, 2).first).to_have_text(in_tokyo)
    tab.get_by_role("button", name="This job").click()
    expect(tab.get_by_role("button", name="Try 1")).to_have_attribute("aria-pressed", "true")
    expect(tab.locator("h1 .badge")).to_have_text("failed")
    submitted = tab.locator("#provenance dt:text-is('submitted') + dd").inner_text()
    submitted_at = datetime.fromisoformat(submitted).replace(tzinfo=ZoneInfo("Asia/Tokyo"))
    assert abs(submitted_at - began) < timedelta(hours=1)


def test_every_run_has_a_row_with_its_state_and_error(nights, browse, deployment):
    bucket, job_id = deployment.minio.boto(), nights["good"].pointer("train")["job_id"]
    for each in bucket.list_objects_v2(Bucket="jobs", Prefix=f"ui/jobs/{job_id}/")["Contents"]:
        bucket.delete_object(Bucket="jobs", Key=each["Key"])
    page = browse("viewer-of-nightly")
    open_task(page, nights["typo"], "train")
    tab = open_tab(page)
    tab.get_by_role("button", name="Recent runs").click()
    expect(tab.locator("#compared")).to_have_text("4 runs · 2 failed · 1 retried")
    expect(column(tab, 1)).to_have_text(list(reversed(NIGHTS)))
    expect(column(tab, 3)).to_have_text(["failed", "success"] * 2)
    expect(column(tab, 4).last).to_have_text("False")
    expect(tab.locator("#finals .note")).to_contain_text(
        [
            "accelerator='tpu-v9' is not known",
            "Try 1 failed: OSError: <img src=x onerror=alert(1)>",
            "accelerator='gpu-l44' is not known",
            "Its job has been pruned",
        ]
    )
    tab.get_by_role("link", name="Try 1").click()
    expect(tab.locator("#error")).to_contain_text("OSError")


def test_sweep_shows_what_differs_a_diverging_curve_and_its_cache_hits(sweep, browse):
    assert sweep.wait() == "failed"
    page = browse()
    open_task(page, sweep, "fit", map_index=2)
    tab = open_tab(page)
    tab.get_by_role("button", name="All instances").click()
    leaves = ["config.optimizer.schedule.peak.rate", "config.layers[49]"]
    expect(tab.locator("#finals th")).to_have_text(["#", "State", *leaves, "loss", "Time"])
    labels = [
        "#0 rate=0.1, layers[49]=10",
        "#1 rate=0.1, layers[49]=20",
        "#2 rate=3, layers[49]=10",
    ]
    expect(tab.locator("#curves .name")).to_have_text(labels)
    expect(column(tab, 2)).to_have_text(["successcached", "successcached", "success", "failed"])
    expect(column(tab, 6)).to_have_text([re.compile(r"^\D$")] * 2 + [re.compile(" s$"), "–"])  # noqa: RUF001
    expect(tab.locator("#finals .note").last).to_contain_text("Data('./missing') does not exist")

    # The second loss falls from 14 to 3, and the third rises to 1e12.
    canvas, log_scale = tab.locator("#curves canvas"), tab.get_by_label("Log scale")
    expect(log_scale).to_be_checked()
    assert canvas.evaluate(SPREAD, SECOND_LINE) > 0.03
    log_scale.uncheck()
    assert canvas.evaluate(SPREAD, SECOND_LINE) < 0.02
    tab.get_by_role("button", name=labels[2]).click()
    assert canvas.evaluate(SPREAD, SECOND_LINE) > 0.5
    assert canvas.evaluate(SPREAD, THIRD_LINE) == 0

    for order in ("0123", "2103"):
        tab.get_by_role("button", name="loss", exact=True).click()
        expect(column(tab, 1)).to_have_text(list(order))
    tab.get_by_role("button", name="Recent runs").click()
    expect(tab.locator("#finals th")).to_have_text(["Run", "Run after", "State", "loss", "Time"])
    expect(tab.locator("th[aria-sort=descending]")).to_have_text("loss")
    tab.get_by_role("button", name="All instances").click()
    tab.get_by_role("link", name="baseline.fit #1 in the run first").click()
    page.wait_for_url("**/dags/baseline/runs/first/tasks/fit/mapped/1/plugin/kinetic")
    expect(tab.locator("h1 .badge")).to_have_text("success")


def test_viewer_of_one_dag_gets_a_mapped_tasks_error_and_no_other_dags_name(sweep, browse):
    assert sweep.wait() == "failed"
    page = browse("viewer-of-sweep")
    tasks = f"{sweep.stack.url}/dags/sweep/runs/{sweep.run_id}/tasks"
    page.goto(f"{tasks}/scale/mapped/0/plugin/kinetic#view=instances")
    expect(tab_of(page).locator("#finals .note")).to_contain_text("hosts cannot be 0")

    query = {"run_id": sweep.run_id, "task_id": "fit", "map_index": 0}
    naming, seen = [], {}
    for route in ROUTES:
        path, asked = f"/kinetic/dags/sweep/{route}", query | {"over": "instances", "attempt": 1}
        answer = page.request.get(sweep.stack.url + path, params=asked)
        assert answer.ok, route
        seen[route] = answer.text()
        if route != "log" and "baseline" in str(sweep.stack.request("GET", path, **asked)):
            naming.append(route)
    assert naming == ["view", "provenance", "comparison"]  # To an administrator.
    assert not re.search("baseline|hunter", str(seen))
    assert "from another DAG" in seen["view"]
    for route in ("provenance", "differences"):
        assert "a job you may not see" in seen[route]
    wait_for("the log's upload", lambda: "Cache hit" in str(sweep.log("fit", map_index=0)))
    assert "baseline" not in str(sweep.log("fit", map_index=0))


def test_form_needs_a_target_and_the_tasks_error_names_a_wrong_variable(deployment, browse):
    page = browse()
    page.goto(f"{deployment.url}/connections")
    page.get_by_role("button", name="Add Connection").click()
    form = page.get_by_role("dialog")
    form.locator("[name=connection_id]").fill("typed_in")
    form.get_by_role("combobox").first.fill("Kinetic")
    page.get_by_role("option", name="Kinetic").click()
    form.get_by_role("button", name="Extra Fields", exact=True).click()
    form.locator("#element_env .view-lines").click()
    page.keyboard.press("Control+A")
    page.keyboard.press("Delete")
    page.keyboard.insert_text('{"MY-VAR": "1"}')
    form.get_by_role("button", name="Where jobs run").click()
    save = form.get_by_role("button", name="Save")
    expect(save).to_be_disabled()
    form.locator("#element_target").click()
    expect(page.get_by_role("option")).to_have_text(["local", "kubernetes", "gke"])
    page.get_by_role("option", name="local").click()
    with page.expect_response(lambda response: response.request.method == "POST"):
        save.click()
    saved = json.loads(deployment.request("GET", "/connections/typed_in")["extra"])
    assert (saved["target"], saved["env"]) == ("local", {"MY-VAR": "1"})
    open_task(page, Run.trigger(deployment, "misconfigured"), "train")
    expect(open_tab(page).locator("#error")).to_contain_text(
        "'typed_in' has the variable 'MY-VAR' in its env; name it with letters, digits and"
    )
