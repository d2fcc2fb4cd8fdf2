"""A pretrained language model from transformers, in full or with LoRA (Hu and others, 2021)."""

from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional


class Lora(nn.Module):
    def __init__(self, frozen: nn.Linear, rank: int) -> None:
        super().__init__()
        self.frozen = frozen
        self.down = nn.Linear(frozen.in_features, rank, bias=False)
        self.up = nn.Linear(rank, frozen.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.frozen(x) + 2 * self.up(self.down(x))
        return result


class Pretrained(nn.Module):
    """Takes tokens and the tokens that follow them, and returns the loss."""

    def __init__(self, name: str, lora_rank: int) -> None:
        """`name` is a model like Llama or Pythia. With a rank, only LoRA's matrices are trained."""
        from transformers import AutoModelForCausalLM

        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        self.blocks = cast(nn.ModuleList, self.model.base_model.layers)
        if lora_rank:
            self.requires_grad_(False)
            for module in list(self.blocks.modules()):
                for child_name, child in module.named_children():
                    if isinstance(child, nn.Linear):
                        setattr(module, child_name, Lora(child, lora_rank))

    def forward(self, tokens: Tensor, following: Tensor) -> Tensor:
        logits = self.model(tokens, use_cache=False).logits
        return functional.cross_entropy(logits.flatten(0, 1), following.flatten())
