"""What a job sees of the worker's environment, and how secrets stay secret."""

import base64
import json
import os

import pytest

from airflow_provider_kinetic import SecretRef
from airflow_provider_kinetic.exceptions import ConfigurationError, RemoteError

ENVIRON = "import os\ndef main(): return dict(os.environ)"


@pytest.mark.slow
def test_job_gets_only_what_it_is_given(jobs, monkeypatch):
    for name in ("KAGGLE_USERNAME", "EXACT", "UNRELATED", "AIRFLOW_CONN_DB"):
        monkeypatch.setenv(name, f"{name} of the worker")
    jobs.connection["env"] = '{"SHARED": "connection", "RATE": "connection"}'
    env = jobs.run(
        ENVIRON,
        capture_env_vars=["KAGGLE_*", "EXACT", "MISSING"],
        env_vars={"RATE": 0.1, "TEXT": "$(reboot) 'é'\n"},
    )
    assert env["KAGGLE_USERNAME"] == "KAGGLE_USERNAME of the worker"
    assert env["EXACT"] == "EXACT of the worker"
    assert (env["SHARED"], env["RATE"], env["TEXT"]) == ("connection", "0.1", "$(reboot) 'é'\n")
    assert env["KERAS_BACKEND"] == "jax"
    assert not {"UNRELATED", "AIRFLOW_CONN_DB", "AIRFLOW_HOME"} & env.keys()
    assert "capture_env_vars: nothing on this worker matches MISSING" in jobs.notes


@pytest.mark.slow
def test_wildcard_spares_what_only_a_name_takes(jobs, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    env = jobs.run(ENVIRON, capture_env_vars=["KERAS*", "AIRFLOW*"])
    assert env["KERAS_BACKEND"] == "jax"
    assert "AIRFLOW_HOME" not in env
    assert jobs.run(ENVIRON, capture_env_vars=["KERAS_BACKEND"])["KERAS_BACKEND"] == "torch"


@pytest.mark.slow
def test_secrets_reach_neither_log_error_nor_disk(jobs, monkeypatch):
    monkeypatch.setenv("KAGGLE_KEY", "kaggle-0123456789")
    jobs.variables["pem"] = 'first-"private"-line\nsecond-private-line'
    source = """
        import base64, os, time
        def main():
            key, pem = os.environ["KAGGLE_KEY"], os.environ["PLAIN_NAME"]
            print(key[:9], end="", flush=True); time.sleep(0.3); print(key[9:])
            print(pem, repr(pem), base64.b64encode(key.encode()))
            raise PermissionError(f"{key} was refused")
    """
    job = jobs.start(
        source, capture_env_vars=["KAGGLE_*"], env_vars={"PLAIN_NAME": SecretRef.variable("pem")}
    )

    def on_disk():
        files = (path for path in (jobs.folder / "store").rglob("*") if path.is_file())
        return b"".join(path.read_bytes() for path in files).decode(errors="replace")

    everything = on_disk()
    with pytest.raises(RemoteError, match=r"^PermissionError: \*\*\* was refused") as raised:
        jobs.result(job)
    everything += on_disk() + str(raised.value) + "\n".join(jobs.lines)
    assert jobs.lines[0] == "***"
    for trace in ("0123456789", "private", base64.b64encode(b"kaggle-0123456789").decode()):
        assert trace not in everything


@pytest.mark.slow
def test_masking_spares_settings_and_finds_a_secret_inside_json(jobs):
    jobs.variables["account"] = '{"user": "service", "password": "a/b c+d"}'
    source = """
        import json, os, urllib.parse
        def main():
            account = json.loads(os.environ["ACCOUNT"])
            print("loss 0.40961", account, urllib.parse.quote(os.environ["API_KEY"]))
    """
    env = {"MAX_TOKENS": "4096", "API_KEY": "x/y z", "ACCOUNT": SecretRef.variable("account")}
    jobs.run(source, env_vars=env)
    assert jobs.lines == ["loss 0.40961 {'user': 'service', 'password': '***'} ***"]


@pytest.mark.slow
def test_private_key_of_a_service_account_is_masked_once_it_is_parsed(jobs):
    pem = "-----BEGIN PRIVATE KEY-----\nMADEUP/ONE+A\nMADEUP/TWO+B\n-----END PRIVATE KEY-----\n"
    source = """
        import json, os
        def main():
            account = json.loads(os.environ["SA_KEY"])
            print(account["type"], account, account["private_key"].encode(), sep="\\n")
            print(account["private_key"])
            raise ValueError(f"cannot parse {account['private_key']}")
    """
    account = json.dumps({"type": "service_account", "private_key": pem}, indent=2)
    with pytest.raises(RemoteError) as raised:
        jobs.run(source, env_vars={"SA_KEY": account})
    stored = [path.read_bytes() for path in jobs.folder.glob("store/jobs/**/*.*")]
    assert "MADEUP" not in f"{raised.value} {jobs.lines} {stored}"
    assert jobs.lines[0] == "service_account"


@pytest.mark.slow
def test_tokenizer_is_no_token_and_a_short_secret_gets_a_warning(jobs):
    env = {"TOKENIZER": "bert", "SORT_KEY": "loss", "HF_TOKEN": "hf_0123456789"}
    jobs.run("def main(): print('loading bert-base; val_loss=0.3')", env_vars=env)
    assert jobs.lines == ["loading bert-base; val_***=0.3"]
    (warning,) = [note for note in jobs.notes if note.startswith("Warning")]
    assert "SORT_KEY is masked" in warning


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "is_warned"), [('{"A_TOKEN": "0123456789"}', True), ({"A_TOKEN": "0123456789"}, False)]
)
def test_token_in_an_env_that_airflow_cannot_mask_gets_a_warning(jobs, env, is_warned):
    jobs.connection["env"] = env
    jobs.start(ENVIRON)
    assert any("shows A_TOKEN in clear" in note for note in jobs.notes) == is_warned


def test_variables_that_together_are_too_large_for_a_process(jobs):
    count = os.sysconf("SC_ARG_MAX") // 120_000 + 1
    with pytest.raises(ConfigurationError, match=r"variables take \d+ KiB together"):
        jobs.start(ENVIRON, env_vars={f"A{n}": "x" * 120_000 for n in range(count)})


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("x" * 200_000, "over 120 KiB"),
        ("a\0b", "NUL"),
        (SecretRef.kubernetes("name", "key"), "runs on the local machine"),
    ],
    ids=["huge", "nul", "kubernetes"],
)
def test_value_that_cannot_be_passed(jobs, value, expected):
    with pytest.raises(ConfigurationError, match=expected):
        jobs.start(ENVIRON, env_vars={"NAME": value})
