"""Which edits change a call's cache key. The oracle is the program's result in plain Python."""

import hashlib
import importlib
import os
import random
import re
import subprocess
import sys
import textwrap
from contextlib import chdir
from unittest import mock

import pytest

from airflow_provider_kinetic import Data, SecretRef
from airflow_provider_kinetic.core.cache.inputs import NoReliableKey
from airflow_provider_kinetic.core.cache.key import key_of
from airflow_provider_kinetic.core.payload.build import build_payload
from airflow_provider_kinetic.runtime.stores import attributes
from tests.jobs import Jobs

# Each « » holds alternatives, of which a program has one.
PROGRAM = {
    "dag_file.py": """
        import dataclasses, enum, functools, json, os, random, re, tomllib
        from collections import namedtuple
        import text_tools
        from shapes import «area|perimeter as area»
        from text_tools import tokenize

        RATE = «2|3|2.0»
        STOP_WORDS = {"a", "the", «"of"|"to"»}
        TABLE = {«"x": 1, "y": 2|"y": 2, "x": 1|"x": 1, "y": 3»}
        TABLE["z"] = «4|5»
        FIRST = [1]
        SECOND = «FIRST|[1]»
        PATTERN = re.compile("«a+|A+»"«|, re.I»)
        Point = namedtuple("Point", "«x y|y x»")
        REGISTRY = []
        text_tools.SEPARATOR = "«-|+»"
        SETTINGS = '''
        source = "«prices|costs».csv"
        '''

        def register(cls):
            REGISTRY.append(cls.__name__ + "«|!»")
            return cls

        def scaled(factor):
            def decorate(function):
                @functools.wraps(function)
                def wrapper(value):
                    return function(value) «*|+» factor
                return wrapper
            return decorate

        class Kind(enum.Enum):
            SMALL = «1|7»

        @register
        @dataclasses.dataclass
        class Config:
            width: int = «8|9»
            depth = «1|2»
            def size(self):
                return self.width «*|-» self.depth

        Config.bonus = «0|10»

        class Wide(«Config|object»):
            def size(self):
                return getattr(self, "width", 0) + «1|2»

        @scaled(«2|5»)
        def helper(value, offset=«0|1»):
            return value + offset + RATE

        @functools.singledispatch
        def describe(value):
            return "«thing|object»"

        @describe.register(«int|str»)
        def _(value):
            return "special"

        def make(step):
            class Local:
                def of(self, value):
                    return value + step + «0|100»
            return lambda value: Local().of(value)

        shift = make(«1|2»)
        twice = functools.partial(pow, «2|3»)

        def main(count, table, names=("n", «"m"|"k"»)):
            import lazy
            FIRST.append(0)
            settings = json.load(open("conf/settings.json"))
            return repr([
                helper(count), sorted(STOP_WORDS), list(TABLE.items()), SECOND, names,
                PATTERN.findall("aA"), Point(1, 2), REGISTRY, Kind.SMALL.value, Config().size(),
                Config.bonus, Wide().size(), describe(1), shift(1), twice(3), tokenize("a b"),
                area(3), lazy.VALUE, settings, open("labels.txt").read(), count «>|>=» 1,
                [n «*|**» 2 for n in range(4)], «1|True|1.0», «0.0|-0.0»,
                [open(name).read() for name in open("train_list.txt").read().split()],
                open(tomllib.loads(SETTINGS)["source"]).read(), open(table).read(),
                os.environ["TOKENIZER_REVISION"], os.environ["MAX_TOKENS"],
                __import__("plug" + "in").VALUE,
            ])
    """,
    "text_tools.py": """
        SEPARATOR = " "
        def tokenize(text):
            return SEPARATOR.join(_split(text))
        def _split(text):
            return text.«split()|upper().split()»
    """,
    "shapes/__init__.py": "from shapes.square import area, perimeter",
    "shapes/square.py": """
        def area(side): return side «**|*» 2
        def perimeter(side): return side * «4|5»
    """,
    "lazy.py": "VALUE = «1|2»",
    "labels.txt": "«cat|dog»",
    "conf/settings.json": '{"rate": «1|2»}',
    "train_list.txt": "north.dat\n«|south.dat»",
    "north.dat": "«1|28»",
    "south.dat": "2",
    "prices.csv": "4 «5|9»",
    "costs.csv": "1",
    "plugin.py": "VALUE = «1|2»",
    "../../table.tsv": "«10|20»",
    # These two are variables.
    "TOKENIZER_REVISION": "«3f9a|c07b»1c5e7b2d4f6a8c0e1b3d5f7a9c2e4b6d8f01",
    "MAX_TOKENS": "«128|4096»",
}
HOLE = re.compile("«(.*?)»")
HOLES = [hole.split("|") for text in PROGRAM.values() for hole in HOLE.findall(text)]


def key(jobs, function, *args, **options):
    request = jobs.request(function, *args, cache=True, **options)
    return key_of(build_payload(request, print), jobs.client.stores, print)[0]


def key_and_result(folder, picks, rewrite=lambda name, text: text, extra=()):
    """Write the program with these alternatives, in a bundle of its own."""
    folder.mkdir()
    chosen = iter(hole[pick] for hole, pick in zip(HOLES, picks, strict=True))
    texts = {
        name: rewrite(name, textwrap.dedent(HOLE.sub(lambda _: next(chosen), text)))
        for name, text in PROGRAM.items()
    }
    variables = {name: texts.pop(name) for name in list(texts) if name.isupper()}
    with (
        Jobs(folder, target="local", store=str(folder.parent / "store")) as jobs,
        chdir(jobs.bundle),
        mock.patch.dict(os.environ, variables),
    ):
        for name, text in (texts | dict(extra)).items():
            jobs.write(name, text)
        function, table = jobs.load(texts["dag_file.py"]), folder.parent / "table.tsv"
        return key(jobs, function, 1, table, env_vars=variables), function(1, table)


@pytest.fixture
def quick_digests(monkeypatch):
    """Skip the slowness that protects a secret's digest."""
    scrypt = hashlib.scrypt
    monkeypatch.setattr(hashlib, "scrypt", lambda data, **cost: scrypt(data, **cost | {"n": 2}))


@pytest.mark.slow
def test_every_edit_that_changes_the_result_changes_the_key(tmp_path, quick_digests):
    chance, results = random.Random(0), {}
    programs = [[0] * len(HOLES)]
    # Each single edit, and then a random walk.
    for index, hole in enumerate(HOLES):
        programs += [
            [pick * (n == index) for n in range(len(HOLES))] for pick in range(1, len(hole))
        ]
    for _ in range(20):
        picks, index = list(programs[-1]), chance.randrange(len(HOLES))
        picks[index] = chance.randrange(len(HOLES[index]))
        programs.append(picks)
    for number, picks in enumerate(programs):
        found, result = key_and_result(tmp_path / str(number), picks)
        assert results.setdefault(found.digest, result) == result, picks
    assert len(set(results.values())) > len(HOLES)


def test_comments_unrelated_code_and_the_bundles_path_are_ignored(tmp_path):
    def with_noise(name, text):
        if not name.endswith(".py"):
            return text
        text = re.sub(r"(?m)^( *)(def |class |return )", r"\1# A comment.\n\n\1\2", text)
        if name == "dag_file.py":
            text = (
                f"import time\nOTHER = time.time()\nclass Unused: pass\ndef other(): pass\n{text}"
            )
        return f"# A comment.\n{text}"

    others = {
        "other_dag.py": "from airflow.sdk import dag",
        "team/dag.py": "from airflow import DAG",
    }
    picks = [0] * len(HOLES)
    plain, _ = key_and_result(tmp_path / "a", picks)
    noisy, _ = key_and_result(tmp_path / "b", picks, with_noise, others)
    assert noisy.differences_from(plain) == ""


@pytest.mark.slow
def test_key_is_the_same_in_another_process(tmp_path):
    program = (
        "import sys, pathlib; from tests.unit.test_cache_key import *\n"
        "print(key_and_result(pathlib.Path(sys.argv[1]), [0] * len(HOLES))[0].digest)"
    )
    printed = subprocess.check_output([sys.executable, "-c", program, tmp_path / "a"], text=True)
    assert printed.split()[-1] == key_and_result(tmp_path / "b", [0] * len(HOLES))[0].digest


@pytest.mark.parametrize(
    ("alternative", "expected"),
    [
        ("3", "`RATE` changed"),
        ("upper().split()", "the file text_tools.py changed"),
        ("9", "`Config` changed"),
        ("dog", "the file labels.txt changed"),
        ("20", "the argument `table` changed"),
        ("4096", "the variable MAX_TOKENS changed"),
        (">=", "`main` changed"),
    ],
)
def test_miss_names_what_changed(tmp_path, alternative, expected):
    index = next(n for n, hole in enumerate(HOLES) if alternative in hole[1:])
    picks = [0] * len(HOLES)
    before, _ = key_and_result(tmp_path / "a", picks)
    picks[index] = HOLES[index].index(alternative)
    assert key_and_result(tmp_path / "b", picks)[0].differences_from(before) == expected


ECHO = "def main(value=None): return value"
TOKEN = "hf_0123456789abcdefghijklmn"


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ({"kwargs": {"value": 1}}, {"kwargs": {"value": 1.0}}, "the argument `value` changed"),
        ({"requirements": ["six"]}, {"requirements": ["six==1.16"]}, "the requirements changed"),
        ({}, {"python": "3.14"}, "the Python changed"),
        ({}, {"container_image": "mine:2"}, "the image changed"),
        ({"accelerator": "l4"}, {"accelerator": "l4x2"}, "the hardware changed"),
        ({}, {"env_vars": {"LEVEL": "1"}}, "the variable LEVEL is new"),
        ({"env_vars": {"API_KEY": TOKEN}}, {"env_vars": {"API_KEY": "x"}}, "API_KEY changed"),
        ({}, {"output_dir": "s3://models/a"}, "output_dir changed"),
        (
            {},
            {"pod_override": {"spec": {"containers": [{"env": [{"name": "A", "value": "1"}]}]}}},
            "pod_override changed",
        ),
        ({"accelerator": "l4"}, {"accelerator": ["l4:spot", "gpu-l4"], "memory": "9Gi"}, ""),
        ({}, {"pod_override": {"spec": {"priorityClassName": "low"}}, "max_preemptions": 1}, ""),
    ],
)
def test_settings_that_count(jobs, before, after, expected):
    jobs.connection = {"target": "kubernetes", "store": "s3://jobs"}
    differences = key(jobs, ECHO, **after).differences_from(key(jobs, ECHO, **before))
    assert differences.endswith(expected)
    assert (differences == "", "," in differences) == (expected == "", False)


def test_secret_is_no_part_of_the_key_and_a_rehearsal_is(jobs):
    def secret_key(value):
        jobs.variables["token"] = value
        return key(jobs, ECHO, env_vars={"PIN": SecretRef.variable("token")}, accelerator="l4")

    local = secret_key("1234")
    assert secret_key("5678") == local
    jobs.connection = {"target": "kubernetes", "store": "s3://jobs"}
    assert "the hardware changed" in secret_key("1234").differences_from(local)


@pytest.mark.parametrize(
    ("part", "options"),
    [
        ("the variable PIN", {"env_vars": {"PIN": "1234"}}),
        ("the argument `value`", {"kwargs": {"value": {"password": "hunter2hunter2"}}}),
    ],
)
def test_stored_digest_of_a_secret_is_slow_to_guess_and_differs_between_stores(jobs, part, options):
    def digest_in(store):
        jobs.connection = {"target": "local", "store": store}
        return key(jobs, ECHO, **options).parts[part]

    with mock.patch.object(hashlib, "scrypt", wraps=hashlib.scrypt) as scrypt:
        assert digest_in("s3://one") == digest_in("s3://one") != digest_in("s3://two")
    assert [call.kwargs["n"] >= 2**14 for call in scrypt.call_args_list] == [True] * 3


def test_data_counts_by_its_content(jobs, minio, monkeypatch, tmp_path):
    for name, value in minio.env.items():
        monkeypatch.setenv(name, value)

    def local(folder, text):
        (tmp_path / folder / "set").mkdir(parents=True, exist_ok=True)
        (tmp_path / folder / "set" / "a").write_text(text)
        return key(jobs, ECHO, [Data(tmp_path / folder / "set")])

    def in_bucket(folder, text):
        minio.boto().put_object(Bucket="models", Key=f"{folder}/set/a", Body=text)
        return key(jobs, ECHO, volumes={"/data": Data(f"s3://models/{folder}/set")})

    for key_with in (local, in_bucket):
        assert key_with("keyed", "one") == key_with("moved", "one") != key_with("keyed", "two")
    for uri in ("s3://models/keyed/set/a", "s3://models/keyed", "s3://models/keyed/set/*"):
        in_bucket("keyed", "one")
        before = key(jobs, ECHO, uri)
        assert key(jobs, ECHO, uri) == before
        in_bucket("keyed", "two")
        assert key(jobs, ECHO, uri).differences_from(before) == "the argument `value` changed"


@pytest.mark.parametrize(
    "text", ["{}/a.csv", "{}", "{}/*.csv", "file://{}/a.csv", "--data={}/a.csv", "~/tables"]
)
def test_what_a_path_among_the_arguments_names_counts(jobs, tmp_path, monkeypatch, text):
    monkeypatch.setenv("HOME", str(tmp_path))
    (folder := tmp_path / "tables").mkdir()
    path = text.format(folder)

    def keys(content):
        (folder / "a.csv").write_text(content)
        return key(jobs, ECHO, {"paths": [path]}), key(jobs, f"def main(value={path!r}): pass")

    before = keys("1")
    assert keys("1") == before
    assert [old != new for old, new in zip(before, keys("2"), strict=True)] == [True, True]


def make_executable(path):
    path.chmod(0o755)


def make_link(path):
    path.unlink()
    path.symlink_to("same")


@pytest.mark.parametrize("change", [make_executable, make_link])
def test_execute_bits_and_links_of_an_input_count(jobs, minio, monkeypatch, tmp_path, change):
    for name, value in minio.env.items():
        monkeypatch.setenv(name, value)
    (folder := tmp_path / change.__name__).mkdir()
    uri = f"s3://models/{folder.name}"

    def keys():
        for path in folder.iterdir():
            metadata = attributes.to_metadata(attributes.read(folder, path.name))
            name = f"{folder.name}/{path.name}"
            minio.boto().put_object(Bucket="models", Key=name, Body="text", Metadata=metadata)
        return key(jobs, ECHO, Data(folder)), key(jobs, ECHO, Data(uri))

    for name in ("file", "same"):
        (folder / name).write_text("text")
    before = keys()
    os.utime(folder / "file", (1, 1))
    assert keys() == before
    change(folder / "file")
    assert [old != new for old, new in zip(before, keys(), strict=True)] == [True, True]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (make_executable, "the file tool.py changed"),
        (
            lambda path: path.write_text("#!/bin/python2\nimport airflow"),
            "the file tool.py changed",
        ),
        (lambda path: path.with_name("new").mkdir(), "the file new/ is new"),
    ],
)
def test_what_is_sent_counts_beyond_its_code(jobs, change, expected):
    path = jobs.write("tool.py", "#!/bin/python3\nimport airflow")
    before = key(jobs, ECHO)
    change(path)
    assert key(jobs, ECHO).differences_from(before) == expected


def test_text_that_only_looks_like_a_path_counts_as_text(jobs):
    texts = ["/", "//", "/dev/null", "/no/such/file", "/" + "x" * 5000, "/a\0", "/\ud800", "~"]
    assert key(jobs, ECHO, texts) == key(jobs, ECHO, list(texts))


def test_arrays_count_by_their_values(jobs):
    numpy = importlib.import_module("numpy")
    grid = numpy.arange(6).reshape(2, 3)
    arrays = [grid, grid.T, grid.astype("float64"), grid[:, ::2], grid + 1]
    assert len({key(jobs, ECHO, array).digest for array in arrays}) == len(arrays)
    assert key(jobs, ECHO, grid.copy()) == key(jobs, ECHO, grid)


@pytest.mark.parametrize(
    ("source", "argument", "name", "text"),
    [
        ("import importlib\ndef main(n): importlib.import_module(f'v{n}')", 2, "v2.py", "A = {}"),
        ("import os\ndef main(n): os.system(n)", "make", "Makefile", "all: {}"),
        ("def main(n): open(f'part{n}.csv')", 2, "part2.csv", "{}"),
        ("def main(target): pass", "models.net.Net", "models/net.py", "Net = {}"),
        ("import glob\ndef main(n): glob.glob('*')", 0, "notes", "{}"),
    ],
)
def test_file_that_code_reaches_by_a_computed_name_counts(jobs, source, argument, name, text):
    jobs.write(name, text.format(1))
    before = key(jobs, source, argument)
    jobs.write(name, text.format(2))
    assert name in key(jobs, source, argument).differences_from(before)


def test_file_that_is_not_sent_counts_if_the_call_has_its_path(jobs):
    jobs.write(".kineticignore", "table.csv")
    before = key(jobs, ECHO, jobs.write("table.csv", "1"))
    assert key(jobs, ECHO, jobs.write("table.csv", "1")) == before
    assert key(jobs, ECHO, jobs.write("table.csv", "2")) != before


def test_name_of_a_file_that_stays_behind_counts_unless_it_is_ignored(jobs):
    jobs.write(".kineticignore", "*.log")
    jobs.write("january.pem", "")
    before = key(jobs, ECHO, 1)
    jobs.write("train.log", "")
    assert key(jobs, ECHO, 1) == before
    jobs.write("february.pem", "")
    jobs.write("keys/march.pem", "")
    assert (
        key(jobs, ECHO, 1).differences_from(before)
        == "the list of unsent files in ./ changed, the list of unsent files in keys/ is new"
    )


def test_what_cannot_be_compared_has_no_key(jobs):
    with pytest.raises(NoReliableKey, match="hf://a/b may change"):
        key(jobs, ECHO, Data("hf://a/b"))
    for pinned in ("hf://a/b?revision=", "hf://a/b@"):
        assert key(jobs, ECHO, Data(pinned + "0" * 40))
    mount = {"name": "tables", "mountPath": "/mnt/tables"}
    pod = {"spec": {"containers": [{"volumeMounts": [mount]}]}}
    jobs.connection = {"target": "kubernetes", "store": "s3://jobs", "pod_override": pod}
    assert key(jobs, ECHO, "/mnt/tables-of-the-image")
    with pytest.raises(NoReliableKey, match="/mnt/tables/a changed, in a pod's volume"):
        key(jobs, ECHO, "/mnt/tables/a")
    nested = []
    for _ in range(300):
        nested = [nested]
    with pytest.raises(NoReliableKey, match="`value` is nested too deeply"):
        key(jobs, ECHO, nested)
