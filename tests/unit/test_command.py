"""A program as a job: what the operator accepts, and real local jobs."""

import dataclasses
import json
import os
import signal
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

import pytest
from airflow.sdk import DAG, task
from jinja2 import TemplateError

from airflow_provider_kinetic import Data
from airflow_provider_kinetic.exceptions import (
    ConfigurationError,
    EnvironmentSetupError,
    OutOfMemory,
    RemoteError,
)
from airflow_provider_kinetic.operators import KineticCommandOperator, KineticOperator
from airflow_provider_kinetic.runtime.runner.user_process import command_failure
from dev.stack import wait_for
from tests.contracts.backends import next_try
from tests.hosts import contents
from tests.jobs import new_identity


@pytest.fixture
def commands(jobs, monkeypatch):
    """The `jobs` fixture, whose methods take a command in place of a function."""
    function_request = jobs.request

    def request(command, outputs=None, resumable=False, **options):
        own = {"command": command, "outputs": outputs, "resumable": resumable}
        task = KineticCommandOperator(task_id="t", **own)
        call = task._call({}, bundle_root=jobs.bundle, base_dir=jobs.bundle)
        return dataclasses.replace(function_request(int, **options), call=call)

    monkeypatch.setattr(jobs, "request", request)
    return jobs


@pytest.mark.parametrize("declare", [KineticCommandOperator, KineticCommandOperator.partial])
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"command": "python train.py"}, "one string, and no shell splits it"),
        ({"command": []}, "names no program"),
        ({"command": [Data(None)]}, "names no program"),
        ({"command": {"python"}}, "command is a set"),
        ({"command": ["python", None]}, r"command\[1\] is None"),
        ({"command": ["python", ["a", "b"]]}, r"command\[1\] is a list"),
        ({"command": ["python", "a\0"]}, "NUL"),
        ({"command": ["python", f"data={Data('./corpus')}"]}, "a word of its own"),
        *(({"outputs": bad}, "inside the working") for bad in ("/out", "a/../..", ".", "", 1)),
        ({"outputs": "gs://bucket/out"}, "set by output_dir"),
        ({"resumable": "yes"}, "give True or False"),
        ({"resumable": True, "hosts": 2}, "needs one host .* kinetic.commit"),
        ({"op_args": [1]}, "takes no op_args"),
        ({"memory": "16GB"}, "'16Gi'"),
    ],
)
def test_wrong_argument_fails_the_parse(declare, arguments, expected):
    with DAG("d"), pytest.raises(ConfigurationError, match=expected):
        declare(task_id="t", **{"command": ["true"], **arguments})


def test_default_args_and_upstream_results_count():
    with DAG("d", default_args={"accelerator": "gpu-l4", "outputs": "runs", "op_args": [1]}):
        first, second = (task(task_id=name)(lambda: "x")() for name in "ab")
        operator = KineticCommandOperator(task_id="t", command=["cat", first, Data(second)])
    assert (operator.accelerator, operator.outputs) == ("gpu-l4", "runs")
    assert operator.upstream_task_ids == {"a", "b"}


def test_numbers_and_paths_of_any_class_become_their_text(commands):
    commands.write("a.txt", "")
    (entry,) = os.scandir(commands.bundle)
    request = commands.request(["x", Decimal("0.10"), 1e-3, entry])
    assert request.call.command == ["x", "0.10", "0.001", f"{commands.bundle}/a.txt"]


@pytest.mark.parametrize("native", [False, True])
def test_text_stays_text_when_templates_are_rendered(native):
    literal = ["1.10", "1e-3", "[1,2]", "None", "${#a[@]}", "line\n"]
    command = ["x", *literal, "{{ params.v }}", "{{ params.on }}", Data("./{{ params.v }}")]
    with DAG("d", render_template_as_native_obj=native):
        operator = KineticCommandOperator(task_id="t", command=command)
    operator.render_template_fields({"params": {"v": "3.10", "on": False}})
    assert operator.command == ["x", *literal, "3.10", "False", Data("./3.10")]


@pytest.mark.parametrize("template", ["{{ messages[0] }}", "{% generation %}"])
def test_template_of_the_jobs_own_is_refused_with_the_remedy(template):
    with DAG("d"):
        operator = KineticOperator(task_id="t", python_callable=lambda a: a, op_args=[[template]])
    with pytest.raises(TemplateError) as raised:
        operator.render_template_fields({})
    [note] = raised.value.__notes__
    assert "literal()" in note


@pytest.mark.parametrize(
    ("command", "outputs", "expected"),
    [
        (["python", "-u", "trian.py"], "out", "runs trian.py, and there is no file"),
        (["./absent.sh"], "out", "there is no file"),
        (["python train.py"], "out", "each word of the command as an item"),
        (["./train.py"], "out", "chmod \\+x"),
        (["python", "hidden.py"], "out", "runs hidden.py, which is not sent"),
        (["python", "train.py"], "conf", "must start empty, but conf/a.yaml is sent"),
        (["python", "train.py"], "train.py/out", "must start empty"),
    ],
)
def test_command_that_cannot_work_fails_on_the_worker(commands, command, outputs, expected):
    for name in ("train.py", "hidden.py", "conf/a.yaml"):
        commands.write(name, "")
    commands.write(".kineticignore", "hidden.py")
    with pytest.raises(ConfigurationError, match=expected):
        commands.prepare(command, outputs)


@pytest.mark.slow
def test_last_runs_outputs_are_not_sent_and_a_file_that_stayed_behind_is_explained(commands):
    for name in ("out/model.pt", "rows.csv"):
        commands.write(name, "old")
    commands.write(".kineticignore", "rows.csv")
    with pytest.raises(RemoteError, match=r"rows\.csv is not sent .* remove that line"):
        commands.run(["sh", "-c", "mkdir out && cat rows.csv"])


TRAIN = """
    import argparse, json, pathlib, shutil, sys
    import airflow_provider_kinetic as kinetic
    parser = argparse.ArgumentParser()
    parser.add_argument("--data")
    parser.add_argument("--resume")
    parser.add_argument("rest", nargs="*")
    args = parser.parse_args()
    shutil.rmtree("runs/first")
    pathlib.Path("runs/first").mkdir()
    seen = [open(args.data).read(), open("settings.yaml").read(), args.resume, args.rest]
    pathlib.Path("runs/first/model.json").write_text(json.dumps(seen))
    (kinetic.output_dir() / "python.txt").write_text(sys.prefix)
    kinetic.log_metrics(loss=0.25)
    print("trained")
    sys.exit(0)
"""


@pytest.mark.slow
def test_script_gets_its_words_and_files_and_its_outputs_are_saved(commands):
    commands.write("train.py", TRAIN)
    commands.write(".airflowignore", "train.py")
    commands.write("settings.yaml", "rate: 1")
    (commands.bundle / "runs/first/left by a local run").mkdir(parents=True)
    commands.write("../corpus.txt", "a corpus")
    words = ["$HOME", "a b", "; touch x", "*", "", "é\n'\""]
    command = ["python", "train.py", "--data", Data("../corpus.txt"), "--resume", Data(None)]
    job = commands.start([*command, *words, 3, Path("a/b")], "./runs/first/")
    saved = Path(commands.result(job))
    assert str(saved) == job.files.latest_record().output_uri
    model = json.loads((saved / "model.json").read_text())
    assert model == ["a corpus", "rate: 1", "", [*words, "3", "a/b"]]
    assert (saved / "python.txt").read_text() == sys.prefix
    assert commands.report(job).last_values == {"loss": 0.25}
    assert "trained" in commands.lines
    assert not [line for line in commands.lines if "model.json" in line]


@pytest.mark.slow
def test_failed_program_gives_its_code_and_last_lines_and_keeps_its_files(commands):
    script = """\
        #!/bin/sh
        python -c 'import airflow_provider_kinetic as kinetic; kinetic.commit()'
        seq 1000 1100
        echo "bad $HF_TOKEN" | tee out/why.txt >&2
        exit 3
    """
    commands.write("scripts/launch.sh", script).chmod(0o755)
    job = commands.start(["scripts/launch.sh"], "out", env_vars={"HF_TOKEN": "token-0123"})
    with pytest.raises(RemoteError, match=r"^The command exited with code 3\.") as raised:
        commands.result(job)
    assert raised.value.retryable
    assert str(raised.value).endswith("1099\n1100\nbad ***")
    assert Path(job.files.latest_record().output_uri, "why.txt").is_file()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "error", "expected"),
    [
        (["sh", "-c", "kill -9 $$"], RemoteError, "killed by signal 9 .* and printed nothing"),
        (["python", "-c", "bytearray(2**60)"], OutOfMemory, "code 1: MemoryError"),
        (["python", "-c", "import absent"], EnvironmentSetupError, "'absent'; unless .* add its"),
        (["sh", "-c", "rmdir out; touch out"], ConfigurationError, "only a folder is saved"),
        (["torchrunner"], ConfigurationError, "'torchrunner' cannot be started: the job does not"),
        (["./windows.sh"], ConfigurationError, "Windows line endings"),
    ],
)
def test_failure_is_named(commands, command, error, expected):
    commands.write("windows.sh", "#!/bin/sh\r\ntrue\r\n").chmod(0o755)
    with pytest.raises(error, match=expected):
        commands.run(command, "out")


@pytest.mark.parametrize(
    ("line", "error"),
    [
        ("[rank1]: torch.OutOfMemoryError: CUDA out of memory.", OutOfMemory),
        ("jax.errors.JaxRuntimeError: RESOURCE_EXHAUSTED: Out of memory", OutOfMemory),
        ("torch.AcceleratorError: CUDA error: out of memory", OutOfMemory),
        ("google.api_core.exceptions.RetryError: RESOURCE_EXHAUSTED: quota", RemoteError),
        ("Caught MemoryError, so the batch is halved", RemoteError),
    ],
)
def test_lack_of_memory_is_told_from_other_errors(line, error):
    assert type(command_failure(1, [line, "====="], None).to_error()) is error


@pytest.mark.slow
def test_own_package_of_a_command_is_sent_or_named(commands, index):
    (commands.folder / "pyproject.toml").write_text("project.name = 'acme'")
    (commands.folder / "src").mkdir()
    (commands.folder / "src" / "acme.py").write_text("print('ours')")
    commands.write("train.py", "import acme")
    commands.run(["python", "train.py"])
    assert "ours" in commands.lines
    with pytest.raises(EnvironmentSetupError, match=r"your own code, in .*src/acme\.py"):
        commands.run(["python", "train.py"], requirements=[])


@pytest.mark.slow
@pytest.mark.parametrize(
    "script",
    [
        "test -e out || { mkdir out; echo trained > out/model; }",
        "name=out; test -e out && name=out2; mkdir $name; echo trained > $name/model",
    ],
    ids=["skips its work", "numbers its folder"],
)
def test_program_that_looks_for_its_folder_does_what_a_plain_run_does(commands, tmp_path, script):
    (tmp_path / "plain").mkdir()
    subprocess.run(["sh", "-c", script], cwd=tmp_path / "plain", check=True)
    assert contents(commands.run(["sh", "-c", script])) == contents(tmp_path / "plain" / "out")


@pytest.mark.slow
def test_files_outside_the_outputs_are_saved_too(commands):
    script = """if True:
        import pathlib, airflow_provider_kinetic as kinetic
        pathlib.Path("multirun/0").mkdir(parents=True)
        pathlib.Path("multirun/0/model.pt").write_text("weights")
        (kinetic.output_dir() / "score").write_text("1")
    """
    saved = commands.run(["python", "-c", script])
    assert contents(saved) == {"score": "1", "working-directory/multirun/0/model.pt": "weights"}


RESUMES = """
    import os, pathlib, signal, sys, time
    import airflow_provider_kinetic as kinetic
    saved, signals = pathlib.Path("out/signals.txt"), []
    if saved.exists():
        sys.exit(0)
    signal.signal(signal.SIGTERM, lambda *_: signals.append("SIGTERM"))
    runner = pathlib.Path(f"/proc/{os.getppid()}/stat").read_text().rpartition(") ")[2].split()[1]
    os.symlink(runner, sys.argv[1])
    while not signals:
        time.sleep(0.02)
    time.sleep(0.5)
    saved.write_text(" ".join(signals))
    kinetic.commit()
    sys.exit(0)
"""


@pytest.mark.slow
def test_handler_gets_one_sigterm_and_its_checkpoint_is_restored(commands, tmp_path):
    commands.write("train.py", RESUMES)
    job = commands.start(["python", "train.py", tmp_path / "runner"], "out")
    wait_for("the program to start", (tmp_path / "runner").is_symlink)
    os.kill(int((tmp_path / "runner").readlink().name), signal.SIGTERM)
    saved = commands.result(job)
    assert job.files.latest_record().preemptions == 1  # An exit code of 0 was no success.
    assert Path(saved, "signals.txt").read_text() == "SIGTERM"


# Each case is the body of a program whose first attempt is cut off, and whose second only looks.
INTERRUPTED = """
import os, pathlib, signal, sys, time
if os.environ["KINETIC_ATTEMPT"] == "2":
    print("found", {{str(p): p.read_text() for p in sorted(pathlib.Path().rglob("*.ckpt"))}})
    sys.exit(0)
def save(name, text):
    pathlib.Path(name).parent.mkdir(exist_ok=True)
    pathlib.Path(name).write_text(text)
def preempt():
    runner = pathlib.Path(f"/proc/{{os.getppid()}}/stat").read_text().rpartition(") ")[2].split()[1]
    os.kill(int(runner), signal.SIGTERM)
    time.sleep(60)
def commit():
    import airflow_provider_kinetic as kinetic
    kinetic.commit()
{}
"""
ENDINGS = {
    "saves at the notice": (
        "signal.signal(15, lambda *_: (save('out/a.ckpt', '6'), sys.exit(0))); preempt()",
        {"out/a.ckpt": "6"},
    ),
    "has no handler, and saves elsewhere": (
        "save('runs/a.ckpt', '5'); preempt()",
        {"runs/a.ckpt": "5"},
    ),
    "fails": ("save('out/a.ckpt', 'done'); sys.exit(3)", {"out/a.ckpt": "done"}),
    "is stopped in its first save": (
        "save('out/a.ckpt', '1'); f = open('out/b.ckpt', 'w'); print('ha', file=f, flush=True); "
        "preempt()",
        {"out/a.ckpt": "1"},
    ),
    "is killed in a later save": (
        "save('out/a.ckpt', 'whole'); commit(); save('out/a.ckpt', 'ha'); os.kill(os.getpid(), 9)",
        {"out/a.ckpt": "whole"},
    ),
    "is stopped with its log open": (
        "log = open('log.ckpt', 'w', 1); print(1, file=log); commit(); print(2, file=log); "
        "save('out/a.ckpt', '2'); preempt()",
        {"log.ckpt": "1\n2\n", "out/a.ckpt": "2"},
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize(("body", "expected"), ENDINGS.values(), ids=ENDINGS)
def test_resumable_program_finds_its_whole_files_again(commands, body, expected):
    commands.write("train.py", INTERRUPTED.format(body))
    identity, command = new_identity(), ["python", "train.py"]
    if "preempt()" not in body:
        with pytest.raises(RemoteError):
            commands.run(command, resumable=True, identity=identity)
        identity = next_try(identity)
    commands.run(command, resumable=True, identity=identity)
    assert f"found {expected}" in commands.lines


def test_resumable_program_is_refused_on_a_slice_of_several_hosts(commands):
    with pytest.raises(ConfigurationError, match="needs one host and the job has 4"):
        commands.prepare(["true"], resumable=True, accelerator="tpu-v6e-16")
