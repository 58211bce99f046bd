"""`check_resume` on real frameworks. tests/unit/test_testing.py has its rules."""

import importlib

import pytest

import airflow_provider_kinetic as kinetic
from airflow_provider_kinetic.testing.runs import LocalTask
from tests.examples import BUILD_PRESET, DAGS
from tests.jobs import Jobs
from tests.resuming import example_task
from tests.sizes import TINY_MODEL_ENV

pytestmark = pytest.mark.filterwarnings("always:check_resume passed")

LOOP = """
    from airflow.sdk import task
    import airflow_provider_kinetic as kinetic

    @task.kinetic(accelerator="gpu-l4", spot=True)
    def main(forgotten, logs=True):
        import torch

        torch.manual_seed(0)
        batches = [(x := torch.randn(8, 4), x.sum(1, keepdim=True)) for _ in range(5)]
        layers = torch.nn.Linear(4, 16), torch.nn.Dropout(0.1), torch.nn.Linear(16, 1)
        model = torch.nn.Sequential(*layers)
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 5, 0.5)
        parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
        file, done, position = kinetic.output_dir() / "state.pt", 0, 0
        if file.exists():
            saved = torch.load(file)
            for name in parts.keys() - {forgotten}:
                parts[name].load_state_dict(saved[name])
            if forgotten != "random state":
                torch.set_rng_state(saved["random"])
            done = saved["step"]
            position = 0 if forgotten == "data position" else done % 5
        for step in range(done + 1, 21):
            x, y = batches[position]
            position = (position + 1) % 5
            loss = (model(x) - y).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
            if logs:
                kinetic.log_metrics(step, loss=loss.item())
            if (must_stop := kinetic.preempted()) or step == 20:
                states = {name: part.state_dict() for name, part in parts.items()}
                torch.save({**states, "random": torch.get_rng_state(), "step": step}, file)
                kinetic.commit()
            if must_stop:
                return
        torch.save(model.state_dict(), kinetic.output_dir() / "weights.pt")
"""


@pytest.fixture(scope="module")
def loop(tmp_path_factory):
    requirements = DAGS / "trainer" / "requirements.txt"
    with Jobs(tmp_path_factory.mktemp("loop")) as jobs:
        yield jobs.load(LOOP).override(requirements=requirements, env_vars=TINY_MODEL_ENV)


@pytest.fixture(scope="module")
def runs_alone(loop, tmp_path_factory):
    task = LocalTask(loop, (None,), {}, tmp_path_factory.mktemp("alone"))
    return task.run(), task.run()


@pytest.fixture
def shared_runs(runs_alone, monkeypatch):
    """What the loop forgets to load cannot change a run that is left alone, so tests share two."""
    run, alone = LocalTask.run, iter(runs_alone)
    monkeypatch.setattr(
        LocalTask, "run", lambda task, plan=None: run(task, plan) if plan else next(alone)
    )


@pytest.mark.filterwarnings("error:check_resume passed")
def test_pytorch_loop_that_saves_everything_passes(loop, shared_runs, capsys):
    kinetic.testing.check_resume(loop, None)
    assert "Restored output_dir() from commit 1" in capsys.readouterr().out


# It stops after step 11. The optimizer first acts after the loss of step 12, and the scheduler
# should halve the rate after step 15, so that the update of step 16 is the first to differ.
@pytest.mark.first_case_only
@pytest.mark.parametrize(
    ("forgotten", "step"),
    [("optimizer", 13), ("scheduler", 17), ("random state", 12), ("data position", 12)],
)
def test_what_a_pytorch_loop_forgets_is_caught(loop, shared_runs, forgotten, step):
    expected = rf"(?s)left alone:\n  loss at step {step} is .*state.pt, weights.pt"
    with pytest.raises(AssertionError, match=expected):
        kinetic.testing.check_resume(loop, forgotten)


@pytest.mark.full_size
def test_fault_shows_in_the_weights_of_a_loop_with_no_metrics(loop):
    with pytest.raises(AssertionError, match=r"These differ: state.pt, weights.pt"):
        kinetic.testing.check_resume(loop, "scheduler", logs=False)


@pytest.mark.full_size
@pytest.mark.parametrize(
    ("file", "name", "arguments", "accelerator"),
    [
        ("spot/spot.py", "train", [20], "cpu"),
        ("pytorch/pytorch_digits.py", "train_on_spot_gpus", [32, 4], "cpu"),
        ("pytorch/fsdp_digits.py", "train", [32, 2], "cpu"),
        ("lightning_ddp/lightning_digits.py", "train", [32, 1], "gpu-l4x2"),
        ("orbax_slice/orbax_digits.py", "train", [32, 1], "tpu-v6e-8"),
        ("retrain/retrain.py", "train", [0.01, 3, None], "cpu"),
    ],
)
def test_example_resumes(file, name, arguments, accelerator, monkeypatch, capsys):
    monkeypatch.syspath_prepend(DAGS)
    task = example_task(file, name).override(accelerator=accelerator, env_vars=TINY_MODEL_ENV)
    kinetic.testing.check_resume(task, *arguments)
    assert "Restored output_dir() from commit" in capsys.readouterr().out


@pytest.mark.full_size
def test_trainer_example_resumes(jobs, capsys):
    corpus = kinetic.Data(DAGS / "trainer" / "timetable.txt")
    options = {"requirements": DAGS / "trainer" / "requirements.txt", "env_vars": TINY_MODEL_ENV}
    script = kinetic.Data(DAGS.parent / "tests" / "tiny_llama.py")
    base = kinetic.Data(jobs.run(BUILD_PRESET, script, corpus, **options))
    task = example_task("trainer/trainer_lora.py", "fine_tune").override(env_vars=TINY_MODEL_ENV)
    kinetic.testing.check_resume(task, base, kinetic.Data("timetable.txt"), 1)
    assert "Restored output_dir() from commit" in capsys.readouterr().out


@pytest.mark.full_size
@pytest.mark.timeout(900)
def test_chat_example_resumes(tmp_path, capsys, recwarn):
    lines = (DAGS / "chat" / "chats.jsonl").read_text().splitlines()
    (chats := tmp_path / "chats.jsonl").write_text("\n".join(lines[:8]))
    task = example_task("chat/chat.py", "fine_tune").override(env_vars=TINY_MODEL_ENV)
    template = task.function.__globals__["CHAT_TEMPLATE"]
    kinetic.testing.check_resume(task, kinetic.Data(chats), template, 5)
    assert "Restored output_dir() from commit" in capsys.readouterr().out
    doubts = " ".join(str(warning.message) for warning in recwarn)
    assert not [name for name in ("num_tokens", "entropy", "accuracy") if name in doubts]


@pytest.mark.full_size
@pytest.mark.parametrize(("name", "sizes"), [("gemma4", [48, 2]), ("multi_host", [48])])
def test_gemma_example_resumes(tiny_gemma, name, sizes, monkeypatch, capsys):
    monkeypatch.syspath_prepend(DAGS)
    task = importlib.import_module(f"gemma.{name}").fine_tune.override(env_vars=TINY_MODEL_ENV)
    inputs = kinetic.Data("corpus.jsonl"), kinetic.Data(tiny_gemma)
    kinetic.testing.check_resume(task, *inputs, *sizes, epochs=3, rate=0.01)
    assert "Restored output_dir() from commit" in capsys.readouterr().out


@pytest.mark.full_size
def test_mlflow_example_resumes(tmp_path):
    env = {"MLFLOW_ALLOW_FILE_STORE": "true", "MLFLOW_DISABLE_TELEMETRY": "true"}
    env["MLFLOW_TRACKING_URI"] = (tmp_path / "mlruns").as_uri()
    task = example_task("tracked/tracked.py", "train").override(env_vars=env)
    with pytest.warns(UserWarning, match="left alone: .*result"):  # It is the id of MLflow's run.
        kinetic.testing.check_resume(task, 10, run_id="test")
