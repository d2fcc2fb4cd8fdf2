"""A transformer that predicts the next token, in several sizes, and its optimizers."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional


class Size(NamedTuple):
    vocabulary: int
    context: int
    width: int
    heads: int
    layers: int
    is_rotary: bool = False
    """Rotary positions (Su and others, 2021) in place of learned ones, with what goes with them in
    recent models: normalised queries, keys and embeddings, and blocks that start by adding zero."""


SIZES = {
    "tiny": Size(512, 64, 96, 3, 2),  # 0.33 million parameters, for a CPU
    "small": Size(8192, 128, 192, 6, 4),  # 5.0 million
    "large": Size(8192, 512, 768, 12, 12),  # 98 million
    "large-rotary": Size(8192, 512, 768, 12, 12, is_rotary=True),
}


def normalised(x: Tensor) -> Tensor:
    return functional.rms_norm(x.float(), x.shape[-1:], eps=1e-6)


class Rotary(nn.Module):
    """Normalises queries or keys, and turns pairs of their values by the token's position."""

    def __init__(self, size: Size) -> None:
        super().__init__()
        pairs = size.width // size.heads // 2
        angles = torch.outer(torch.arange(size.context), 1e4 ** (-torch.arange(pairs) / pairs))
        self.cos, self.sin = nn.Buffer(angles.cos()), nn.Buffer(angles.sin())

    def forward(self, x: Tensor) -> Tensor:
        a, b = normalised(x).chunk(2, -1)
        return torch.cat([a * self.cos - b * self.sin, a * self.sin + b * self.cos], -1).type_as(x)


class Block(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.heads, width = size.heads, size.width
        self.turn = Rotary(size) if size.is_rotary else nn.Identity()
        self.mix_in = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix_out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        if size.is_rotary:
            for parameter in (*self.mix_out.parameters(), *self.mlp[-1].parameters()):
                nn.init.zeros_(parameter)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.mix_in(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        query, key = self.turn(query), self.turn(key)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.mix_out(mixed.transpose(1, 2).flatten(2))
        result: Tensor = x + self.mlp(x)
        return result


class Head(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.logits = nn.Linear(size.width, size.vocabulary, bias=False)

    def forward(self, x: Tensor, following: Tensor) -> Tensor:
        return functional.cross_entropy(self.logits(x).flatten(0, 1), following.flatten())


class Transformer(nn.Module):
    """Takes tokens and the tokens that follow them, and returns the loss."""

    def __init__(self, size: Size = SIZES["small"]) -> None:
        super().__init__()
        self.tokens = nn.Embedding(size.vocabulary, size.width)
        self.positions = (
            None if size.is_rotary else nn.Parameter(0.02 * torch.randn(size.context, size.width))
        )
        blocks = (Block(size) for _ in range(size.layers))
        self.blocks = nn.Sequential(*blocks, nn.LayerNorm(size.width))
        self.head = Head(size)
        nn.init.normal_(self.tokens.weight, std=0.02)

    def forward(self, tokens: Tensor, following: Tensor) -> Tensor:
        x = self.tokens(tokens)
        x = normalised(x) if self.positions is None else x + self.positions
        loss: Tensor = self.head(self.blocks(x), following)
        return loss

    def capture(self, rows: Tensor, compiles: bool) -> None:
        """From now on, training passes over so many rows are replays of CUDA graphs in bfloat16.
        Each backward pass then overwrites the gradients that the last one gave."""
        for part in [*self.blocks[:-1], self.head] if compiles else []:
            part.compile()
        torch.autograd.graph.set_warn_on_accumulate_grad_stream_mismatch(False)
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            torch.cuda.make_graphed_callables(self, (rows[:, :-1].clone(), rows[:, 1:].clone()))


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    was_training = model.training
    model.eval()
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        yield
    model.train(was_training)


def optimizers(model: Transformer, kind: str, rate: float) -> list[torch.optim.Optimizer]:
    """`adamw`, or `muon` for the blocks' matrices beside AdamW for the rest, at one rate."""
    matrices = [each for each in model.blocks.parameters() if each.dim() == 2 and kind == "muon"]
    others = [
        p for p in model.parameters() if p.requires_grad and all(p is not m for m in matrices)
    ]
    adamw = torch.optim.AdamW(others, rate, betas=(0.9, 0.95), fused=True)
    if not matrices:
        return [adamw]
    return [torch.optim.Muon(matrices, rate, adjust_lr_fn="match_rms_adamw"), adamw]


def rate_factor(step: int, steps: int) -> float:
    """A warm-up over the first sixteenth of the steps, and a cosine down to a tenth."""
    return min(16 * (step + 1) / steps, 0.55 + 0.45 * math.cos(math.pi * step / steps))
