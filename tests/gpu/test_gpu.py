"""PyTorch and JAX on a real GPU."""

import importlib.util
import json
import os
import subprocess
from pathlib import Path

import pytest

from airflow_provider_kinetic import Shards
from airflow_provider_kinetic.exceptions import (
    ConfigurationError,
    OutOfMemory,
    RemoteError,
    Stalled,
)

# The other suites keep JAX on the CPU, by a variable that a local job would inherit.
JAX_ON_GPU = {"JAX_PLATFORMS": "cuda,cpu"}
TRAIN = """
    import os
    import airflow_provider_kinetic as kinetic
    def main(fails_at):
        import torch
        torch.manual_seed(0)
        model, saved = torch.nn.Linear(4, 1).cuda(), kinetic.output_dir() / "model.pt"
        inputs, first = torch.randn(64, 4, device="cuda"), 0
        if saved.exists():
            first, state = torch.load(saved)
            model.load_state_dict(state)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(first, 20):
            if step == fails_at and os.environ["KINETIC_ATTEMPT"] == "1":
                raise ValueError("interrupted")
            optimizer.zero_grad()
            (model(inputs)[:, 0] - inputs.sum(1)).square().mean().backward()
            optimizer.step()
            torch.save((step + 1, model.state_dict()), saved)
            kinetic.commit()
        return {"began_at": first, "weights": model.weight, "saved": saved}
"""


def needs(package):
    return pytest.mark.skipif(not importlib.util.find_spec(package), reason=f"No {package}.")


def test_fixture_runs_a_job_with_or_without_a_gpu(local_jobs):
    """The other tests are mostly skipped, so only this one notices when the core changes."""
    assert local_jobs.run("def main(number): return number + 1", 1) == 2


def test_job_has_the_machines_settings_for_nccl_and_mpi(local_jobs, monkeypatch):
    """Lightning starts MPI wherever mpi4py is installed, and may abort without them."""
    settings = {"NCCL_P2P_DISABLE": "1", "OMPI_MCA_plm": "isolated", "PMIX_MCA_gds": "hash"}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    source = "import os\ndef main(names): return {name: os.getenv(name) for name in names}"
    assert local_jobs.run(source, list(settings)) == settings


def test_job_finds_the_gpu_that_the_driver_has(gpu_jobs):
    gpu_jobs.run("def main(): pass")
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    names = subprocess.check_output(query, text=True).splitlines()
    assert any(line.endswith(f"Found {len(names)} x {names[0]}") for line in gpu_jobs.lines)


@needs("torch")
def test_pytorch_resumes_from_a_commit_to_the_weights_of_an_uninterrupted_run(gpu_jobs):
    with pytest.raises(RemoteError, match="interrupted"):
        gpu_jobs.run(TRAIN, 10)
    resumed = gpu_jobs.run(TRAIN, 10)
    assert (resumed["began_at"], Path(resumed["saved"]).is_file()) == (10, True)
    gpu_jobs.new_task()
    assert gpu_jobs.run(TRAIN, None)["weights"] == resumed["weights"]


@needs("torch")
def test_running_out_of_device_memory_is_named(gpu_jobs):
    with pytest.raises(OutOfMemory):
        gpu_jobs.run("def main():\n import torch\n torch.empty(2**42, device='cuda')")


@needs("jax")
def test_running_out_of_device_memory_is_named_in_jax(gpu_jobs):
    source = "def main():\n import jax.numpy as jnp\n return jnp.ones((2**19, 2**19))[0, 0]"
    with pytest.raises(OutOfMemory):
        gpu_jobs.run(source, env_vars=JAX_ON_GPU)


@needs("jax")
def test_jax_computes_on_the_gpu(gpu_jobs):
    source = """
        def main():
            import jax.numpy as jnp
            total = jnp.arange(10).sum()
            return total, total.device.platform
    """
    assert gpu_jobs.run(source, env_vars=JAX_ON_GPU) == [45, "gpu"]


@needs("jax")
def test_jax_that_cannot_see_the_gpu_does_not_fall_back_to_the_cpu(gpu_jobs):
    hidden = JAX_ON_GPU | {"CUDA_VISIBLE_DEVICES": ""}
    with pytest.raises(RemoteError, match="Unable to initialize backend"):
        gpu_jobs.run("def main():\n import jax\n jax.devices()", env_vars=hidden)


DATA_PARALLEL = """
    import os, signal, time
    import airflow_provider_kinetic as kinetic
    def main(is_preempted):
        import torch
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
        torch.manual_seed(0)
        model, saved, first = torch.nn.Linear(4, 1).cuda(), kinetic.output_dir() / "model.pt", 0
        inputs = torch.randn(64, 4, device="cuda") + int(os.environ.get("RANK", 0))
        if saved.exists():
            first, state = torch.load(saved, map_location="cpu")
            model.load_state_dict(state)
        in_step = model
        if "WORLD_SIZE" in os.environ:
            torch.distributed.init_process_group("nccl")
            in_step = torch.nn.parallel.DistributedDataParallel(model)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
        for step in range(first, 40):
            optimizer.zero_grad()
            (in_step(inputs)[:, 0] - inputs.sum(1)).square().mean().backward()
            optimizer.step()
            time.sleep(0.05)
            if is_preempted and step == 10 and os.environ["KINETIC_ATTEMPT"] == "1":
                os.kill(os.getppid(), signal.SIGTERM)
            if (is_stopping := kinetic.preempted()) or step % 8 == 0:
                if os.environ.get("RANK", "0") == "0":
                    torch.save((step + 1, model.state_dict()), saved)
                kinetic.commit(wait=is_stopping)
            if is_stopping:
                return None
        return {"began_at": first, "weights": model.weight[0]}
"""


def one_process_for_each_gpu():
    count = len(subprocess.check_output(["nvidia-smi", "--list-gpus"], text=True).splitlines())
    fitting = max(size for size in (1, 2, 4, 8) if size <= count)
    return {"accelerator": f"gpu-l4x{fitting}", "processes": "auto"}


@needs("torch")
def test_each_gpu_has_a_process_and_all_resume_after_a_preemption(gpu_jobs):
    resumed = gpu_jobs.run(DATA_PARALLEL, True, **one_process_for_each_gpu())
    gpu_jobs.new_task()
    alone = gpu_jobs.run(DATA_PARALLEL, False, **one_process_for_each_gpu())
    assert 10 < resumed["began_at"] < 16
    assert resumed["weights"] == pytest.approx(alone["weights"], abs=1e-5)


CHECKPOINTED = """
    import os, signal, time
    def main(is_sharded, is_preempted):
        import torch, torch.distributed as dist
        from torch.distributed.checkpoint import state_dict
        from torch.distributed.fsdp import fully_shard
        from airflow_provider_kinetic.integrations.torch import Checkpointer

        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
        alone = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
        dist.init_process_group("nccl", **({} if "WORLD_SIZE" in os.environ else alone))
        torch.manual_seed(0)
        # Wide enough that each rank's file is a shard of the commit.
        layers = torch.nn.Dropout(0.3), torch.nn.Linear(4, 2**18)
        wrap = fully_shard if is_sharded else torch.nn.parallel.DistributedDataParallel
        model = wrap(torch.nn.Sequential(*layers).cuda())
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        loader = torch.utils.data.DataLoader(torch.randn(80, 4) + dist.get_rank(), 4, shuffle=True)
        checkpointer, steps = Checkpointer(every=0.5, model=model, optimizer=optimizer), []
        for _ in checkpointer.epochs(2):
            for step, batch in checkpointer.batches(loader):
                if is_preempted and os.environ["KINETIC_ATTEMPT"] == "1":
                    time.sleep(0.1)
                    if step == 25:
                        os.kill(os.getppid(), signal.SIGTERM)
                (model(batch.cuda()) - 1).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
                steps.append(step)
        whole = state_dict.StateDictOptions(full_state_dict=True)
        weights = state_dict.get_model_state_dict(model, options=whole)["1.weight"]
        dist.destroy_process_group()
        return weights[::4096, 0], steps[0]
"""


@needs("torch")
@pytest.mark.parametrize("is_sharded", [False, True], ids=["ddp", "fsdp2"])
def test_checkpointer_resumes_on_nccl_with_the_gpus_random_state(gpu_jobs, is_sharded):
    weights, first_step = gpu_jobs.run(CHECKPOINTED, is_sharded, True, **one_process_for_each_gpu())
    gpu_jobs.new_task()
    expected, _ = gpu_jobs.run(CHECKPOINTED, is_sharded, False, **one_process_for_each_gpu())
    assert 25 < first_step < 35
    assert weights == pytest.approx(expected, abs=1e-5)


SHARDED_COMMIT = """
    import os
    import airflow_provider_kinetic as kinetic
    def main():
        import torch
        rank = int(os.environ.get("LOCAL_RANK", 0))
        shard = kinetic.output_dir() / f"shard-{rank}.pt"
        expected = torch.arange(2**20, device=f"cuda:{rank}") + rank
        if shard.exists():
            assert torch.load(shard).equal(expected)
            return "restored"
        torch.save(expected, shard)
        kinetic.commit(sharded=True, wait=False)
        kinetic.commit(sharded=True)
        raise ValueError("interrupted")
"""


@needs("torch")
def test_sharded_commit_gives_each_gpu_its_tensor_back(gpu_jobs):
    with pytest.raises(RemoteError, match="interrupted"):
        gpu_jobs.run(SHARDED_COMMIT, **one_process_for_each_gpu())
    assert gpu_jobs.run(SHARDED_COMMIT, **one_process_for_each_gpu()) == "restored"


LIGHTNING = """
    import os, signal, time
    def main(strategy, is_preempted):
        import lightning, torch
        from airflow_provider_kinetic.integrations.lightning import KineticCallback, last_checkpoint

        class Line(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layers = torch.nn.Sequential(torch.nn.Dropout(0.3), torch.nn.Linear(4, 1))
            def training_step(self, batch, batch_idx):
                if is_preempted and batch_idx == 3 and os.environ["KINETIC_ATTEMPT"] == "1":
                    os.kill(os.getppid(), signal.SIGTERM)
                    time.sleep(1)
                return (self.layers(batch)[:, 0] - batch.sum(1)).square().mean()
            def configure_optimizers(self):
                return torch.optim.Adam(self.parameters(), 0.1)

        lightning.seed_everything(0)
        devices = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        trainer = lightning.Trainer(
            devices=devices, strategy=strategy, max_epochs=1, callbacks=[KineticCallback()]
        )
        model, loader = Line(), torch.utils.data.DataLoader(torch.randn(512, 4), 4, shuffle=True)
        trainer.fit(model, loader, ckpt_path=last_checkpoint())
        # Under FSDP, only rank 0 gets the weights.
        weights = trainer.strategy.lightning_module_state_dict().get("layers.1.weight")
        return weights if weights is None else weights[0], os.environ["KINETIC_ATTEMPT"]
"""


@needs("lightning")
@pytest.mark.parametrize("strategy", ["auto", "ddp", "fsdp"])
def test_lightning_resumes_with_the_gpus_random_state(gpu_jobs, strategy):
    weights, attempt = gpu_jobs.run(LIGHTNING, strategy, True, **one_process_for_each_gpu())
    gpu_jobs.new_task()
    expected, _ = gpu_jobs.run(LIGHTNING, strategy, False, **one_process_for_each_gpu())
    assert len(expected) == 4
    assert (weights, attempt) == (pytest.approx(expected, abs=1e-4), "2")


@needs("torch")
def test_more_processes_than_gpus_are_rehearsed_on_the_cpu(gpu_jobs):
    source = "def main():\n import torch\n return torch.cuda.is_available()"
    processes = len(list(Path("/dev").glob("nvidia[0-9]*"))) + 1
    assert gpu_jobs.run(source, processes=processes) is False


@needs("torch")
def test_samples_show_a_busy_gpu_and_the_memory_that_the_job_holds(gpu_jobs):
    source = """
        import time
        def main():
            import torch
            held = torch.ones(2**30, dtype=torch.uint8, device="cuda")
            matrix, until = torch.randn(4096, 4096, device="cuda"), time.monotonic() + 8
            while time.monotonic() < until:
                (matrix @ matrix).sum().item()
            free, total = torch.cuda.mem_get_info()
            return total - free, total
    """
    used, total = gpu_jobs.run(source)
    memory = gpu_jobs.resources.figures("device-memory")
    assert gpu_jobs.resources.figures("utilisation").peak > 50
    # NVML also counts what the driver keeps for itself.
    assert (memory.peak, memory.limit) == pytest.approx((used, total), abs=2**30)


def test_gpu_that_the_job_leaves_alone_is_reported_as_idle(gpu_jobs):
    gpu_jobs.run("import time\ndef main(): time.sleep(13)")
    assert "sat idle" in gpu_jobs.resources.idle_note()


@needs("torch")
def test_pytorch_that_suits_the_driver_is_left_alone_and_a_fork_can_start_cuda(gpu_jobs):
    source = """
        import os
        def main():
            import torch
            torch.nn.Linear(1, 1)(torch.ones(1))
            if not os.fork():
                os._exit(int(torch.ones(7, device="cuda").sum()))
            return os.waitstatus_to_exitcode(os.wait()[1]), os.environ["_KINETIC_DRIVER_CUDA"]
    """
    total, cuda = gpu_jobs.run(source)
    assert total == 7
    assert f"CUDA Version: {cuda} " in subprocess.check_output(["nvidia-smi"], text=True)


@needs("jax")
@pytest.mark.skipif("CPU_TORCH" not in os.environ, reason="CPU_TORCH names no folder.")
def test_cpu_wheel_loads_data_for_jax_on_the_gpu_and_runs_no_model(gpu_jobs):
    source = """
        import sys
        def main(folder):
            sys.path.insert(0, folder)
            import jax.numpy as jnp, torch
            [batch] = torch.utils.data.DataLoader(torch.ones(4), 4)
            print("Summed on the", jnp.asarray(batch.numpy()).sum().device.platform)
            torch.nn.Linear(4, 1)(batch)
    """
    with pytest.raises(ConfigurationError, match=r"without CUDA, and .* supports CUDA \d\d\.\d"):
        gpu_jobs.run(source, os.environ["CPU_TORCH"], env_vars=JAX_ON_GPU)
    assert "Summed on the gpu" in gpu_jobs.lines


@needs("torch")
def test_failed_kernel_that_surfaces_in_the_result_is_the_functions_error(gpu_jobs):
    source = """
        def main():
            import torch
            return torch.ones(4, device="cuda")[torch.tensor([9], device="cuda")]
    """
    with pytest.raises(RemoteError, match="device-side assert"):
        gpu_jobs.run(source)


@needs("torch")
def test_job_that_waits_for_a_kernel_is_stopped_with_its_stack(gpu_jobs):
    source = """
        def main():
            import torch
            torch.ones(1, device="cuda")
            print("Started")
            torch.cuda._sleep(10**12)
            torch.cuda.synchronize()
    """
    with pytest.raises(Stalled):
        gpu_jobs.run(source, stall_timeout=15)
    assert any("torch.cuda.synchronize()" in line for line in gpu_jobs.lines)


BUSY = """
    import airflow_provider_kinetic as kinetic
    def main(commits):
        import torch
        torch.manual_seed(0)
        matrix = torch.randn(4096, 4096, device="cuda")
        for step in range(60):
            for _ in range(20):
                matrix = (matrix @ matrix.T).sin()
            if commits:
                (kinetic.output_dir() / "state").write_bytes(bytes([step]) * 2**24)
                kinetic.commit(wait=False)
        return matrix[0, :8]
"""


@needs("torch")
def test_background_commits_leave_queued_kernels_alone(gpu_jobs):
    result = gpu_jobs.run(BUSY, True)
    gpu_jobs.new_task()
    assert result == gpu_jobs.run(BUSY, False)


@needs("torch")
def test_shard_that_breaks_the_gpu_fails_alone(gpu_jobs):
    source = """
        import airflow_provider_kinetic as kinetic
        def main(indexes):
            import torch
            table = torch.arange(4, device="cuda") * 10
            indexes.map(lambda index, out: table[torch.tensor([index]).cuda()], max_failed=1)
            return kinetic.output_dir()
    """
    folder = Path(gpu_jobs.run(source, Shards([1, 9, 2, 3])))
    rows = map(json.loads, (folder / "_index.jsonl").read_text().splitlines())
    assert [row["value"] for row in rows] == [[10], None, [20], [30]]
