"""Transformers' and Lightning's trainers end in a job as they do in a plain run."""

import dataclasses
import json
from pathlib import Path

import pytest

from airflow_provider_kinetic import Data
from airflow_provider_kinetic.exceptions import KineticError
from tests.examples import BUILD_PRESET, DAGS
from tests.jobs import new_identity
from tests.sizes import TINY_MODEL_ENV

TRANSFORMERS = {"requirements": DAGS / "trainer/requirements.txt", "env_vars": TINY_MODEL_ENV}
LIGHTNING = {"requirements": DAGS / "lightning_ddp/requirements.txt", "env_vars": TINY_MODEL_ENV}

TRAINER = """
    import torch, transformers
    from airflow_provider_kinetic.integrations.transformers import KineticCallback, last_checkpoint

    BEST = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}

    class Line(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.Sequential(torch.nn.Dropout(0.3), torch.nn.Linear(4, 1))
            self.steps = 0
        def forward(self, x, labels):
            self.steps += self.training
            return {"loss": (self.layers(x)[:, 0] - labels).square().mean()}

    def new_trainer(folder, *callbacks, **options):
        transformers.set_seed(0)
        rows = torch.randn(32, 4)
        # The more that it learns, the worse it does on the evaluation's labels.
        training, held_out = ([{"x": x, "labels": n * x.sum()} for x in rows] for n in (1, -1))
        arguments = transformers.TrainingArguments(
            folder, learning_rate=0.1, logging_steps=3, use_cpu=True, disable_tqdm=True, **options
        )
        return transformers.Trainer(
            Line(), arguments, train_dataset=training, eval_dataset=held_out,
            callbacks=list(callbacks),
        )

    def train(trainer, checkpoint=None):
        output = trainer.train(resume_from_checkpoint=checkpoint)
        history = trainer.state.log_history
        losses = [[entry["step"], entry.get("loss"), entry.get("eval_loss")] for entry in history]
        return trainer.model.layers[1].weight, output.global_step, output.training_loss, losses
"""


def retried(jobs, source, **options):
    """Return the result of ``main(is_retry)`` in a task whose first try fails."""
    function, identity = jobs.load(source), new_identity()
    with pytest.raises(KineticError, match="after the training"):
        jobs.run(function, False, identity=identity, **options)
    retry = dataclasses.replace(identity, try_number=2)
    return jobs.run(function, True, identity=retry, **options)


def test_trainer_that_had_finished_takes_no_step_in_a_retry(jobs):
    source = """
        import airflow_provider_kinetic as kinetic
        def main(is_retry):
            import tempfile
            from transformers import EarlyStoppingCallback, TrainerCallback
            from training import BEST, KineticCallback, last_checkpoint, new_trainer, train

            class Crash(TrainerCallback):
                def on_step_begin(self, args, state, control, **_):
                    if state.global_step == 9 and not is_retry:
                        raise RuntimeError("after the training of the others")

            early = {"num_train_epochs": 9, "eval_on_start": True, **BEST}
            endings = {
                "in mid-epoch": {"max_steps": 7, "eval_strategy": "epoch"},
                "never saving": {"num_train_epochs": 2, "save_strategy": "no"},
                "stopped early": early,
                "about to stop early": early,
            }
            results = {}
            for name, options in endings.items():
                def callbacks():
                    return [EarlyStoppingCallback(2)] if options is early else []
                crash = [Crash()] if name.startswith("about") else []
                folder = kinetic.output_dir() / name
                trainer = new_trainer(folder, KineticCallback(), *callbacks(), *crash, **options)
                resumed = train(trainer, last_checkpoint(folder))
                plain = train(new_trainer(tempfile.mkdtemp(dir="."), *callbacks(), **options))
                results[name] = resumed, plain, trainer.model.steps
            folder = kinetic.output_dir() / "in mid-epoch"
            longer = new_trainer(folder, KineticCallback(), max_steps=9)
            metrics = longer.train(resume_from_checkpoint=last_checkpoint(folder)).metrics
            timed_steps = metrics["train_steps_per_second"] * metrics["train_runtime"]
            return results, longer.model.steps, timed_steps
    """
    jobs.write("training.py", TRAINER)
    results, steps_of_longer_training, timed_steps = retried(jobs, source, **TRANSFORMERS)
    for name, (resumed, plain, _) in results.items():
        assert resumed == plain, name
    assert [steps for *_, steps in results.values()] == [0, 0, 0, 4]
    assert results["stopped early"][1][1] == 12
    assert steps_of_longer_training == 2 == round(timed_steps)


@pytest.mark.full_size
@pytest.mark.parametrize("older", [None, "4.57.6"])
def test_every_host_of_a_trainer_gets_the_best_model(jobs, older):
    source = """
        import airflow_provider_kinetic as kinetic
        from airflow_provider_kinetic.exceptions import ConfigurationError
        def main():
            import safetensors.torch, torch
            from training import BEST, KineticCallback, new_trainer, train

            refusals, outputs = [], kinetic.output_dir()
            for folder, options in [(outputs.parent, {}), (outputs, {"save_only_model": True})]:
                try:
                    train(trainer := new_trainer(folder, KineticCallback(), **options))
                except ConfigurationError as error:
                    refusals.append([str(error), trainer.model.steps])

            # The best checkpoint is the only one here, and the first of three below.
            once = new_trainer(outputs / "once", KineticCallback(), num_train_epochs=1, **BEST)
            train(once)
            trainer = new_trainer(outputs, KineticCallback(), save_total_limit=1, **BEST)
            weights = [None, None]
            torch.distributed.all_gather_object(weights, train(trainer)[0].tolist())
            if kinetic.host_index() == 0:
                best = trainer.state.best_model_checkpoint
                saved = safetensors.torch.load_file(f"{best}/model.safetensors")["layers.1.weight"]
                return weights, saved, outputs, refusals
    """
    jobs.write("training.py", TRAINER)
    options = dict(TRANSFORMERS)
    if older:
        packages = f"accelerate==1.16.0\ntorch==2.16.0\ntransformers=={older}\n"
        options["requirements"] = jobs.write("requirements.txt", packages)
    weights, saved, outputs, refusals = jobs.run(source, hosts=2, **options)
    assert weights == [saved, saved]
    assert [path.name for path in Path(outputs).glob("checkpoint-*")] == ["checkpoint-2"]
    assert not [line for line in jobs.lines if "wrote different files" in line]
    (outside, steps), (only_model, more_steps) = refusals
    assert "no restart would get back; give TrainingArguments output_dir=" in outside
    assert "has no optimizer, so a restart would train another model; remove it" in only_model
    assert steps == more_steps == 0


MODULE = """
    import lightning, torch
    from airflow_provider_kinetic.integrations.lightning import KineticCallback, last_checkpoint

    class Line(lightning.LightningModule):
        def __init__(self, crash_at=None):
            super().__init__()
            lightning.seed_everything(0)
            self.layer, self.steps, self.crash_at = torch.nn.Linear(4, 2), 0, crash_at
            self.loader = torch.utils.data.DataLoader(torch.randn(16, 4), 4)
        def configure_model(self):
            if self.device_mesh and not hasattr(self.layer, "unshard"):
                mesh = self.device_mesh["data_parallel"]
                torch.distributed.fsdp.fully_shard(self.layer, mesh=mesh)
        def training_step(self, batch):
            self.steps += 1
            if self.global_step == self.crash_at:
                raise RuntimeError("after the training of the other")
            return (self.layer(batch)[:, 0] - batch.sum(1)).square().mean()
        def validation_step(self, batch):
            self.log("worse", float(self.global_step), sync_dist=True)
        def test_step(self, batch):
            self.output = self.layer(torch.ones(4)).tolist()
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.1)
"""


@pytest.mark.full_size
def test_lightning_keeps_its_best_score_and_its_early_stop_in_a_retry(jobs):
    source = """
        import os
        def main(is_retry):
            import lightning
            from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
            from training import KineticCallback, Line, last_checkpoint

            def train(name, crash_at=None):
                model, best = Line(crash_at), ModelCheckpoint(monitor="worse")
                ours = [] if name == "plain" else [KineticCallback(every=0, name=name)]
                trainer = lightning.Trainer(
                    default_root_dir=name, max_epochs=9, enable_progress_bar=False,
                    callbacks=[*ours, best, EarlyStopping("worse", patience=2)],
                )
                trainer.fit(model, model.loader, model.loader, ckpt_path=last_checkpoint(name))
                last = model.layer.weight.tolist()
                trainer.test(model, model.loader, ckpt_path="best")
                return [last, model.output, os.path.basename(best.best_model_path)], model.steps

            return train("finished"), train("crashed", None if is_retry else 6), train("plain")
    """
    jobs.write("training.py", MODULE)
    finished, crashed, (expected, steps) = retried(jobs, source, **LIGHTNING)
    assert (expected[2], steps) == ("epoch=0-step=4.ckpt", 12)
    assert finished == [expected, 0]
    assert crashed == [expected, 6]


@pytest.mark.full_size
@pytest.mark.parametrize("is_sharded", [False, True])
def test_every_host_of_a_lightning_fit_gets_the_best_model(jobs, is_sharded):
    source = """
        import pathlib
        import airflow_provider_kinetic as kinetic
        def main(is_sharded):
            import lightning, torch
            from lightning.pytorch.callbacks import ModelCheckpoint
            from lightning.pytorch.strategies import ModelParallelStrategy
            from training import KineticCallback, Line

            class OnOwnDisk(ModelCheckpoint):
                '''In a pod, the path that rank 0 announces is on the host's own disk.'''
                def setup(self, *args, **kwargs):
                    own = self.dirpath
                    super().setup(*args, **kwargs)
                    self.dirpath = own

            def fit_and_test(epochs, ckpt_path, *callbacks):
                model = Line()
                strategy = ModelParallelStrategy(2, 1) if is_sharded else "ddp"
                if is_sharded:  # It would send rank 0's path to the others again.
                    strategy.broadcast = lambda value, src=0: value
                trainer = lightning.Trainer(
                    strategy=strategy, num_nodes=2, devices=1, max_epochs=epochs, logger=False,
                    enable_checkpointing=bool(callbacks), callbacks=list(callbacks),
                )
                trainer.fit(model, model.loader, model.loader)
                trainer.test(model, model.loader, ckpt_path=ckpt_path)
                outputs = [None, None]
                torch.distributed.all_gather_object(outputs, model.output)
                return outputs

            best = OnOwnDisk(kinetic.output_dir(), "best", "worse", enable_version_counter=False)
            if kinetic.host_index() == 1 and not is_sharded:
                (kinetic.output_dir() / "best.ckpt").write_text("as a restart restored it")
            return fit_and_test(3, "best", best, KineticCallback()), fit_and_test(1, None)
    """
    jobs.write("training.py", MODULE)
    loaded, after_first_epoch = jobs.run(source, is_sharded, hosts=2, **LIGHTNING)
    assert loaded == after_first_epoch


SHARDED_FIT = """
    import os, pathlib, signal, time
    import airflow_provider_kinetic as kinetic
    def main(is_preempted):
        import lightning, torch
        from lightning.pytorch.strategies import ModelParallelStrategy
        from training import KineticCallback, Line, last_checkpoint

        class Wide(Line):
            def on_train_batch_end(self, *_):
                if is_preempted and os.environ["KINETIC_ATTEMPT"] in "12":
                    time.sleep(0.3)
                    if (self.steps, self.global_rank) == (2, 1):
                        os.kill(os.getppid(), signal.SIGTERM)

        shards = sorted(kinetic.output_dir().glob("*/*.distcp"))
        print("On this disk:", [path.name for path in shards if path.stat().st_blocks > 100])
        model, strategy = Wide(), ModelParallelStrategy(2, 1)
        model.layer = torch.nn.Linear(4, 2**16)
        strategy.broadcast = lambda value, src=0: value  # In pods, rank 0's path is each host's.
        # An epoch has one step at which to stop, and the hosts may need two to agree on one.
        trainer = lightning.Trainer(
            strategy=strategy, num_nodes=2, devices=1, max_epochs=8, logger=False,
            enable_checkpointing=False, enable_progress_bar=False, callbacks=[KineticCallback()],
        )
        trainer.fit(model, model.loader, ckpt_path=last_checkpoint())
        return model.layer.weight.full_tensor()[::4096], model.steps
"""


def assert_restarts_had_only_their_own_shards(lines, names):
    for host, name in enumerate(names):
        listings = [line for line in lines if line.startswith(f"[host {host}] On this disk")]
        assert listings[-2:] == [f"[host {host}] On this disk: {[name]}"] * 2


@pytest.mark.full_size
def test_sharded_lightning_fit_resumes_twice_from_each_hosts_own_shards(jobs):
    jobs.write("training.py", MODULE)
    expected, all_steps = jobs.run(SHARDED_FIT, False, hosts=2, **LIGHTNING)
    weights, steps = jobs.run(SHARDED_FIT, True, hosts=2, **LIGHTNING)
    assert weights == expected
    assert steps <= all_steps - 4
    assert_restarts_had_only_their_own_shards(jobs.lines, ["__0_0.distcp", "__1_0.distcp"])
    assert not [line for line in jobs.lines if "wrote different files" in line]


SFT = """
    from pathlib import Path
    def main(model, corpus):
        from datasets import Dataset
        from peft import LoraConfig
        from trl import SFTConfig, SFTTrainer

        trainer = SFTTrainer(
            model=model,
            args=SFTConfig(
                max_steps=5, learning_rate=0.01, use_cpu=True, bf16=False, eos_token="<pad>"
            ),
            train_dataset=Dataset.from_dict({"text": Path(corpus).read_text().splitlines()}),
            peft_config=LoraConfig(target_modules="all-linear"),
        )
        trainer.train()
        trainer.save_model("adapter")
        logits = trainer.model.eval()(trainer.model.dummy_inputs["input_ids"]).logits
        return {"adapter": Path("adapter"), "logits": logits[0, 0]}
"""
LOADS_THE_ADAPTER = """
    def main(model, adapter):
        import peft, transformers
        base = transformers.AutoModelForCausalLM.from_pretrained(model)
        before = base(base.dummy_inputs["input_ids"]).logits[0, 0].tolist()
        tuned = peft.PeftModel.from_pretrained(base, adapter)
        return before, tuned(base.dummy_inputs["input_ids"]).logits[0, 0]
"""


@pytest.mark.full_size
def test_sft_trainer_leaves_its_adapter_for_the_next_task(jobs):
    options = {
        "requirements": DAGS / "chat/requirements.txt",
        "env_vars": TINY_MODEL_ENV | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"},
    }
    corpus = Data(DAGS / "trainer" / "timetable.txt")
    model = jobs.run(BUILD_PRESET, Data(DAGS.parent / "tests" / "tiny_llama.py"), corpus, **options)
    trained = jobs.run(SFT, model, corpus, **options)
    before, after = jobs.run(LOADS_THE_ADAPTER, model, Data(trained["adapter"]), **options)
    assert after == pytest.approx(trained["logits"], abs=1e-6)
    assert after != pytest.approx(before, abs=1e-3)
    saved = Path(trained["adapter"]).with_name("working-directory")
    state = saved / "trainer_output/checkpoint-5/trainer_state.json"
    assert json.loads(state.read_text())["global_step"] == 5
