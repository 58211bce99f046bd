"""A deferred task is cleared, and then marked, in Airflow's own UI."""

from playwright.sync_api import expect

from dev.runs import Run
from dev.stack import wait_for
from tests.browser import open_tab, open_task


def start_runs(deployment):
    return Run.trigger(deployment, "overruled")


def deferred_job(run, try_number, pods):
    """Wait until a try is deferred and its pod runs, and return its job's id."""

    def is_deferred():
        task = run.task("train")
        return (task["try_number"], task["state"]) == (try_number, "deferred")

    wait_for(f"try {try_number} to defer", is_deferred, 300)
    job_id = run.pointer("train")["job_id"]
    pods.pod(job_id)
    return job_id


def await_gone(job_id, pods):
    wait_for(f"the pod of {job_id} to go", lambda: not pods.get("jobs,pods", f"job-id={job_id}"))


def test_clear_and_mark_each_remove_the_pod_and_the_tab_says_why(runs, browse, pods):
    page = browse()
    open_task(page, runs, "train")
    tab = open_tab(page)
    first = deferred_job(runs, 1, pods)
    expect(tab.locator("h1")).to_have_text(f"running{first}")

    page.get_by_role("button", name="Press shift+c to clear").click()
    page.get_by_role("dialog").get_by_role("button", name="Confirm").click()
    await_gone(first, pods)
    second = deferred_job(runs, 2, pods)
    expect(tab.locator("h1")).to_have_text(f"running{second}")

    page.get_by_role("button", name="Mark Task Instance as").click()
    page.get_by_role("menuitem", name="Success").click()
    page.get_by_role("dialog").get_by_role("button", name="Confirm").click()
    await_gone(second, pods)
    expect(tab.locator("h1")).to_have_text(f"stopped{second}")
    expect(tab.locator("#headline")).to_contain_text("its task was marked as successful")
    tab.get_by_role("button", name="Try 1").click()
    expect(tab.locator("h1")).to_have_text(f"stopped{first}")
    expect(tab.locator("#headline")).to_contain_text("its task was cleared")

    tab.get_by_role("button", name="Recent runs").click()
    expect(tab.locator("#finals .badge")).to_have_text(["success", "stopped"])
    expect(tab.locator("#finals .note p")).to_contain_text(["marked as successful", "was cleared"])
