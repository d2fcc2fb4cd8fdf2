"""A Lightning script that starts its own ranks, two on each of two hosts."""

import sys

import bytes_task
import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset


class Learner(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = bytes_task.model()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-3)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        loss: Tensor = self.model(batch[0])
        return loss


learner = Learner()
trainer = lightning.Trainer(
    devices=2,
    num_nodes=2,
    max_epochs=2,
    callbacks=[ModelCheckpoint("out", "{epoch}", save_top_k=-1)],
    logger=False,
    enable_progress_bar=False,
)
batches = DataLoader(TensorDataset(bytes_task.rows("train", 480)), 4)
trainer.fit(learner, batches, ckpt_path="out/epoch=0.ckpt" if "--resume" in sys.argv else None)
if trainer.is_global_zero:
    print(f"loss {learner.model(bytes_task.rows('test', 128)).item():.4f}")
