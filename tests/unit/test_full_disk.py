"""A local job on a disk that fills up: a quick error that names it, and the room is given back."""

import shutil
import subprocess

import pytest

from airflow_provider_kinetic.exceptions import KineticError

pytestmark = pytest.mark.slow

FILLS = """
    import contextlib
    import airflow_provider_kinetic as kinetic
    def fill():
        with (kinetic.output_dir() / "ckpt").open("wb", buffering=0) as file:
            while True:
                file.write(bytes(4096))
    def main():
"""
ENDINGS = {
    "write": "fill()",
    "commit": "with contextlib.suppress(OSError): fill()\n        kinetic.commit()",
    "upload": "(kinetic.output_dir() / 'model').write_bytes(bytes(6 << 20))",
    "log": "while True: print('x' * 10_000)",
}


@pytest.fixture
def disk(jobs, tmp_path):
    (folder := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=10m", "tmpfs", folder]).returncode:
        pytest.skip("Only root can make a small disk.")
    jobs.connection["store"] = str(folder / "store")
    yield folder
    try:
        jobs.stop_all()
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.mark.timeout(60)
@pytest.mark.parametrize("filled_by", ENDINGS)
def test_error_names_the_disk_and_the_next_job_runs(jobs, disk, filled_by):
    with pytest.raises(KineticError, match=r"is full|No space left") as raised:
        jobs.run(f"{FILLS}        {ENDINGS[filled_by]}")
    assert str(disk) in str(raised.value).splitlines()[0]
    assert shutil.disk_usage(disk).free > 2 << 20
    assert jobs.run("def main(): return 1") == 1
