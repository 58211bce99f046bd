"""A path in a result leads to the job's file, or the task fails and says so."""

import sys
from pathlib import Path

import pytest

from airflow_provider_kinetic import Data
from airflow_provider_kinetic.exceptions import PackagingError
from tests.hosts import contents

pytestmark = pytest.mark.slow


def test_file_is_saved_wherever_the_job_wrote_it_and_other_paths_stay(jobs, tmp_path):
    source = """
        import pathlib, sys, tempfile, threading
        import airflow_provider_kinetic as kinetic
        def main(folder, data):
            made = pathlib.Path(tempfile.mkdtemp(dir=folder))
            (made / "adapter").mkdir()
            files = [made / "model.pt", made / "adapter/weights", pathlib.Path("model.pt")]
            files += [kinetic.output_dir() / "ckpt-1.index", pathlib.Path("ckpt-2.index")]
            for number, file in enumerate(files):
                file.write_text(str(number))
            threading.Timer(0.3, (made / "late").write_text, ["5"]).start()
            return {
                "saved": [files[0], str(made / "adapter"), files[2], made / "late"],
                "starts": [kinetic.output_dir() / "ckpt-1", pathlib.Path("ckpt-2").absolute()],
                "pattern": kinetic.output_dir() / "*.index",
                "others": ["/", "/tmp", "/usr", sys.executable, f"{folder}/old", "/tmp/no such"],
                "input": open(data).read(),
            }
    """
    (tmp_path / "old").write_text("from before")
    job = jobs.start(source, str(tmp_path), Data(tmp_path / "old"))
    result, outputs = jobs.result(job), job.files.default_output_uri
    model, adapter, beside_code, late = map(Path, result["saved"])
    assert all(path.startswith(f"{outputs}/") for path in (*result["saved"], result["pattern"]))
    texts = [file.read_text() for file in (model, adapter / "weights", beside_code, late)]
    assert texts == ["0", "1", "2", "5"]
    assert [Path(f"{start}.index").read_text() for start in result["starts"]] == ["3", "4"]
    assert result["others"] == [
        "/",
        "/tmp",
        "/usr",
        sys.executable,
        f"{tmp_path}/old",
        "/tmp/no such",
    ]
    assert sorted(contents(outputs).values()) == list("012345")  # Each file once.


@pytest.mark.parametrize(
    ("returned", "hosts"),
    [
        ("kinetic.output_dir() / 'modle.pt'", 1),
        ("pathlib.Path(tempfile.gettempdir(), 'modle.pt')", 1),
        ("{'best': str(kinetic.output_dir() / 'modle.pt')}", 2),
    ],
)
def test_path_of_nothing_fails_the_task_which_replaces_nothing_and_keeps_its_files(
    jobs, tmp_path, returned, hosts
):
    source = f"""
        import pathlib, tempfile
        import airflow_provider_kinetic as kinetic
        def main():
            (kinetic.output_dir() / "model.pt").write_text("this week's")
            return {returned}
    """
    (shared := tmp_path / "models").mkdir()
    (shared / "model.pt").write_text("last week's")
    job = jobs.start(source, output_dir=shared, hosts=hosts)
    with pytest.raises(PackagingError, match=r"path of modle\.pt, and the job saved no such file"):
        jobs.result(job)
    assert contents(shared) == {"model.pt": "last week's"}
    assert job.files.store.read(f"{job.files.final_files_prefix(1, 0)}/model.pt") == b"this week's"


def test_host_may_return_the_path_of_another_hosts_file(jobs):
    source = """
        import airflow_provider_kinetic as kinetic
        def main():
            if kinetic.host_index() == 1:
                (kinetic.output_dir() / "model").write_text("of host 1")
            return kinetic.output_dir() / "model"
    """
    assert Path(jobs.run(source, hosts=2)).read_text() == "of host 1"
