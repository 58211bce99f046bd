"""Train a classifier of handwritten digits with Lightning's DDP, on every GPU of two hosts."""

import os
from typing import Any

from airflow.sdk import Param, dag, task

import airflow_provider_kinetic as kinetic


@task.kinetic(accelerator="{{ params.accelerator }}", hosts=2, processes="auto", spot=True)
def train(width: int, epochs: int) -> dict[str, Any]:
    import lightning
    import torch
    from sklearn.datasets import load_digits
    from torch import nn
    from torch.utils.data import DataLoader, TensorDataset, random_split

    from airflow_provider_kinetic.integrations.lightning import KineticCallback, last_checkpoint

    class Classifier(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            layers = nn.Linear(64, width), nn.ReLU(), nn.Dropout(0.1), nn.Linear(width, 10)
            self.layers = nn.Sequential(*layers)

        def training_step(self, batch: Any) -> Any:
            loss = nn.functional.cross_entropy(self.layers(batch[0]), batch[1])
            self.log("loss", loss)
            return loss

        def validation_step(self, batch: Any) -> None:
            is_right = self.layers(batch[0]).argmax(1) == batch[1]
            self.log("accuracy", is_right.float().mean(), sync_dist=True)

        def configure_optimizers(self) -> Any:
            return torch.optim.Adam(self.parameters(), 0.01)

    lightning.seed_everything(0)
    images, labels = load_digits(return_X_y=True)
    digits = TensorDataset(torch.tensor(images / 16).float(), torch.tensor(labels))
    training, validation = random_split(digits, [0.8, 0.2])
    trainer = lightning.Trainer(
        strategy="ddp",
        num_nodes=kinetic.host_count(),
        devices=int(os.environ["LOCAL_WORLD_SIZE"]),
        max_epochs=int(epochs),
        log_every_n_steps=5,
        logger=False,
        enable_checkpointing=False,  # The callback saves.
        callbacks=[KineticCallback()],
    )
    model = Classifier()
    trainer.fit(model, DataLoader(training, 8, shuffle=True), ckpt_path=last_checkpoint())
    [scores] = trainer.validate(model, DataLoader(validation, 64), verbose=False)
    weights = kinetic.output_dir() / "weights.pt"
    if trainer.is_global_zero:
        torch.save(model.state_dict(), weights)
    return {"weights": weights, **scores}


@dag(
    schedule=None,
    params={
        "accelerator": Param(type="string"),
        "width": Param(type="integer", minimum=1),
        "epochs": Param(type="integer", minimum=1),
    },
)
def lightning_digits(accelerator: str = "gpu-l4x2", width: int = 1024, epochs: int = 1) -> None:
    train(width, epochs)


lightning_digits()
