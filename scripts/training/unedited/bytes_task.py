"""What the Lightning and Accelerate jobs learn: to predict the bytes of Python source."""

import json
from pathlib import Path

import torch
from language_model import SIZES, Transformer
from torch import Tensor

SIZE = SIZES["tiny"]._replace(vocabulary=256, width=192)


class Model(Transformer):
    def logits(self, tokens: Tensor) -> Tensor:
        # A loss in bfloat16 would be too coarse to compare.
        return super().logits(tokens).float()


def model() -> Model:
    torch.manual_seed(0)
    return Model(SIZE)


def rows(split: str, count: int) -> Tensor:
    lines = Path(f"../data/{split}.jsonl").read_text().splitlines()
    text = torch.tensor([*"".join(json.loads(line)["text"] for line in lines).encode()])
    every = text.unfold(0, SIZE.context + 1, SIZE.context)
    return every[torch.randperm(len(every), generator=torch.Generator().manual_seed(0))[:count]]
