"""A DAG run, seen through Airflow's REST API as the UI sees it."""

from __future__ import annotations

import json
import uuid
from dataclasses import dataclass
from typing import Any, Self

import httpx

from dev.stack import Stack, wait_for


@dataclass(frozen=True)
class Run:
    stack: Stack
    dag_id: str
    run_id: str

    @classmethod
    def trigger(cls, stack: Stack, dag_id: str, run_id: str | None = None, **conf: object) -> Self:
        def is_parsed() -> bool:
            try:
                return bool(stack.request("GET", f"/dags/{dag_id}"))
            except httpx.HTTPStatusError:
                if errors := stack.request("GET", "/importErrors")["import_errors"]:
                    raise RuntimeError(errors[0]["stack_trace"]) from None
                return False

        wait_for(f"the DAG {dag_id} to be parsed", is_parsed)
        run_id = run_id or f"run-{uuid.uuid4().hex[:8]}"
        body = {"dag_run_id": run_id, "logical_date": None, "conf": conf}
        stack.request("POST", f"/dags/{dag_id}/dagRuns", body)
        return cls(stack, dag_id, run_id)

    @property
    def path(self) -> str:
        return f"/dags/{self.dag_id}/dagRuns/{self.run_id}"

    def final_state(self) -> str | None:
        state: str = self.stack.request("GET", self.path)["state"]
        return state if state in ("success", "failed") else None

    def wait(self, timeout: float = 300) -> str:
        return wait_for(f"{self.dag_id} to end", self.final_state, timeout)

    def task(self, task_id: str) -> Any:
        return self.stack.request("GET", f"{self.path}/taskInstances/{task_id}")

    def tasks(self, task_id: str) -> list[Any]:
        found = self.stack.request("GET", f"{self.path}/taskInstances", task_id=task_id, limit=100)
        return list(found["task_instances"])

    def clear(self) -> None:
        self.stack.request("POST", f"{self.path}/clear", {"dry_run": False})

    def xcom(self, task_id: str, key: str = "return_value", map_index: int = -1) -> Any:
        path = f"{self.path}/taskInstances/{task_id}/xcomEntries/{key}"
        return self.stack.request("GET", path, map_index=map_index, stringify=False)["value"]

    def pointer(self, task_id: str, map_index: int = -1) -> dict[str, Any]:
        """Return the XCom that names a task's job."""
        return dict(json.loads(self.xcom(task_id, "_kinetic_job", map_index)))

    def tab(self, task_id: str, **query: object) -> dict[str, Any]:
        """Return the job that the Kinetic tab shows, which is empty while there is none."""
        path = f"/kinetic/dags/{self.dag_id}/view"
        view = self.stack.request("GET", path, run_id=self.run_id, task_id=task_id, **query)
        return dict(view.get("job", {}))

    def outputs(self, task_id: str) -> dict[str, int]:
        """Return the names and sizes at the top of the outputs that the Kinetic tab lists."""
        path = f"/kinetic/dags/{self.dag_id}/files"
        listed = self.stack.request("GET", path, run_id=self.run_id, task_id=task_id)["outputs"]
        return {each["name"]: each["size"] for each in listed["children"]} if listed else {}

    def log(self, task_id: str, try_number: int = 1, map_index: int = -1) -> list[dict[str, Any]]:
        path = f"{self.path}/taskInstances/{task_id}/logs/{try_number}"
        try:
            return list(self.stack.request("GET", path, map_index=map_index)["content"])
        except httpx.HTTPStatusError as error:
            if error.response.status_code == httpx.codes.NOT_FOUND:  # That try has not begun.
                return []
            raise

    def job_lines(self, task_id: str, try_number: int = 1, map_index: int = -1) -> list[str]:
        """Return what the provider and the job said, without Airflow's own lines."""
        entries = self.log(task_id, try_number, map_index)
        # By the file that logs them, as Airflow 3.1 does not name the logger.
        said = (e["event"] for e in entries if e.get("filename") == "task_log.py")
        lines = (line for text in said for line in text.split("\n"))
        return [line for line in lines if not line.startswith(("::group::", "::endgroup::"))]

    def lines_from_start(self, task_id: str) -> list[str]:
        """Like ``job_lines``, from the line that announces the job. Notes on files come before."""
        lines = self.job_lines(task_id)
        return lines[[line.startswith("Starting job-") for line in lines].index(True) :]

    def summary(self, task_id: str, try_number: int = 1, map_index: int = -1) -> list[str]:
        entries = self.log(task_id, try_number, map_index)
        return [e["event"] for e in entries if e.get("filename") == "summary.py"]

    def log_tail(self, task_id: str, try_number: int = 1, map_index: int = -1) -> list[str]:
        """Return what a resumed worker says of the stored log: its URI and its folded end."""
        entries = self.log(task_id, try_number, map_index)
        return [e["event"] for e in entries if e.get("filename") == "log_tail.py"]

    def error(self, task_id: str, try_number: int = 1, map_index: int = -1) -> str:
        """Return the type and message of the exception with which a try failed, if it did."""
        for entry in self.log(task_id, try_number, map_index):
            if entry["event"] == "Task failed with exception":
                return "{exc_type}: {exc_value}".format(**entry["error_detail"][0])
        return ""
