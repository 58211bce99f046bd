"""What `.airflowignore` and `.kineticignore` keep out of a job."""

import os

import pytest

from airflow_provider_kinetic.core.payload.sources import Sources
from airflow_provider_kinetic.exceptions import PackagingError
from tests.selections import sent

FILES = {"a.py", "old/b.py", "helpers/__init__.py", "helpers/c_test.py", "helpers/词.json"}


def left_behind(jobs, syntax="glob", imported=()):
    for name in FILES:
        jobs.write(name, "")
    return FILES - sent(Sources(jobs.bundle, syntax), imported)


@pytest.mark.parametrize("name", [".airflowignore", ".kineticignore"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_patterns_however_the_file_is_saved(jobs, name, encoding):
    text = "old/ \r\n# a.py\r\n\r\n*.json  # large\r\n/c_test.py\r\na*\r\n!a.py"
    (jobs.bundle / name).write_bytes(text.encode(encoding))
    assert left_behind(jobs) == {"old/b.py", "helpers/词.json"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize(
    ("syntax", "text", "folder"),
    [
        ("glob", "données/", "données"),
        ("glob", "café", "café"),
        ("glob", "año/", "año"),
        ("regexp", "^old$\n", "old"),
    ],
)
def test_one_short_pattern_is_not_taken_for_another_encoding(jobs, encoding, syntax, text, folder):
    jobs.write(f"{folder}/a.py", "")
    jobs.write("b.py", "")
    (jobs.bundle / ".airflowignore").write_bytes(text.encode(encoding))
    assert sent(Sources(jobs.bundle, syntax)) == {"b.py"}


@pytest.mark.parametrize("name", [".airflowignore", ".kineticignore"])
def test_file_that_cannot_be_applied_is_refused(tmp_path, name):
    (tmp_path / "a.py").touch()
    (tmp_path / name).write_bytes("# café\ndonnées/".encode("cp1252"))
    with pytest.raises(PackagingError, match="line 2 is not UTF-8; save"):
        sent(Sources(tmp_path))
    os.truncate(tmp_path / name, 10 * 2**30)
    with pytest.raises(PackagingError, match=f"{name} is over 1 MiB"):
        sent(Sources(tmp_path))


def test_file_in_a_folder_rules_that_folder(jobs):
    jobs.write("helpers/.kineticignore", "/c_*.py\n*.py\n!__init__.py")
    assert left_behind(jobs) == {"helpers/c_test.py"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("/*\n!/helpers/", {"a.py", "old/b.py"}),
        ("*\n!*/\n!*.py", {"helpers/词.json"}),
        ("**/c_test.py\nold/**\n!*.json", {"old/b.py", "helpers/c_test.py"}),
    ],
)
def test_allow_list_works_as_in_git_and_ships_no_credentials(jobs, text, expected):
    jobs.write(".kineticignore", text)
    jobs.write("helpers/credentials.json", "")
    assert left_behind(jobs) == expected
    assert "helpers/credentials.json" not in sent(Sources(jobs.bundle))


def test_airflows_regular_expressions(jobs):
    jobs.write(".airflowignore", "^old$\n_test\\.\n(unbalanced")
    assert left_behind(jobs, "regexp") == {"old/b.py", "helpers/c_test.py"}


@pytest.mark.parametrize(
    ("syntax", "text"), [("glob", "helpers/\n*_test.py"), ("regexp", "helpers/.*\n_test")]
)
def test_package_that_airflow_is_told_not_to_parse_travels_if_it_is_imported(jobs, syntax, text):
    jobs.write(".airflowignore", text)
    assert len(left_behind(jobs, syntax)) == 3
    assert left_behind(jobs, syntax, ["helpers"]) == {"helpers/c_test.py"}


@pytest.mark.slow
def test_job_imports_an_airflowignored_helper_and_lacks_the_rest(jobs):
    jobs.write(".airflowignore", "helper.py\nother.py")
    jobs.write("helper.py", "import os\nFILES = [n for n in os.listdir() if os.access(n, os.R_OK)]")
    jobs.write("other.py", "")
    files = set(jobs.run("def main():\n import helper\n return helper.FILES"))
    assert files - {"__pycache__"} == {"dag_file.py", "helper.py"}


def test_needed_module_that_kineticignore_hides_is_named_on_the_worker(jobs):
    jobs.write(".kineticignore", "# Big.\nhelpers/")
    jobs.write("helpers/__init__.py", "")
    with pytest.raises(PackagingError, match=r"module helpers, which .*\.kineticignore line 2"):
        jobs.start("def main():\n import helpers")


@pytest.mark.slow
def test_ignored_package_is_absent_and_not_empty(jobs):
    jobs.write(".kineticignore", "fast/")
    jobs.write("fast/__init__.py", "")
    jobs.write("helper.py", "try: import fast\nexcept ImportError: fast = 'absent'")
    assert jobs.run("def main():\n import helper\n return helper.fast") == "absent"


def test_negation_ships_a_file_that_would_stay_behind(jobs):
    jobs.write("vocabulary/token.txt", "x" * 2**21)
    jobs.write("vocabulary/secret.txt", "")
    jobs.write(".kineticignore", "!token.txt")
    assert sent(Sources(jobs.bundle)) == {"vocabulary/token.txt"}
