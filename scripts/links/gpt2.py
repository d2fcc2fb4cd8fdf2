"""A transformer of GPT-2's shape (Radford and others, 2019), with random weights."""

import torch
from torch import nn
from torch.nn import functional

# The vocabulary of 50,257 is padded to a multiple of 64, as is usual for speed.
VOCABULARY, CONTEXT, WIDTH, HEADS, LAYERS = 50_304, 1024, 768, 12, 12


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attend = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.feed = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = (
            part.transpose(1, 2) for part in self.attend(x).unflatten(2, (3, HEADS, -1)).unbind(2)
        )
        heads = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.mix(heads.transpose(1, 2).flatten(2))
        output: torch.Tensor = x + self.feed(x)
        return output


class Gpt2(nn.Module):
    """Gives the loss of predicting each next token. The head shares the embedding's weights."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.layers = nn.Sequential(*[Layer() for _ in range(LAYERS)], nn.LayerNorm(WIDTH))
        for embedding in self.tokens, self.places:
            nn.init.normal_(embedding.weight, std=0.02)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        with torch.autocast(tokens.device.type, torch.bfloat16):
            x = self.layers(self.tokens(tokens) + self.places.weight)
            logits = functional.linear(x, self.tokens.weight)
        return functional.cross_entropy(logits.flatten(0, 1), tokens.roll(-1, 1).flatten())
