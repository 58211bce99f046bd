"""Train a classifier in JAX, sharded over a TPU slice of several hosts and saved with Orbax."""

from typing import Any

from airflow.sdk import Param, dag, task

import airflow_provider_kinetic as kinetic

BATCH = 32


@task.kinetic(accelerator="{{ params.accelerator }}", spot=True)
def train(width: int, epochs: int) -> dict[str, Any]:
    import jax
    import numpy as np
    import optax
    import orbax.checkpoint as ocp
    from jax.sharding import Mesh, NamedSharding, PartitionSpec
    from sklearn.datasets import load_digits

    from airflow_provider_kinetic.integrations.orbax import checkpoint_manager

    images, labels = load_digits(return_X_y=True)
    images, optimizer = (images / 16).astype("float32"), optax.adam(0.01)

    def initial_state() -> dict[str, Any]:
        first, second = jax.random.split(jax.random.key(0))
        weights = [
            jax.random.normal(first, (64, width)) / 8,
            jax.random.normal(second, (width, 10)) / width**0.5,
        ]
        return {"weights": weights, "optimizer": optimizer.init(weights)}

    def loss_of(weights: Any, x: Any, y: Any) -> Any:
        logits = jax.nn.relu(x @ weights[0]) @ weights[1]
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    def train_step(state: Any, x: Any, y: Any) -> Any:
        loss, gradients = jax.value_and_grad(loss_of)(state["weights"], x, y)
        updates, moments = optimizer.update(gradients, state["optimizer"])
        return {
            "weights": optax.apply_updates(state["weights"], updates),
            "optimizer": moments,
        }, loss

    # Each matrix is split by rows over the chips of all hosts.
    mesh = Mesh(jax.devices(), "chips")
    rows, whole = NamedSharding(mesh, PartitionSpec("chips")), NamedSharding(mesh, PartitionSpec())
    layout = jax.tree.map(lambda a: rows if a.ndim else whole, jax.eval_shape(initial_state))
    state = jax.jit(initial_state, out_shardings=layout)()
    train_step = jax.jit(train_step, out_shardings=(layout, whole))

    options = ocp.CheckpointManagerOptions(save_interval_steps=25, max_to_keep=1)
    manager = checkpoint_manager(options=options)
    if (done := manager.latest_step()) is not None:
        state = manager.restore(done, args=ocp.args.StandardRestore(state))
    last = int(epochs) * len(images) // BATCH
    for step in range((done or 0) + 1, last + 1):
        batch = np.arange((step - 1) * BATCH, step * BATCH) % len(images)
        state, loss = train_step(state, images[batch], labels[batch])
        kinetic.log_metrics(step, loss=loss)
        # It also saves, and stops every host, when one gets a preemption notice.
        manager.save(step, args=ocp.args.StandardSave(state), force=step == last)
    final_loss = jax.jit(loss_of, out_shardings=whole)(state["weights"], images, labels)
    return {"checkpoint": kinetic.output_dir() / "checkpoints" / str(last), "loss": final_loss}


@dag(
    schedule=None,
    params={
        "accelerator": Param(type="string"),
        "width": Param(type="integer", minimum=1),
        "epochs": Param(type="integer", minimum=1),
    },
)
def orbax_digits(accelerator: str = "tpu-v6e-16", width: int = 1024, epochs: int = 1) -> None:
    train(width, epochs)


orbax_digits()
