"""The state of a job's attempt in one word, with the reason for it."""

from dataclasses import dataclass

from airflow_provider_kinetic.core.backends.base import Phase
from airflow_provider_kinetic.core.monitor.job import Job
from airflow_provider_kinetic.core.monitor.outcome import state_of
from airflow_provider_kinetic.runtime.contract.protocol import JobRecord, Result

FINAL_STATES = ("success", "failed", "stopped")


@dataclass(frozen=True)
class Summary:
    """A job's latest attempt, with its state and the reason for that state."""

    record: JobRecord
    # waiting, running, preempted or moved (and due to restart), or one of FINAL_STATES.
    state: str
    reason: str = ""
    # How it ended, if it has.
    outcome: Result | None = None


async def summarise(job: Job, record: JobRecord) -> Summary:
    """Return an attempt's state, from its stored outcome or else from the backend."""
    if (outcome := await job.observer.outcome(record)) is None:
        if (status := await job.observer.status(record)).phase is not Phase.ENDED:
            return Summary(record, status.phase.name.lower(), status.reason)
        if reason := await job.observer.why_not_submitted(record):
            return Summary(record, "waiting", reason)
        expected = await job.observer.expected_outcome(record, status)
        # A watcher may have stored the outcome and removed the job in the meantime.
        outcome = await job.observer.outcome(record) or expected
    reason = outcome.failure.message if outcome.failure else ""
    return Summary(record, state_of(record, outcome), reason, outcome)
