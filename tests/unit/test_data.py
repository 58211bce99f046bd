"""Inputs on their way to a bucket and back, against a stand-in whose pages hold three objects."""

import os
import threading
import time
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from airflow_provider_kinetic import Data
from airflow_provider_kinetic.core.backends.base import Mount
from airflow_provider_kinetic.core.config.options import JobOptions
from airflow_provider_kinetic.core.payload.inputs import input_scan, input_upload, staging
from airflow_provider_kinetic.exceptions import ConfigurationError, KineticError
from airflow_provider_kinetic.runtime.contract.protocol import Input
from airflow_provider_kinetic.runtime.contract.retry import Unavailable
from airflow_provider_kinetic.runtime.contract.store import Attributes, Meter
from airflow_provider_kinetic.runtime.stores import Stores, scheduler, transfer
from airflow_provider_kinetic.runtime.stores.gcs.client import GcsClient
from tests.folders import look, looks, make_checkpoints
from tests.inputs import fetch_input
from tests.testbed.bucket import Bucket


@pytest.fixture
def bucket(tmp_path):
    with Bucket(tmp_path / "bucket", page_size=3) as running:
        threading.Thread(target=running.serve_forever, args=[0.01]).start()
        yield running
        running.shutdown()


@pytest.fixture
def store(bucket):
    return Stores(gs=GcsClient(emulator=bucket.url)).open("gs://jobs/a prefix")


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "my data"
    (folder / "empty").mkdir(parents=True)
    (folder / "模型 #1?.txt").write_text("one")
    (folder / "zero").touch()
    (folder / "link").symlink_to(folder / "模型 #1?.txt")
    (folder / "linked").symlink_to(folder / "empty")
    return folder


@pytest.fixture
def fetch(store, tmp_path_factory):
    def fetch(wanted):
        wanted = Input(f"{store.uri}/{wanted}") if isinstance(wanted, str) else wanted
        return fetch_input(wanted, tmp_path_factory.mktemp("job"), Stores(gs=store.client))

    return fetch


def tree(folder):
    walk = os.walk(folder, followlinks=True)
    paths = (Path(top, name) for top, folders, files in walk for name in folders + files)
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in paths}


def test_listing_goes_across_pages(store, bucket):
    keys = [f"set/{number:02}" for number in range(10)]
    for key in (*keys, "set-2/other"):
        store.write(key, b"x")
    assert list(store.list("set")) == [found.key for found in store.scan("set")] == keys
    assert bucket.requests["list_objects"] == 8
    assert len(store.list("set", limit=4)) == 4


def test_folder_arrives_whole_and_is_sent_once(store, bucket, folder, fetch):
    stored = input_upload.upload(folder, store, print)
    assert tree(fetch(stored)) == tree(folder)
    assert input_upload.upload(folder, store, print) == stored
    assert bucket.requests["upload"] == 7  # With the manifest and the list of attributes.
    (folder / "zero").touch()
    assert input_upload.upload(folder, store, print).uri == stored.uri
    assert bucket.requests["upload"] == 8
    (folder / "zero").write_text("changed")
    assert input_upload.upload(folder, store, print).uri != stored.uri


def test_upload_arrives_with_the_times_bits_and_links_that_it_had(store, tmp_path, fetch):
    make_checkpoints(folder := tmp_path / "run")
    first, before = input_upload.upload(folder, store, print), looks(folder)
    (folder / "epoch-6/weights").touch()
    (folder / "serve.sh").chmod(0o644)
    second = input_upload.upload(folder, store, print)
    assert first.uri == second.uri
    assert (looks(fetch(first)), looks(fetch(second))) == (before, looks(folder))
    program = folder / "epoch-7/run"
    assert look(fetch(input_upload.upload(program, store, print))) == look(program)


def test_uploaded_link_is_relative_if_it_stays_inside_and_else_a_copy(store, folder, fetch):
    (folder.parent / "beside").write_text("outside")
    (folder / "out").symlink_to("../beside")
    arrived = fetch(input_upload.upload(folder, store, print))
    links = {path.name: str(path.readlink()) for path in arrived.iterdir() if path.is_symlink()}
    assert links == {"link": "模型 #1?.txt", "linked": "empty"}
    assert (arrived / "out").read_text() == "outside"


@pytest.mark.parametrize("size", [1, 2**20 + 1])
def test_attributes_of_a_file_of_any_size_cost_no_request(
    store, bucket, tmp_path, fetch, monkeypatch, size
):
    monkeypatch.setattr(scheduler, "LARGE_BYTES", 2**20)
    (local := Stores().open(str(tmp_path / "local"))).write("file", bytes(size))
    store.copy("set/run", local, "file", replace=True, attributes=Attributes((7,), (), True))
    bucket.requests.clear()
    assert look(fetch("set/") / "run") == (bytes(size), 7, True)
    assert bucket.requests["describe"] == (size > 1)  # A download in parts begins with one.


@pytest.mark.parametrize("name", ["zero", "empty", "link"])
def test_lone_file_or_empty_folder_keeps_its_name(store, folder, fetch, name):
    arrived = fetch(input_upload.upload(folder / name, store, print))
    assert (arrived.name, arrived.is_dir()) == (name, name == "empty")
    assert arrived.is_dir() or arrived.read_bytes() == (folder / name).read_bytes()


# These sort around the slash, where a folder's order and a bucket's could differ.
@pytest.mark.slow
@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sets(st.from_regex(r"a([-0é😀\uffee]|/a){0,3}", fullmatch=True), min_size=1), st.data())
def test_exactly_what_a_lifecycle_rule_removed_is_sent_again(
    store, bucket, tmp_path_factory, names, data
):
    folder = tmp_path_factory.mktemp("set")
    for name in (name for name in names if not any(n.startswith(f"{name}/") for n in names)):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    uri = input_upload.upload(folder, store, print).uri.removeprefix("gs://jobs/")
    whole = sorted(name for name in bucket.objects if name.startswith(uri))
    for name in (removed := data.draw(st.sets(st.sampled_from(whole)))):
        bucket.keep(name, None)
    bucket.requests.clear()
    input_upload.upload(folder, store, print)
    assert (bucket.requests["upload"], set(whole) - bucket.objects.keys()) == (len(removed), set())


def test_old_copy_is_renewed_without_being_sent(store, bucket, folder):
    input_upload.upload(folder, store, print)
    for content in bucket.objects.values():
        content.created -= 25 * 24 * 3600
    input_upload.upload(folder, store, print)
    assert (bucket.requests["upload"], bucket.requests["rewrite"]) == (
        8,
        5,
    )  # The list is sent again.
    ages = [info.created_at for info in store.scan("data")]
    assert min(ages) > time.time() - 60


def test_changed_folder_sends_only_what_changed_or_is_gone(store, bucket, tmp_path, fetch):
    (folder := tmp_path / "set").mkdir()
    for number in range(20):
        (folder / f"{number:02}").write_bytes(os.urandom(20_000))
    first = input_upload.upload(folder, store, print)
    before = tree(folder)
    (folder / "00").write_bytes(os.urandom(20_000))
    (folder / "01").rename(folder / "renamed")
    bucket.received.clear()
    said = []
    assert tree(fetch(input_upload.upload(folder, store, said.append))) == tree(folder)
    assert "1 uploaded, 19 copied" in said[0]
    assert [size // 20_000 for size in bucket.received if size > 10_000] == [1]
    assert tree(fetch(first)) == before

    for name in [name for name in bucket.objects if name.endswith("set/02")]:
        bucket.keep(name, None)
    (folder / "03").unlink()
    assert tree(fetch(input_upload.upload(folder, store, said.append))) == tree(folder)
    assert "1 uploaded, 18 copied" in said[1]


def test_every_byte_of_a_file_in_several_chunks_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(input_scan, "CHUNK_BYTES", 4)
    original = bytes(range(1, 11))
    changed = [original[:at] + b"\0" + original[at + 1 :] for at in range(len(original))]
    reordered = original[4:8] + original[:4] + original[8:]
    digests = []
    for content in (original, original, *changed, reordered, original[:8]):
        (tmp_path / "file").write_bytes(content)
        scan = input_scan.scan(tmp_path / "file", {}, print)
        assert scan.size == len(content)
        digests.append(scan.digest)
    assert digests[0] == digests[1]
    assert len(set(digests[1:])) == len(digests[1:])


def test_job_never_runs_on_part_of_an_upload(store, bucket, folder, fetch):
    stored = input_upload.upload(folder, store, print)
    bucket.keep(max(bucket.objects), None)
    with pytest.raises(KineticError, match="has 4 of the 5 file") as raised:
        fetch(stored)
    assert raised.value.retryable


def test_file_that_changes_on_the_way_is_not_cached(store, bucket, folder, monkeypatch):
    put = bucket.put

    def put_and_change(key, *rest):
        put(key, *rest)
        if key.endswith("/zero"):
            (folder / "zero").write_text("new")

    monkeypatch.setattr(bucket, "put", put_and_change)
    with pytest.raises(KineticError, match="zero changed while it was uploaded"):
        input_upload.upload(folder / "zero", store, print)
    assert not any(key.endswith("/zero") for key in bucket.objects)


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda path: path.symlink_to("absent"), "odd' is a link to nothing"),
        (lambda path: path.symlink_to("odd"), "odd' is a link to nothing"),
        (lambda path: path.symlink_to("."), "odd' is a link to a folder that holds it"),
        (os.mkfifo, "odd' is neither a file nor a folder"),
        (lambda path: path.with_name("a\nb").touch(), r"a\\nb' has a line break"),
        (lambda path: path.with_name(os.fsdecode(b"caf\xe9")).touch(), "caf.*no UTF-8"),
    ],
)
def test_what_cannot_be_uploaded_is_refused_by_name(store, bucket, folder, make, expected):
    make(folder / "odd")
    with pytest.raises(ConfigurationError, match=expected):
        input_upload.upload(folder, store, print)
    assert bucket.objects == {}


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["../../escape"], "'../../escape' would land outside its folder"),
        (["a", "a/b"], "set/a(/b)?' cannot become a file"),
        (["a/b", "a//b"], "set/a//b' cannot become a file .another object is also 'a/b'"),
        (["x" * 300], "xx' cannot become a file"),
    ],
)
def test_object_that_cannot_be_a_file_is_refused_by_name(bucket, fetch, names, expected):
    for name in names:
        bucket.put(f"a prefix/set/{name}", b"x")
    with pytest.raises(ConfigurationError, match=expected):
        fetch("set")


def test_object_with_a_leading_slash_stays_in_its_folder(bucket, fetch):
    bucket.put("a prefix/set//etc/kinetic-escape", b"x")
    assert (fetch("set/") / "etc" / "kinetic-escape").read_bytes() == b"x"


def test_large_file_moves_in_parts_that_are_counted(store, bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(scheduler, "LARGE_BYTES", 2**20)
    monkeypatch.setattr(scheduler, "PART_BYTES", 2**18)
    (tmp_path / "up").write_bytes(content := os.urandom(2**20 + 1))
    up, down = Meter(len(content)), Meter(len(content))
    store.upload("a b", tmp_path / "up", up)
    store.download("a b", tmp_path / "down", down)
    assert (tmp_path / "down").read_bytes() == content
    assert (bucket.requests["upload_part"], bucket.requests["download"]) == (5, 5)
    assert min(up.moved, down.moved) >= len(content)
    bucket.objects["a prefix/a b"].checksum += 1
    with pytest.raises(Unavailable, match="Checksum mismatch"):
        store.download("a b", tmp_path / "down", down)


def test_long_transfer_reports_progress_and_a_blip_repeats_one_file(monkeypatch):
    monkeypatch.setattr(transfer, "PROGRESS_INTERVAL", 0.01)
    said, tries = [], []

    def move(name, meter):
        tries.append(name)
        if name == "large":
            meter.moved = 2**21
            while "Moved 3 of 9 MiB so far; 1 file(s) are done" not in said:
                time.sleep(0.01)
            if tries.count(name) == 1:
                raise Unavailable("Down.")

    assert transfer.transfer(move, {"small": 2**20, "large": 2**23}, said.append) == 2
    assert sorted(tries) == ["large", "large", "small"]


def test_fuse_mounts_a_prefix_an_objects_folder_and_an_uploaded_copy(store, folder):
    store.write("set/a.txt", b"")
    arguments = [Data(f"{store.uri}/{name}", fuse=True) for name in ("set/", "set/a.txt")]
    volumes = {"/data": Data(folder, fuse=True), "/set": Data(f"{store.uri}/set", fuse=True)}
    staged = staging.stage(arguments, volumes, folder, Stores(gs=store.client), store, print)
    shared, uploaded, prefix = staged.mounts
    assert [each.mounted_at for each in staged.inputs[:2]] == [shared.path, f"{shared.path}/a.txt"]
    assert (shared.folder, prefix) == ("a prefix/set", Mount("/set", "jobs", "a prefix/set"))
    assert store.exists(f"{uploaded.folder.removeprefix('a prefix/')}/zero")


def test_name_cannot_add_a_mount_option(store, folder):
    store.write("a,uid=0/file", b"")
    with pytest.raises(ConfigurationError, match="cannot be mounted"):
        staging.stage(
            [Data(f"{store.uri}/a,uid=0/", True)], {}, folder, Stores(gs=store.client), store, print
        )


@pytest.mark.parametrize(
    "paths", [["/"], ["/usr"], ["/dev/x"], ["/a/../b"], ["/a", "/a/b"], ["/a", "/a/"]]
)
def test_volume_at_a_path_that_cannot_work(paths):
    with pytest.raises(ConfigurationError, match="like '/data'"):
        JobOptions(volumes=dict.fromkeys(paths, Data("x")))
