"""Bundled images: their names, their credentials, and Cloud Build through Google's clients."""

import asyncio
import dataclasses
import json
import threading
import time
from types import SimpleNamespace

import pytest
from google.auth.credentials import AnonymousCredentials

from airflow_provider_kinetic import SecretRef
from airflow_provider_kinetic.core.config.connection import Site
from airflow_provider_kinetic.core.gcp import cloud_build
from airflow_provider_kinetic.core.gcp.cloud_build import CloudBuilder
from airflow_provider_kinetic.core.images import builds
from airflow_provider_kinetic.core.monitor import log_relay
from airflow_provider_kinetic.exceptions import ConfigurationError, EnvironmentSetupError
from airflow_provider_kinetic.runtime.stores import Stores
from airflow_provider_kinetic.runtime.stores.gcs.client import GcsClient
from tests.testbed.cloud_build import REPOSITORY, CloudBuild

PRIVATE = "--extra-index-url https://user:line-s3cr3t@index.example/simple"


@pytest.fixture
def prepare(jobs, server, monkeypatch):
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url)
    jobs.connection = {"target": "kubernetes", "store": "gs://jobs", "image_repository": REPOSITORY}
    return lambda source="def main(): pass", **options: jobs.prepare(source, **options)


@pytest.fixture
def google(server, monkeypatch):
    monkeypatch.setattr(cloud_build, "POLL_SECONDS", 0.2)
    monkeypatch.setattr(builds, "POLL_SECONDS", 0.05)
    monkeypatch.setattr(log_relay, "BUILD_POLL_SECONDS", 0.05)

    def carry_out(build, folder, env):
        running.env = env
        yield "first\n\x1b[1msec"
        running.may_end.wait(60)
        yield "ond\n"
        if running.problem:
            raise OSError(running.problem)

    storage = GcsClient(emulator=server.url)
    with CloudBuild(storage, carry_out) as running:
        for name, value in running.environment().items():
            monkeypatch.setenv(name, value)
        site = Site(target="gke", store="gs://jobs", project="my-project", cluster="my-cluster")
        running.store = Stores(gs=storage).open(site.store)
        running.builder = lambda: CloudBuilder(site, AnonymousCredentials, running.store)
        running.may_end, running.problem = threading.Event(), None
        yield running


def provide(google, recipe):
    return builds.ensure_image(recipe, google.builder(), google.store, print)


def build(google, recipe):
    google.may_end.set()
    name = asyncio.run(provide(google, recipe))
    return name and asyncio.run(
        log_relay.follow_build(google.builder(), name, google.store, name, print)
    )


def test_tag_follows_all_inputs_and_nothing_else(jobs, prepare):
    def image(source="def main(): pass", listed=("six", PRIVATE), **options):
        return prepare(source, requirements=list(listed), **options).image

    usual, jax = image(), "def main():\n import jax"
    assert usual.startswith(f"{REPOSITORY}/kinetic:")
    assert image("def main(): return 1", env_vars={"RUN": "2"}, accelerator="v6e-8") == usual
    assert image(listed=["six  # Why.", PRIVATE.replace("line-s3cr3t", "rotated")]) == usual
    others = [image(listed=["six<2", PRIVATE]), image(listed=["six"]), image(jax)]
    others += [image(jax, accelerator="v6e-8"), image(env_vars={"UV_INDEX": "http://127.0.0.1"})]
    jobs.connection["base_image"] = "other"
    others += [image(listed=[f"a @ https://git.example/a.zip?sha={n}"]) for n in "12"]
    by_name = ["a @ git+https://git.example/a@${KEY}"]
    others += [image(listed=by_name, env_vars={"KEY": f"revision-{n}"}) for n in "12"]
    assert len({usual, *others, image()}) == 11


def test_mode_follows_the_connection_and_the_task(jobs, prepare):
    assert prepare(requirements=["six"]).launch.requirements == []
    assert (
        prepare(container_image="prebuilt").recipe is prepare(container_image="a:1").recipe is None
    )
    del jobs.connection["image_repository"]
    assert prepare().recipe is None
    with pytest.raises(ConfigurationError, match="set image_repository"):
        prepare(container_image="bundled")


@pytest.mark.parametrize("line", ["numpy @ file:///croot/numpy/work", "-f ./wheels"])
def test_path_of_the_worker_is_refused_for_a_cluster(prepare, line):
    with pytest.raises(ConfigurationError, match="a path that a pod does not have"):
        prepare(requirements=[line, "six"])


def test_build_cannot_use_a_secret_of_the_cluster(prepare):
    with pytest.raises(ConfigurationError, match="needs PIP_INDEX_URL"):
        prepare(env_vars={"PIP_INDEX_URL": SecretRef.kubernetes("index", "url")})


@pytest.mark.slow
def test_credentials_reach_the_build_by_a_secret_that_expires_and_no_other_way(
    jobs, prepare, google
):
    jobs.variables["url"] = "https://index.example/path-s3cr3t/simple"
    jobs.connection["env"] = {"UV_DEFAULT_INDEX": "https://me:env-s3cr3t@index.example"}
    env = {"A": "named-s3cr3t", "UV_INDEX": SecretRef.variable("url"), "HF_TOKEN": "unrelated"}
    listed = [PRIVATE, "a @ https://${A}:beside-s3cr3t@index.example/a.whl?signature=query-s3cr3t"]
    recipe = prepare(requirements=listed, env_vars=env).recipe
    assert build(google, recipe).failure is None
    (given,) = google.env.values()
    assert (given.count("s3cr3t"), "unrelated" in given) == (6, False)
    stored = map(google.store.read, google.store.list("images"))
    assert "s3cr3t" not in f"{recipe} {recipe.context()} {google.builds} {list(stored)}"
    assert next(iter(google.secrets.values())).ttl.total_seconds() == 7200


def test_token_in_the_path_of_an_index_reaches_the_build_only_as_a_secret(jobs, prepare):
    token = "q8RZt2LwXk0pVn3B"
    jobs.connection["env"] = {"PIP_EXTRA_INDEX_URL": f"https://index.example/{token}/team"}
    first, other = (
        prepare(requirements=[f"--index-url https://index.example/{each}/simple", "six"]).recipe
        for each in (token, token[::-1])
    )
    assert token not in f"{first} {first.context()}"
    assert first.secret.count(token) == 2
    assert first.tag != other.tag


@pytest.mark.slow
def test_fifty_tasks_cause_one_build_and_each_gets_its_log(prepare, google):
    recipe, watcher = prepare().recipe, google.builder()

    async def follow(index, name):
        log = []
        await log_relay.follow_build(watcher, name, google.store, f"cursor-{index}", log.append)
        return log

    async def tasks():
        names = await asyncio.gather(*(provide(google, recipe) for _ in range(50)))
        google.requests.clear()
        asyncio.get_running_loop().call_later(1, google.may_end.set)
        return await asyncio.gather(*map(follow, range(50), names)), await follow(0, names[0])

    assert asyncio.run(tasks()) == ([["[set-up] first", "[set-up] second"]] * 50, [])
    assert google.requests["get_build"] < 50
    assert build(google, recipe) is None
    (only,) = google.builds.values()
    assert only.service_account.endswith("/kn-my-cluster-builds@my-project.iam.gserviceaccount.com")
    assert not google.secrets


@pytest.mark.slow
def test_failed_build_and_deleted_image_are_built_again(prepare, google):
    recipe, google.problem = prepare().recipe, "step exited with non-zero status: 1"
    assert "(Cloud Build says FAILURE step exited" in build(google, recipe).failure.message
    google.problem = None
    assert build(google, recipe).failure is None
    google.images.clear()
    assert build(google, recipe).failure is None
    assert len(google.builds) == 3


@pytest.mark.parametrize(
    ("repository", "expected"),
    [("registry.example/a", "kept in Artifact Registry"), (f"{REPOSITORY}x", "could not read")],
)
def test_wrong_repository_is_refused_before_any_build(prepare, google, repository, expected):
    with pytest.raises(ConfigurationError, match=expected):
        build(google, dataclasses.replace(prepare().recipe, repository=repository))
    assert not google.builds


@pytest.mark.slow
def test_tasks_share_a_failure_and_take_over_from_a_dead_builder(prepare, google):
    recipe, starts = prepare().recipe, []
    dead = {"version": 1, "held_until": time.time() + 0.3, "failure": None}
    google.store.write(f"images/{recipe.tag}/turns/000001.json", json.dumps(dead).encode())

    async def fail(*_):
        starts.append(time.time())
        await asyncio.sleep(1)
        raise EnvironmentSetupError("No such package.")

    async def tasks():
        builder = SimpleNamespace(has=lambda _: asyncio.sleep(0, False), build=fail)
        waits = (builds.ensure_image(recipe, builder, google.store, print) for _ in range(5))
        return await asyncio.gather(*waits, return_exceptions=True)

    assert list(map(str, asyncio.run(tasks()))) == ["No such package."] * 5
    assert [began >= dead["held_until"] for began in starts] == [True]


@pytest.mark.slow
def test_damaged_lease_and_a_stray_file_do_not_block_a_build(prepare, google):
    recipe = prepare().recipe
    for name in ("000001.json", "Thumbs.db"):
        google.store.write(f"images/{recipe.tag}/turns/{name}", b"{")
    builder = SimpleNamespace(
        has=lambda _: asyncio.sleep(0, False), build=lambda *_: asyncio.sleep(0, "build")
    )
    assert asyncio.run(builds.ensure_image(recipe, builder, google.store, print)) == "build"


def test_lease_of_a_later_release_is_not_taken_over(prepare, google):
    recipe = prepare().recipe
    google.store.write(f"images/{recipe.tag}/turns/000001.json", b'{"version": 2}')
    with pytest.raises(ConfigurationError, match="upgrade airflow-provider-kinetic"):
        asyncio.run(builds.ensure_image(recipe, None, google.store, print))
