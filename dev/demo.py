"""``make demo``: fine-tune a language model and ask it a question, through a real Airflow."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dev.runs import Run
from dev.stack import Stack

ROOT = Path(__file__).parents[1]
# What each task's function does.
TASKS = {
    "fetch": "Downloading the model",
    "fine_tune": "Loading the model and training",
    "infer": "Asking the question",
}
_STAGES = {"install": "Installing its packages", "upload": "Saving its outputs"}


def progress(task_id: str, job: dict[str, Any]) -> Iterator[str]:
    """Yield a line for each stage that a job has reached, and for its latest loss."""
    stages = _STAGES | {"run": TASKS[task_id]}
    for stage in job.get("seconds", {}):
        if stage in stages:
            yield stages[stage]
        if stage == "run":
            for loss in (each for each in job["metrics"] if each["name"] == "loss"):
                yield f"Step {loss['steps'][-1]:>3}: loss {float(loss['values'][-1]):.3f}"
    if job.get("state") == "success":
        yield f"Done in {sum(job['seconds'].values()):.0f} s"


def follow(run: Run) -> str:
    shown = set()
    while True:
        state = run.final_state()
        for task_id in TASKS:
            for text in progress(task_id, run.tab(task_id)):
                if (line := f"{task_id:>9} | {text}") not in shown:
                    shown.add(line)
                    print(line, flush=True)
        if state:
            return state
        time.sleep(3)


def main() -> int:
    print("Starting Airflow on loopback...", flush=True)
    with Stack(ROOT / ".airflow" / "demo", ROOT / "dags") as stack:
        logs = (stack.home / "logs").relative_to(ROOT)
        print(f"Running dags/lora/lora.py. Its whole log is in {logs}", flush=True)
        run = Run.trigger(stack, "lora")
        try:
            state = follow(run)
        except KeyboardInterrupt:
            print("\nStopping the run...", flush=True)
            stack.request("PATCH", run.path, {"state": "failed"})
            time.sleep(8)  # The worker learns of it at its next heartbeat, and stops the job.
            return 130
        if state != "success":
            print("\n".join(map(run.error, TASKS)), file=sys.stderr)
            return 1
        adapter, answers = run.xcom("fine_tune"), run.xcom("infer")
    print(f"\n Adapter: {Path(adapter).relative_to(ROOT)}")
    for part in ("question", "before", "after"):
        print(f"{part.capitalize():>8}: {answers[part]}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
