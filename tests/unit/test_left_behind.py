"""What a job sees of the files that were not sent."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from airflow_provider_kinetic.core.payload.files import selection
from airflow_provider_kinetic.exceptions import RemoteError
from airflow_provider_kinetic.runtime.contract import left_behind
from airflow_provider_kinetic.runtime.contract.scratch import Scratch
from tests.hosts import contents
from tests.selections import write

TOO_LARGE = "3,4\n" * 5000


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(selection, "MAX_SOURCE_BYTES", 10_000)
    monkeypatch.setattr(selection, "MAX_FILES", 5)


READS = """
    import glob, os, subprocess, sys
    from os.path import isfile
    from pathlib import Path

    CHILD = "import os, sys; [open(n) for n in sys.argv[1:] if os.path.isfile(n)]"

    def ways(folder):
        yield lambda: glob.glob(f"{folder}/*.csv")
        yield lambda: Path(folder).rglob("*.csv")
        yield lambda: [f"{top}/{n}" for top, _, names in os.walk(folder) for n in names]
        yield lambda: [path for path in Path(folder).iterdir() if path.is_file()]
        yield lambda: filter(isfile, glob.glob(f"{folder}/*"))
        yield lambda: filter(os.path.exists, glob.glob(f"{folder}/*"))
        yield lambda: [entry for entry in os.scandir(folder) if entry.is_file()]

    def count(paths):
        try:
            return sum(len(Path(path).read_text().splitlines()) for path in paths())
        except Exception as error:
            return type(error).__name__

    def main():
        found = {name: [count(way) for way in ways(name)] for name in ("all", "part", "many")}
        found["ignored"] = [count(way) for way in ways("ignored")][:3]
        child = subprocess.run([sys.executable, "-c", CHILD, "part/b.csv"], capture_output=True)
        return found, child.returncode, os.path.exists("ignored/a.csv"), os.path.lexists(".env")
"""


@pytest.mark.slow
def test_every_way_to_read_a_folder_gets_all_of_it_or_fails(jobs):
    small = ["all/a.csv", "all/b.csv", "part/a.csv", "ignored/a.csv", ".env"]
    small += [f"many/{number}.csv" for number in range(6)]
    write(jobs.bundle, dict.fromkeys(small, "1,2\n") | {"part/b.csv": TOO_LARGE})
    write(jobs.bundle, {".kineticignore": "ignored/"})
    found, child_code, *exist = jobs.run(READS)
    assert found == {
        "all": [2] * 7,
        "part": ["RuntimeError"] * 7,
        "many": ["RuntimeError"] * 7,
        "ignored": [0] * 3,
    }
    assert (child_code, exist) == (1, [False, False])
    assert not [line for line in jobs.notes + jobs.lines if "not sent" in line]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("open('february.csv')", r"february\.csv is not sent .* over the limit .* pass it as Data"),
        ("__import__('configparser').ConfigParser().read('february.csv')", "february.csv is not"),
        ("list(os.walk('many'))", r"many/ is not sent .* too many files; pass it as Data"),
    ],
)
def test_error_has_the_reason_and_the_remedy(jobs, code, expected):
    write(jobs.bundle, {"february.csv": TOO_LARGE} | {f"many/{n}": "" for n in range(6)})
    with pytest.raises(RemoteError, match=expected):
        jobs.run(f"import os\ndef main(): {code}")


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        ("Unable to open file (name = 'a b.h5', errno = 2)", "a b.h5 is not sent"),
        ("File not found: filepath=../other/rows.csv. Please ensure", "../other/rows.csv is not"),
        ("cat: rows.csv: No such file or directory", "rows.csv is not sent"),
        ("No such file or directory: 'images/1.png'", "images/ is not sent"),
        ("cat: token: No such file or directory", "token is not sent"),
        ("No such file or directory: 'conf/.rc'", "A hidden file is sent only"),
        ("the token has too few images in arrows.csv", ""),
        ("No such file or directory: '../typo.csv'", ""),
        ("written.csv has no header", ""),
    ],
)
@pytest.mark.parametrize("reason", ["IGNORED", "OVER_LIMIT"])
def test_file_is_found_in_any_librarys_message(tmp_path, error, expected, reason):
    scratch = Scratch(tmp_path)
    names = ["a b.h5", "rows.csv", "images/", "token", "written.csv"]
    table = dict.fromkeys([*(f"team/{name}" for name in names), "other/rows.csv"], reason)
    left_behind.make_links(scratch, table)
    (scratch.source / "team").mkdir(parents=True, exist_ok=True)
    scratch.work.symlink_to(scratch.source / "team")
    (scratch.work / "written.csv").write_text("")
    explanation = left_behind.explain(scratch, error)
    assert explanation.startswith(expected) if expected else not explanation


WRITES = """
    import os, shutil, signal, time
    from pathlib import Path
    import airflow_provider_kinetic as kinetic
    def main():
        if not Path("resumed").exists():
            Path("model.keras").write_text("new")
            Path("draft").write_text("replaced")
            os.replace("draft", "replaced.bin")
            os.makedirs("out", exist_ok=True)
            Path("out/weights.bin").write_text("weights")
            Path("many/new").write_text("one more")
            shutil.rmtree("again")
            os.mkdir("again")
            Path("again/weights.bin").write_text("again")
            Path("resumed").touch()
            if "KINETIC_ATTEMPT" in os.environ:
                kinetic.commit()
                os.kill(os.getppid(), signal.SIGTERM)
                time.sleep(60)
        Path("last.keras").write_text(Path("model.keras").read_text() + "er")
        return Path("last.keras"), Path("out"), Path("many"), Path("out/old.bin")
"""


@pytest.mark.slow
def test_job_writes_to_names_that_stayed_behind_as_plain_python_does(jobs):
    large = ["model.keras", "last.keras", "replaced.bin", "out/weights.bin", "out/old.bin"]
    before = dict.fromkeys([*large, "again/weights.bin"], TOO_LARGE)
    write(jobs.bundle, before | {f"many/{number}": "" for number in range(6)})
    job = jobs.start(WRITES)
    last, out, many, old = jobs.result(job)
    assert job.files.latest_record().preemptions == 1
    assert (Path(last).read_text(), old) == ("newer", "out/old.bin")
    assert (os.listdir(out), os.listdir(many)) == (["weights.bin"], ["new"])  # noqa: PTH208

    before = contents(jobs.bundle)
    plain = [sys.executable, "-B", "-c", "import dag_file; dag_file.main()"]
    subprocess.run(plain, cwd=jobs.bundle, check=True)
    made = dict(contents(jobs.bundle).items() - before.items())
    saved = contents(Path(job.files.default_output_uri))
    assert {name.removeprefix("working-directory/"): saved[name] for name in saved} == made


@pytest.mark.slow
def test_file_that_is_written_under_such_a_name_can_be_moved(jobs):
    write(jobs.bundle, dict.fromkeys(["a.bin", "b.bin"], TOO_LARGE))
    source = """
        import pathlib, shutil
        import airflow_provider_kinetic as kinetic
        def main():
            for name in ("a.bin", "b.bin"):
                pathlib.Path(name).write_text(name)
            shutil.move("a.bin", kinetic.output_dir())
            shutil.move("b.bin", "best.bin")
            return kinetic.output_dir()
    """
    saved = contents(Path(jobs.run(source)))
    assert saved == {"a.bin": "a.bin", "working-directory/best.bin": "b.bin"}
