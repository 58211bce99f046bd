"""Watches and log streams that break."""

import asyncio
from contextlib import aclosing
from dataclasses import replace

import pytest

from airflow_provider_kinetic.core.monitor.listener import Listener
from airflow_provider_kinetic.core.monitor.outcome import STOPPED
from dev.stack import wait_for
from tests.cluster.proxy import QUEUE_LABEL
from tests.contracts.backends import FOREVER


@pytest.fixture
def jobs(jobs, proxy):
    jobs.connection["kubernetes_conn_id"] = "through_proxy"
    yield jobs
    proxy.silent_logs, proxy.default_queue = False, None


def test_no_line_is_lost_when_the_kubelet_rotates_the_log(jobs, namespace):
    source = """
        import time
        def main():
            for number in range(24_000):
                print(number, "x" * 1000)
            time.sleep(15)  # The kubelet looks at sizes every ten seconds.
            print("after the rotation")
            time.sleep(600)
    """
    job = jobs.start(source)
    pod = namespace.pod(job.files.job_id)["metadata"]["name"]
    # Nobody follows until the start of the log is gone from the node.
    wait_for("the last line", lambda: "after the" in namespace.kubectl("logs", pod, "--tail=1"))
    assert "| 0 x" not in namespace.kubectl("logs", pod, "--limit-bytes=9999")

    async def follow():
        waiting = asyncio.create_task(job.wait(jobs.listener, "test"))
        while "after the rotation" not in jobs.lines[-1:]:  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        await job.stop()
        await waiting

    asyncio.run(asyncio.wait_for(follow(), 120))
    assert [line.split()[0] for line in jobs.lines] == [*map(str, range(24_000)), "after"]


@pytest.mark.timeout(60, func_only=True)
def test_end_is_noticed_and_the_log_is_whole_though_its_stream_stays_silent(jobs, proxy):
    proxy.silent_logs = True
    proxy.requests.clear()
    assert jobs.run("import time\ndef main():\n print('hello')\n time.sleep(3)\n return 1") == 1
    assert jobs.lines == ["hello"]
    assert [kind for _, _, kind in proxy.requests].count("log") == 1


def test_waiting_jobs_share_one_watch_and_make_no_requests(jobs, proxy):
    started = [jobs.start(FOREVER).files.job_id for _ in range(4)]
    client, lines = jobs.client, []

    async def wait_for_all():
        listener = Listener(line=lines.append)
        waits = [asyncio.create_task(client.job(each).wait(listener, "test")) for each in started]
        while len(lines) < len(started):  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        proxy.requests.clear()
        await asyncio.sleep(7)
        seen = (
            len(proxy.open_streams("watch")),
            len(proxy.open_streams("log")),
            list(proxy.requests),
        )
        await asyncio.gather(*(client.job(each).stop() for each in started))
        return seen, {outcome.failure for outcome in await asyncio.gather(*waits)}

    assert asyncio.run(asyncio.wait_for(wait_for_all(), 120)) == ((3, 4, []), {STOPPED})


def test_stream_that_is_cut_goes_on_though_the_node_is_east_of_utc(jobs, proxy):
    job = jobs.start("import time\ndef main():\n for n in range(9999): print(n); time.sleep(0.2)")

    async def follow():
        async with aclosing(job.backend.logs(job.files.latest_record(), 0)) as stream:
            async for chunk in stream:
                if b"| 20\n" in chunk:
                    return
                proxy.cut_logs()

    asyncio.run(asyncio.wait_for(follow(), 90))


@pytest.mark.first_case_only
@pytest.mark.parametrize("named", [None, "team"])
def test_default_queue_cannot_start_a_job_that_waits_for_its_image(jobs, proxy, namespace, named):
    def admit():
        """Do as Kueue does with the Jobs of the queues that it has, and return their queues."""
        queued = namespace.get("jobs", labels=f"{QUEUE_LABEL} in (default, team)")
        for item in queued:
            patch = '{"spec": {"suspend": false}}'
            namespace.kubectl("patch", "job", item["metadata"]["name"], "-p", patch)
        return [item["metadata"]["labels"][QUEUE_LABEL] for item in queued]

    proxy.default_queue = "default"
    submission = jobs.prepare("def main(): return 1", kueue_queue=named)
    record, job = submission.record, jobs.client.job(submission.record.job_id)
    job.files.write_record(record)
    asyncio.run(job.backend.submit(replace(submission, record=replace(record, build="under-way"))))
    assert admit() == []
    asyncio.run(job.backend.unsuspend(record))
    assert admit() == [named or "default"]
    assert jobs.result(job) == 1
