"""Trains, saves and resumes with Accelerate. --fsdp needs GPUs.

torchrun --standalone --nproc-per-node 2 with_accelerate.py FOLDER [--fsdp] [--resume]
"""

import gradwire.accelerate
import tiny_gpt2
import torch
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from torch.utils.data import DataLoader

options, plugin = tiny_gpt2.options(), None
if options.fsdp:
    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2,
        auto_wrap_policy="transformer_based_wrap",
        state_dict_type="SHARDED_STATE_DICT",
    )
accelerator = Accelerator(cpu=not torch.cuda.is_available(), fsdp_plugin=plugin)
model = tiny_gpt2.model()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
model, optimizer, batches = accelerator.prepare(
    model, optimizer, DataLoader(tiny_gpt2.samples(), tiny_gpt2.BATCH)
)
state = gradwire.accelerate.compress(accelerator, model, optimizer, error_feedback=True)

first = tiny_gpt2.SAVED_AT if options.resume else 0
if options.resume:
    accelerator.load_state(options.folder)
for step, batch in zip(
    range(first, tiny_gpt2.STEPS), accelerator.skip_first_batches(batches, first), strict=False
):
    accelerator.backward(model(**batch).loss)
    optimizer.step()
    optimizer.zero_grad()
    if step + 1 == tiny_gpt2.SAVED_AT:
        accelerator.save_state(options.folder)
tiny_gpt2.report(model, state)
accelerator.end_training()
