"""The messages that a task logs when its job is submitted."""

from __future__ import annotations

from airflow_provider_kinetic.core.backends.base import Backend, Submission
from airflow_provider_kinetic.core.config.env_vars import sensitive, short_secrets


def start_messages(submission: Submission, backend: Backend) -> list[str]:
    """Return the lines that say where the job starts, and any warnings about its variables."""
    record = submission.record
    attempt = f", attempt {record.attempt}," if record.attempt > 1 else ""
    where, notes = backend.describe(submission)
    messages = [f"Starting {record.job_id}{attempt} on {where}; outputs: {record.output_uri}"]
    messages += notes
    for pattern in submission.variables.unmatched:
        messages.append(f"capture_env_vars: nothing on this worker matches {pattern}")
    launch = submission.launch
    messages += [
        f"Warning: {name} is masked as a secret, and is so short that it may hide ordinary words "
        "of the log. Give it a longer value or, if it is not a secret, another name."
        for name in short_secrets(launch.runner_env | launch.function_env, launch.masked_names)
    ]
    if problem := submission.conn.prices.problem:
        messages.append(f"Warning: {problem}")
    if submission.conn.is_env_text and (names := sensitive(submission.conn.env)):
        messages.append(
            f"Warning: the connection's env is stored as text, so Airflow's API shows "
            f"{', '.join(names)} in clear. Save it as a JSON object, with no quotes around it."
        )
    return messages
