"""What a job knows of the file that its function comes from. `tests/programs` has the idioms."""

import importlib.util
import io
import json
import os
import pickle
import subprocess
import sys
import textwrap
import types
from pathlib import Path
from unittest import mock

import cloudpickle
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_provider_kinetic.core.payload.call.packing import pack
from airflow_provider_kinetic.core.payload.sources import Sources
from airflow_provider_kinetic.exceptions import PackagingError, RemoteError
from airflow_provider_kinetic.runtime.contract.scratch import SCRATCH_VARIABLE
from airflow_provider_kinetic.runtime.definitions.rebuilt_module import REBUILT
from tests.jobs import Jobs, build_wheel
from tests.pythons import OTHER, offer_other_python

TRAINS = """
    import pickle
    from math import *
    from airflow.sdk import task
    import airflow_provider_kinetic as kinetic

    SCALE = 3

    class Model:
        def __init__(self, weight): self.weight = weight
        def predict(self, x): return prod([self.weight, x, SCALE])

    def main():
        (path := kinetic.output_dir() / "model.pkl").write_bytes(pickle.dumps(Model(7)))
        return path
"""
PREDICTS = """
    import pickle
    def main(path):
        with open(path, "rb") as file:
            return pickle.load(file).predict(2)
"""


def imported_twice(jobs, source):
    """Return `main` of a file's first import. `airflow dags test` runs that after a second one."""
    main = jobs.load(source)
    spec = sys.modules[main.__module__].__spec__
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
    return main


@pytest.fixture
def model(jobs):
    return jobs.run(jobs.load(TRAINS, "vision/train.py"))


@pytest.mark.slow
def test_model_loads_in_a_job_of_another_dag_file(jobs, model, index):
    assert jobs.run(PREDICTS, model, requirements=["widget"]) == 42


@pytest.mark.slow
def test_model_loads_in_any_process_that_has_the_bundle_on_its_path(jobs, model):
    code = f"{textwrap.dedent(PREDICTS)}\nprint(main({model!r}))"
    done = subprocess.run([sys.executable, "-c", code], cwd=jobs.bundle, capture_output=True)
    assert done.stdout == b"42\n", done.stderr


@pytest.mark.slow
def test_model_has_the_dag_files_own_class_in_an_ordinary_task(jobs, model):
    main = jobs.load(TRAINS, "vision/train.py")
    for name in [name for name in sys.modules if name.startswith("unusual_prefix_")]:
        if name != main.__module__:
            del sys.modules[name]
    assert type(pickle.loads(Path(model).read_bytes())) is main.__globals__["Model"]


@pytest.mark.slow
def test_model_whose_file_has_moved_says_what_to_do(jobs, model, index):
    (jobs.bundle / "vision/train.py").rename(jobs.bundle / "vision/retrain.py")
    with pytest.raises(RemoteError, match=r"Model was defined in vision/train.py.*leave a file"):
        jobs.run(PREDICTS, model)
    jobs.write("vision/train.py", "from vision.retrain import Model")
    assert jobs.run(PREDICTS, model) == 42
    assert jobs.run(PREDICTS, model, requirements=["widget"]) == 42


@pytest.mark.slow
def test_name_of_a_class_in_saved_models_never_changes(jobs, model):
    module = b"airflow_provider_kinetic.dag_files.vision.train"
    assert module in Path(model).read_bytes()
    saved = jobs.folder / "old.pkl"
    saved.write_bytes(b"c" + module + b"\nModel\n(I7\ntR.")
    assert jobs.run(PREDICTS, str(saved)) == 42


@pytest.mark.slow
def test_function_of_a_file_that_has_been_imported_again_saves_its_model(jobs):
    first = imported_twice(jobs, TRAINS)
    assert jobs.run(jobs.load(PREDICTS, "predict.py"), jobs.run(first)) == 42


def test_argument_from_the_first_import_of_its_file_needs_no_bytecode(jobs):
    source = "import dataclasses\n@dataclasses.dataclass\nclass Plan: steps: int\ndef main(p): pass"
    first = imported_twice(jobs, source)
    assert jobs.prepare(first, first.__globals__["Plan"](3), python=OTHER).launch.python == OTHER


@pytest.mark.slow
def test_model_of_a_dag_file_that_is_run_as_a_program_has_the_files_name(jobs, monkeypatch):
    main = types.ModuleType("__main__")
    main.__file__ = str(jobs.write("vision/train.py", TRAINS))
    monkeypatch.setitem(sys.modules, "__main__", main)
    exec(compile(Path(main.__file__).read_text(), main.__file__, "exec"), vars(main))
    assert jobs.run(PREDICTS, jobs.run(main.main)) == 42


def test_values_that_the_function_does_not_use_and_that_may_be_secret_stay_behind(
    jobs, monkeypatch
):
    secrets = {"API_KEY": "first-secret", "HOOK": "second-secret", "DSN": "third-secret"}
    for name, value in secrets.items():
        monkeypatch.setenv(name, value)
    source = """
        import os
        API_KEY, HOOK = os.environ["API_KEY"], os.environ["HOOK"]
        DATABASE = f"postgresql://app:{os.environ['DSN']}@db/x"
        UNUSED = os.environ["HOOK"]

        class Client:
            def connect(self): return API_KEY, DATABASE

        def notify(): return HOOK
        def main(): return 1
    """
    payload = pack(jobs.request(source).call, Sources(jobs.bundle, "glob")).payload
    assert [value for value in secrets.values() if value.encode() in payload] == []


def test_code_with_no_source_needs_the_workers_python(jobs):
    source = "exec('def made(): return 1')\ndef main(): return made()"
    with pytest.raises(PackagingError, match=rf"^main -> made has no source that Python {OTHER}"):
        jobs.start(source, python=OTHER)


@pytest.mark.slow
def test_traceback_on_another_python_has_the_files_lines(jobs, monkeypatch):
    offer_other_python(monkeypatch)
    source = "class Net:\n    def fit(self):\n        return 1 / 0\ndef main(): Net().fit()"
    with pytest.raises(RemoteError, match=r'dag_file.py", line 3, in fit\n +return 1 / 0'):
        jobs.run(source, python=OTHER)


@pytest.mark.slow
def test_users_info_lines_appear_and_a_librarys_do_not(jobs, tmp_path):
    library = """
import logging
def fetch():
    logging.getLogger("chatty").info("library info")
    logging.getLogger("chatty").warning("library warning")
"""
    wheel = build_wheel(tmp_path / "wheels", "chatty", "1.0", library)
    jobs.write("helper.py", "import logging\ndef go(): logging.getLogger(__name__).info('helper')")
    source = """
        import logging
        log = logging.getLogger(__name__)
        def main(configure):
            import chatty, helper
            if configure:
                logging.basicConfig(level=logging.INFO, format="%(message)s")
            log.info("own info")
            log.debug("own debug")
            logging.getLogger("airflow.task").info("task info")
            helper.go()
            chatty.fetch()
    """
    always = ["own info", "task info", "helper", "library warning"]
    never = ["own debug"]
    for configure in (False, True):
        jobs.lines.clear()
        jobs.run(source, configure, requirements=[f"chatty @ {wheel.as_uri()}"])
        assert [jobs.lines.count(line) for line in always + never] == [1, 1, 1, 1, 0]
        assert ("library info" in jobs.lines) is configure


@pytest.mark.parametrize(
    ("statements", "reason"),
    [
        ("def f():\n  shutil.rmtree('gone', True)\n  np.seterr(all='warn')\nf()", "also does work"),
        ("np.seterr(all=Param('warn').value)", "uses Airflow"),
        ("np.seterr(all=mode)\nmode = 'raise'", "mode has been assigned since"),
        ("np.seterr(all=mode if sys.argv else None)", "reads the command line"),
        ("while mode:\n  np.seterr(all='warn')\n  break", "is under with, while"),
        ("out = [sys.stdin, (n for n in 'a')]\nnp.seterr(all=out and mode)", "cannot travel"),
    ],
)
def test_setting_that_the_job_needs_and_cannot_repeat_is_refused(jobs, statements, reason):
    start = "import shutil, sys, numpy as np\nfrom airflow.sdk import Param\nmode = 'warn'"
    with np.errstate():
        call = jobs.request(f"{start}\n{statements}\ndef main(): return np.geterr()").call
    with pytest.raises(PackagingError, match=rf"Line \d of .*dag_file.py sets .*{reason}"):
        pack(call, Sources(jobs.bundle, "glob"))


def test_variables_that_the_top_level_sets_yield_to_the_tasks_and_leave_the_hardware(jobs):
    source = """
        import os
        os.environ.update(STAGE="fit", SIZE="small", CUDA_VISIBLE_DEVICES="")
        FOR_ANOTHER_TASK = os.environ["WEBHOOK"]
        def main(): pass
    """
    with mock.patch.dict(os.environ, WEBHOOK="elsewhere"):
        submission = jobs.prepare(source, env_vars={"SIZE": "large"})
    assert submission.variables.values == {"STAGE": "fit", "SIZE": "large"}


@pytest.mark.parametrize("shape", [(10, 2**30), (10 * 2**10, 2**20)])
def test_argument_that_pickles_to_10_gib_is_refused_quickly(jobs, shape):
    whole = np.broadcast_to(np.zeros(1, "uint8"), shape)
    argument = whole if len(whole) == 10 else list(whole)
    call = jobs.request("def main(rows): pass", kwargs={"rows": argument}).call
    with pytest.raises(PackagingError, match=r"^The argument rows is too large.*pass it as Data"):
        pack(call, Sources(jobs.bundle, "glob"))


# Top-level statements that define, rebind and change the same few names.
STATEMENTS = [
    "n = {0}",
    "n += {0}",
    "table[{0}] = n",
    "table = {{{0}: n}}",
    "def f(x=n): return [x, n, {0}]",
    "@tag\ndef f(x=n + {0}): return [x, n]",
    "f = tag(f)",
    "class A:\n    size = n * {0}\n    def get(self): return [self.size, n]",
    "class A(A):\n    def get(self): return [super().get(), {0}]",
    "@note\nclass B(A):\n    extra = len(table)",
    "A.size = {0}",
    "if n > {0}:\n    class B(A):\n        extra = -{0}",
    "for n in range({0}):\n    class B(A):\n        extra = n",
    "item = A()",
    "item = B()\nitem.size = {0}",
]
FIRST = """
import functools
n, table, seen = 0, {}, []
def tag(function):
    @functools.wraps(function)
    def wrapper(): return ["tag", function()]
    return wrapper
def note(cls):
    seen.append(cls.__name__)
    return cls
def f(): return None
class A:
    size = 0
    def get(self): return self.size
class B(A):
    extra = 0
item = A()
"""
LAST = """
def main():
    related = [issubclass(B, A), isinstance(item, A), isinstance(item, B)]
    return [n, sorted(table.items()), seen, f(), A().get(), B().get(), B.extra, item.get(), related]
"""


def call_here(payload):
    """Unpickle a call in this process, as a job does in its own, and return its result."""
    file = io.BytesIO(payload)
    pickle.load(file)
    unpickler = pickle.Unpickler(file)
    # Or cloudpickle would hand back the very classes that it has pickled.
    cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID.clear()
    try:
        with mock.patch.dict(os.environ, {SCRATCH_VARIABLE: "/scratch"}):
            unpickler.load()
            function, _, _ = unpickler.load()
        return function()
    finally:
        while REBUILT:
            del sys.modules[REBUILT.popitem()[0]]


@settings(max_examples=150)
@given(st.lists(st.tuples(st.sampled_from(STATEMENTS), st.integers(1, 4)), max_size=8))
def test_any_order_of_statements_gives_what_plain_python_does(tmp_path_factory, statements):
    source = "\n".join([FIRST, *(text.format(number) for text, number in statements), LAST])
    with Jobs(tmp_path_factory.mktemp("file")) as jobs:
        call = jobs.request(source).call
        expected = json.dumps(call.function())
        payload = pack(call, Sources(jobs.bundle, "glob")).payload
        assert json.dumps(call_here(payload)) == expected
