"""Several processes on each host: their variables, logs, failures and commits."""

import re
import time
from pathlib import Path

import pytest

from airflow_provider_kinetic import Data
from airflow_provider_kinetic.core.config.options import JobOptions
from airflow_provider_kinetic.exceptions import ConfigurationError, RemoteError
from tests.hosts import contents
from tests.jobs import new_identity

VARIABLES = """
    import os
    import airflow_provider_kinetic as kinetic
    NAMES = "RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE GROUP_RANK NODE_RANK".split()
    def main():
        print(*(os.environ[name] for name in NAMES), kinetic.host_index(), kinetic.host_count())
        kinetic.log_metrics(rank=int(os.environ["RANK"]) + 0.5)
        return os.environ["RANK"] if os.environ["RANK"] == "0" else object
"""


@pytest.mark.slow
def test_each_rank_has_torchruns_variables_and_rank_0_gives_the_result(jobs):
    source = VARIABLES.replace("else object", 'else object if os.environ["RANK"] != "2" else None')
    job = jobs.start(source, accelerator="gpu-a100x2", hosts=2, processes="auto")
    assert jobs.result(job) == "0"
    assert sorted(line for line in jobs.lines if "[rank" in line) == [
        "[host 0] [rank 0] 0 0 4 2 0 0 0 2",
        "[host 0] [rank 1] 1 1 4 2 0 0 0 2",
        "[host 1] [rank 2] 2 0 4 2 1 1 1 2",
        "[host 1] [rank 3] 3 1 4 2 1 1 1 2",
    ]
    assert job.files.activity(1).curves == {"rank": [(0, 0.5)]}


@pytest.mark.parametrize(
    ("accelerator", "expected"), [("cpu", 1), ("gpu-h100x8", 8), ("tpu-v6e-4", 1)]
)
def test_auto_is_one_for_each_gpu(accelerator, expected):
    assert JobOptions(accelerator=accelerator, processes="auto").hardware.processes == expected


@pytest.mark.parametrize("processes", [0, 65, "2", "all", 2.0, True, None])
def test_wrong_number_is_refused(processes):
    with pytest.raises(ConfigurationError, match="from 1 to 64, or 'auto'"):
        JobOptions(processes=processes)


def test_tpu_and_a_rehearsal_that_is_too_large_are_refused(jobs):
    with pytest.raises(ConfigurationError, match="one process takes all the chips"):
        JobOptions(accelerator="tpu-v6e-4", processes=4)
    with pytest.raises(ConfigurationError, match="64 processes are too many to rehearse"):
        jobs.start("def main(): pass", processes=64)


@pytest.mark.parametrize(
    ("options", "has_hint"),
    [
        ({"accelerator": "gpu-l4x4"}, True),
        ({"accelerator": "gpu-l4x4", "processes": "auto"}, False),
        ({"accelerator": "gpu-l4"}, False),
    ],
)
def test_pytorch_in_one_process_on_several_gpus_gets_a_hint(jobs, options, has_hint):
    jobs.prepare("def main(): import torch.nn", **options)
    assert any("processes='auto'" in note for note in jobs.notes) is has_hint


FAILS = """
    import os, signal, time
    def main(how):
        rank = int(os.environ["RANK"])
        if rank == 2:  # Its error is provoked by rank 3, but it is the first to report.
            raise RuntimeError("[gloo] Connection closed by peer")
        if rank == 3:
            time.sleep(0.3)
            if how == "killed":
                os.kill(os.getpid(), signal.SIGSEGV)
            raise ValueError("bad batch")
        time.sleep(600)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("how", "expected"), [("raises", "bad batch"), ("killed", "signal 11")])
def test_one_rank_fails_and_all_stop_with_its_error(jobs, how, expected):
    began = time.monotonic()
    with pytest.raises(RemoteError, match=rf"(?s)^[^\n]*{expected}.*In rank 3 of 4"):
        jobs.run(FAILS, how, hosts=2, processes=2)
    assert time.monotonic() - began < 30


COMMITS = """
    import os, time
    import airflow_provider_kinetic as kinetic
    def main(solo):
        rank, folder = int(os.environ["RANK"]), kinetic.output_dir()
        if os.environ["KINETIC_ATTEMPT"] == "2":
            return sorted(path.name for path in folder.iterdir())
        time.sleep(rank / 3)
        if rank == 0 or not solo:
            (folder / f"shard-{rank}").write_text("whole")
            kinetic.commit(all_hosts=not solo)
        time.sleep(3)
        raise ValueError
"""


@pytest.mark.slow
@pytest.mark.parametrize(("solo", "shards"), [(False, 3), (True, 1)])
def test_host_commits_once_when_all_its_processes_have_called(jobs, solo, shards):
    identity = new_identity()
    with pytest.raises(RemoteError):
        jobs.run(COMMITS, solo, processes=3, identity=identity)
    assert len([line for line in jobs.lines if re.match(r"Commit \d", line)]) == 1
    retry = identity.__class__(slot=identity.slot, try_number=2)
    restored = jobs.run(COMMITS, solo, processes=3, identity=retry)
    assert restored == [f"shard-{rank}" for rank in range(shards)]


@pytest.mark.slow
def test_commit_that_only_one_rank_calls_says_what_to_do(jobs):
    source = """
        import os
        import airflow_provider_kinetic as kinetic
        def main():
            if os.environ["RANK"] == "0":
                kinetic.commit()
    """
    with pytest.raises(RemoteError, match=r"rank 1, which has returned.*all_hosts=False"):
        jobs.run(source, processes=2)


@pytest.mark.slow
def test_each_rank_has_the_volumes_and_airflows_exceptions(jobs):
    jobs.write("corpus/text", "words")
    source = """
        import pathlib
        from airflow.sdk.exceptions import AirflowFailException
        def main():
            if pathlib.Path("/corpus/text").read_text() != "words":
                raise AirflowFailException
            print("read")
    """
    jobs.run(source, processes=3, volumes={"/corpus": Data("corpus")})
    assert sorted(jobs.lines)[:3] == [f"[rank {rank}] read" for rank in range(3)]


@pytest.mark.slow
def test_command_runs_once_for_each_rank_with_one_outputs_folder(jobs):
    from airflow_provider_kinetic.runtime.user import command

    words = ["sh", "-c", 'echo "$RANK of $WORLD_SIZE" > out/$RANK']
    outputs = Path(jobs.run(command.run, words, "out", processes=2))
    assert contents(outputs) == {"0": "0 of 2\n", "1": "1 of 2\n"}
    with pytest.raises(RemoteError, match=r"(?s)exited with code 7.*In rank 1 of 2"):
        jobs.run(
            command.run, ["sh", "-c", "[ $RANK = 1 ] && exit 7; sleep 600"], "out", processes=2
        )
