"""Many deferred tasks at once, without paying for a worker's start for each."""

import asyncio
import dataclasses
import json
import subprocess
import sys
import time

from airflow_provider_kinetic.core.config.identity import Identity


def submit_copies(jobs, count, function, **options):
    """Submit real jobs through the core, and return their ids."""
    first, client = jobs.prepare(function, **options), jobs.client
    call = client.store.read(
        client.job(first.record.job_id).files.call_key(first.launch.call_digest)
    )

    async def submit(number, turns):
        job_id = Identity(slot=f"{first.record.slot}-{number}").job_id()
        files = client.job(job_id).files
        record = dataclasses.replace(first.record, job_id=job_id, submitted_at=time.time())
        launch = dataclasses.replace(first.launch, job_id=job_id)
        async with turns:
            files.store.write(files.call_key(launch.call_digest), call)
            files.write_record(record)
            await client.backend.submit(dataclasses.replace(first, record=record, launch=launch))
        return job_id

    async def submit_all():
        turns = asyncio.Semaphore(4)
        return await asyncio.gather(*(submit(number, turns) for number in range(count)))

    return asyncio.run(submit_all())


def defer(run, site, job_ids):
    """Give each task of a run the trigger that its worker would have."""
    order = json.dumps([run.run_id, site.to_dict(), job_ids])
    command = [sys.executable, "-P", __file__]
    subprocess.run(command, input=order, text=True, env=run.stack.env, check=True)


def _defer_in_the_database(run_id, site, job_ids):
    from airflow.models import TaskInstance, Trigger
    from airflow.utils.session import create_session
    from sqlalchemy import select

    from airflow_provider_kinetic.triggers.job import KineticJobTrigger

    with create_session() as session:
        for task in session.scalars(
            select(TaskInstance).filter_by(run_id=run_id, task_id="run")
        ).all():
            trigger = KineticJobTrigger(job_id=job_ids[task.map_index], site=site, reader="try-1")
            session.add(row := Trigger.from_object(trigger))
            session.flush()
            task.state, task.trigger_id, task.try_number = "deferred", row.id, 1
            task.next_method = "execute_complete"


if __name__ == "__main__":
    _defer_in_the_database(*json.load(sys.stdin))
