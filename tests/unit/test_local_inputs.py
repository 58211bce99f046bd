"""Local jobs that change their inputs, which on a cluster are copies."""

import json
from pathlib import Path

import pytest

import airflow_provider_kinetic as kinetic
from airflow_provider_kinetic import Data
from airflow_provider_kinetic.runtime.runner.input_copies import LARGE_BYTES
from airflow_provider_kinetic.runtime.user import command
from tests.hosts import contents

pytestmark = pytest.mark.slow


@pytest.fixture(params=["small", "large"])
def corpus(request, jobs):
    folder = jobs.folder / "own" / "corpus"
    folder.mkdir(parents=True)
    for name in ("kept", "rewritten", "deleted"):
        (folder / name).write_text("original")
    with (folder / "sparse").open("wb") as file:
        file.truncate(LARGE_BYTES + 1 if request.param == "large" else 1)
    before = stamps(folder)
    yield folder
    assert stamps(folder) == before


def stamps(folder):
    return {path.name: (path.stat().st_size, path.stat().st_ctime_ns) for path in folder.iterdir()}


def test_job_changes_only_its_copy_and_what_it_returns_or_links_is_right(jobs, corpus):
    source = """
        import os, pathlib, subprocess
        import airflow_provider_kinetic as kinetic
        def main(data, untouched):
            for folder in (data, "/kinetic-corpus"):
                subprocess.run("printf new > rewritten; rm deleted", shell=True, cwd=folder)
                assert sorted(os.listdir(folder)) == ["kept", "rewritten", "sparse"]
            os.remove("/kinetic-one/kept")
            (kinetic.output_dir() / "linked").symlink_to(f"{data}/rewritten")
            return untouched, pathlib.Path(data, "kept"), f"{data}/rewritten"
    """
    volumes = {"/kinetic-corpus": Data(corpus), "/kinetic-one": Data(corpus / "kept")}
    untouched, kept, changed = jobs.run(
        source, Data(corpus), Data(corpus / "sparse"), volumes=volumes
    )
    assert (untouched, kept) == (str(corpus / "sparse"), str(corpus / "kept"))
    assert contents(Path(changed).parent) == dict.fromkeys(
        ["linked", "rewritten", "working-directory/_inputs_/3/corpus/rewritten"], "new"
    )


def test_writes_to_two_copies_within_one_tick_of_the_clock_are_both_saved(jobs, corpus):
    source = """
        import os, pathlib, time
        def main(data):
            files = [pathlib.Path(data, "rewritten"), pathlib.Path("/kinetic-corpus/rewritten")]
            # Python's open() asks for a file's times, after which Linux gives it finer ones.
            first, second = (os.open(file, os.O_WRONLY | os.O_TRUNC) for file in files)
            time.sleep(0.05)
            os.write(first, b"one"), os.write(second, b"two")
            return files[0]
    """
    returned = jobs.run(source, Data(corpus), volumes={"/kinetic-corpus": Data(corpus)})
    assert sorted(contents(Path(returned).parent).values()) == ["one", "two"]


def test_processes_of_a_host_share_a_copy_and_hosts_do_not(jobs, corpus):
    script = """
        touch "$0/by-$RANK"; [ $LOCAL_RANK = 1 ] || rm "$0/deleted"
        until [ $(ls "$0" | grep -c by-) -ge 2 ]; do sleep 0.1; done
        ls "$0" | grep by- | xargs > out/$RANK
    """
    outputs = jobs.run(
        command.run, ["sh", "-ec", script, Data(corpus)], "out", hosts=2, processes=2
    )
    seen = [Path(outputs, str(rank)).read_text() for rank in range(4)]
    assert seen == ["by-0 by-1\n"] * 2 + ["by-2 by-3\n"] * 2


def test_script_gets_back_the_paths_of_its_original(jobs, monkeypatch):
    connection = {
        "conn_type": "kinetic",
        "extra": {"target": "local", "store": jobs.profile.site.store},
    }
    monkeypatch.setenv("AIRFLOW_CONN_KINETIC_DEFAULT", json.dumps(connection))
    monkeypatch.chdir(jobs.bundle)
    file = jobs.write("corpus/text", "words")
    function = jobs.load("import pathlib\ndef main(data): return data, pathlib.Path(data, 'text')")
    assert kinetic.run(accelerator="cpu")(function)(Data(file.parent)) == (str(file.parent), file)
