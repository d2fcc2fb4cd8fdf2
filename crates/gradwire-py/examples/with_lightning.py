"""Trains, saves and resumes with Lightning.

torchrun --standalone --nproc-per-node 2 with_lightning.py FOLDER [--fsdp] [--resume]
"""

import os
from typing import Any

import gradwire.lightning
import pytorch_lightning as lightning
import tiny_gpt2
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

options = tiny_gpt2.options()
ranks, on_host = int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_WORLD_SIZE"])


class Learner(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = tiny_gpt2.model()

    def configure_model(self) -> None:
        if options.fsdp:
            meshes: Any = self.device_mesh
            for part in [*self.model.transformer.h, self.model]:
                fully_shard(part, mesh=meshes["data_parallel"])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-3)

    def training_step(self, batch: dict[str, torch.Tensor]) -> Any:
        return self.model(**batch).loss


learner, compression = Learner(), gradwire.lightning.Compression(error_feedback=True)
trainer = lightning.Trainer(
    strategy=ModelParallelStrategy(data_parallel_size=ranks, tensor_parallel_size=1)
    if options.fsdp
    else "ddp",
    devices=on_host,
    num_nodes=ranks // on_host,
    # Lightning resumes exactly only at the end of an epoch.
    max_epochs=tiny_gpt2.STEPS // tiny_gpt2.SAVED_AT,
    callbacks=[
        compression,
        ModelCheckpoint(options.folder, "{step}", save_top_k=-1, save_on_train_epoch_end=True),
    ],
    use_distributed_sampler=False,
    logger=False,
    enable_progress_bar=False,
)
saved = f"{options.folder}/step={tiny_gpt2.SAVED_AT}.ckpt" if options.resume else None
own_samples = tiny_gpt2.samples()[int(os.environ["RANK"]) :: ranks][
    : tiny_gpt2.SAVED_AT * tiny_gpt2.BATCH
]
trainer.fit(learner, DataLoader(own_samples, tiny_gpt2.BATCH), ckpt_path=saved)
tiny_gpt2.report(learner, compression.state)
