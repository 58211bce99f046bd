"""What a job must do on every backend. A subclass provides the `jobs` fixture."""

import asyncio
import dataclasses
import os
import time
from contextlib import aclosing

import pytest

from airflow_provider_kinetic import Data
from airflow_provider_kinetic.core.backends.base import Phase
from airflow_provider_kinetic.exceptions import KineticError, RemoteError
from dev.stack import wait_for
from tests.jobs import new_identity

FOREVER = "import time\ndef main():\n print('started')\n time.sleep(600)"
ATTEMPT = """
    import os
    def main(succeed_at):
        attempt = int(os.environ["KINETIC_ATTEMPT"])
        assert attempt >= succeed_at
        return attempt, os.environ["KINETIC_OUTPUT_DIR"]
"""


COMMITS_AND_HANGS = """
    import os, signal, time
    import airflow_provider_kinetic as kinetic
    def main(crashes):
        shard = kinetic.output_dir() / f"shard-{kinetic.host_index()}"
        shard.write_text("committed")
        kinetic.commit()
        shard.write_text("half-writ")
        if crashes:
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(600)
"""


WAITS_FOR_NOTICE = """
    import itertools, os, time
    import airflow_provider_kinetic as kinetic
    def main():
        if saved := [path.read_text() for path in kinetic.output_dir().iterdir()]:
            return saved
        for step in itertools.count():
            time.sleep(0.05)
            if step == 60:
                print("waiting")
            if kinetic.preempted():
                (kinetic.output_dir() / os.environ["RANK"]).write_text(str(step))
                return kinetic.commit()
"""


def outputs_of(jobs, job):
    store = jobs.client.stores.open(job.files.latest_record().output_uri)
    return {key: store.read(key).decode() for key in store.list("")}


def await_commit(job, hosts=1):
    manifests = f"{job.files.commits_prefix}/manifests"
    wait_for("the commit", lambda: len(job.files.store.list(manifests)) == hosts)


def remains(job):
    return asyncio.run(job.backend.find(job.files.latest_record().slot))


def await_phase(job, phase):
    async def watch():
        async with aclosing(job.backend.watch(job.files.latest_record())) as statuses:
            async for status in statuses:
                if status.phase is phase:
                    return status
        raise AssertionError(f"The job never reached {phase}.")

    return asyncio.run(asyncio.wait_for(watch(), 120))


def next_try(identity, **changes):
    return dataclasses.replace(identity, try_number=identity.try_number + 1, **changes)


class BackendContract:
    def test_result_and_log_arrive_and_nothing_is_left(self, jobs):
        job = jobs.start("def main(a, b):\n print('adding')\n return a + b", 1, 2)
        assert remains(job) == {job.files.job_id}
        assert jobs.result(job) == 3
        assert jobs.lines[-1] == "adding"
        assert remains(job) == set()
        assert jobs.result(job) == 3
        assert jobs.lines.count("adding") == 1

    def test_backend_knows_whose_job_it_is(self, jobs):
        fields = {"dag_id": "a b", "task_id": "模型", "run_id": "manual:1", "map_index": "-1"}
        identity = new_identity(owner=fields)
        job = jobs.start(FOREVER, identity=identity)
        job_id = job.files.job_id
        for asked in (job_id, None):
            owner = asyncio.run(job.backend.owners(asked))[job_id]
            assert (owner.slot, owner.fields) == (identity.slot, fields)
        assert asyncio.run(job.backend.owners("job-0")) == {}

    def test_log_is_live(self, jobs):
        job = jobs.start(FOREVER)
        await_phase(job, Phase.RUNNING)

        async def first_words():
            async with aclosing(job.backend.logs(job.files.latest_record(), 0)) as stream:
                async for chunk in stream:
                    if b"| started\n" in chunk:
                        return True
            return False

        assert asyncio.run(asyncio.wait_for(first_words(), 60))

    def test_submitting_twice_starts_one_job(self, jobs):
        submission = jobs.prepare("def main(): print('ran')")
        job = jobs.client.job(submission.record.job_id)
        job.files.write_record(submission.record)
        for _ in range(2):
            asyncio.run(job.backend.submit(submission))
        jobs.result(job)
        assert jobs.lines.count("ran") == 1

    def test_stop_ends_the_job_and_retires_its_id(self, jobs):
        identity = new_identity()
        job = jobs.start(FOREVER, identity=identity)
        await_phase(job, Phase.RUNNING)
        asyncio.run(job.stop())
        assert remains(job) == set()
        with pytest.raises(KineticError, match="was stopped"):
            jobs.result(job)
        assert jobs.start(FOREVER, identity=next_try(identity)).files.job_id != job.files.job_id

    def test_preempted_job_gets_notice_on_every_process_and_restarts_from_its_commit(self, jobs):
        job = jobs.start(WAITS_FOR_NOTICE, hosts=2, processes=2)
        with jobs.watching(job) as result:
            wait_for("the ranks", lambda: sum("waiting" in line for line in jobs.lines) == 4)
            assert asyncio.run(job.backend.preempt(job.files.latest_record()))
            steps = result()
        assert steps == [steps[0]] * 4
        assert job.files.latest_record().preemptions == 1
        assert not asyncio.run(job.backend.preempt(job.files.latest_record()))

    def test_retry_has_the_same_paths_and_none_of_the_files(self, jobs):
        source = """
            import os
            import airflow_provider_kinetic as kinetic
            def main():
                print("paths", kinetic.output_dir().resolve(), os.getcwd(), os.listdir())
                open("left", "w").close()
                assert os.environ["KINETIC_ATTEMPT"] == "2"
        """
        identity = new_identity()
        with pytest.raises(RemoteError):
            jobs.run(source, identity=identity)
        jobs.run(source, identity=next_try(identity))
        first, second = (line for line in jobs.lines if line.startswith("paths"))
        assert first == second

    def test_retry_adopts_a_live_job(self, jobs):
        identity = new_identity()
        first = jobs.start(FOREVER, identity=identity)
        second = jobs.start(FOREVER, identity=next_try(identity))
        assert second.files.latest_record() == first.files.latest_record()
        assert second.files.latest_record().try_number == 1

    def test_retry_collects_a_job_that_succeeded_unwatched(self, jobs):
        identity = new_identity()
        await_phase(jobs.start(ATTEMPT, 1, identity=identity), Phase.ENDED)
        assert jobs.run(ATTEMPT, 1, identity=next_try(identity))[0] == 1

    def test_retry_of_a_failure_is_a_new_attempt_with_the_same_outputs(self, jobs):
        identity = new_identity()
        job = jobs.start(ATTEMPT, 2, identity=identity)
        with pytest.raises(RemoteError, match="AssertionError"):
            jobs.result(job)
        assert jobs.run(ATTEMPT, 2, identity=next_try(identity)) == [
            2,
            job.files.default_output_uri,
        ]

    def test_same_try_run_again_is_a_new_job(self, jobs):
        identity = new_identity()
        assert jobs.run(ATTEMPT, 1, identity=identity) != jobs.run(ATTEMPT, 1, identity=identity)

    def test_new_generation_stops_the_old_job_and_spares_other_slots(self, jobs):
        identity = new_identity()
        old, bystander = jobs.start(FOREVER, identity=identity), jobs.start(FOREVER)
        new = jobs.start(FOREVER, identity=next_try(identity, generation=1))
        assert remains(old) == {new.files.job_id}
        assert remains(bystander) == {bystander.files.job_id}

    def test_job_in_a_former_slot_is_stopped(self, jobs):
        identity = new_identity()
        old = jobs.start(FOREVER, identity=identity)
        jobs.start(FOREVER, identity=new_identity(former_slot=identity.slot))
        assert remains(old) == set()

    def test_volumes_appear_at_their_paths(self, jobs):
        jobs.write("corpus/a b/模型.txt", "text")
        jobs.write("labels.csv", "1,2")
        source = """
            import os
            import airflow_provider_kinetic as kinetic
            def main():
                (kinetic.output_dir() / "kept").write_text(open("/kinetic-a/a b/模型.txt").read())
                return os.listdir("/kinetic-a"), open("/mnt/kinetic-b/c/labels.csv").read()
        """
        volumes = {"/kinetic-a/": Data("corpus"), "/mnt/kinetic-b/c": Data("labels.csv")}
        job = jobs.start(source, volumes=volumes)
        assert jobs.result(job) == [["a b"], "1,2"]
        assert job.files.store.read(f"outputs/{job.files.job_id}/kept") == b"text"
        assert not any(map(os.path.exists, ["/kinetic-a", "/mnt/kinetic-b"]))

    def test_job_that_vanishes_is_never_success(self, jobs):
        job = jobs.start(FOREVER)
        await_phase(job, Phase.RUNNING)
        asyncio.run(job.backend.cancel(job.files.latest_record()))
        with pytest.raises(KineticError, match="without a result"):
            jobs.result(job)

    def test_result_outlives_the_job(self, jobs):
        job = jobs.start("def main():\n print('kept')\n return 1")
        await_phase(job, Phase.ENDED)
        asyncio.run(job.backend.cancel(job.files.latest_record()))
        assert jobs.result(job) == 1
        assert jobs.lines[-1] == "kept"

    def test_watcher_stops_the_job_at_its_deadline(self, jobs):
        job = jobs.start(FOREVER)
        with pytest.raises(KineticError, match="execution_timeout"):
            jobs.result(job, deadline=time.time() + 1)
        assert remains(job) == set()

    def test_job_keeps_its_own_deadline_with_nobody_watching(self, jobs):
        job = jobs.start(FOREVER, deadline=time.time() + 1)
        await_phase(job, Phase.ENDED)
        with pytest.raises(KineticError, match="execution_timeout"):
            jobs.result(job)

    def test_every_host_runs_and_the_value_is_the_first_ones(self, jobs):
        source = """
            import time
            import airflow_provider_kinetic as kinetic
            def main():
                time.sleep(kinetic.host_index())
                print("one of", kinetic.host_count())
                return kinetic.host_index()
        """
        assert jobs.run(source, hosts=2) == 0
        assert {"[host 0] one of 2", "[host 1] one of 2"} <= set(jobs.lines)

    def test_host_that_ends_last_does_not_store_its_restored_copy_of_the_model(self, jobs):
        source = """
            import os, time
            import airflow_provider_kinetic as kinetic
            def main():
                model = kinetic.output_dir() / "model"
                is_first = os.environ["KINETIC_ATTEMPT"] == "1"
                if kinetic.host_index() == 0:
                    model.write_text("step 100" if is_first else "final")
                if is_first:
                    kinetic.commit()
                    time.sleep(600)
                print("restored", model.exists())
                time.sleep(kinetic.host_index())
        """
        identity = new_identity()
        await_commit(job := jobs.start(source, hosts=2, identity=identity), hosts=2)
        with pytest.raises(KineticError, match="execution_timeout"):
            jobs.result(job, deadline=time.time())
        jobs.result(job := jobs.start(source, hosts=2, identity=next_try(identity)))
        assert "[host 1] restored True" in jobs.lines
        assert outputs_of(jobs, job) == {"model": "final"}

    @pytest.mark.parametrize("ending", ["stopped", "timed out", "killed"])
    def test_job_that_is_cut_short_leaves_its_last_commit_in_its_outputs(self, jobs, ending):
        hosts = 2 if ending == "stopped" else 1
        own_place = f"{jobs.client.store.uri}/models/{new_identity().slot}"
        job = jobs.start(COMMITS_AND_HANGS, ending == "killed", hosts=hosts, output_dir=own_place)
        await_commit(job, hosts)
        if ending == "stopped":
            asyncio.run(job.stop())
        else:
            with pytest.raises(KineticError, match=r"execution_timeout|signal 9"):
                jobs.result(job, deadline=time.time() if ending == "timed out" else None)
            assert jobs.notes[-1] == f"The job's last commit, number 1, is in {own_place}"
        assert outputs_of(jobs, job) == {f"shard-{n}": "committed" for n in range(hosts)}

    def test_job_cannot_choose_where_airflow_puts_its_last_commit(self, jobs, tmp_path):
        job = jobs.start(COMMITS_AND_HANGS, False)
        await_commit(job)
        forged = dataclasses.replace(job.files.latest_record(), output_uri=str(tmp_path / "dags"))
        job.files.store.write(f"{job.files.prefix}/attempts/000001.json", forged.to_json())
        asyncio.run(job.stop())
        assert not (tmp_path / "dags").exists()
        assert job.files.store.read(f"outputs/{forged.job_id}/shard-0") == b"committed"

    def test_job_with_a_damaged_record_can_be_stopped(self, jobs):
        job = jobs.start(FOREVER)
        slot = job.files.latest_record().slot
        job.files.store.write(f"{job.files.prefix}/attempts/000001.json", b'{"version": 1, "jo')
        asyncio.run(job.stop())
        assert asyncio.run(job.backend.find(slot)) == set()

    def test_one_host_of_four_fails_and_is_blamed_and_not_those_that_lose_it(self, jobs):
        source = """
            import os, socket, time
            import airflow_provider_kinetic as kinetic
            def main():
                first = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
                if kinetic.host_index() == 0:
                    peer, _ = socket.create_server(first).accept()
                    peer.recv(1)
                    raise RuntimeError("Connection closed by peer")
                while kinetic.host_index() == 2:
                    with socket.socket() as peer:
                        if peer.connect_ex(first) == 0:
                            raise ValueError("a bad batch")
                    time.sleep(0.1)
                time.sleep(600)
        """
        job = jobs.start(source, hosts=4)
        with pytest.raises(RemoteError, match=r"^ValueError: a bad batch\s+On host 2 of 4"):
            jobs.result(job)
        assert remains(job) == set()
