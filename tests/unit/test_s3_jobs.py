"""Local jobs whose store, inputs or outputs are on a real MinIO."""

import json
import subprocess
import sys
import uuid

import pytest
from airflow.sdk import ObjectStoragePath

from airflow_provider_kinetic import Data
from airflow_provider_kinetic.core.payload.inputs import staging
from airflow_provider_kinetic.exceptions import ConfigurationError
from airflow_provider_kinetic.links import OutputsLink
from airflow_provider_kinetic.runtime.stores import Stores
from airflow_provider_kinetic.runtime.stores.gcs.client import GcsClient
from tests.jobs import new_record

UPPER_CASE = """
    import os, pathlib
    import airflow_provider_kinetic as kinetic
    def main(*paths):
        print("key:", os.environ.get("AWS_SECRET_ACCESS_KEY"))
        text = "".join(pathlib.Path(path).read_text() for path in paths)
        (kinetic.output_dir() / "model").write_text(text.upper())
        kinetic.commit()
        return kinetic.output_dir() / "model"
"""


@pytest.fixture
def prefix():
    return uuid.uuid4().hex


@pytest.fixture
def s3_jobs(jobs, minio, monkeypatch, tmp_path, prefix):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("AIRFLOW_CONN_MINIO", json.dumps(minio.connection()))
    jobs.connection |= {"store": f"s3://jobs/{prefix}", "aws_conn_id": "minio"}
    minio.boto().put_object(Bucket="models", Key=f"{prefix}/a b#1.txt", Body=b"from s3")
    yield jobs
    jobs.stop_all()


def test_job_needs_only_the_aws_connection_and_nothing_of_googles(s3_jobs, minio, prefix, tmp_path):
    (tmp_path / "trap" / "google").mkdir(parents=True)
    (tmp_path / "trap" / "google" / "__init__.py").write_text("raise SystemExit('Google')")
    path = ObjectStoragePath(f"s3://minio@models/{prefix}") / "a b#1.txt"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(tmp_path / "trap"))
        uri = s3_jobs.run(UPPER_CASE, Data(path), output_dir=path.parent / "out")
    assert (uri, minio.read(uri)) == (f"s3://models/{prefix}/out/model", b"FROM S3")
    assert "key: ***" in s3_jobs.lines
    assert not any("Warning" in note for note in s3_jobs.notes)


def test_job_reads_one_kind_of_store_and_writes_another(
    s3_jobs, minio, server, prefix, monkeypatch
):
    for name, value in minio.env.items():
        monkeypatch.setenv(name, value)
    s3_jobs.connection |= {"aws_conn_id": None, "env": {"STORAGE_EMULATOR_HOST": server.url}}
    google = Stores(gs=GcsClient(emulator=server.url)).open("gs://jobs")
    google.write("in.txt", b", and from google")
    given = Data(f"s3://models/{prefix}/a b#1.txt"), Data(ObjectStoragePath("gcs://jobs/in.txt"))
    assert s3_jobs.run(UPPER_CASE, *given, output_dir="gs://jobs/out") == "gs://jobs/out/model"
    s3_jobs.connection["store"] = "gs://jobs/store"
    uri = s3_jobs.run(UPPER_CASE, *given, output_dir=f"s3://models/{prefix}/out")
    assert google.read("out/model") == minio.read(uri) == b"FROM S3, AND FROM GOOGLE"
    s3_jobs.stop_all()


def test_pod_gets_the_servers_address_and_not_airflows_key(s3_jobs, minio):
    s3_jobs.connection["target"] = "kubernetes"
    launch = s3_jobs.prepare("def main(): pass").launch
    assert launch.runner_env == {"AWS_ENDPOINT_URL_S3": minio.url}
    s3_jobs.connection["env"] = inside = {"AWS_ENDPOINT_URL": "http://minio.storage:9000"}
    assert s3_jobs.prepare("def main(): pass").launch.runner_env == inside


def test_bundled_image_has_the_clients_of_its_jobs_stores(s3_jobs, server, prefix):
    s3_jobs.connection |= {"target": "kubernetes", "image_repository": "registry.test/team"}
    s3_jobs.connection["env"] = {"STORAGE_EMULATOR_HOST": server.url}
    plain = s3_jobs.prepare("def main(): pass").recipe
    mixed = s3_jobs.prepare("def main(): pass", output_dir="gs://jobs/out").recipe
    assert (plain.contents.stores, mixed.contents.stores) == (["s3"], ["gs", "s3"])
    assert plain.image != mixed.image


def test_mounting_is_refused_before_anything_is_uploaded(s3_jobs, minio, prefix):
    s3_jobs.write("corpus/text.txt", "text")
    refusal = r"fuse=True cannot mount .* from s3://"
    with pytest.raises(ConfigurationError, match=refusal):
        s3_jobs.prepare(UPPER_CASE, Data(f"s3://models/{prefix}/", fuse=True))
    s3_jobs.connection["target"] = "kubernetes"
    with pytest.raises(ConfigurationError, match=refusal):
        s3_jobs.prepare(UPPER_CASE, Data("corpus", fuse=True))
    with pytest.raises(ConfigurationError, match=refusal):
        staging.likely_mounts([Data("corpus", fuse=True)], {}, "s3://jobs")
    assert "Contents" not in minio.boto().list_objects_v2(Bucket="jobs", Prefix=prefix)


def test_path_of_another_connection_gets_a_warning(s3_jobs, prefix):
    s3_jobs.prepare(UPPER_CASE, Data(ObjectStoragePath(f"s3://models/{prefix}", conn_id="lake")))
    assert any("not through 'lake'" in note for note in s3_jobs.notes)
    with pytest.raises(ConfigurationError, match="cannot read 'abfs://box/a'"):
        s3_jobs.prepare(UPPER_CASE, Data(ObjectStoragePath("abfs://box/a")))


def test_outputs_link_to_amazons_console_only_on_amazon(s3_jobs):
    site, record = s3_jobs.profile.site, s3_jobs.prepare("def main(): pass").record
    assert OutputsLink().url(site, record) == ""
    url = OutputsLink().url(site, new_record(output_uri="s3://models/a b&c"))
    assert url == "https://console.aws.amazon.com/s3/buckets/models?prefix=a%20b%26c/"


def test_script_that_ends_at_once_still_deletes_a_large_commit(s3_jobs, minio, prefix, monkeypatch):
    source = """
        import airflow_provider_kinetic as kinetic
        @kinetic.run()
        def train():
            for number in range(260):
                (kinetic.output_dir() / str(number)).write_text(str(number))
            kinetic.commit()
            for file in kinetic.output_dir().iterdir():
                file.unlink()
        train()
    """
    connection = {"conn_type": "kinetic", "extra": s3_jobs.connection}
    monkeypatch.setenv("AIRFLOW_CONN_KINETIC_DEFAULT", json.dumps(connection))
    command = [sys.executable, s3_jobs.write("script.py", source)]
    ran = subprocess.run(command, cwd=s3_jobs.bundle, capture_output=True, text=True, check=True)
    assert "Commit 1 is stored (260 file(s) sent)" in ran.stdout + ran.stderr
    assert [
        key for key in minio.stores().open(f"s3://jobs/{prefix}").list("") if "/commits/" in key
    ] == []
