"""Trains, saves and resumes with the Trainer of transformers. --fsdp needs GPUs.

torchrun --standalone --nproc-per-node 2 with_transformers.py FOLDER [--fsdp] [--resume]
"""

from typing import Any

import gradwire.transformers
import tiny_gpt2
import torch
from transformers import Trainer, TrainingArguments

options = tiny_gpt2.options()
sharding: dict[str, Any] = {"fsdp": "full_shard auto_wrap", "fsdp_config": {"version": 2}}
arguments = TrainingArguments(
    options.folder,
    max_steps=tiny_gpt2.STEPS,
    save_steps=tiny_gpt2.SAVED_AT,
    per_device_train_batch_size=tiny_gpt2.BATCH,
    learning_rate=1e-3,
    use_cpu=not torch.cuda.is_available(),
    disable_tqdm=True,
    **sharding if options.fsdp else {},
)
compression = gradwire.transformers.Compression(error_feedback=True)
trainer = Trainer(
    tiny_gpt2.model(), arguments, train_dataset=tiny_gpt2.samples(), callbacks=[compression]
)
trainer.train(f"{options.folder}/checkpoint-{tiny_gpt2.SAVED_AT}" if options.resume else None)
assert trainer.model is not None
tiny_gpt2.report(trainer.model, compression.state)
trainer.accelerator.end_training()
