"""What the frameworks' examples share: a small GPT-2, a text for it, and their options."""

import argparse
import hashlib
import inspect
from typing import Any

import gradwire.torch
import torch
import torch.distributed as dist
from transformers import GPT2Config, GPT2LMHeadModel

STEPS, SAVED_AT, BATCH, CONTEXT = 8, 4, 4, 64


def options() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", help="where checkpoints go")
    parser.add_argument("--fsdp", action="store_true", help="shard the model with FSDP2")
    parser.add_argument("--resume", action="store_true", help=f"go on from step {SAVED_AT}")
    return parser.parse_args()


def model() -> Any:
    torch.manual_seed(0)
    sizes = {"vocab_size": 256, "n_positions": CONTEXT, "n_embd": 128, "n_layer": 2, "n_head": 4}
    plain = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "use_cache": False}
    config: dict[str, Any] = {**sizes, **plain, "bos_token_id": 0, "eos_token_id": 0}
    # A GPU's fused attention sums in an order of its own, so two runs would differ.
    config["attn_implementation"] = "eager"
    return GPT2LMHeadModel(GPT2Config(**config))


def samples() -> Any:
    """The source of Python's argparse module, byte by byte."""
    text = torch.tensor(list(inspect.getsource(argparse).encode()))
    return [{"input_ids": row, "labels": row} for row in text.unfold(0, CONTEXT, CONTEXT)]


def report(trained: torch.nn.Module, state: gradwire.torch.State | None) -> None:
    """Prints a digest of the weights, which a resumed run shares with an unbroken one."""
    digest = hashlib.sha256()
    for parameter in trained.parameters():
        whole = parameter.full_tensor() if hasattr(parameter, "full_tensor") else parameter
        digest.update(whole.detach().cpu().numpy().tobytes())
    if dist.get_rank() == 0:
        print(f"weights {digest.hexdigest()[:16]}, {state}")
