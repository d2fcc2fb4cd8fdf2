"""The two models of the quality study. Each takes a batch and returns its loss."""

from pathlib import Path

import numpy as np
import torch
from corpus import windows
from language_model import SIZES, Transformer
from torch import Tensor, nn
from torch.nn import functional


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

    def __init__(self, folder: Path, device: torch.device) -> None:
        training, held_out = windows(folder / "small.npz", SIZES["small"].context, device)
        self.training = training[:, :-1], training[:, 1:]
        self.validation = held_out[:, :-1], held_out[:, 1:]

    @staticmethod
    def optimizer(model: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.AdamW(model.parameters(), 2e-3, betas=(0.9, 0.95), fused=True)


class Digits:
    """Reads scikit-learn's copy of the UCI handwritten digits (Alpaydin and Kaynak)."""

    steps, batch, clip = 200, 16, None
    model = ConvNet

    def __init__(self, folder: Path, device: torch.device) -> None:
        from sklearn.datasets import load_digits

        digits = load_digits()
        order = np.random.default_rng(0).permutation(len(digits.target))
        images = torch.from_numpy(digits.images[order]).to(device).float().unsqueeze(1) / 16
        labels = torch.from_numpy(digits.target[order]).to(device).long()
        self.training = images[600:], labels[600:]
        self.validation = images[:600], labels[:600]

    @staticmethod
    def optimizer(model: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.SGD(model.parameters(), 0.02, momentum=0.9, weight_decay=5e-4)


TASKS: dict[str, type[Text | Digits]] = {"text": Text, "digits": Digits}
