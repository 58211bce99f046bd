"""`cache=` under a real scheduler and triggerer."""

from pathlib import Path

from dev.runs import Run
from dev.stack import wait_for


def test_duplicates_run_once_a_miss_says_why_and_a_clear_replaces_the_entry(airflow, tmp_path):
    def start(text="a"):
        return Run.trigger(airflow, "cached", folder=str(tmp_path), text=text)

    def said(run, try_number=1):
        return "\n".join(run.job_lines("train", try_number))

    def calls():
        return (tmp_path / "calls").read_text().split()

    first = start()
    wait_for("the first call", (tmp_path / "calls").exists)
    duplicate = start()
    wait_for("the duplicate to defer", lambda: duplicate.task("train")["state"] == "deferred")
    (tmp_path / "go").touch()
    assert [first.wait(), duplicate.wait(), calls()] == ["success", "success", ["a"]]
    assert duplicate.xcom("train") == first.xcom("train")
    assert "is running an identical call" in said(duplicate)
    assert f"in the run {first.run_id}" in said(duplicate)
    assert f"in the run {first.run_id}" in str(duplicate.tab("train"))
    events = airflow.request("GET", "/assets/events", source_dag_id="cached")["asset_events"]
    values = [(event["extra"]["value"], event["extra"]["metrics"]) for event in events]
    assert values == [(first.xcom("train"), {"loss": 0.5})] * 2

    other = start("b")
    duplicate.clear()
    assert [other.wait(), duplicate.wait()] == ["success"] * 2
    assert "Cache miss; ran again: the task was cleared" in said(duplicate, 2)
    assert "Cache miss; ran again: the argument `text` changed" in said(other)
    last = start()
    assert (last.wait(), sorted(calls())) == ("success", ["a", "a", "b"])
    assert last.xcom("train") == duplicate.xcom("train") != first.xcom("train")
    assert Path(last.xcom("train")).read_text() == "a"
