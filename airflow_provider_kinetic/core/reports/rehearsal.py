"""Says when a job did not run on the accelerator that it names."""

from __future__ import annotations

from airflow_provider_kinetic.runtime.contract.protocol import JobRecord


def note(record: JobRecord) -> str:
    """Return a sentence for a job that was rehearsed on the local machine, or else ''."""
    if not record.is_local or record.accelerator == "cpu" or record.origin:
        return ""
    asked, kind = record.accelerator, record.accelerator[:3].upper()
    if record.device == "gpu":
        return f"A rehearsal of {asked}, on the local machine's own GPU."
    if record.device is None and kind == "GPU":
        return f"A rehearsal of {asked} on the local machine."
    return f"No {kind} was used: this was a rehearsal of {asked} on the local machine's CPU."
