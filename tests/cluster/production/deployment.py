"""A production-shaped Airflow, with each component as if on a machine of its own.

It has PostgreSQL, Redis, two Celery workers, two triggerers, an API server behind nginx under a
sub-path, FAB's users, task logs in a bucket, a `GitDagBundle`, and OpenLineage writing to a file.
"""

import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
from cryptography.fernet import Fernet

from dev.stack import Stack, free_port, wait_for
from tests.examples import PARSE_ONCE
from tests.testbed import servers

# `make production` installs it. It has none of the packages that only the tests need.
BIN = Path(sys.prefix, "production", "bin")
PREFIX = "/team/airflow"
WORKERS = ("worker-1", "worker-2")
TRIGGERERS = ("triggerer-1", "triggerer-2")
# The servers of logs would listen on every interface.
COMMANDS = {
    "api-server": ["api-server", "--proxy-headers"],
    "dag-processor": ["dag-processor"],
    "scheduler": ["scheduler", "--skip-serve-logs"],
    **dict.fromkeys(WORKERS, ("celery", "worker", "--skip-serve-logs", "--concurrency", "2")),
    **dict.fromkeys(TRIGGERERS, ("triggerer", "--skip-serve-logs")),
}
# The API server asks a task's host for its log, so each is named by an address on loopback.
HOSTS = {name: f"127.0.0.{number}" for number, name in enumerate(COMMANDS, 2)}
# A machine: its own name and processes, and its own disk in place of the folder of all disks.
BOOT = 'hostname "$1" && mount --bind "$2" "$2/.." && cd "$HOME" && shift 2 && "$@"'
ISOLATED = ["unshare", "--mount", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]


class Deployment(Stack):
    def __init__(self, folder, repository, minio):
        self.home, self.repository, self.minio = folder, repository, minio
        self.disks, self.lineage_file = folder / "disks", folder / "lineage.jsonl"
        self.password, self.processes = secrets.token_urlsafe(12), {}
        self._port, self._servers = free_port(), ExitStack()
        self._jwt_secret, self._fernet_key = secrets.token_hex(64), Fernet.generate_key().decode()

    def __enter__(self):
        enter = self._servers.enter_context
        try:
            self._commit()
            self.database, self._broker = enter(servers.postgres()), enter(servers.redis())
            self._server_url = f"http://127.0.0.1:{self._port}"
            self.url = enter(servers.nginx(self.home / "nginx", PREFIX, self._server_url))
            self._api = enter(httpx.Client(base_url=self.url, timeout=120, trust_env=False))
            self.run("api-server", "airflow", "db", "migrate")
            users = Path(__file__).with_name("users.py")
            dag_ids = [file.stem for file in self.repository.glob("dags/*.py")]
            self.run("api-server", "python", users, self.password, *dag_ids)
            for name in COMMANDS:
                self.start(name)
            wait_for("Airflow to start", self._is_healthy, timeout=600)
            self._api.headers["Authorization"] = f"Bearer {self.token('admin')}"
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for name in list(self.processes):
            self.stop(name, signal.SIGKILL)
        self._servers.close()

    def start(self, name):
        with (self.home / f"{name}.log").open("ab") as log:
            self.processes[name] = subprocess.Popen(
                self._on(name, "airflow", *COMMANDS[name]),
                env=self.variables(name),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def run(self, name, *command):
        """Run a command with a component's disk and variables, and return what it printed."""
        options = {"env": self.variables(name), "capture_output": True, "text": True}
        ran = subprocess.run(self._on(name, *command), check=False, **options)
        assert ran.returncode == 0, ran.stdout + ran.stderr
        return ran.stdout

    def destroy(self, name):
        """Kill a component with no warning, and wipe its disk."""
        self.stop(name, signal.SIGKILL)
        # Its other processes end just after the first one, and may still be writing.
        wait_for(f"the disk of {name} to go", lambda: _remove(self.disks / name))

    def publish(self, dag_id):
        """Commit the repository's changes, and wait until Airflow has that version of a DAG."""
        version = self._commit()
        # Quicker than its next fetch.
        self.stop("dag-processor", signal.SIGKILL)
        self.start("dag-processor")

        def versions():
            dags = self.request("GET", "/dags")["dags"]
            return [dag["bundle_version"] for dag in dags if dag["dag_id"] == dag_id]

        wait_for(f"the new {dag_id}", lambda: versions() == [version], 300)

    def set_connection(self, conn_id, extra, **fields):
        """Store a connection in the database, in place of any with that id."""
        with suppress(httpx.HTTPStatusError):
            self.request("DELETE", f"/connections/{conn_id}")
        body = fields | {"connection_id": conn_id, "extra": json.dumps(extra)}
        self.request("POST", "/connections", body)

    def component_at(self, host):
        return next(name for name in HOSTS if HOSTS[name] == host)

    def lineage(self, run, task_id):
        """Return the OpenLineage events of a run's task."""
        lines = self.lineage_file.read_text().splitlines()
        events = [json.loads(line) for line in lines]
        return [
            event
            for event in events
            if event["job"]["name"] == f"{run.dag_id}.{task_id}"
            and event["run"]["facets"]["airflow"]["dagRun"]["run_id"] == run.run_id
        ]

    def variables(self, name):
        """Return all of a component's environment. A worker has no way to the database."""
        bundle = {"repo_url": self.repository.as_uri(), "tracking_ref": "main", "subdir": "dags"}
        kind = "airflow.providers.git.bundles.git.GitDagBundle"
        bundles = [{"name": "git", "classpath": kind, "kwargs": bundle}]
        lineage = {"type": "file", "log_file_path": str(self.lineage_file), "append": True}
        inherited = ("LANG", "NO_GCE_CHECK", "AWS_EC2_METADATA_DISABLED", "AWS_ENDPOINT_URL")
        variables = {
            **{variable: os.environ[variable] for variable in inherited if variable in os.environ},
            **PARSE_ONCE,
            "PATH": os.pathsep.join([str(BIN), os.defpath, "/usr/sbin"]),
            "HOME": str(self.disks / "home"),
            "TMPDIR": str(self.disks / "tmp"),
            "AIRFLOW_HOME": str(self.disks / "home" / "airflow"),
            "AIRFLOW_CONN_LOGS": json.dumps(self.minio.connection()),
            "AIRFLOW__API__BASE_URL": self.url,
            "AIRFLOW__CELERY__BROKER_URL": self._broker,
            "AIRFLOW__CELERY__RESULT_BACKEND": self._broker,
            "AIRFLOW__CORE__DAGS_ARE_PAUSED_AT_CREATION": "false",
            "AIRFLOW__CORE__EXECUTION_API_SERVER_URL": f"{self._server_url}{PREFIX}/execution/",
            "AIRFLOW__CORE__EXECUTOR": "CeleryExecutor",
            "AIRFLOW__CORE__HOSTNAME_CALLABLE": "socket.gethostname",
            "AIRFLOW__CORE__LOAD_EXAMPLES": "false",
            "AIRFLOW__DAG_PROCESSOR__DAG_BUNDLE_CONFIG_LIST": json.dumps(bundles),
            "AIRFLOW__LOGGING__REMOTE_LOGGING": "true",
            "AIRFLOW__LOGGING__REMOTE_BASE_LOG_FOLDER": "s3://models/airflow-logs",
            "AIRFLOW__LOGGING__REMOTE_LOG_CONN_ID": "logs",
            "AIRFLOW__OPENLINEAGE__TRANSPORT": json.dumps(lineage),
            # The defaults, 10 s and 5 s, are too short where all the components share two cores.
            "AIRFLOW__OPENLINEAGE__EXECUTION_TIMEOUT": "120",
            "AIRFLOW__WORKERS__EXECUTION_API_TIMEOUT": "120",
            # By default a dead worker is noticed after five minutes.
            "AIRFLOW__SCHEDULER__TASK_INSTANCE_HEARTBEAT_TIMEOUT": "90",
        }
        if name in WORKERS:
            return variables | {"C_FORCE_ROOT": "true"}
        return variables | {
            "AIRFLOW__API__HOST": "127.0.0.1",
            "AIRFLOW__API__PORT": str(self._port),
            "AIRFLOW__API_AUTH__JWT_SECRET": self._jwt_secret,
            "AIRFLOW__CORE__AUTH_MANAGER": (
                "airflow.providers.fab.auth_manager.fab_auth_manager.FabAuthManager"
            ),
            "AIRFLOW__CORE__FERNET_KEY": self._fernet_key,
            "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN": self.database,
        }

    def _commit(self):
        author = ["-c", "user.name=test", "-c", "user.email=test@invalid"]
        git = ["git", "-C", self.repository, *author]
        for arguments in (["init", "-q", "-b", "main"], ["add", "."], ["commit", "-qm", "Change"]):
            subprocess.run([*git, *arguments], check=True)
        return subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()

    def _on(self, name, program, *arguments):
        disk = self.disks / name
        for folder in ("home", "tmp"):
            (disk / folder).mkdir(parents=True, exist_ok=True)
        return [*ISOLATED, "sh", "-c", BOOT, "boot", HOSTS[name], disk, BIN / program, *arguments]


def _remove(folder):
    shutil.rmtree(folder, ignore_errors=True)
    return not folder.exists()
