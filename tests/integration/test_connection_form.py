"""The connection's form, in Chromium."""

import json
from importlib.metadata import version

import pytest
from playwright.sync_api import expect

from dev.runs import Run
from tests.browser import logged_in


@pytest.mark.skipif(version("apache-airflow").startswith("3.1."), reason="It has no such field.")
def test_token_in_the_environment_is_masked_and_survives_an_edit(airflow):
    extra = {"target": "local", "env": {"HF_TOKEN": "token-0123", "LEVEL": "first"}}
    extra["node_labels"] = {"gpu-l4": {"example.com/pool": "l4"}}  # Its field is for text.
    body = {"connection_id": "edited", "conn_type": "kinetic", "extra": json.dumps(extra)}
    airflow.request("POST", "/connections", body)
    with logged_in(airflow) as page:
        page.goto(f"{airflow.url}/connections?name_pattern=edited")
        edit = page.get_by_role("button", name="Edit Connection")
        edit.click()
        if version("apache-airflow").startswith("3.2."):
            # Its form lacks our fields if it opens before the browser has fetched them.
            page.get_by_role("dialog").get_by_text("Kinetic", exact=True).wait_for()
            page.get_by_role("dialog").get_by_role("button", name="Close").click()
            expect(page.get_by_role("dialog")).to_be_hidden()
            edit.click()
        if version("apache-airflow").startswith(("3.2.", "3.3.")):  # Later ones show them at once.
            page.get_by_role("button", name="Extra Fields", exact=True).click()
        editor = page.locator("#element_env .view-lines")
        expect(editor).to_contain_text('"HF_TOKEN": "***"')
        editor.click()
        for key in ("Control+End", "ArrowUp", "End", "ArrowLeft"):
            page.keyboard.press(key)
        page.keyboard.insert_text("-edited")
        expect(editor).to_contain_text('"LEVEL": "first-edited"')
        page.get_by_text("Variables for every job").click()
        with page.expect_response(lambda response: response.request.method == "PATCH"):
            page.get_by_role("button", name="Save").click()
    served = json.loads(airflow.request("GET", "/connections/edited")["extra"])
    assert served["env"] == {"HF_TOKEN": "***", "LEVEL": "first-edited"}
    assert served["node_labels"] == extra["node_labels"]
    run = Run.trigger(airflow, "environment")
    assert run.wait() == "success", run.error("variables")
    assert run.xcom("variables") == [len("token-0123"), "first-edited"]
