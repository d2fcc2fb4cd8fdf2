"""Weights from a trainer to its workers: exactly, and as their changes."""

from .receiver import WeightReceiver
from .sender import WeightSender

__all__ = ["WeightReceiver", "WeightSender"]
