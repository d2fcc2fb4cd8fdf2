"""The transformer of all studies and benchmarks. `scripts/links/gpt2.py` is a link to this file."""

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
    kernel: int = 0
    """If set, a convolution over so many tokens takes the place of attention."""


# The vocabulary of 50,257 is padded to a multiple of 64, as is usual for speed.
GPT2 = Size(50_304, 1024, 768, 12, 12)
SIZES = {
    "micro": Size(512, 32, 48, 2, 2),  # 107,000 parameters
    "tiny": Size(512, 64, 96, 3, 2),  # 0.33 million parameters, for a CPU
    "tiny-convolutions": Size(512, 64, 96, 3, 2, kernel=5),
    "small": Size(8192, 128, 192, 6, 4),  # 5.0 million
    "medium": Size(16_384, 256, 512, 8, 5, is_rotary=True),  # 33 million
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


class ConvolutionBlock(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.norm, width = nn.LayerNorm(size.width), size.width
        self.layers = nn.Sequential(
            nn.ZeroPad1d((size.kernel - 1, 0)),
            nn.Conv1d(width, 2 * width, size.kernel),
            nn.GELU(),
            nn.Conv1d(2 * width, width, 1),
        )

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = x + self.layers(self.norm(x).mT).mT
        return result


class Transformer(nn.Module):
    """Takes rows of tokens, and gives the loss of predicting each from those before it."""

    def __init__(self, size: Size) -> None:
        super().__init__()
        self.tokens = nn.Embedding(size.vocabulary, size.width)
        self.positions = (
            None if size.is_rotary else nn.Parameter(0.02 * torch.randn(size.context, size.width))
        )
        blocks = ((ConvolutionBlock if size.kernel else Block)(size) for _ in range(size.layers))
        self.blocks = nn.Sequential(*blocks, nn.LayerNorm(size.width))
        self.head = nn.Linear(size.width, size.vocabulary, bias=False)
        nn.init.normal_(self.tokens.weight, std=0.02)

    def embedded(self, tokens: Tensor) -> Tensor:
        x = self.tokens(tokens)
        return normalised(x) if self.positions is None else x + self.positions

    def logits(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self.head(self.blocks(self.embedded(tokens)))
        return logits

    def loss(self, x: Tensor, next_tokens: Tensor) -> Tensor:
        return functional.cross_entropy(self.head(x).flatten(0, 1), next_tokens.flatten())

    def forward(self, rows: Tensor) -> Tensor:
        return self.loss(self.blocks(self.embedded(rows[:, :-1])), rows[:, 1:])


class Gpt2(Transformer):
    """GPT-2's shape (Radford and others, 2019), whose head shares the embedding's weights. It is
    for timing, in bfloat16 and on rows of random tokens that just fill its context."""

    def __init__(self) -> None:
        super().__init__(GPT2)
        self.head.weight = self.tokens.weight

    def forward(self, rows: Tensor) -> Tensor:
        with torch.autocast(rows.device.type, torch.bfloat16):
            logits = self.logits(rows)
        return functional.cross_entropy(logits.flatten(0, 1), rows.roll(-1, 1).flatten())
