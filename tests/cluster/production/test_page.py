"""The Kinetic page in Chromium, with jobs in pods and a bucket that two DAGs share."""

import json
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from airflow_provider_kinetic.runtime.contract.protocol import SchedulingStatus
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles
from dev.runs import Run
from tests.stored_jobs import DAY, HOUR, store_job

MARKUP = "<img src=x onerror=alert(1)>"
STORE = "s3://jobs/fleet"


def start_runs(deployment):
    fields = json.loads(deployment.request("GET", "/connections/pods")["extra"])
    fields["env"] |= deployment.minio.keys  # Airflow's API masks them.
    for conn_id, currency in (("fleet", "EUR"), ("rivals", "CHF")):
        prices = {"cpu": 0.01, "gpu-l4": 2, "currency": currency}
        extra = fields | {"store": STORE, "prices": prices}
        deployment.set_connection(conn_id, conn_type="kinetic", extra=extra)
    store, began = deployment.minio.stores().open(STORE), time.time() - 12 * DAY
    for number, dag_id, hours in ((1, "fleet", 20), (2, "fleet_rival", 4321)):
        owner = {"dag_id": dag_id, "task_id": "earlier"}
        store_job(store, number, began, began + HOUR, owner=owner, chips=hours, is_indexed=False)
    store_job(store, 3, began, began + HOUR, owner={"dag_id": "fleet"}, accelerator=MARKUP)
    own, rival = Run.trigger(deployment, "fleet"), Run.trigger(deployment, "fleet_rival")
    return SimpleNamespace(own=own, rival=rival, store=store)


@pytest.fixture(scope="module", autouse=True)
def _ends_its_jobs(runs, deployment):
    yield
    for run in (runs.own, runs.rival):
        deployment.request("PATCH", run.path, {"state": "failed"})


@contextmanager
def ten_minutes_later(files):
    """Keep moving a job's stored time of its last progress back, as its runner stores it anew."""
    key, done = files.usage_key(1, 0), threading.Event()

    def age():
        while not done.wait(0.5):
            usage = json.loads(files.store.read(key) or "{}")
            if (usage.get("progress_at") or 0) > time.time() - 600:
                usage["progress_at"] -= 600
                files.store.write(key, json.dumps(usage).encode())

    with ThreadPoolExecutor(1) as pool:
        ageing = pool.submit(age)
        try:
            yield
        finally:
            done.set()
    ageing.result()


def open_page(page, deployment):
    page.goto(f"{deployment.url}/")
    page.get_by_role("link", name="Kinetic", exact=True).click()
    return page.frame_locator("iframe[title=Kinetic]")


def row(frame, text):
    return frame.locator("#jobs tbody tr", has_text=text)


def test_page_lists_live_jobs_with_a_stalled_one_first_and_leads_to_it(runs, browse, deployment):
    page = browse()
    frame = open_page(page, deployment)
    ours = row(frame, re.compile(r"fleet\w* / "))
    states = ours.locator(".badge")
    expect(states).to_have_text(["waiting", "running", "running"], timeout=300_000)
    job_id = runs.rival.pointer("wasteful")["job_id"]
    with ten_minutes_later(JobFiles(runs.store, job_id)):
        expect(states).to_have_text(["stalled", "waiting", "running"])
        expect(ours.first).to_contain_text(re.compile(r"wasteful.*\d\d min ago.*\d CHF"))
    expect(row(frame, "unplaced").locator(".reason")).to_contain_text("node")
    expect(row(frame, "busy")).to_contain_text(re.compile(r"min ago.*0\.0\d EUR"))

    frame.get_by_role("button", name="Task", exact=True).click()
    expect(ours.locator("a")).to_have_text(["busy", "unplaced", "wasteful"])
    frame.get_by_label("DAG").select_option("fleet_rival")
    frame.get_by_role("button", name="30 days").click()
    page.reload()
    expect(frame.locator("#jobs a")).to_have_text(["wasteful"])
    totals = frame.locator("#by-accelerator tbody tr", has_text="gpu-l4").locator("td")
    expect(totals).to_have_text(["gpu-l4", "1.0", "4,321.0", "90%", "8,642.00 CHF"])

    frame.get_by_role("link", name="wasteful").click()
    expect(page).to_have_url(re.compile(f"/runs/{runs.rival.run_id}/tasks/wasteful/plugin/kinetic"))
    expect(frame.locator("h1")).to_contain_text(job_id)


def test_viewer_of_one_dag_gets_nothing_of_another_and_text_stays_text(runs, browse, deployment):
    page, answers = browse("viewer-of-fleet"), []
    page.on("requestfinished", lambda sent: "/jobs/view" in sent.url and answers.append(sent))
    frame = open_page(page, deployment)
    frame.get_by_role("button", name="30 days").click()
    expect(frame.locator("#jobs a")).to_have_text(["unplaced", "busy"])
    expect(frame.locator("#dag option")).to_have_text(["All", "fleet"])
    expect(frame.locator("#accelerator option")).to_have_text(
        ["All", MARKUP, "cpu", "gpu-b200", "gpu-l4"]
    )
    expect(frame.locator("#days figcaption")).to_have_text(
        [re.compile(r"^Cost40\.0\d EUR$"), "Chip-hours21.0"]
    )
    expect(frame.locator("#unpriced")).to_contain_text(MARKUP)
    expect(frame.locator("#account li.useful")).to_contain_text("%")

    files = JobFiles(runs.store, runs.own.pointer("busy")["job_id"])
    files.write_scheduling_status(1, SchedulingStatus(reason=MARKUP, running_at=time.time()))
    expect(row(frame, "busy").locator(".reason")).to_have_text(MARKUP)
    assert frame.locator("img").count() == 0
    received = " ".join(sent.response().text() for sent in answers)
    assert "unplaced" in received
    assert not re.search("rival|wasteful|CHF", received)
