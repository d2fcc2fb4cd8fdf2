"""The two models of the quality study. Each takes a batch and returns its loss."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

VOCABULARY, CONTEXT, WIDTH, HEADS, LAYERS = 8192, 128, 192, 6, 4


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.mix_in = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.mix_out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.mix_in(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.mix_out(mixed.transpose(1, 2).flatten(2))
        result: Tensor = x + self.mlp(x)
        return result


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Parameter(0.02 * torch.randn(CONTEXT, WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        nn.init.normal_(self.tokens.weight, std=0.02)

    def forward(self, tokens: Tensor, following: Tensor) -> Tensor:
        logits = self.head(self.blocks(self.tokens(tokens) + self.positions))
        return functional.cross_entropy(logits.flatten(0, 1), following.flatten())


class ConvNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        for inputs, outputs, stride in [(1, 32, 1), (32, 64, 2), (64, 128, 2)]:
            self.layers.append(nn.Conv2d(inputs, outputs, 3, stride, padding=1))
            self.layers.extend([nn.GroupNorm(8, outputs), nn.ReLU()])
        self.layers.extend([nn.Flatten(), nn.Linear(512, 10)])

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(self.layers(images), labels)


class Text:
    """Predicts the next token of Python source."""

    steps, batch, clip = 800, 16, 1.0
    model = Transformer

    def __init__(self, data: Mapping[str, Any], device: torch.device) -> None:
        def windows(name: str) -> Tensor:
            return torch.from_numpy(data[name]).to(device).unfold(0, CONTEXT + 1, CONTEXT)

        training, held_out = windows("training_tokens"), windows("validation_tokens")
        held_out = held_out[:: len(held_out) // 512][:512].long()
        self.training = training[:, :-1].long(), training[:, 1:].long()
        self.validation = held_out[:, :-1], held_out[:, 1:]

    @staticmethod
    def optimizer(model: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.AdamW(model.parameters(), 2e-3, betas=(0.9, 0.95), fused=True)


class Digits:
    """Reads handwritten digits."""

    steps, batch, clip = 200, 16, None
    model = ConvNet

    def __init__(self, data: Mapping[str, Any], device: torch.device) -> None:
        images = torch.from_numpy(data["images"]).to(device).unsqueeze(1) / 16
        labels = torch.from_numpy(data["labels"]).to(device).long()
        self.training = images[600:], labels[600:]
        self.validation = images[:600], labels[:600]

    @staticmethod
    def optimizer(model: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.SGD(model.parameters(), 0.02, momentum=0.9, weight_decay=5e-4)


TASKS: dict[str, type[Text | Digits]] = {"text": Text, "digits": Digits}
