"""Batch inference in real local jobs, compared with a plain loop."""

import asyncio
import json
import os
import shutil
import signal
import time
from pathlib import Path, PurePosixPath

import pytest

from airflow_provider_kinetic import Data, Shards
from airflow_provider_kinetic.core.backends.local.host import Host
from airflow_provider_kinetic.core.config.identity import Identity
from airflow_provider_kinetic.core.payload.call import shard_checks
from airflow_provider_kinetic.core.reports.report import read_attempt
from airflow_provider_kinetic.exceptions import ConfigurationError, RemoteError
from airflow_provider_kinetic.runtime.contract import shard_names
from tests.jobs import new_identity

pytestmark = pytest.mark.slow

# It notes each load and call in a file outside the job. A shard's text says how it misbehaves.
SHOUT = """
    import os, signal, time
    import airflow_provider_kinetic as kinetic
    SUFFIX = {suffix!r}
    def note(text):
        with open(os.environ["CALLS"], "a") as calls:
            calls.write(text + "\\n")
    def main(documents, max_failed=0):
        note("load")
        def shout(file, out):
            text = file if isinstance(file, str) else file.read_text()
            note(text)
            (out / "deep").mkdir()
            (out / "deep" / "loud.txt").write_text(text.upper() + SUFFIX)
            if text.startswith("raise") and not os.path.exists(os.environ["CALLS"] + ".mended"):
                raise ValueError("cannot read " + text)
            if text == "crash":
                os.kill(os.getpid(), signal.SIGSEGV)
            if text == "device":
                raise RuntimeError("CUDA error: device-side assert triggered")
            time.sleep(600 if text == "hang" else 0.3 if text.startswith("slow") else 0)
            return len(text), out / "deep" / "loud.txt"
        documents.map(shout, max_failed=max_failed)
        return kinetic.output_dir()
"""


class Batch:
    def __init__(self, jobs):
        self.jobs, self.corpus, self.log = jobs, jobs.folder / "corpus", jobs.folder / "calls"

    def write(self, texts):
        for name, text in texts.items():
            (self.corpus / name).parent.mkdir(parents=True, exist_ok=True)
            (self.corpus / name).write_text(text)

    def start(self, *args, source=None, suffix="", **options):
        self.log.write_text("")
        shards = Shards(source) if source else Shards(str(self.corpus), "*.txt")
        function = SHOUT.format(suffix=suffix)
        return self.jobs.start(
            function, shards, *args, env_vars={"CALLS": str(self.log)}, **options
        )

    def run(self, *args, **options):
        return Path(self.jobs.result(self.start(*args, **options)))

    @property
    def calls(self):
        return sorted(line for line in self.log.read_text().splitlines() if line != "load")

    @property
    def loads(self):
        return self.log.read_text().splitlines().count("load")


@pytest.fixture
def batch(jobs):
    return Batch(jobs)


def files_in(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and path.name != "_index.jsonl")
    return {str(path.relative_to(folder)): path.read_text() for path in paths}


def shouted(texts, suffix=""):
    return {f"{name}/deep/loud.txt": text.upper() + suffix for name, text in texts.items()}


def index_of(folder):
    return list(map(json.loads, (folder / "_index.jsonl").read_text().splitlines()))


def test_workers_and_processes_run_each_shard_once_as_a_plain_loop_does(batch, monkeypatch):
    texts = {f"{'abc'[n % 3]}/é {n:03}.txt": f"text {n}" for n in range(300)} | {"top.txt": "top"}
    batch.write(texts | {"notes.md": "no", "a/._resource.txt": "no", ".git/x.txt": "no"})
    outputs = batch.run(workers=2, processes=2)
    assert files_in(outputs) == shouted(texts)
    assert (batch.calls, batch.loads) == (sorted(texts.values()), 4)
    files = ["deep/loud.txt"]
    assert index_of(outputs) == [
        {"name": name, "value": [len(text), *files], "error": None, "files": files}
        for name, text in sorted(texts.items())
    ]
    assert any(line.endswith("301 of 301 done (0 reused), 0 failed") for line in batch.jobs.lines)
    assert not list(batch.jobs.folder.glob("store/jobs/*/commits/shards/*/*"))

    monkeypatch.setenv("CALLS", str(batch.log))
    monkeypatch.setenv("KINETIC_OUTPUT_DIR", str(batch.jobs.folder / "plain"))
    plain = batch.jobs.load(SHOUT.format(suffix=""))(Shards(batch.corpus, "*.txt"))
    assert (files_in(plain), index_of(plain)) == (files_in(outputs), index_of(outputs))


def test_shards_that_raise_crash_or_hang_are_tried_twice_and_fail_alone(batch):
    good = {f"{n}.txt": f"slow {n}" for n in range(0, 8, 2)}
    bad = {"1.txt": "raise", "3.txt": "crash", "5.txt": "device", "7.txt": "hang"}
    batch.write(good | bad)
    outputs = batch.run(4, stall_timeout=3)
    assert files_in(outputs) == shouted(good)
    assert batch.calls == sorted([*good.values(), *bad.values(), *bad.values()])
    errors = [line["error"] for line in index_of(outputs)]
    assert errors[::2] == [None] * 4
    for error, words in zip(errors[1::2], ["cannot read", "signal 11", "CUDA", "3 s"], strict=True):
        assert words in error
    assert batch.loads == 7


def test_crash_of_one_process_fails_no_shard_of_another(batch):
    good = {f"{n}.txt": f"slow {n}" for n in range(1, 7)}
    batch.write({"0.txt": "crash", **good})
    assert files_in(batch.run(1, processes=2)) == shouted(good)


def test_too_many_failures_are_named_and_a_retry_runs_only_what_is_left(batch):
    texts = {"a.txt": "one", "b.txt": "raise b", "c.txt": "two", "d.txt": "raise d"}
    batch.write(texts)
    identity = new_identity(try_number=1)
    named = r"2 shard\(s\) failed.*\n  b.txt: ValueError: cannot read raise b\n  d.txt: "
    with pytest.raises(RemoteError, match=named):
        batch.run(1, identity=identity)
    batch.write({"added-later.txt": "not of this job"})
    Path(f"{batch.log}.mended").touch()
    outputs = batch.run(1, identity=Identity(slot=identity.slot, try_number=2))
    assert (files_in(outputs), batch.calls) == (shouted(texts), ["raise b", "raise d"])
    assert [line["error"] for line in index_of(outputs)] == [None] * 4


def test_retry_refuses_to_finish_the_shards_with_another_prompt_or_helper(jobs):
    source = """
        import os
        import airflow_provider_kinetic as kinetic
        def main(items, prompt, try_number):
            import helper
            items.map(lambda item, _: (prompt, helper.SCALE / (item + try_number - 1)))
            return kinetic.output_dir()
    """
    slot = new_identity().slot

    def run(try_number, prompt="one", scale=6, unused=""):
        jobs.write("helper.py", f"SCALE = {scale}")
        jobs.write("unused.py", unused)
        identity = Identity(slot=slot, try_number=try_number)
        return jobs.run(source, Shards([3, 0]), prompt, try_number, identity=identity)

    with pytest.raises(RemoteError, match="000001: ZeroDivisionError"):
        run(1)
    with pytest.raises(ConfigurationError, match="the argument `prompt` changed, so its outputs"):
        run(2, prompt="two")
    with pytest.raises(ConfigurationError, match=r"the file helper\.py changed"):
        run(2, scale=7)
    index = index_of(Path(run(2, unused="A = 1")))
    assert [line["value"] for line in index] == [["one", 2], ["one", 6]]


def test_next_task_gets_only_this_weeks_outputs_and_none_are_the_tasks_own_inputs(batch):
    batch.write({"kept.txt": "kept", "gone.txt": "gone"})
    options = {"output_dir": str(batch.corpus / "loud")}
    batch.run(**options)
    (batch.corpus / "gone.txt").unlink()
    outputs = batch.run(**options)
    assert batch.calls == ["kept"]
    batch.run(source=str(outputs))
    assert batch.calls == ["KEPT"]


def test_second_try_gets_the_item_as_it_was(jobs):
    source = """
        import airflow_provider_kinetic as kinetic
        def main(items, errors=[OSError()]):
            def prefix(item, out):
                item["text"] = "Q: " + item["text"]
                if errors:
                    raise errors.pop()
                return item
            items.map(prefix)
            return kinetic.output_dir()
    """
    [line] = index_of(Path(jobs.run(source, Shards([{"text": "a"}]))))
    assert line["value"] == {"text": "Q: a"}


@pytest.mark.parametrize("killed", [0, 1])
def test_preempted_worker_loses_only_the_shard_that_it_runs(batch, killed):
    texts = {f"{n:02}.txt": f"slow {n}" for n in range(16)}
    batch.write(texts)
    job = batch.start(workers=2)
    with batch.jobs.watching(job) as result:
        while batch.loads < 2 or len(batch.calls) < 3:
            time.sleep(0.02)
        if killed:  # Then no worker is left, and the job starts again.
            Host(*batch.jobs.folder.glob("store/processes/*/host-1")).send_signal(signal.SIGKILL)
        assert asyncio.run(job.backend.preempt(job.files.latest_record()))
        outputs = Path(result())
    assert files_in(outputs) == shouted(texts)
    assert len(batch.calls) <= len(texts) + 1 + 4 * killed  # It may have been saving some.


def test_later_run_does_only_new_changed_and_damaged_shards(batch):
    texts = {f"{n}.txt": f"text {n}" for n in range(6)}
    batch.write(texts)
    first = batch.run(cache=True)
    assert (batch.run(cache=True, workers=2), batch.loads) == (first, 0)

    texts |= {"0.txt": "changed", "new.txt": "new"}
    batch.write(texts)  # The others get new times too.
    (batch.corpus / "5.txt").unlink()
    del texts["5.txt"]
    (first / "1.txt/deep/loud.txt").write_text("TEXT X")
    second = batch.run(cache=True, workers=2)
    assert (files_in(second), batch.calls) == (shouted(texts), ["changed", "new", "text 1"])
    assert [line["value"][0] for line in index_of(second)] == [len(t) for t in texts.values()]
    assert any("6 of 6 done (3 reused)" in line for line in batch.jobs.lines)

    shutil.rmtree(first)
    batch.write({"newer.txt": (texts := texts | {"newer.txt": "newer"})["newer.txt"]})
    assert (files_in(batch.run(cache=True)), batch.calls) == (shouted(texts), ["newer"])

    outputs = batch.run(cache=True, suffix="!")
    assert (files_in(outputs), batch.calls) == (shouted(texts, "!"), sorted(texts.values()))
    assert "Cache miss; ran again: `SUFFIX` changed" in batch.jobs.notes


@pytest.mark.parametrize("kind", ["s3", "gs"])
def test_bucket_gives_shards_and_a_later_run_reuses_those_that_are_unchanged(
    batch, request, kind, monkeypatch
):
    jobs = batch.jobs
    jobs.connection["store"] = f"{kind}://jobs/{jobs.folder.name}/store"
    monkeypatch.setenv("XDG_CACHE_HOME", str(jobs.folder / "cache"))
    if kind == "s3":
        minio = request.getfixturevalue("minio")
        monkeypatch.setenv("AIRFLOW_CONN_MINIO", json.dumps(minio.connection()))
        jobs.connection["aws_conn_id"] = "minio"
    else:
        jobs.connection["env"] = {"STORAGE_EMULATOR_HOST": request.getfixturevalue("server").url}
    uri = f"{kind}://jobs/{jobs.folder.name}/corpus"
    corpus, texts = jobs.client.stores.open(uri), {"a b.txt": "one", "in/2.txt": "", "3.txt": "old"}
    for expected_calls in (["", "old", "one"], ["changed"]):
        for name, text in texts.items():
            corpus.write(name, text.encode())
        outputs = jobs.client.stores.open(jobs.result(batch.start(source=f"{uri}/", cache=True)))
        found = {name: outputs.read(name).decode() for name in outputs.list("")}
        assert found.pop("_index.jsonl").count("\n") == len(texts)
        assert (found, batch.calls) == (shouted(texts), expected_calls)
        texts["3.txt"] = "changed"
    jobs.stop_all()


def test_items_are_reused_when_they_move_in_one_folder_and_after_a_failure(batch):
    options = {"cache": True, "output_dir": str(batch.jobs.folder / "weekly")}
    with pytest.raises(RemoteError, match="000002: ValueError"):
        batch.run(source=["a", "b", "raise"], **options)
    outputs = batch.run(source=["a", "c", "d", "b"], **options)
    assert files_in(outputs) == shouted({f"00000{n}": item for n, item in enumerate("acdb")})
    assert batch.calls == ["c", "d"]


def test_shards_of_a_job_whose_model_changed_under_it_are_not_reused(jobs):
    source = """
        import pathlib
        import airflow_provider_kinetic as kinetic
        def main(model, items):
            if len(marker := pathlib.Path(model).read_text()) < 3:
                pathlib.Path(model).write_text(marker := "other")
            items.map(lambda item, out: marker)
            return kinetic.output_dir()
    """
    model = jobs.folder / "model"
    for items in (["a"], ["a", "b"]):
        model.write_text("v1")
        jobs.run(source, str(model), Shards(items), cache=True)
    assert any("run again: that job has not ended, or an input changed" in x for x in jobs.lines)
    assert not any("(1 reused)" in line for line in jobs.lines)


def test_worker_fetches_ahead_and_frees_its_disk(jobs):
    source = """
        import time
        import airflow_provider_kinetic as kinetic
        def main(documents):
            def look(file, out):
                time.sleep(0.3)
                return sorted(path.name for path in file.parents[2].rglob("in/*"))
            documents.map(look)
            return kinetic.output_dir()
    """
    Batch(jobs).write({f"{n}.txt": "text" for n in range(8)})
    index = index_of(Path(jobs.run(source, Shards(str(jobs.folder / "corpus")))))
    on_disk = [line["value"] for line in index]
    assert all(len(names) <= 4 for names in on_disk)
    assert sum(f"{n + 1}.txt" in names for n, names in enumerate(on_disk)) >= 5


@pytest.mark.parametrize(
    ("body", "error", "words"),
    [
        ("print(items)", ConfigurationError, "without a whole call of map"),
        ("items.map(print); items.map(print)", ConfigurationError, r"calls map\(\) once"),
        ("items.map(lambda *_: kinetic.commit())", ConfigurationError, "remove commit"),
        ("items.map(lambda *_: 'x' * 70_000, 1)", RemoteError, r"(?s)2 shard.*64 KiB"),
        ("items.map(lambda item: item)", ConfigurationError, r"def f\(item, out\)"),
        (
            "items.map(lambda item, _: (kinetic.output_dir() / item).touch())",
            ConfigurationError,
            "write to the folder `out`",
        ),
        ("1 / 0; items.map(print)", RemoteError, "ZeroDivisionError"),
    ],
)
def test_misuse_in_the_job_fails_it(jobs, body, error, words):
    source = f"import airflow_provider_kinetic as kinetic\ndef main(items): {body}"
    with pytest.raises(error, match=words):
        jobs.run(source, Shards(["a", "b"]))


MAPS = "def main(items, more=None): items.map(print)"


@pytest.mark.parametrize(
    ("source", "arguments", "options", "words"),
    [
        (MAPS, [Shards(".", "*.wav")], {}, r"No file in .* fits the pattern '\*.wav'"),
        (MAPS, [Shards("./docs/*.txt")], {}, "is no folder"),
        (MAPS, [Shards([])], {}, "empty list"),
        (MAPS, [Shards(None)], {}, "got a NoneType"),
        (MAPS, [Shards([Data(".")])], {}, "has a Data"),
        (MAPS, [Shards(range(1_000_001))], {}, "may have 1,000,000 shards"),
        (MAPS, [Shards([1]), Shards([2])], {}, "takes one Shards"),
        (MAPS, [[1]], {"workers": 2}, "the task has none"),
        (MAPS, [Shards([1])], {"hosts": 2}, "is one host"),
        (MAPS, [Shards([1])], {"accelerator": "tpu-v6e-16", "workers": 2}, "is one host"),
        (MAPS, [Shards([1])], {"debug": True}, "do not suit"),
        ("def main(items): pass", [Shards([1])], {}, r"call items.map\(function\)"),
        ("def main(items): [x for x in items]", [Shards([1])], {}, "never maps"),
    ],
)
def test_bad_input_is_refused_before_a_job_starts(jobs, source, arguments, options, words):
    with pytest.raises(ConfigurationError, match=words):
        jobs.start(source, *arguments, **options)
    assert not list(jobs.folder.glob("store/jobs/*"))


def test_function_may_hand_its_shards_to_a_helper():
    def main(items):
        return os.fspath(items)

    assert shard_checks.check_may_map(main, [Shards([1])], {}) is None


@pytest.mark.parametrize("pattern", ["*", "*.txt", "a/*", "**/b/*.txt", "a/**/?.txt", "./*.txt"])
def test_patterns_choose_what_pathlib_does(tmp_path, pattern):
    names = ["1.txt", "1.md", "a/2.txt", "a/b/3.txt", "a-b/b/4.txt", "b/5.txt", "x.txt/6.npy"]
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    found = tmp_path.glob(pattern) if "/" in pattern else tmp_path.rglob(pattern)
    expected = [str(PurePosixPath(p.relative_to(tmp_path))) for p in found if p.is_file()]
    assert list(shard_names.in_folder(tmp_path, pattern)) == sorted(expected)


ADDS_UP = """
    import tempfile
    from pathlib import Path
    import airflow_provider_kinetic as kinetic
    def main(words):
        lengths = {}
        (kinetic.output_dir() / "labels.txt").write_text("the same in every worker")
        words.map(lambda word, out: lengths.setdefault(word, len(word)))
        %s
"""


MERGES = """
        parts = [path.read_text() for path in kinetic.output_dir().glob("*/part")]
        (kinetic.output_dir() / "merged").write_text("".join(parts))
"""
RETURNS_FOLDER = """
        Path(folder := tempfile.mkdtemp("-sums"), "all").write_text(str(lengths))
        return folder
"""


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        ("return sum(lengths.values())", "returned 6"),
        ("return lengths", "returned {.*'a': 1"),
        ("return f'{sum(lengths.values())} letters'", "returned '6 letters'"),
        ("return 'a' in lengths", "returned True"),
        ("kinetic.log_metrics(total=sum(lengths.values()))", "logged a metric"),
        ("(kinetic.output_dir() / 'sum').write_text(str(lengths))", "the file sum"),
        ("Path('sum').write_text(str(lengths))", "the file sum"),
        pytest.param(MERGES, "the file merged", id="merges"),
        pytest.param(RETURNS_FOLDER, "-sums", id="returns a folder"),
    ],
)
def test_what_may_be_a_total_fails_the_task_and_the_shards_results_stay(jobs, ending, message):
    job = jobs.start(ADDS_UP % ending, Shards(["a", "bb", "ccc"]))
    with pytest.raises(ConfigurationError, match=f"{message}.* only some of the shards"):
        jobs.result(job)
    lines = Path(job.files.default_output_uri, "_index.jsonl").read_text().splitlines()
    assert [json.loads(line)["value"] for line in lines] == [1, 2, 3]


def test_returning_what_map_returns_gives_the_next_task_the_outputs(jobs):
    source = "def main(words): return words.map(lambda word, out: len(word))"
    outputs = Path(jobs.run(source, Shards(["a", "bb"])))
    assert [line["value"] for line in index_of(outputs)] == [1, 2]


def test_reading_the_index_in_the_job_says_to_use_a_later_task(jobs):
    source = "def main(words): (words.map(lambda word, out: 0) / '_index.jsonl').read_text()"
    with pytest.raises(RemoteError, match="read it in a later task"):
        jobs.run(source, Shards(["a"]))


# The second process loads until the first has run the only shard, and for a second more.
ONE_IS_LATE = """
    import os, time
    from pathlib import Path
    import airflow_provider_kinetic as kinetic
    def main(words, signal, late_one, total):
        try:
            os.mkdir(f"{signal}.first")
            is_late = False
        except FileExistsError:
            is_late = True
        if is_late:
            while not os.path.exists(signal):
                time.sleep(0.05)
            time.sleep(1)
            if late_one == "returns":
                return
            if late_one == "raises":
                raise ValueError("cannot load")
            (kinetic.output_dir() / "labels.txt").write_text("the same in every worker")
        words.map(lambda word, out: Path(signal).touch())
        if total and not is_late:
            (kinetic.output_dir() / "sum").write_text("1")
        return kinetic.output_dir()
"""


def run_with_a_late_process(jobs, late_one, total):
    signal = str(jobs.folder / "shard-has-run")
    return jobs.run(ONE_IS_LATE, Shards(["a"]), signal, late_one, total, processes=2)


@pytest.mark.parametrize("late_one", ["maps", "returns"])
def test_late_process_does_not_hide_a_total(jobs, late_one):
    with pytest.raises(ConfigurationError, match="the file sum"):
        run_with_a_late_process(jobs, late_one, total=True)


def test_late_process_may_write_before_its_map(jobs):
    outputs = Path(run_with_a_late_process(jobs, "maps", total=False))
    assert (outputs / "labels.txt").read_text() == "the same in every worker"


def test_late_process_that_raises_fails_the_job(jobs):
    with pytest.raises(RemoteError, match="cannot load"):
        run_with_a_late_process(jobs, "raises", total=False)


def test_metrics_before_and_during_map_are_kept(jobs):
    source = """
        import airflow_provider_kinetic as kinetic
        def main(words):
            kinetic.log_metrics(load_seconds=7)
            words.map(lambda word, out: kinetic.log_metrics(length=len(word)))
    """
    jobs.result(job := jobs.start(source, Shards(["a", "bb"])))
    curves = job.files.activity(1).curves
    assert [value for _, value in curves["load_seconds"]] == [7]
    assert sorted(value for _, value in curves["length"]) == [1, 2]


APPENDS = """
    from pathlib import Path
    def main(words):
        Path("settings").write_text("the same in every worker")
        def note(word, out):
            with open("seen", "a") as file:
                file.write(word)
        words.map(note)
"""


def test_results_in_the_working_directory_fail_the_task_at_the_first_shard(jobs):
    job = jobs.start(APPENDS, Shards(["a", "b", "c"]))
    with pytest.raises(ConfigurationError, match=r"wrote seen during map.*\.kineticignore"):
        jobs.result(job)
    kept = Path(job.files.store.uri, job.files.prefix).rglob("seen")
    assert [path.read_text() for path in kept] == ["a"]


def test_workers_may_write_ignored_files_and_before_map(jobs):
    (jobs.bundle / ".kineticignore").write_text("seen\n")
    jobs.result(job := jobs.start(APPENDS, Shards(["a", "b"]), processes=2))
    saved = Path(job.files.default_output_uri, "working-directory")
    assert [path.name for path in saved.iterdir()] == ["settings"]


def test_paths_of_files_from_before_map_are_results(jobs):
    returns_paths = ADDS_UP % "return {'labels': [kinetic.output_dir() / 'labels.txt']}"
    [labels] = jobs.run(returns_paths, Shards(["a"]), processes=2)["labels"]
    assert Path(labels).read_text() == "the same in every worker"


def test_loading_the_model_counts_as_running_and_not_as_installing(jobs):
    source = "import time\ndef main(words): time.sleep(2); words.map(lambda word, out: 0)"
    jobs.result(job := jobs.start(source, Shards(["a"])))
    attempt = asyncio.run(read_attempt(job.files, job.files.latest_record()))
    assert {span.stage: span.seconds for span in attempt.spans}["run"] >= 2
