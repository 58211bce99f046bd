"""A process that runs programs for the tests: one request a line in, one answer a line out.

Importing Airflow or a framework takes seconds, so this process imports each once. Like an Airflow
worker, it forks for each task, so that no program sees what another did.
"""

import atexit
import gc
import importlib
import importlib.util
import io
import json
import os
import re
import signal
import subprocess
import sys
import threading
import traceback
import types
import zipfile
from pathlib import Path

from airflow.sdk import XComArg, task
from airflow.sdk.definitions._internal.contextmanager import DagContext
from airflow.utils.file import get_unique_dag_module_name

import airflow_provider_kinetic as kinetic
from airflow_provider_kinetic.core.payload.build import build_payload
from airflow_provider_kinetic.runtime.contract import values
from airflow_provider_kinetic.runtime.contract.protocol import SCRATCH_VARIABLE, Result
from airflow_provider_kinetic.runtime.contract.scratch import Instructions, LocalInputs, Scratch
from tests.jobs import Jobs

# Seconds after which a program is interrupted. A pool whose workers cannot start never ends.
TIMEOUT = 150
# The variables before any program has changed them.
STARTED_WITH = dict(os.environ)


def run_script(file, folder, **_):
    """Run a file as `python FILE` does, and return the `repr` of its global `result`."""
    os.chdir(file.parent)
    sys.path.insert(0, str(file.parent))
    extra = {"target": "local", "store": str(folder / "store")}
    connection = {"conn_type": "kinetic", "extra": extra}
    os.environ["AIRFLOW_CONN_KINETIC_DEFAULT"] = json.dumps(connection)
    script = types.ModuleType("__main__")
    script.__file__ = sys.argv[0] = str(file)
    # multiprocessing gives the main module its second name when it is imported.
    sys.modules["__main__"] = sys.modules["__mp_main__"] = script
    exec(compile(file.read_bytes(), str(file), "exec"), vars(script))
    return repr(script.result)


def call_next_task(file, xcoms, **_):
    """Import a DAG file as an ordinary module, and call the function of its next task."""
    os.chdir(file.parent)
    operator, args, kwargs, is_last = _next_task(file, file.stem, xcoms)
    return operator.task_id, operator.python_callable(*args, **kwargs), is_last


def submit_next_task(file, folder, xcoms, options):
    """Import a DAG file as Airflow does, and run its next task as a job."""
    operator, args, kwargs, is_last = _next_task(file, get_unique_dag_module_name(str(file)), xcoms)
    (home := folder / operator.task_id).mkdir()
    jobs = Jobs(home)
    jobs.bundle = file.parent
    try:
        value = jobs.run(operator.python_callable, *args, kwargs=kwargs, **options)
    finally:
        jobs.stop_all()
        print(*jobs.notes, *jobs.lines, sep="\n")
    return operator.task_id, value, is_last


def load_next_task(file, folder, xcoms, **_):
    """Pack a DAG file's next task, and run only the function's process, not a whole job."""
    operator, args, kwargs, is_last = _next_task(file, get_unique_dag_module_name(str(file)), xcoms)
    (home := folder / operator.task_id).mkdir()
    jobs = Jobs(home)
    jobs.bundle = file.parent
    request = jobs.request(operator.python_callable, *args, kwargs=kwargs)
    payload = build_payload(request, print)
    (scratch := Scratch(home / "scratch")).create()
    scratch.process(0).folder.mkdir(parents=True)
    zipfile.ZipFile(io.BytesIO(payload.source)).extractall(scratch.source)
    scratch.call.write_bytes(payload.packed.payload)
    lifeline, _ = os.pipe()
    instructions = Instructions(
        job_id="job-1",
        import_roots=payload.sources.import_roots,
        inputs=LocalInputs(),
        output_uri="",
        has_container=False,
        keep_value=True,
        pickles_value=False,
        requirements_origin="",
        lifeline=lifeline,
        token="",
    )
    scratch.instructions.write_bytes(instructions.to_json())
    env = {name: value for name, value in STARTED_WITH.items() if not name.startswith("WORKER_")}
    env |= payload.variables.values | {SCRATCH_VARIABLE: str(scratch.root)}
    env["PYTHONPATH"] = os.pathsep.join([os.environ["WORKER_BOOTSTRAP"], env["PYTHONPATH"]])
    done = subprocess.run(
        [sys.executable, os.environ["WORKER_BOOTSTRAP"], "call"],
        env=env,
        cwd=scratch.source / payload.sources.working_dir,
        pass_fds=[lifeline],
        start_new_session=True,
        stderr=subprocess.PIPE,
        text=True,
    )
    print(done.stderr)
    result = Result.from_json(scratch.process(0).report.read_bytes())
    if result.failure:
        raise result.failure.to_error()
    assert not re.search("in (the|this) job", done.stderr), "The log has a note."
    return operator.task_id, values.plain(result.value), is_last


def _next_task(file, module_name, xcoms):
    """Return the first task that has no XCom yet, its arguments, and whether it is the last."""
    sys.path.append(str(file.parent))
    spec = importlib.util.spec_from_file_location(module_name, file)
    sys.modules[module_name] = module = importlib.util.module_from_spec(spec)
    DagContext.current_autoregister_module_name = module_name
    spec.loader.exec_module(module)
    [(dag, _)] = DagContext.autoregistered_dags
    operator, *later = (each for each in dag.tasks if each.task_id not in xcoms)

    def resolve(value):
        if isinstance(value, kinetic.Data):
            return kinetic.Data(resolve(value.source))
        return xcoms[value.operator.task_id] if isinstance(value, XComArg) else value

    kwargs = {name: resolve(value) for name, value in operator.op_kwargs.items()}
    return operator, [resolve(value) for value in operator.op_args], kwargs, not later


def _answer(action, file, folder, **arguments):
    """In the fork: carry out a request, and leave its answer and its log in the folder."""
    folder = Path(folder)
    with (folder / "log").open("a") as log, Path(os.devnull).open() as nothing:
        os.dup2(nothing.fileno(), 0)
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    os.chdir(folder)
    os.environ["PLAIN_OUTPUT_DIR"] = str(folder)
    atexit._clear()
    signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.alarm(TIMEOUT)
    try:
        answer = globals()[action](Path(file), folder=folder, **arguments)
        (folder / "answer.json").write_text(json.dumps(answer, default=os.fspath))
    except BaseException:
        traceback.print_exc()
        return 1
    finally:
        # As at Python's exit, which stops the pools that a program has left open.
        threading._shutdown()
        atexit._run_exitfuncs()
        sys.stdout.flush()
    return 0


def main():
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    _ = task.kinetic, kinetic.run  # Both load on first use.
    sys.path.append(str(Path(__file__).parent))  # For plain_kinetic.
    for line in sys.stdin:
        request = json.loads(line)
        for name in request.pop("libraries"):
            importlib.import_module(name)
        gc.freeze()  # Or each fork's first collection would copy most of the memory.
        if (child := os.fork()) == 0:
            answers.close()
            os._exit(_answer(**request))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), file=answers)


if __name__ == "__main__":
    main()
