"""What `init`, `down`, `doctor` and `jobs prune` do about a bucket's outputs."""

import copy
import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import airflow_provider_kinetic as kinetic
from airflow_provider_kinetic.cli import setup
from airflow_provider_kinetic.exceptions import RemoteError
from tests.jobs import new_identity
from tests.testbed.google_cloud import PLACE, GoogleCloud
from tests.testbed.routes import Refusal

pytestmark = pytest.mark.slow

BUCKET = "my-project-kn-my-cluster-jobs"
FIXTURES = Path(__file__).parents[1] / "fixtures" / "format-2"
JOB = "jobs/job-0123456789abcdef"
MODEL = "outputs/job-0123456789abcdef/model.keras"


def deletes(**condition):
    return {"action": {"type": "Delete"}, "condition": condition}


def set_connection(monkeypatch, **extra):
    connection = json.dumps({"conn_type": "kinetic", "extra": extra})
    monkeypatch.setenv("AIRFLOW_CONN_KINETIC_DEFAULT", connection)


@pytest.fixture
def project(monkeypatch, tmp_path):
    """A project that refuses to create a cluster, so that no Kubernetes is needed."""
    with GoogleCloud(None, lambda _: "token") as running:
        running.sign_in(monkeypatch, tmp_path)
        running.refusals["create_cluster"] = (403, "Insufficient regional quota")
        yield running


@pytest.fixture
def cloud(project, monkeypatch):
    """That project, with connections that need no database."""
    set_connection(monkeypatch, target="gke", **PLACE)
    google = {"conn_type": "google_cloud_platform", "extra": {"keyfile_dict": project.key()}}
    monkeypatch.setenv("AIRFLOW_CONN_GOOGLE_CLOUD_DEFAULT", json.dumps(google))
    monkeypatch.setattr(setup, "_made_by_init", lambda _: False)
    return project


@pytest.fixture
def old_bucket(cloud):
    """The bucket as an earlier `init` made it."""
    bucket = json.loads((FIXTURES / "bucket.json").read_text())
    return cloud.add(cloud.buckets, BUCKET, bucket | {"metageneration": "1"})


def actions(bucket):
    return [rule["action"]["type"] for rule in bucket["lifecycle"]["rule"]]


def finding(said, check):
    rows = json.loads(said.removesuffix("1"))
    return next(f"{row['result']}: {row['detail']}" for row in rows if row["check"] == check)


def test_new_bucket_deletes_nothing_and_a_rule_added_later_stays(cloud, kinetic_cli):
    assert "ask for more quota" in kinetic_cli("init --yes", fails=True)
    assert actions(cloud.buckets[BUCKET]) == ["AbortIncompleteMultipartUpload"]
    cloud.buckets[BUCKET]["lifecycle"]["rule"].append(deletes(age=30))
    assert "Remove the rule" not in kinetic_cli("init --dry-run")


def test_init_removes_only_its_own_old_rule_and_only_once(cloud, old_bucket, kinetic_cli):
    own = [deletes(age=30, matchesPrefix=["scratch/"]), deletes(age=365)]
    old_bucket["lifecycle"]["rule"] += own
    old_bucket["labels"]["team"] = "vision"
    said = kinetic_cli("doctor --output json", fails=True)
    assert finding(said, "bucket").endswith("run: airflow kinetic init")
    assert "(age=30) would delete outputs" in finding(said, "lifecycle")

    cloud.refusals["patch_bucket"] = (412, "Changed meanwhile")
    assert "Remove the rule of" in kinetic_cli("init --yes", fails=True)
    abort, *others = old_bucket["lifecycle"]["rule"]
    assert (abort["action"]["type"], others) == ("AbortIncompleteMultipartUpload", own)
    assert old_bucket["labels"].items() >= {("team", "vision"), ("made-by", "airflow-kinetic-init")}
    old_bucket["lifecycle"]["rule"].append(deletes(age=30))
    assert "Remove the rule" not in kinetic_cli("init --dry-run")


def test_init_leaves_no_rule_of_its_own_that_deletes_images(cloud, kinetic_cli):
    kinetic_cli("init --yes", fails=True)
    repository = cloud.repositories["kn-my-cluster"]
    assert not repository.get("cleanupPolicies")
    repository["cleanupPolicies"] = {
        name: {"id": name, "action": "DELETE", "condition": {"olderThan": "7776000s"}}
        for name in ("delete-old", "the-teams-own")
    }
    cloud.refusals["create_cluster"] = (403, "Insufficient regional quota")
    assert "that deletes images after 90 days" in kinetic_cli("init --yes", fails=True)
    assert list(repository["cleanupPolicies"]) == ["the-teams-own"]
    assert "Remove the rule" not in kinetic_cli("init --dry-run")


def test_bucket_of_kinetics_own_tool_is_named_and_left_alone(cloud, kinetic_cli):
    cloud.buckets[BUCKET] = {"name": BUCKET, "lifecycle": {"rule": [deletes(age=30)]}}
    before = copy.deepcopy(cloud.buckets)
    said = finding(kinetic_cli("doctor --output json", fails=True), "lifecycle")
    assert said.startswith("warning: The rule (age=30) would delete outputs.")
    kinetic_cli("init --yes", fails=True)
    kinetic_cli("down --delete-outputs --yes")
    assert cloud.buckets == before


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (deletes(age=9, matchesPrefix=["tmp/", "team/out"]), "would delete outputs"),
        (deletes(age=9, matchesPrefix=["team/outputs/job-1"]), "would delete outputs"),
        (deletes(age=9, matchesSuffix=[".keras"], isLive=True), "would delete outputs"),
        (deletes(age=9, matchesPrefix=["team/jobs/"]), "would delete the commits"),
        (deletes(age=9, matchesPrefix=["team/provenance/"]), "would delete the provenance"),
        (deletes(age=9, matchesPrefix=["outputs/", "team/outputs-old/"]), "ok: "),
        (deletes(age=9, isLive=False), "ok: "),
        (deletes(numNewerVersions=2), "ok: "),
        (
            {
                "action": {"type": "SetStorageClass", "storageClass": "COLDLINE"},
                "condition": {"age": 9},
            },
            "ok: ",
        ),
    ],
)
def test_doctor_reads_the_rules_of_cloud_storage(cloud, kinetic_cli, monkeypatch, rule, expected):
    set_connection(monkeypatch, target="local", store=f"gs://{BUCKET}/team")
    cloud.buckets[BUCKET] = {"name": BUCKET, "lifecycle": {"rule": [rule]}}
    # The stand-in takes no objects, so the check of the store fails.
    assert expected in finding(kinetic_cli("doctor --output json", fails=True), "lifecycle")


def test_doctor_says_when_it_may_not_read_the_rules(cloud, kinetic_cli, monkeypatch):
    def refuse(*_):
        raise Refusal(403, "Denied")

    set_connection(monkeypatch, target="local", store=f"gs://{BUCKET}")
    monkeypatch.setattr(cloud, "bucket", refuse)
    said = finding(kinetic_cli("doctor --output json", fails=True), "lifecycle")
    assert said.startswith("unknown: ")
    assert said.endswith("without storage.buckets.get.")


def test_doctor_warns_of_versions_that_never_expire(minio, kinetic_cli, monkeypatch):
    (s3 := minio.boto()).create_bucket(Bucket="versioned")
    s3.put_bucket_versioning(Bucket="versioned", VersioningConfiguration={"Status": "Enabled"})
    set_connection(monkeypatch, target="local", store="s3://versioned", aws_conn_id="minio")
    monkeypatch.setenv("AIRFLOW_CONN_MINIO", json.dumps(minio.connection()))
    assert "bills every pruned commit" in finding(kinetic_cli("doctor --output json"), "bucket")
    rule = {"Status": "Enabled", "Filter": {}, "NoncurrentVersionExpiration": {"NoncurrentDays": 1}}
    s3.put_bucket_lifecycle_configuration(
        Bucket="versioned", LifecycleConfiguration={"Rules": [rule]}
    )
    assert finding(kinetic_cli("doctor --output json"), "bucket") == "ok: "


def test_doctor_reads_the_rules_of_s3(minio, kinetic_cli, monkeypatch):
    def check(*rules):
        if rules:
            configuration = {"Rules": [{"Status": "Enabled", "Filter": {}} | r for r in rules]}
            s3.put_bucket_lifecycle_configuration(
                Bucket="ruled", LifecycleConfiguration=configuration
            )
        return finding(kinetic_cli("doctor --output json"), "lifecycle")

    (s3 := minio.boto()).create_bucket(Bucket="ruled")
    set_connection(monkeypatch, target="local", store="s3://ruled/team", aws_conn_id="minio")
    monkeypatch.setenv("AIRFLOW_CONN_MINIO", json.dumps(minio.connection()))
    assert check() == "ok: "
    expires = {"Expiration": {"Days": 30}}
    harmless = [
        {"ID": "off", "Status": "Disabled", **expires},
        {"ID": "elsewhere", "Filter": {"Prefix": "outputs/"}, **expires},
        {"ID": "tagged", "Filter": {"Tag": {"Key": "temporary", "Value": "yes"}}, **expires},
        {"ID": "versions", "NoncurrentVersionExpiration": {"NoncurrentDays": 1}},
    ]
    assert check(*harmless) == "ok: "
    large = {"And": {"Prefix": "team/", "ObjectSizeGreaterThan": 9}}
    said = check(*harmless, {"ID": "all", **expires}, {"ID": "large", "Filter": large, **expires})
    assert said.startswith(
        "warning: The rule (ID=all, Days=30) would delete outputs. "
        "The rule (ID=large, Days=30, Prefix=team/) would delete outputs. Change"
    )


@pytest.mark.parametrize(
    "key",
    [
        MODEL,
        "models/own-output-dir/model.keras",
        "data/corpus/train.jsonl",
        f"{JOB}/commits/files/1-0/ab",
        f"{JOB}/attempt-2/files/0/model.keras",
        f"{JOB}/attempt-1/value.pickle",
    ],
)
def test_down_keeps_a_bucket_with_outputs_and_mends_it(cloud, old_bucket, kinetic_cli, key):
    cloud.objects = {key, f"{JOB}/attempts/000001.json"}
    assert f"such as 'gs://{BUCKET}/{key}'" in kinetic_cli("down --yes")
    assert (len(cloud.objects), actions(old_bucket)) == (2, ["AbortIncompleteMultipartUpload"])
    assert "ARE DELETED WITH IT" in kinetic_cli("down --delete-outputs --yes")
    assert (cloud.buckets, cloud.objects) == ({}, set())


def test_down_deletes_a_bucket_whose_jobs_saved_nothing(cloud, old_bucket, kinetic_cli, jobs):
    corpus = kinetic.Data(jobs.write("corpus/a.txt", "text").parent)
    identity = new_identity(owner={"dag_id": "d", "task_id": "t", "run_id": "r", "map_index": "-1"})
    jobs.run("def main(corpus): print('read')", corpus, cache=True, identity=identity)
    store = jobs.client.store
    keys = store.list("").keys() - store.list("processes")  # Only a directory has those.
    cloud.objects = {*keys, "outputs/", f"images/{'a' * 20}/context.zip"}
    assert len(cloud.objects) > 10
    assert "which has no outputs" in kinetic_cli("down --yes")
    assert cloud.buckets == {}


def test_down_deletes_a_bucket_whose_jobs_saved_elsewhere(
    cloud, old_bucket, kinetic_cli, jobs, tmp_path
):
    source = """
        import airflow_provider_kinetic as kinetic
        def main(): open(f"{kinetic.output_dir()}/model", "w").close()
    """
    jobs.run(source, output_dir=str(tmp_path / "elsewhere"))
    store = jobs.client.store
    cloud.objects = store.list("").keys() - store.list("processes")
    assert {"locations", "producers"} <= {key.partition("/")[0] for key in cloud.objects}
    assert "which has no outputs" in kinetic_cli("down --yes")


def test_output_that_comes_after_the_plan_is_kept(cloud, old_bucket, kinetic_cli, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda _: cloud.objects.add(MODEL) or "yes")
    assert "Keeping the bucket" in kinetic_cli("down")
    assert (cloud.objects, actions(old_bucket)) == ({MODEL}, ["AbortIncompleteMultipartUpload"])


@pytest.mark.full_size
def test_advised_command_deletes_a_kept_bucket_without_the_connection(
    project, monkeypatch, tmp_path
):
    def airflow(line):
        command = [sys.executable, "-m", *shlex.split(line)]
        return subprocess.run(command, capture_output=True, text=True, check=False).stdout

    monkeypatch.setenv("AIRFLOW_HOME", str(tmp_path / "airflow"))
    airflow("airflow db migrate")
    airflow("airflow kinetic init --project my-project --cluster my-cluster --yes")
    project.objects.add(MODEL)
    said = airflow("airflow kinetic down --yes")
    assert "Remove the connection" in said
    assert (list(project.buckets), project.accounts) == ([BUCKET], {})
    advice = said.partition("run: ")[2].splitlines()[0]
    airflow(f"{advice} --yes")
    assert project.buckets == {}


def test_prune_keeps_files_that_never_reached_the_output_location(jobs, kinetic_cli, monkeypatch):
    set_connection(monkeypatch, target="local", store=jobs.profile.site.store)
    source = """
        import airflow_provider_kinetic as kinetic
        def main():
            (kinetic.output_dir() / "model").write_text("a week of training")
            raise ValueError
    """
    taken = jobs.folder / "shared" / "model"
    taken.parent.mkdir()
    taken.write_text("another job's")
    job = jobs.start(source, output_dir=taken.parent)
    with pytest.raises(RemoteError):
        jobs.result(job)
    said = kinetic_cli("jobs prune --older-than 0 --yes")
    folder = Path(said.partition("are now in ")[2].splitlines()[0])
    assert (folder / "model").read_text() == "a week of training"
    assert (taken.read_text(), job.files.store.list("jobs")) == ("another job's", {})
