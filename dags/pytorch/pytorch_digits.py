"""Train a PyTorch classifier on handwritten digits: on one GPU, on several, and on two hosts."""

import hashlib
from typing import Any

from airflow.sdk import Param, dag, task

import airflow_provider_kinetic as kinetic


def prepare(width: int) -> tuple[Any, list[Any]]:
    """Return a new model, and training images, test images, training labels and test labels."""
    import torch
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    images, labels = load_digits(return_X_y=True)
    parts = train_test_split((images / 16).astype("float32"), labels, random_state=0)
    layers = torch.nn.Linear(64, width), torch.nn.ReLU(), torch.nn.Linear(width, 10)
    return torch.nn.Sequential(*layers).to(device), [torch.tensor(p).to(device) for p in parts]


def train_epoch(model: Any, optimizer: Any, images: Any, labels: Any) -> None:
    import torch

    for batch, targets in zip(images.split(64), labels.split(64), strict=True):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(batch), targets)
        loss.backward()
        optimizer.step()
    print(f"Loss: {loss.item():.4f}")


def finish(model: Any, images: Any, labels: Any) -> dict[str, Any]:
    import torch

    weights = kinetic.output_dir() / "weights.pt"
    if kinetic.host_index() == 0:
        torch.save(model.state_dict(), weights)
    return {"weights": weights, "accuracy": (model(images).argmax(1) == labels).float().mean()}


@task.kinetic(accelerator="{{ params.accelerator }}")
def train(width: int, epochs: int) -> dict[str, Any]:
    import torch

    model, (images, test_images, labels, test_labels) = prepare(width)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(epochs):
        train_epoch(model, optimizer, images, labels)
    return finish(model, test_images, test_labels)


@task.kinetic(accelerator="{{ params.accelerator }}", spot=True)
def train_on_spot_gpus(width: int, epochs: int) -> dict[str, Any]:
    import torch

    model, (images, test_images, labels, test_labels) = prepare(width)
    optimizer, done = torch.optim.Adam(model.parameters(), 0.01), 0
    # After a preemption, output_dir() is as it was at the last commit.
    if (checkpoint := kinetic.output_dir() / "checkpoint.pt").exists():
        model_state, optimizer_state, done = torch.load(checkpoint)
        model.load_state_dict(model_state)
        optimizer.load_state_dict(optimizer_state)
    on_all_gpus = torch.nn.DataParallel(model)
    for epoch in range(done, epochs):
        train_epoch(on_all_gpus, optimizer, images, labels)
        torch.save([model.state_dict(), optimizer.state_dict(), epoch + 1], checkpoint)
        kinetic.commit()
    return finish(model, test_images, test_labels)


@task.kinetic(accelerator="{{ params.accelerator }}", hosts=2)
def train_on_two_hosts(width: int, epochs: int) -> dict[str, Any]:
    import torch

    # The first host's address, and this one's rank, are already in the environment.
    torch.distributed.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    model, (images, test_images, labels, test_labels) = prepare(width)
    # Equal shares, as every host must take as many steps.
    share = len(images) // kinetic.host_count()
    images, labels = (data.split(share)[kinetic.host_index()] for data in (images, labels))
    print("First labels here:", labels[:8].tolist())

    in_step = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(epochs):
        train_epoch(in_step, optimizer, images, labels)
    torch.distributed.destroy_process_group()
    trained = b"".join(weight.detach().cpu().numpy().tobytes() for weight in model.parameters())
    print("Weights:", hashlib.sha256(trained).hexdigest())
    return finish(model, test_images, test_labels)


@dag(
    schedule=None,
    params={
        "accelerator": Param(type="string"),
        "width": Param(type="integer", minimum=1),
        "epochs": Param(type="integer", minimum=1),
    },
)
def pytorch_one_gpu(accelerator: str = "gpu-l4", width: int = 1024, epochs: int = 20) -> None:
    train(width, epochs)


@dag(
    schedule=None,
    params={
        "accelerator": Param(type="string"),
        "width": Param(type="integer", minimum=1),
        "epochs": Param(type="integer", minimum=1),
    },
)
def pytorch_data_parallel(
    accelerator: str = "gpu-a100x4", width: int = 1024, epochs: int = 20
) -> None:
    train_on_spot_gpus(width, epochs)


@dag(
    schedule=None,
    params={
        "accelerator": Param(type="string"),
        "width": Param(type="integer", minimum=1),
        "epochs": Param(type="integer", minimum=1),
    },
)
def pytorch_two_hosts(accelerator: str = "gpu-l4", width: int = 1024, epochs: int = 20) -> None:
    train_on_two_hosts(width, epochs)


pytorch_one_gpu()
pytorch_data_parallel()
pytorch_two_hosts()
