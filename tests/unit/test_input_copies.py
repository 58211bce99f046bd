"""A local job's own copy of an input, made as a runner makes it, in a process of its own."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from airflow_provider_kinetic.exceptions import ConfigurationError
from airflow_provider_kinetic.runtime.contract.protocol import Input
from airflow_provider_kinetic.runtime.contract.scratch import Scratch
from airflow_provider_kinetic.runtime.runner.input_copies import make_copies
from tests.folders import looks, make_checkpoints

NOBODY = 65534
RUNNER = """
import ctypes, json, os, pathlib, shutil, subprocess, sys
from airflow_provider_kinetic.runtime.contract import mounts
from airflow_provider_kinetic.runtime.contract.protocol import Input
from airflow_provider_kinetic.runtime.contract.scratch import Scratch
from airflow_provider_kinetic.runtime.runner import input_copies
way, top, original, script = sys.argv[1:]
if way != "small":
    input_copies.LARGE_BYTES = 0
if way == "no overlays":
    def refuse(*_, **__): raise PermissionError
    mounts.mount = refuse
if way == "overlay without root" and os.getuid() == 0:
    os.setgroups([]), os.setgid(65534), os.setuid(65534)
    ctypes.CDLL(None).prctl(4, 1)  # PR_SET_DUMPABLE, which a process that was never root has.
scratch = Scratch(pathlib.Path(top, "scratch"))
(copy,) = input_copies.make_copies([Input(original)], scratch, print).values()
layers = scratch.root.glob("inputs/*-layers/**/*")
stored = sum(path.lstat().st_size for path in layers if path.is_file())
print(json.dumps([os.path.ismount(copy if copy.is_dir() else copy.parent), stored]), flush=True)
subprocess.run(["sh", "-ec", script], cwd=copy if copy.is_dir() else copy.parent, check=True)
"""
WAYS = ["small", "overlay", "overlay without root", "no overlays"]
CHANGES = """
    echo new > latest/weights; echo more >> absolute; echo more >> outside; rm serve.sh
    rm -r epoch-6; mv empty full; touch full/file; chmod -x epoch-7/run
"""
LISTING = "find . -type f | sort | xargs -d '\\n' tail -v; find . -executable | sort"


@pytest.fixture
def top():
    """A folder that any user can reach, with a name that a mount's options must escape."""
    with tempfile.TemporaryDirectory(prefix="a,b:c ") as folder:
        yield Path(folder)


def run(way, top, original, script):
    """Return whether the copy is a mount, the bytes in its upper layer, and a script's output."""
    if way.startswith("overlay") and subprocess.run(["unshare", "-Urm", "true"]).returncode:
        pytest.skip("This machine has no user namespaces.")
    if way == "overlay without root" and os.getuid() == 0:
        for path in (top, *top.rglob("*")):
            os.lchown(path, NOBODY, NOBODY)
    words = [sys.executable, "-c", RUNNER, way, top, original, script]
    lines = subprocess.check_output(words, text=True).splitlines()
    if way == "no overlays":
        assert lines.pop(0).startswith(f"Copying {original}")
    return *json.loads(lines[0]), lines[1:]


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_changes_act_as_in_a_plain_copy_and_spare_the_original(top, way):
    make_checkpoints(original := top / "own" / "data")
    (original / "large").write_bytes(b"x" * 100_000)
    plain = shutil.copytree(original, top / "plain", symlinks=True)
    for folder in (original, plain):
        (folder / "absolute").symlink_to(folder / "epoch-7" / "run")
    for file in (top / "own" / "beside", plain / "outside"):
        file.write_text("beside")
    shutil.copystat(top / "own" / "beside", plain / "outside")
    (original / "outside").symlink_to("../beside")
    before = looks(top / "own")
    times = "find . -mindepth 1 ! -type l -printf '%p %T@\\n' | sort; readlink best latest"
    script = f"{times}; {CHANGES} {LISTING}"
    is_mount, stored, seen = run(way, top, original, script)
    assert seen == subprocess.check_output(["sh", "-ec", script], cwd=plain, text=True).splitlines()
    assert looks(top / "own") == before
    assert is_mount == way.startswith("overlay")
    assert stored < 100_000
    assert all(path.stat().st_mode & 0o700 for path in top.glob("scratch/inputs/*/work/*"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("way", "name"), [*((way, "serve.sh") for way in WAYS), ("overlay", "model")]
)
def test_one_file_is_alone_in_its_folder(top, way, name):
    make_checkpoints(top / "own")
    before, text = looks(top / "own"), (top / "own" / name).read_text()
    script = f"ls -A; echo ! >> {name}; cat {name}; rm {name}; ls -A"
    assert run(way, top, top / "own" / name, script)[2] == [name, f"{text}!"]
    assert looks(top / "own") == before


@pytest.mark.slow
@pytest.mark.parametrize("way", ["small", "overlay"])
def test_input_that_holds_the_scratch_directory_is_copied_without_it(top, way):
    (top / "file").write_text("text")
    assert run(way, top, top, "find .")[2] == [".", "./file"]


def test_link_back_to_the_original_is_refused_by_name(tmp_path):
    (original := tmp_path / "own" / "data").mkdir(parents=True)
    (original / "up").symlink_to("..")
    with pytest.raises(ConfigurationError, match=r"folder that holds it: .*data/up.*without Data"):
        make_copies([Input(str(original))], Scratch(tmp_path / "scratch"), print)
