"""Secrets stay out of the store: those in a call travel in the launch, and files stay behind."""

import io
import json
import pickle
import sys
import zipfile
from dataclasses import replace

import airflow
import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_provider_kinetic.airflow_support import connections
from airflow_provider_kinetic.airflow_support.moved_names import redact
from airflow_provider_kinetic.core.config.env_vars import SecretReaders
from airflow_provider_kinetic.core.payload.call import call_secrets
from airflow_provider_kinetic.core.payload.call.packing import CommandCall
from airflow_provider_kinetic.exceptions import KineticError, RemoteError
from airflow_provider_kinetic.provider_info import CONNECTION_FIELDS
from airflow_provider_kinetic.runtime.contract.scratch import Scratch
from airflow_provider_kinetic.runtime.contract.secrets import may_hold_credentials
from airflow_provider_kinetic.runtime.definitions import call_file
from airflow_provider_kinetic.runtime.process.masking import mask_urls
from tests.jobs import bytes_under

# Each secret is computed, as the file's own text is stored.
HOLDERS = """
    import argparse, collections, dataclasses, json, multiprocessing, os
    from omegaconf import OmegaConf

    def made(word):
        return word + "".join(["-hush", "é0123"])

    @dataclasses.dataclass(slots=True)
    class Login:
        user: str
        password: str

    class Settings:
        api_key = made("class")

    Pair = collections.namedtuple("Pair", "user secret")
    HF_TOKEN = made("global")
    LOGIN = Login("app", made("attribute"))
    CONFIG = {"hub": {"access_token": made("item")}, "ns": argparse.Namespace(passwd=made("ns"))}
    PAIR = Pair("app", made("field"))
    PASSWORDS = [made("listed"), made("bytes").encode()]
    HEADERS = {"Authorization": "Bearer " + made("header")}
    DATABASE = "postgresql://app:" + made("url") + "@db/x"
    ACCOUNT = json.dumps({"private_key": made("json")}, ensure_ascii=False)
    WORDS = ["fit", "--hub-token", made("flag"), "db.password=" + made("override")]
    SCRIPT = "cd x\\nWANDB_API_KEY='" + made("shell") + "' fit"
    GREETING = "Hello " + os.environ["WORKERS_TOKEN"] + ", " + HF_TOKEN

    OmegaConf.register_resolver("vault", made, replace=True)
    HYDRA = OmegaConf.create({"password": made("omega"), "api_key": "${vault:resolved}"})

    def signer(signing_key):
        return lambda secret=made("default"): [signing_key, secret]

    SIGN = signer(made("closure"))

    def held():
        return repr([
            HF_TOKEN, LOGIN, Settings.api_key, CONFIG, PAIR, PASSWORDS, HEADERS, DATABASE, ACCOUNT,
            WORDS, SCRIPT, GREETING, SIGN(), HYDRA.password, HYDRA.api_key,
        ])

    def main(password, *, auth_token):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            in_child = pool.apply(held)
        # Backwards, as the result is stored.
        return [text[::-1] for text in (held(), in_child, password, auth_token)]
"""


@pytest.mark.slow
def test_job_and_its_child_get_the_secrets_that_the_store_never_sees(jobs, monkeypatch):
    monkeypatch.setenv("WORKERS_TOKEN", "variable-hushé0123")
    main = jobs.load(HOLDERS)
    arguments = "positional-hushé0123", "keyword-hushé0123"
    job = jobs.start(main, arguments[0], kwargs={"auth_token": arguments[1]})
    stored = bytes_under(jobs.folder / "store")
    held = sys.modules[main.__module__].held()
    assert [text[::-1] for text in jobs.result(job)] == [held, held, *arguments]
    stored += bytes_under(jobs.folder / "store")
    assert b"def signer" in stored
    assert [part[-12:] for part in stored.split("-hushé".encode())[:-1]] == []


@pytest.mark.slow
def test_secret_outlasts_a_restart_and_a_retry_and_only_it_is_masked(jobs):
    source = """
        import os, signal, time
        PAD_TOKEN, SORT_KEY, S3_KEY = "<pad>", "val_loss", "models/run-01/model.keras"

        def main(hf_token, token):
            print(hf_token, hf_token[::-1], PAD_TOKEN, SORT_KEY, S3_KEY, token)
            if os.environ["KINETIC_ATTEMPT"] == "1":
                os.kill(os.getppid(), signal.SIGTERM)
                time.sleep(60)
            raise PermissionError(hf_token)
    """
    request = jobs.request(source, "hf_hush0123", "hello")
    for _ in range(2):
        job = jobs.start(source, "hf_hush0123", "hello", identity=request.identity)
        with pytest.raises(RemoteError, match=r"^PermissionError: \*\*\*"):
            jobs.result(job)
    assert job.files.latest_record().attempt == 3
    expected = "*** 3210hsuh_fh <pad> val_loss models/run-01/model.keras hello"
    assert jobs.lines.count(expected) >= 3
    assert b"hush0123" not in bytes_under(jobs.folder / "store")


def test_what_airflow_masks_and_a_commands_secrets_stay_out_of_the_store(jobs, monkeypatch):
    words = ["env", "--api-key", "flag-hush", "--token=joined-hush", "from airflow-hush on"]
    request = replace(
        jobs.request("def main(): pass"),
        call=CommandCall(words=words, bundle_root=jobs.bundle, base_dir=jobs.bundle),
        secrets=SecretReaders(None, None, lambda: ["airflow-hush", "unused-hush"]),
    )
    monkeypatch.setattr(jobs, "request", lambda _: request)
    launch = jobs.prepare(None).launch
    stored = bytes_under(jobs.folder / "store")
    assert b"--api-key" in stored
    assert b"hush" not in stored
    assert sorted(launch.function_env.values()) == ["airflow-hush", "flag-hush", "joined-hush"]


def test_data_with_a_column_named_token_stays_in_the_pickle(jobs):
    rows = [{"token": f"word{number}", "key": f"{number:032x}"} for number in range(1000)]
    launch = jobs.prepare("def main(rows, token): pass", rows, "hush-0123-4567").launch
    assert list(launch.function_env.values()) == ["hush-0123-4567"]


@given(st.lists(st.text("_KINETC0a\0é", min_size=4, max_size=6), max_size=6), st.data())
def test_pickle_is_whole_again_whatever_is_taken_for_a_secret(tmp_path_factory, known, data):
    value = "".join(data.draw(st.lists(st.sampled_from([*known, "_", "0"]))))
    payload = b"".join(map(pickle.dumps, [{}, [], value]))
    stored = call_secrets.take_out(payload, [], {}, known)
    scratch = Scratch(tmp_path_factory.getbasetemp())
    scratch.call.write_bytes(stored.payload)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(call_file, "_has_started", False)
        for name, text in {"KINETIC_SCRATCH_DIR": str(scratch.root), **stored.variables}.items():
            patch.setenv(name, text)
        assert call_file.load() == value


@pytest.mark.skipif(airflow.__version__.startswith("3.1."), reason="It masks no nested value.")
def test_flag_that_is_written_as_the_forms_help_says_is_not_masked(monkeypatch):
    env = json.loads(CONNECTION_FIELDS["env"][1].rpartition("bare: ")[2].rstrip("."))
    extra = {"target": "local", "env": env | {"HF_TOKEN": "hush-0123"}}
    monkeypatch.setenv("AIRFLOW_CONN_FLAGS", json.dumps({"conn_type": "kinetic", "extra": extra}))
    assert connections.read("flags").env["TOKENIZERS_PARALLELISM"] == "false"
    assert redact("false hush-0123") == "false ***"


KUBECONFIG = "apiVersion: v1\nclusters: []\nkind: Config\nusers:\n- user:\n    token: abc\n"
SCENES = [{"token": f"{number * 7**40:032x}"} for number in range(1, 30)]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("kube_config.yaml", KUBECONFIG),
        ("config", KUBECONFIG),
        ("cluster.json", '{"kind": "Config", "clusters": [], "users": []}'),
        ("profiles.yml", "shop:\n  outputs:\n    dev:\n      password: swordfish  # ours\n"),
        ("profiles.yml", "dev:\r\n  password: 'p@ss#1'\r\n"),
        ("app.toml", '[hub]\ntoken = "hf_AbCdEfGhIjKlMnOpQrStUvWxYz"'),
        ("app.ini", "\ufeffclient_secret=abcd"),
        ("app.json", '{"rate":0.1,"wandb":{"apiKey":"0123abcd"}}'),
        ("team.yaml", "users:\n  - token: team-b-token-01"),
    ],
)
def test_file_with_a_literal_credential(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert may_hold_credentials(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("tokenizer_config.json", '{"pad_token": "<pad>", "eos_token": "end_of_text_0001"}'),
        ("special_tokens_map.json", '{"image_token": "<|reserved_special_token_0|>"}'),
        ("vocab.json", '{\n"password": 28712,\n"secret": 21078,\n"api_key": 12345678\n}'),
        ("tags.json", '[{"token": "hello"}, {"token": "internationalization"}, {"secret": "ADJ"}]'),
        ("scenes.json", json.dumps(SCENES)),
        ("labels.json", '{"password": "Enter your password"}'),
        ("lexicon.json", '[{"password": "Passwort"}, {"password": "Пароль"}]'),
        ("ray.yaml", "ssh_private_key: ~/bootstrap.pem"),
        ("args.json", '{"hub_token": "<HUB_TOKEN>", "use_auth_token": true, "token": null}'),
        ("cache.json", '{"key": "0123456789abcdef0123456789abcdef"}'),
        ("train.yaml", "max_tokens: 4096\ntokenizer: gpt2\nsort_key: loss\nhf_token: null"),
        ("hydra.yaml", "password: ???\nhf_token: ${oc.env:HF_TOKEN,null}\napi_key: ${db.key}"),
        ("profiles.yml", "password: \"{{ env_var('DBT_PASSWORD') }}\"\napi_key: !env KEY"),
        ("serve.yaml", "api_key: EMPTY\nhf_token: your-token\npassword:\npassword_file: /run/pw"),
        ("job.yaml", "kind: ConfigMap\nclusters: 8\nsecret: hub-login\ntoken: ''"),
        ("notes.txt", "password: swordfish"),
    ],
)
def test_ordinary_file_is_no_credential(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert not may_hold_credentials(tmp_path / name)


@pytest.mark.slow
def test_dotenv_reaches_a_job_that_reads_it_and_is_masked_and_never_stored(jobs):
    jobs.write(".env", "export HUB_TOKEN='dotenv-hush0123'\nDB=postgres://me:url-hush0123@db\n")
    reads = "def main():\n import dotenv\n print(found := dotenv.dotenv_values('.env'))\n"
    assert jobs.run(f"{reads} return len(found['HUB_TOKEN'])") == 15
    assert b"hush0123" not in bytes_under(jobs.folder / "store")
    assert jobs.run("def main():\n import os\n return os.path.exists('.env')") is False
    jobs.write(".kineticignore", ".env")
    assert jobs.run(f"{reads} return found") == {}


@pytest.mark.parametrize(
    ("line", "token"),
    [
        ("--index-url https://wheels.example/{}/acme/ml/python/simple/", "q8RZt2LwXk0pVn3B"),
        ("--extra-index-url=https://wheels.example/{}/acme/", "1xK9bQ-Tr7ZpLm2WvYc4"),
        ("-i https://wheels.example/t/{}/acme/simple", "ac-0f8b6c1e-52d4-4b7a-9c3e-1d2f3a4b5c6d"),
        ('url = "https://pypi.example/{}/acme"', "q8RZt2LwXk0pVn3B"),
    ],
)
def test_token_in_the_path_of_an_index_is_masked_and_its_file_held_back(tmp_path, line, token):
    assert mask_urls(line.format(token)) == line.format("***")
    (file := tmp_path / "requirements.txt").write_text(f"{line.format(token)}\nsix\n")
    assert may_hold_credentials(file)


@pytest.mark.parametrize(
    "line",
    [
        "-i https://wheels.example/my-project-1234567/python-wheels/simple/",
        "-i https://wheels.example/MachineLearningPlatform/_packaging/feed/pypi/simple/",
        f"https://pypi.example/packages/ab/cd/{'0f8b6c1e52' * 6}/six-1.0-py3-none-any.whl",
        "https://models.example/acme/EfficientNetV2B0/resolve/main/model.keras",
    ],
)
def test_ordinary_path_of_a_url_is_no_secret(line):
    assert mask_urls(line) == line


@pytest.mark.slow
def test_token_in_the_path_of_an_index_reaches_neither_the_store_nor_the_log(jobs):
    index = "http://127.0.0.1:9/q8RZt2LwXk0pVn3B/acme/simple/"
    jobs.write("requirements.txt", f"--index-url {index}\nacme-private-package")
    with pytest.raises(KineticError) as raised:
        jobs.result(job := jobs.start("def main(): pass", env_vars={"UV_HTTP_RETRIES": "0"}))
    assert "127.0.0.1:9/***/acme" in f"{raised.value} {jobs.lines}"
    stored = [job.files.store.read(key) for key in job.files.store.list("")]
    for archive in [zipfile.ZipFile(io.BytesIO(each)) for each in stored if each[:2] == b"PK"]:
        stored += map(archive.read, archive.namelist())
    assert "q8RZt2LwXk0pVn3B" not in f"{raised.value} {jobs.lines} {stored}"
