"""What `jobs prune --older-than`, with and without `--outputs`, deletes and keeps."""

import itertools
import json
import time
from datetime import UTC, datetime
from pathlib import Path

import pytest

from airflow_provider_kinetic.core.config.identity import Identity
from airflow_provider_kinetic.core.provenance import documents
from airflow_provider_kinetic.core.provenance.documents import Ending, InputSource, Provenance
from airflow_provider_kinetic.exceptions import ConfigurationError
from airflow_provider_kinetic.runtime.contract.protocol import Origin, Result, ResumePoint
from airflow_provider_kinetic.runtime.stores.directory import DirectoryStore
from airflow_provider_kinetic.standalone.api import JobHandle
from dev.stack import wait_for
from tests.jobs import new_record
from tests.retention import add_asset_event, connect, tables  # noqa: F401

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("tables")]

PRUNE = "jobs prune --older-than 7 --yes"
DAY = 86400


class Store:
    """Writes what jobs of any age leave in a store."""

    def __init__(self, jobs):
        self.jobs, self.numbers = jobs, itertools.count(1)

    @property
    def store(self):
        return self.jobs.client.store

    def add(self, *reads, days=30, is_live=False, is_legacy=False, saves=True, **fields):
        number = next(self.numbers)
        files = self.jobs.client.job(f"job-{number:016x}").files
        inputs = [f"{self.store.uri}/outputs/{job_id}/model" for job_id in reads]
        fields = {"output_uri": files.default_output_uri, "owner": {"script": "a.py"}, **fields}
        at = time.time() - days * DAY
        record = new_record(job_id=files.job_id, submitted_at=at, inputs=inputs, **fields)
        files.write_record(record)
        if not is_live:
            files.settle(1, Result(value=None, ended_at=at))
        if not is_legacy:
            sources = [
                InputSource(source=i, made_by=[r]) for i, r in zip(inputs, reads, strict=True)
            ]
            fields = vars(Provenance.of_record(record)) | {"inputs": sources}
            documents.write(files, Provenance(**fields))
            documents.write_ending(files, Ending.of(record, Result(value=None), "success"))
        self.store.write(source := f"sources/{number:064x}.zip", b"code")
        folder = files.prefix if is_legacy else files.provenance_prefix
        self.store.write(f"{folder}/uses/{source}", b"")
        if saves:
            self.jobs.client.stores.open(record.output_uri).write("model", b"w" * 2000)
        return files.job_id

    def hit(self, origin, **fields):
        uri, origin = (
            f"{self.store.uri}/outputs/{origin}",
            Origin(job_id=origin, owner={}, ended_at=0),
        )
        return self.add(origin=origin, output_uri=uri, saves=False, **fields)

    def having(self, folder):
        return self.store.folders(folder)

    def with_code(self):
        return {f"job-{int(Path(key).stem, 16):016x}" for key in self.store.list("sources")}


@pytest.fixture
def store(jobs, monkeypatch):
    connect(jobs, monkeypatch)
    return Store(jobs)


def test_only_outputs_that_nothing_holds_are_deleted(store, kinetic_cli, tmp_path):
    corpus = store.add()
    base = store.add(corpus)
    start = store.add()
    promoted = store.add(base, resumed_from=ResumePoint(start, "", None, ""))
    add_asset_event({"value": {"model": f"gs://bucket/outputs/{promoted}/model"}})
    published = store.add(teacher := store.add(), output_uri=str(tmp_path / "modèles"))
    add_asset_event({"model": f"{tmp_path}/modèles/model"})
    marked = store.add(legacy_input := store.add(is_legacy=True), is_legacy=True)
    kinetic_cli(f"jobs keep {marked}")
    young, own = store.add(days=1), store.add(output_uri=str(tmp_path / "own"))
    live = store.add(read := store.add(), is_live=True, days=1)
    store.hit(reused := store.add(), days=1)
    inside = store.add(output_uri=f"{store.store.uri}/outputs/{(host := store.add())}/mine")
    unused = store.add(store.add())
    store.hit(unused)
    store.store.write("outputs/mine/model", b"")

    before = store.store.list("")
    plan = kinetic_cli(f"{PRUNE} --outputs --dry-run")
    assert store.store.list("") == before
    assert f"Delete {unused} 'a.py' with its outputs: " in plan
    assert "2 job(s) lose their outputs" in plan
    kinetic_cli(f"{PRUNE} --outputs")
    whole = {corpus, base, start, promoted, teacher, marked, legacy_input}
    assert store.having("outputs") == {*whole, young, live, read, reused, host, "mine"}
    assert (tmp_path / "own/model").exists()
    assert store.having("jobs") >= {*whole, published}
    assert store.having("provenance") >= {own, inside, read, reused, host}
    assert unused not in store.having("provenance") | store.having("jobs")
    assert "nothing to prune" in kinetic_cli(f"{PRUNE} --outputs")

    kinetic_cli(f"jobs keep {marked} --undo")
    kinetic_cli(f"{PRUNE} --outputs")
    assert not store.having("outputs") & {marked, legacy_input}


def test_provenance_and_code_last_as_long_as_the_outputs(store, kinetic_cli, tmp_path):
    saved, legacy, empty = store.add(), store.add(is_legacy=True), store.add(saves=False)
    own, hit = store.add(output_uri=str(tmp_path / "own")), store.hit(saved)
    unmounted = store.add(output_uri=str(tmp_path / "disk/models"), saves=False)
    kinetic_cli("jobs prune --older-than 0 --yes")
    assert store.having("jobs") == set()
    lasting = {saved, legacy, own, hit, unmounted}
    assert store.having("provenance") == store.with_code() == lasting
    assert empty not in lasting

    (tmp_path / "own/model").unlink()
    kinetic_cli("jobs prune --older-than 0 --yes --outputs")
    assert store.having("provenance") == store.with_code() == {unmounted}
    assert store.having("outputs") == set()


def test_job_that_may_be_another_airflows_needs_include_unknown(store, kinetic_cli):
    owner = {"dag_id": "d", "task_id": "t", "run_id": "r", "map_index": "-1"}
    foreign = store.add(owner=owner)
    store.store.write("outputs/job-00000000000000ff/model", b"pruned by an earlier release")
    both = {foreign, "job-00000000000000ff"}
    for flags in ("--outputs", "--include-unknown", "--outputs"):
        kinetic_cli(f"jobs prune --older-than 0 --yes {flags}")
        assert store.having("outputs") == both
    kinetic_cli("jobs prune --older-than 0 --yes --outputs --include-unknown")
    assert store.store.list("") == {}


def test_outputs_stay_until_their_dag_run_has_ended(store, kinetic_cli):
    from airflow.models.dagrun import DagRun
    from airflow.utils.session import create_session
    from sqlalchemy import insert

    made = {}
    with create_session() as session:
        for state in ("running", "success"):
            row = {"dag_id": "d", "run_id": state, "state": state, "run_type": "manual"}
            row |= {"run_after": datetime.now(UTC), "log_template_id": None}
            session.execute(insert(DagRun.__table__).values(row))
            owner = {"dag_id": "d", "task_id": "t", "run_id": state, "map_index": "-1"}
            made[state] = store.add(owner=owner)
    kinetic_cli(f"{PRUNE} --outputs --include-unknown")
    assert store.having("outputs") == {made["running"]}


def test_job_that_is_being_submitted_or_cannot_be_read_is_left(store, kinetic_cli):
    files = store.jobs.client.job("job-00000000000000ff").files
    documents.write(files, Provenance.of_record(new_record(job_id=files.job_id)))
    files.store.write(seed := f"{files.commits_prefix}/files/0-0/ab", b"")
    damaged = store.add(base := store.add())
    text = store.store.read(key := f"provenance/{damaged}/job.json")
    store.store.write(key, text.replace(b'"version": 1', b'"version": 99'))
    kinetic_cli("jobs prune --older-than 0 --yes --outputs")
    assert store.having("provenance") == {files.job_id, damaged, base}
    assert (store.having("outputs"), files.store.exists(seed)) == ({damaged, base}, True)

    record = new_record(job_id=files.job_id, submitted_at=time.time() - 2 * DAY)
    documents.write(files, Provenance.of_record(record))
    kinetic_cli("jobs prune --older-than 0 --yes")
    assert files.job_id not in store.having("provenance") | store.having("jobs")


def test_job_that_is_promoted_while_the_plan_waits_is_kept(store, kinetic_cli, monkeypatch):
    promoted, _ = store.add(base := store.add()), store.add()
    monkeypatch.setattr("builtins.input", lambda _: add_asset_event({"job_id": promoted}) or "y")
    assert "Left alone" in kinetic_cli("jobs prune --older-than 0 --outputs")
    assert store.having("outputs") == store.with_code() == {promoted, base}


def test_link_in_the_outputs_is_deleted_and_not_what_it_leads_to(store, kinetic_cli, tmp_path):
    old, young = store.add(), store.add(days=1)
    outputs = store.store.root / "outputs"
    (outputs / old / "neighbour").symlink_to(f"../{young}")
    (own := tmp_path / "own").mkdir()
    (own / "model").touch()
    (outputs / store.add(saves=False)).symlink_to(own)
    kinetic_cli(f"{PRUNE} --outputs")
    assert [*outputs.iterdir(), *own.iterdir()] == [outputs / young, own / "model"]
    assert (outputs / young / "model").exists()


def test_prune_that_is_interrupted_anywhere_can_be_run_again(store, kinetic_cli, monkeypatch):
    real, left = DirectoryStore.delete, [0]

    def delete(self, key):
        left[0] -= 1
        if left[0] == 0:
            raise KeyboardInterrupt
        real(self, key)

    monkeypatch.setattr(DirectoryStore, "delete", delete)
    for count in itertools.count(1):
        store.hit(store.add())
        store.add(is_legacy=True)
        left[0] = count
        try:
            kinetic_cli("jobs prune --older-than 0 --yes --outputs")
        except SystemExit:
            kinetic_cli("jobs prune --older-than 0 --yes --outputs")
        assert store.store.list("") == {}, count
        if left[0] > 0:
            break
    assert count > 10


@pytest.mark.full_size
def test_outputs_in_a_bucket_are_deleted(store, jobs, minio, kinetic_cli, monkeypatch):
    minio.boto().create_bucket(Bucket="retention")
    monkeypatch.setenv("AIRFLOW_CONN_MINIO", json.dumps(minio.connection()))
    jobs.connection |= {"store": "s3://retention/team", "aws_conn_id": "minio"}
    connect(jobs, monkeypatch)
    old, kept = store.add(), store.add()
    store.store.make_folder(f"outputs/{old}/empty")
    kinetic_cli(f"jobs keep {kept}")
    kinetic_cli("jobs prune --older-than 0 --yes --outputs")
    assert list(store.store.list("outputs")) == [f"outputs/{kept}/model"]
    assert store.having("provenance") == store.with_code() == {kept}


@pytest.mark.timeout(120)  # A lease that outlasts its job makes the next call wait.
def test_cached_result_outlasts_a_prune_and_not_its_outputs(store, jobs, kinetic_cli):
    def is_hit():
        job = jobs.start("def main(): return 7", cache=True)
        assert jobs.result(job) == 7
        return bool(job.files.latest_record().origin)

    assert not is_hit()
    kinetic_cli("jobs prune --older-than 0 --yes")
    assert len(store.having("provenance")) == 1
    assert is_hit()
    kinetic_cli("jobs prune --older-than 0 --yes --outputs")
    assert not is_hit()


def test_outputs_needs_an_age(store, kinetic_cli):
    assert "add --older-than" in kinetic_cli("jobs prune --outputs", fails=True)


def test_pruned_job_is_downloaded_and_its_status_says_where_the_outputs_are(
    store, kinetic_cli, tmp_path
):
    job_id = store.add()
    kinetic_cli(PRUNE)
    kinetic_cli(f"jobs download {job_id} {tmp_path}/model")
    assert (tmp_path / "model" / "model").read_bytes() == b"w" * 2000
    said = kinetic_cli(f"jobs status {job_id}", fails=True)
    assert f"have been pruned. Its outputs are in {store.store.uri}/outputs/{job_id}" in said


def test_pruned_jobs_are_listed_while_their_outputs_last(store, kinetic_cli):
    saved, young = store.add(owner={"script": "a.py", "function": "train"}), store.add(days=1)
    store.add(saves=False)
    kinetic_cli(PRUNE)
    store.store.write(f"outputs/{(legacy := 'job-' + 'f' * 16)}/model", b"")
    store.store.write("outputs/mine/model", b"")
    rows = kinetic_cli("jobs list --all -o json")
    assert [(row["job_id"], row["state"], row["age"]) for row in rows] == [
        (young, "success", "24h"),
        (saved, "success, pruned", "30d"),
        (legacy, "pruned", None),
    ]
    assert (rows[1]["dag"], rows[1]["task"]) == ("a.py", "train")
    assert saved in kinetic_cli("jobs list --all")
    assert saved not in kinetic_cli("jobs list")


def test_failed_job_keeps_its_last_commit_until_outputs_are_pruned(
    store, jobs, kinetic_cli, tmp_path
):
    source = """
        import airflow_provider_kinetic as kinetic
        def main():
            (kinetic.output_dir() / "step").write_text("200")
            kinetic.commit()
            (kinetic.output_dir() / "step").write_text("3")
            raise ValueError
    """
    reads = """
        import airflow_provider_kinetic as kinetic
        def main(): return (kinetic.output_dir() / "step").read_text()
    """
    identity = Identity(slot="s", owner={"script": "a.py"})
    job = jobs.start(source, identity=identity, output_dir=str(tmp_path / "own"))
    wait_for("its end", lambda: JobHandle(job).status() == "failed")
    assert f"{job.files.job_id}, which can be" in kinetic_cli("jobs prune --older-than 0 --yes")
    assert "No job is live" in kinetic_cli("jobs list")
    identity = Identity(slot="r", owner={"script": "a.py"})
    assert jobs.run(reads, identity=identity, resume_from=job.files.job_id) == "200"

    assert "can then not be resumed" in kinetic_cli("jobs prune --older-than 0 --yes --outputs")
    with pytest.raises(ConfigurationError, match="a prune has removed its commits"):
        jobs.run(source, resume_from=job.files.job_id)
    script = Identity(slot="t", owner={"script": "a.py"})
    with pytest.raises(ConfigurationError, match="give a script a job's id"):
        jobs.run(source, identity=script, resume_from="previous")
