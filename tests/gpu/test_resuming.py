"""Each framework's own training, preempted on a real GPU and compared with one left alone."""

import importlib.util

import pytest

# Each program calls this at every step, and returns its result, its device and its first step.
PRELUDE = """
    import os, signal, time
    import airflow_provider_kinetic as kinetic
    steps = []
    def at_step(step, is_preempted):
        steps.append(step)
        if is_preempted and step == 5 and os.environ["KINETIC_ATTEMPT"] == "1":
            os.kill(os.getppid(), signal.SIGTERM)
            while not kinetic.preempted():
                time.sleep(0.05)
"""


def needs(package):
    return pytest.mark.skipif(not importlib.util.find_spec(package), reason=f"No {package}.")


def assert_resumes(gpu_jobs, source, *args, **env_vars):
    # JAX would take most of the memory, and may choose other kernels in each process.
    env_vars |= {
        "JAX_PLATFORMS": "cuda,cpu",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "XLA_FLAGS": "--xla_gpu_deterministic_ops=true",
    }
    weights, device, first_step = gpu_jobs.run(PRELUDE + source, True, *args, env_vars=env_vars)
    gpu_jobs.new_task()
    expected, _, _ = gpu_jobs.run(PRELUDE + source, False, *args, env_vars=env_vars)
    assert (device, first_step) == ("cuda:0", 6)
    assert weights == expected


TRAINER = """
    def main(is_preempted, options):
        import torch, transformers
        from airflow_provider_kinetic.integrations import transformers as integration

        class Notice(transformers.TrainerCallback):
            def on_step_begin(self, args, state, control, **_):
                at_step(state.global_step, is_preempted)

        transformers.set_seed(0)
        config = transformers.GPT2Config(vocab_size=64, n_embd=32, n_layer=2, n_head=2)
        model = transformers.GPT2LMHeadModel(config)
        rows = [{"input_ids": row, "labels": row} for row in torch.randint(64, (64, 16))]
        arguments = transformers.TrainingArguments(
            kinetic.output_dir(), num_train_epochs=2, per_device_train_batch_size=4,
            gradient_accumulation_steps=2, learning_rate=0.01, save_total_limit=1, **options,
        )
        callbacks = [Notice(), integration.KineticCallback()]
        trainer = transformers.Trainer(model, arguments, train_dataset=rows, callbacks=callbacks)
        trainer.train(resume_from_checkpoint=integration.last_checkpoint())
        with torch.no_grad():
            logits = trainer.model_wrapped.eval()(torch.arange(8)[None].to(arguments.device)).logits
        return logits[0, -1].float(), str(logits.device), steps[0]
"""


@needs("transformers")
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_trainer_resumes_in_mixed_precision(gpu_jobs, precision):
    assert_resumes(gpu_jobs, TRAINER, {precision: True})


SCALED_LOOP = """
    def main(is_preempted):
        import torch
        from airflow_provider_kinetic.integrations.torch import Checkpointer

        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Dropout(0.3), torch.nn.Linear(4, 8)).cuda()
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=True)
        scaler = torch.GradScaler(init_scale=16, growth_interval=4)
        loader = torch.utils.data.DataLoader(torch.randn(32, 4), 4, shuffle=True, pin_memory=True)
        checkpointer = Checkpointer(model=model, optimizer=optimizer, scaler=scaler)
        for _ in checkpointer.epochs(2):
            for step, batch in checkpointer.batches(loader):
                at_step(step, is_preempted)
                with torch.autocast("cuda", torch.float16):
                    loss = (model(batch.cuda()) - 1).square().mean()
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
        return [model[1].weight, scaler.get_scale()], str(loss.device), steps[0]
"""


@needs("torch")
def test_checkpointer_resumes_a_fused_optimizer_and_its_scaler(gpu_jobs):
    assert_resumes(gpu_jobs, SCALED_LOOP)


ORBAX = """
    def main(is_preempted):
        import jax, jax.numpy as jnp, orbax.checkpoint as ocp
        from airflow_provider_kinetic.integrations.orbax import checkpoint_manager

        @jax.jit
        def train(state):
            key, draw = jax.random.split(state["key"])
            inputs = jax.random.normal(draw, (16, 8), jnp.bfloat16)
            gradient = jax.grad(lambda w: jnp.square(inputs @ w - 1).mean())(state["weights"])
            return {"key": key, "weights": state["weights"] - 0.1 * gradient}

        state = {"key": jax.random.key(0), "weights": jnp.zeros((8, 4), jnp.bfloat16)}
        manager = checkpoint_manager(last_step=16)
        if (done := manager.latest_step()) is not None:
            state = manager.restore(done, args=ocp.args.StandardRestore(state))
        for step in range((done or 0) + 1, 17):
            at_step(step, is_preempted)
            state = train(state)
            manager.save(step, args=ocp.args.StandardSave(state))
        return state["weights"], str(state["weights"].device), steps[0]
"""


@needs("orbax")
def test_orbax_resumes(gpu_jobs):
    assert_resumes(gpu_jobs, ORBAX)


KERAS = """
    def main(is_preempted):
        import keras, numpy as np
        from airflow_provider_kinetic.keras_callbacks import Checkpoint, Metrics

        keras.utils.set_random_seed(0)
        keras.config.set_dtype_policy("mixed_bfloat16")
        # Large enough for JAX to take its digest on the GPU.
        frozen = keras.layers.Dense(1024, trainable=False)
        layers = [keras.Input([1024]), frozen, keras.layers.Dropout(0.3), keras.layers.Dense(1)]
        model, inputs = keras.Sequential(layers), np.random.normal(size=(32, 1024))
        model.compile("adam", "mse")
        notice = keras.callbacks.LambdaCallback(
            on_train_batch_begin=lambda batch, logs: at_step(batch, is_preempted)
        )
        model.fit(inputs, inputs[:, 0], 4, 2, callbacks=[notice, Metrics(), Checkpoint()])
        kernel = model.layers[-1].kernel.value
        return kernel[:, 0], str(kernel.device), steps[0]
"""


@needs("keras")
@pytest.mark.parametrize("backend", [pytest.param(n, marks=needs(n)) for n in ("jax", "torch")])
def test_keras_resumes(gpu_jobs, backend):
    assert_resumes(gpu_jobs, KERAS, KERAS_BACKEND=backend)
