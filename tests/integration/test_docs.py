"""Each Python block in the docs is quoted from a DAG that the tests run, or is run here."""

import json
import os
import re
import subprocess
import sys

from dev import quotes
from tests.examples import DAGS

ROOT = DAGS.parent
IMPORTS = """import os
from pathlib import Path
from airflow.sdk import DAG, task
import airflow_provider_kinetic as kinetic
"""
RUN_ALL = """
import runpy, sys
for file in sys.argv[1:]:
    if dag := runpy.run_path(file).get("dag"):
        assert dag.tasks and dag.test().state == "success", file
"""
# How to call the blocks' tasks that take an argument.
CALLS = {
    "total": """
@task
def check(lines):
    assert lines == 7

check(total(kinetic.Data("embedded")))
"""
}
INDEX = """\
{"name": "a.txt", "value": 3, "error": null, "files": ["vectors.npy"]}
{"name": "b.txt", "value": null, "error": "ValueError: no text", "files": []}
{"name": "c.txt", "value": 4, "error": null, "files": ["vectors.npy"]}
"""


def unindented(text):
    return re.sub(r"(?m)^ +", "", text)


def own_blocks():
    dags = unindented("".join(path.read_text() for path in DAGS.rglob("*.py")))
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))):
        for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
            if unindented(block) not in dags:
                yield page.stem, block


def as_file(name, block):
    """Give a block the DAG that it lacks, and call the task that it ends with."""
    if "@kinetic.run" in block:
        return f"{block}\nassert loss == job.result() == 0.25"
    called = re.search(r"(?s)@task\.kinetic.*def (\w+)", block)
    call = ""
    if called and "kinetic.Shards(" not in block:
        call = CALLS.get(called[1], f"{called[1]}()")
    return (
        f"{IMPORTS}\ndag = DAG({name!r})\ndag.__enter__()\n{block}\n{call}\ndag.__exit__(0, 0, 0)"
    )


def project_of_the_guide(folder):
    """Make the repository that the guide describes, and return its DAG file."""
    guide = (ROOT / "docs/guides/own-code.md").read_text()
    [block] = re.findall(r'```python title="nightly.py"\n(.*?)```', guide, re.DOTALL)
    files = {
        "pyproject.toml": '[project]\nname = "acme"\nversion = "1"\n',
        "src/acme/__init__.py": "",
        "src/acme/train.py": "def fit(epochs): return 1 / epochs",
        "dags/nightly.py": f"{block}\ndag = nightly()",
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder / "dags/nightly.py"


def test_guides_show_the_examples_as_they_are():
    pages = {page: page.read_text() for page in ROOT.glob("docs/**/*.md")}
    assert sum('title="dags/' in text for text in pages.values()) >= 9
    outdated = [page for page, text in pages.items() if quotes.refreshed(text) != text]
    assert outdated == [], "Run `make format`."


def test_code_in_the_docs_runs(tmp_path):
    (tmp_path / "dags" / "corpus").mkdir(parents=True)
    (tmp_path / "dags" / "corpus" / "text.txt").touch()
    (tmp_path / "dags" / "embedded").mkdir()
    (tmp_path / "dags" / "embedded" / "_index.jsonl").write_text(INDEX)
    rehearsal = {"conn_type": "kinetic", "extra": {"target": "local"}}
    env = os.environ | {
        "AIRFLOW_HOME": str(tmp_path),
        "AIRFLOW_CONN_KINETIC_DEFAULT": json.dumps(rehearsal),
        "AIRFLOW_CONN_HUB": json.dumps({"conn_type": "generic", "password": "token-0123"}),
        "PYTHONDONTWRITEBYTECODE": "",
    }
    files = []
    for number, (page, block) in enumerate(own_blocks()):
        folder = tmp_path / ("scripts" if "@kinetic.run" in block else "dags")
        if "import jax" in block:
            (folder := folder / "with_jax").mkdir()
            (folder / "requirements.txt").write_text((DAGS / "digits/requirements.txt").read_text())
        folder.mkdir(exist_ok=True)
        files.append(folder / f"{page}_{number}.py")
        files[-1].write_text(as_file(files[-1].stem, block))
    assert len(files) >= 8
    for command in (["-m", "airflow", "db", "migrate"], ["-c", RUN_ALL, *files]):
        subprocess.run([sys.executable, "-P", *command], env=env, cwd=tmp_path / "dags", check=True)
    nightly = project_of_the_guide(tmp_path / "project")
    env["AIRFLOW__CORE__DAGS_FOLDER"] = str(nightly.parent)
    subprocess.run([sys.executable, "-P", "-c", RUN_ALL, nightly], env=env, check=True)


def test_troubleshooting_quotes_real_messages():
    source = "".join(path.read_text() for path in ROOT.glob("airflow_provider_kinetic/**/*.py"))
    messages = re.sub(r'"\s+f?"', "", source)
    quoted = re.findall(
        r"(?m)^\| `(?:Waiting )?(.+?)` \|", (ROOT / "docs/reference/troubleshooting.md").read_text()
    )
    assert len(quoted) > 20
    assert [text for text in quoted if text not in messages] == []
