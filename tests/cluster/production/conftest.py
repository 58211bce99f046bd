"""One production-shaped Airflow for the tests of this folder, and a browser to look at it."""

import json
import shutil
from pathlib import Path

import pytest

from tests.browser import chromium, log_in, new_page, watch_for_problems
from tests.cluster.production.deployment import Deployment

HERE = Path(__file__).parent


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    own = [item for item in items if HERE in item.path.parents]
    for item in own:
        # It starts seven components, so it waits for the other suites to free the cores.
        item.add_marker("cpu_bound")
    # Those that destroy components come last, when no other test has a run under way.
    in_order = iter(sorted(own, key=lambda item: "production" in item.fixturenames))
    items[:] = [next(in_order) if item in own else item for item in items]
    return (yield)


@pytest.fixture(scope="package")
def pods(new_namespace):
    """The namespace of the connection `pods`."""
    return new_namespace()


@pytest.fixture(scope="package")
def deployment(tmp_path_factory, pods, minio, fields, s3_fields):
    """The Airflow. Its connection `pods` runs jobs on the cluster, with `s3://jobs/ui` as store."""
    folder = tmp_path_factory.mktemp("production")
    repository = shutil.copytree(HERE / "repository", folder / "repository")
    with Deployment(folder, repository, minio) as airflow:
        airflow.set_connection("minio", **minio.connection())
        airflow.set_connection("pods_cluster", **json.loads(pods.connection()))
        own = {"store": "s3://jobs/ui", "kubernetes_conn_id": "pods_cluster"}
        airflow.set_connection("pods", conn_type="kinetic", extra=fields | s3_fields | own)
        yield airflow


@pytest.fixture(scope="package")
def _started(request, deployment):
    items = [item for item in request.session.items if HERE in item.path.parents]
    modules = dict.fromkeys(item.module for item in items if "runs" in item.fixturenames)
    return {module: module.start_runs(deployment) for module in modules}


@pytest.fixture(scope="module")
def runs(request, _started):
    """What the file's `start_runs(deployment)` returned. All files' runs start together."""
    return _started[request.module]


@pytest.fixture(scope="package")
def _cookies():
    return {}


@pytest.fixture
def browse(deployment, _cookies):
    """Return a function that gives a page on which a user is logged in.

    The users are `admin`, `viewer`, and `viewer-of-NAME` for the DAG NAME in `dags/NAME.py`.
    """
    watched = []
    with chromium() as browser:

        def page_of(user="admin", **options):
            page = new_page(browser, storage_state=_cookies.get(user), **options)
            if user not in _cookies:
                log_in(page, deployment, user)
                _cookies[user] = {"cookies": page.context.cookies()}
            watched.append(watch_for_problems(page, deployment))
            return page

        yield page_of
    assert [problem for problems in watched for problem in problems] == []
