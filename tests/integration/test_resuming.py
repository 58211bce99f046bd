"""Training that is preempted in mid-epoch, on several hosts, ends as a run that was left alone."""

import asyncio
import re
import zipfile
from pathlib import Path

import pytest

from airflow_provider_kinetic import Data
from airflow_provider_kinetic.core.reports import account
from airflow_provider_kinetic.exceptions import Preempted
from dev.runs import Run
from dev.stack import wait_for
from tests.contracts.backends import next_try
from tests.examples import BUILD_PRESET, DAGS
from tests.jobs import Jobs, new_identity
from tests.resuming import (
    IN_MID_EPOCH,
    SLOWED,
    assert_same_weights,
    example_function,
    safetensors_values,
)
from tests.sizes import TINY_MODEL_ENV

CORPUS = DAGS / "trainer" / "timetable.txt"
LOOPS = DAGS.parent / "tests" / "torch_loops.py"
TWO_BY_TWO = {"accelerator": "gpu-l4x2", "hosts": 2, "processes": "auto"}


def options(example):
    return {"requirements": DAGS / example / "requirements.txt", "env_vars": TINY_MODEL_ENV}


@pytest.fixture(scope="module")
def tiny_llama(tmp_path_factory):
    inputs = Data(DAGS.parent / "tests" / "tiny_llama.py"), Data(CORPUS)
    with Jobs(tmp_path_factory.mktemp("llama")) as builder:
        return builder.run(BUILD_PRESET, *inputs, **options("trainer"))


@pytest.fixture
def left_alone(airflow, tiny_models):
    def run(dag_id, task_id, **params):
        run = Run.trigger(airflow, dag_id, **params)
        assert run.wait(timeout=800) == "success", run.error(task_id)
        return run.xcom(task_id)

    return run


def preempted(jobs, *arguments, **options):
    """Return the result and the report of a job that is preempted once, with the step it saved."""
    job = jobs.start(SLOWED, *arguments, **options)
    with jobs.watching(job) as result:
        wait_for("the fifth step", lambda: any(IN_MID_EPOCH in t for t in jobs.lines), timeout=600)
        assert asyncio.run(job.backend.preempt(job.files.latest_record()))
        value = result()
    assert job.files.latest_record().preemptions == 1
    assert "Restored output_dir() from commit" in "".join(jobs.lines)
    assert not [
        line for line in jobs.lines if re.search("wrote different files|starts afresh", line)
    ]
    return value, job.files.activity(2)


def files_in(folder):
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def state_dict_values(path):
    with zipfile.ZipFile(path) as archive:
        return b"".join(archive.read(name) for name in archive.namelist() if "/data/" in name)


@pytest.mark.full_size
def test_trainer(jobs, left_alone, tiny_llama):
    expected = left_alone("trainer_lora", "fine_tune", model_name=tiny_llama)
    function = example_function("trainer/trainer_lora.py", "fine_tune")
    arguments = "pytorch", function, tiny_llama, Data(CORPUS), 1
    value, activity = preempted(jobs, *arguments, **TWO_BY_TWO, **options("trainer"))
    adapters = [Path(each["adapter"], "adapter_model.safetensors") for each in (value, expected)]
    assert_same_weights(*(safetensors_values(path.read_bytes()) for path in adapters))
    assert value["eval_loss"] == pytest.approx(expected["eval_loss"])
    # 198 lines, in batches of 2 on each of 4 ranks, are 25 steps.
    assert 5 <= activity.restored["loss"] < 25
    assert activity.curves["eval_loss"] == [(25, value["eval_loss"])]
    [checkpoint] = Path(value["adapter"]).with_name("checkpoints").iterdir()
    assert len(list(checkpoint.glob("rng_state_*"))) == 4


@pytest.mark.full_size
def test_lightning(jobs, left_alone):
    expected = left_alone("lightning_digits", "train", width=32)
    function = example_function("lightning_ddp/lightning_digits.py", "train")
    value, activity = preempted(
        jobs, "pytorch", function, 32, 1, **TWO_BY_TWO, **options("lightning_ddp")
    )
    assert_same_weights(*(state_dict_values(each["weights"]) for each in (value, expected)))
    assert value["accuracy"] == expected["accuracy"] > 0.7
    # 1,438 images, in batches of 8 on each of 4 ranks, are 45 steps.
    assert 5 <= activity.restored["loss"] < 45
    assert activity.curves["loss"][-1][0] == 45


def test_plain_loop_saves_on_notice_once_its_optimizer_has_stepped(jobs):
    source = """
        import os, signal, time
        def main():
            from torch_loops import Checkpointer, Plain, train
            def before_step(step):
                if step == 6 and os.environ["KINETIC_ATTEMPT"] == "1":
                    os.kill(os.getppid(), signal.SIGTERM)
                    time.sleep(1)
            resumed = train(Checkpointer, "shuffled", 3, before_step, every=None)
            return resumed, train(Plain, "shuffled", 3)
    """
    jobs.write("torch_loops.py", LOOPS.read_text())
    (resumed, steps), (expected, _) = jobs.run(source, **options("pytorch"))
    assert (resumed, steps) == (expected, list(range(8, 15)))


@pytest.mark.full_size
def test_plain_loops_resume_outside_a_job_and_what_is_forgotten_is_refused(jobs):
    source = """
        import os, subprocess, sys, tempfile
        def main(script):
            env = {name: value for name, value in os.environ.items() if "KINETIC" not in name}
            subprocess.run([sys.executable, script], env=env, cwd=tempfile.mkdtemp(), check=True)
    """
    jobs.run(source, Data(LOOPS), **options("pytorch"))


# Wide enough that each rank's file is a shard, which a restart gives to its host alone.
FSDP_WIDTH = 8192


@pytest.mark.full_size
def test_fsdp_resumes_on_as_many_hosts_and_on_fewer(jobs):
    function = example_function("pytorch/fsdp_digits.py", "train")
    arguments, settings = ("pytorch", function, FSDP_WIDTH, 1), TWO_BY_TWO | options("pytorch")
    expected = jobs.run(function, FSDP_WIDTH, 1, **settings)
    value, activity = preempted(jobs, *arguments, **settings)
    assert state_dict_values(value["weights"]) == state_dict_values(expected["weights"])
    assert value["accuracy"] == expected["accuracy"] > 0.7
    # 1,440 images, in batches of 32, are 45 steps.
    assert 4 <= activity.restored["loss"] < 44
    assert [step for step, _ in activity.curves["loss"]][-1] == 44
    [checkpoint] = Path(value["weights"]).with_name("checkpoints").iterdir()
    assert [path.stat().st_size > 2**20 for path in checkpoint.glob("*.distcp")] == [True] * 4

    jobs.lines.clear()
    identity = new_identity()
    job = jobs.start(SLOWED, *arguments, identity=identity, max_preemptions=0, **settings)
    with jobs.watching(job) as result:
        wait_for("the fifth step", lambda: any(IN_MID_EPOCH in t for t in jobs.lines), timeout=600)
        assert asyncio.run(job.backend.preempt(job.files.latest_record()))
        with pytest.raises(Preempted):
            result()
    on_one = jobs.run(SLOWED, *arguments, identity=next_try(identity), **settings | {"hosts": 1})
    assert 5 <= int(re.search(r"resumes after 0 epoch.s., at step (\d+)", str(jobs.lines))[1]) < 45
    # Two ranks add up in another order than four. One wrong batch would move a weight by 0.02.
    assert_same_weights(*(state_dict_values(each["weights"]) for each in (on_one, expected)), 1e-3)


@pytest.mark.full_size
def test_fsdp_example_learns_under_airflow(left_alone):
    assert left_alone("fsdp_digits", "train", width=32, accelerator="gpu-l4")["accuracy"] > 0.85


FSDP_WITH_EMA = """
    import os, signal, time
    import airflow_provider_kinetic as kinetic
    def main(is_preempted):
        import torch
        from torch.distributed.fsdp import fully_shard
        from airflow_provider_kinetic.integrations.torch import Checkpointer

        torch.distributed.init_process_group("gloo")
        torch.manual_seed(0)
        model = fully_shard(torch.nn.Linear(4, 4))
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        ema = {name: weight.detach().clone() for name, weight in model.named_parameters()}
        total, steps = torch.zeros(()), []
        batches = torch.randn(10, 4, 4) + kinetic.host_index()
        checkpointer = Checkpointer(model=model, optimizer=optimizer, ema=ema, total=total)
        for _ in checkpointer.epochs(3):
            total.zero_()
            for step, batch in checkpointer.batches(batches):
                if is_preempted and os.environ["KINETIC_ATTEMPT"] == "1" and step >= 21:
                    if (step, kinetic.host_index()) == (21, 1):
                        os.kill(os.getppid(), signal.SIGTERM)
                    time.sleep(1)
                (loss := model(batch).square().mean()).backward()
                optimizer.step()
                optimizer.zero_grad()
                total += loss.detach()
                for name, weight in model.named_parameters():
                    ema[name].lerp_(weight.detach(), 0.1)
                steps.append(step)
        torch.distributed.all_reduce(total)
        return [total.item(), ema["weight"].full_tensor().tolist()], steps[0]
"""


@pytest.mark.full_size
def test_fsdp_loop_resumes_with_its_sharded_average_and_each_ranks_total(jobs):
    expected, _ = jobs.run(FSDP_WITH_EMA, False, hosts=2, **options("pytorch"))
    resumed, first_step = jobs.run(FSDP_WITH_EMA, True, hosts=2, **options("pytorch"))
    assert resumed == expected
    assert 21 < first_step < 30


DDP_LOOP = """
    import os, signal, time
    import airflow_provider_kinetic as kinetic
    def main(is_preempted):
        import torch
        from airflow_provider_kinetic.exceptions import ConfigurationError
        from airflow_provider_kinetic.integrations.torch import Checkpointer

        def train(name, wrap):
            torch.manual_seed(kinetic.host_index())
            layers = torch.nn.BatchNorm1d(4), torch.nn.Dropout(0.3), torch.nn.Linear(4, 1)
            model = wrap(torch.nn.Sequential(*layers))
            optimizer = torch.optim.Adam(model.parameters(), 0.1)
            loader = torch.utils.data.DataLoader(torch.randn(40, 4), 4, shuffle=True)
            checkpointer, steps = Checkpointer(name=name, model=model, optimizer=optimizer), []
            for _ in checkpointer.epochs(3):
                for step, batch in checkpointer.batches(loader):
                    if is_preempted and os.environ["KINETIC_ATTEMPT"] == "1":
                        time.sleep(0.2)
                        if (step, kinetic.host_index()) == (12, 1):
                            os.kill(os.getppid(), signal.SIGTERM)
                    (model(batch)[:, 0] - batch.sum(1)).square().mean().backward()
                    optimizer.step()
                    optimizer.zero_grad()
                    steps.append(step)
            return list(model.state_dict().values()), steps[0]

        refusals = []
        for name in ("no group", "not wrapped"):
            try:
                train(name, lambda model: model)
            except ConfigurationError as error:
                refusals.append(str(error))
            if name == "no group":
                torch.distributed.init_process_group("gloo")
        return *train("ddp", torch.nn.parallel.DistributedDataParallel), refusals
"""


@pytest.mark.full_size
def test_ddp_loop_resumes_with_each_ranks_random_state_and_ranks_must_train_together(jobs):
    expected, _, (no_group, not_wrapped) = jobs.run(DDP_LOOP, False, hosts=2, **options("pytorch"))
    weights, first_step, _ = jobs.run(DDP_LOOP, True, hosts=2, **options("pytorch"))
    assert weights == expected
    assert 12 < first_step < 20
    assert "would each train alone; call torch.distributed.init_process_group" in no_group
    assert "The ranks train different weights" in not_wrapped


@pytest.mark.full_size
def test_orbax(jobs, left_alone):
    expected = left_alone("orbax_digits", "train", width=32, accelerator="tpu-v6e-8")
    function = example_function("orbax_slice/orbax_digits.py", "train")
    value, activity = preempted(
        jobs, "orbax", function, 32, 1, accelerator="tpu-v6e-8", **options("orbax_slice")
    )
    ours, theirs = files_in(value["checkpoint"]), files_in(expected["checkpoint"])
    del ours["_CHECKPOINT_METADATA"], theirs["_CHECKPOINT_METADATA"]  # It has the time.
    assert ours == theirs
    assert sum(name.startswith("default/weights.0/") and name[-1] == "0" for name in ours) >= 8
    assert value["loss"] == expected["loss"] < 1
    assert 5 <= activity.restored["loss"] < 25


@pytest.mark.full_size
@pytest.mark.timeout(300)
def test_accelerate_finds_a_process_for_each_gpu(jobs):
    source = """
        def main():
            import accelerate, torch
            accelerator = accelerate.Accelerator()
            return accelerator.gather(torch.tensor([accelerator.process_index]))
    """
    on_two = {"accelerator": "gpu-a100x2", "processes": "auto"}
    assert jobs.run(source, **on_two, **options("trainer")) == [0, 1]


STARTS_ITS_OWN = """
    import os, signal, time
    import airflow_provider_kinetic as kinetic
    def main(is_preempted):
        import lightning, torch
        from airflow_provider_kinetic.integrations.lightning import KineticCallback, last_checkpoint

        class Line(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layers = torch.nn.Sequential(torch.nn.Dropout(0.3), torch.nn.Linear(4, 1))
            def training_step(self, batch, batch_idx):
                is_time = (self.current_epoch, batch_idx, self.global_rank) == (1, 2, 0)
                if is_time and is_preempted and os.environ["KINETIC_ATTEMPT"] == "1":
                    os.kill(os.getppid(), signal.SIGTERM)
                    time.sleep(1)
                return (self.layers(batch)[:, 0] - batch.sum(1)).square().mean()
            def validation_step(self, batch):
                self.log("worse", float(self.global_step), sync_dist=True)
            def configure_optimizers(self):
                optimizer = torch.optim.Adam(self.parameters(), 0.1)
                plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
                return {"optimizer": optimizer, "lr_scheduler": plateau, "monitor": "worse"}

        lightning.seed_everything(0)
        best = lightning.pytorch.callbacks.ModelCheckpoint(kinetic.output_dir(), monitor="worse")
        trainer = lightning.Trainer(
            devices=2, max_epochs=3, accumulate_grad_batches=2, val_check_interval=4, logger=False,
            callbacks=[best, KineticCallback()],
        )
        model, loader = Line(), torch.utils.data.DataLoader(torch.randn(64, 4), 4, shuffle=True)
        trainer.fit(model, loader, loader, ckpt_path=last_checkpoint())
        result = model.layers[1].weight, os.path.basename(best.best_model_path)
        return result, trainer.world_size, os.environ["KINETIC_ATTEMPT"]
"""


@pytest.mark.full_size
@pytest.mark.timeout(400)
def test_lightning_that_starts_its_own_processes_resumes_in_a_later_epoch(jobs):
    alone, _, _ = jobs.run(STARTS_ITS_OWN, False, **options("lightning_ddp"))
    assert jobs.run(STARTS_ITS_OWN, True, **options("lightning_ddp")) == [alone, 2, "2"]
    assert alone[1] == "epoch=0-step=2.ckpt"


LOADS_THE_BEST = """
    import os, signal, time
    def main(preempted_at):
        import torch, transformers
        from airflow_provider_kinetic.integrations import transformers as integration

        class Line(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.layers = torch.nn.Sequential(torch.nn.Dropout(0.3), torch.nn.Linear(4, 1))
            def forward(self, x, labels):
                return {"loss": (self.layers(x)[:, 0] - labels).square().mean()}

        class Notice(transformers.TrainerCallback):
            def on_step_end(self, args, state, control, **_):
                if state.global_step in preempted_at:
                    os.kill(os.getppid(), signal.SIGTERM)
                    time.sleep(1)

        transformers.set_seed(0)
        rows = torch.randn(32, 4)
        # The more that it learns, the worse it does on the evaluation's labels.
        training, held_out = ([{"x": x, "labels": n * x.sum()} for x in rows] for n in (1, -1))
        arguments = transformers.TrainingArguments(
            "trainer_output", num_train_epochs=3, learning_rate=0.1, save_total_limit=1,
            eval_strategy="epoch", save_strategy="epoch", load_best_model_at_end=True, use_cpu=True,
        )
        trainer = transformers.Trainer(
            Line(), arguments, train_dataset=training, eval_dataset=held_out,
            callbacks=[Notice(), integration.KineticCallback()],
        )
        trainer.train(resume_from_checkpoint=integration.last_checkpoint())
        losses = [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]
        return trainer.model.layers[1].weight, losses
"""


@pytest.mark.full_size
@pytest.mark.timeout(400)
def test_trainer_that_is_preempted_at_the_end_of_an_epoch_ends_with_the_best_model(jobs):
    expected = jobs.run(LOADS_THE_BEST, [], **options("trainer"))
    assert jobs.run(LOADS_THE_BEST, [4, 12], **options("trainer")) == expected
    assert len(expected[1]) == 3
    assert sum(note.startswith("Restart") for note in jobs.notes) == 2


SHARDED = """
    import airflow_provider_kinetic as kinetic
    def main(folder):
        import jax, numpy, orbax.checkpoint as ocp
        from airflow_provider_kinetic.integrations.orbax import checkpoint_manager
        if folder:  # As a later task does, on other hardware and with Orbax alone.
            target = {"weights": numpy.zeros(8), "seen": 0}
            return ocp.CheckpointManager(folder).restore(1, args=ocp.args.StandardRestore(target))
        mesh = jax.sharding.Mesh(jax.devices(), "chips")
        split = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("chips"))
        weights = jax.jit(lambda: jax.numpy.arange(8.0), out_shardings=split)()
        state = {"weights": weights, "seen": 5}
        best = ocp.CheckpointManagerOptions(best_fn=lambda score: score, max_to_keep=1)
        manager = checkpoint_manager(options=best)
        for step in (0, 1):
            manager.save(step, args=ocp.args.StandardSave(state), metrics=-step)
        restored = manager.restore(1, args=ocp.args.StandardRestore(state))
        assert (restored["weights"].sum(), restored["seen"]) == (28, 5)
        paced = checkpoint_manager("paced", ocp.CheckpointManagerOptions(), last_step=3)
        saved = [paced.save(step, args=ocp.args.StandardSave(state)) for step in range(4)]
        assert saved == [False, False, False, True]
        try:
            own = ocp.CheckpointManager(kinetic.output_dir() / "own")
            own.save(1, args=ocp.args.StandardSave(state))
        except Exception as error:
            return manager.directory, str(error)
"""


@pytest.mark.timeout(300)
def test_orbax_checkpoint_is_whole_at_once_and_saving_without_the_manager_is_refused(jobs):
    folder, refusal = jobs.run(SHARDED, None, hosts=2, **options("orbax_slice"))
    assert "each has its own output_dir(); use checkpoint_manager()" in refusal
    restored = jobs.run(SHARDED, folder, **options("orbax_slice"))
    assert restored == {"weights": list(range(8)), "seen": 5}


LARGE_SHARDS = """
    import os, signal, time
    import airflow_provider_kinetic as kinetic
    def main():
        import jax, numpy, orbax.checkpoint as ocp
        from airflow_provider_kinetic.integrations.orbax import checkpoint_manager
        mesh = jax.sharding.Mesh(jax.devices(), "chips")
        numbers = numpy.random.default_rng(0).normal(size=2**20).astype("float32")

        def array(values, *axes):
            layout = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(*axes))
            return jax.make_array_from_callback(values.shape, layout, values.__getitem__)

        def on_disk(name):
            files = [os.stat(file) for file in manager.directory.glob(f"1/default/{name}/[0-9]*")]
            return round(sum(512 * f.st_blocks for f in files) / sum(f.st_size for f in files), 1)

        manager = checkpoint_manager()
        if manager.latest_step() is None:
            kinetic.preempted()
            jax.experimental.multihost_utils.sync_global_devices("both listen for a notice")
            state = {"split": array(numbers, "chips"), "whole": array(numbers)}
            os.kill(os.getppid(), signal.SIGTERM)
            while not kinetic.preempted():
                time.sleep(0.1)
            manager.save(1, args=ocp.args.StandardSave(state))
        blank = {"split": array(numbers * 0, "chips"), "whole": array(numbers * 0)}
        state = manager.restore(1, args=ocp.args.StandardRestore(blank))
        for shard in (*state["split"].addressable_shards, *state["whole"].addressable_shards):
            assert numpy.asarray(shard.data).tobytes() == numbers[shard.index].tobytes()
        return on_disk("split"), on_disk("whole")
"""


@pytest.mark.full_size
@pytest.mark.timeout(600)
def test_orbax_resumes_on_the_shards_that_it_reads(jobs):
    assert list(jobs.run(LARGE_SHARDS, hosts=2, **options("orbax_slice"))) == [0.5, 1]


KERAS_ON_TWO_HOSTS = """
    import os, signal, time
    import airflow_provider_kinetic as kinetic
    def main(is_preempted):
        import keras, numpy
        from airflow_provider_kinetic.keras_callbacks import Checkpoint
        keras.utils.set_random_seed(0)
        keras.distribution.set_distribution(keras.distribution.DataParallel(auto_shard_dataset=False))
        x = numpy.random.default_rng(kinetic.host_index()).normal(size=(160, 4)).astype("float32")
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
        model.compile("adam", "mse")

        def at_step(step, logs):
            if is_preempted and os.environ["KINETIC_ATTEMPT"] == "1":
                time.sleep(0.2)
                if (step, kinetic.host_index()) == (20, 1):
                    os.kill(os.getppid(), signal.SIGTERM)

        slow = keras.callbacks.LambdaCallback(on_train_batch_begin=at_step)
        model.fit(x, x.sum(1), 4, verbose=0, shuffle=False, callbacks=[slow, Checkpoint(every=1)])
        return model.get_weights()
"""


@pytest.mark.full_size
@pytest.mark.timeout(400)
def test_keras_on_two_hosts_saves_in_its_only_epoch_and_on_notice(jobs):
    expected = jobs.run(KERAS_ON_TWO_HOSTS, False, hosts=2, **options("digits"))
    jobs.lines.clear()
    assert jobs.run(KERAS_ON_TWO_HOSTS, True, hosts=2, **options("digits")) == expected
    log = "\n".join(jobs.lines)
    first, second = map(int, re.findall(r"resumes epoch 1 at step (\d+)", log))
    assert 20 <= first == second < 25
    assert int(re.search(r"Restored output_dir\(\) from commit (\d+)", log)[1]) > 1
    stopped, resumed = account.of_each(jobs.report(jobs.started[-1]).attempts)
    assert stopped["useful"] > 20 * 0.2
    assert min(stopped["saving"], resumed["restoring"]) > stopped["restoring"] == 0
