"""Brings a trainer's weights into vLLM, from the folder that `WeightSender.publish` fills.

Name the worker class when you make the engine:

    llm = vllm.LLM(model, worker_extension_cls="gradwire.vllm.Worker")
    gradwire.vllm.catch_up(llm, "updates")  # between two batches
"""

import os
from typing import Any

from .torch import WeightReceiver

__all__ = ["Worker", "catch_up"]

MOST_TRIES = 10


def catch_up(llm: Any, folder: str | os.PathLike[str]) -> int:
    """Gives all of an `LLM`'s workers the newest weights, and returns that update's number.

    It does not wait for the trainer. The number is 0 while the folder has no update.
    """
    # The trainer may publish while the workers read, which leaves them with different weights.
    for _ in range(MOST_TRIES):
        answers = llm.collective_rpc("gradwire_catch_up", args=(os.fspath(folder),))
        numbers, have_loaded = zip(*answers, strict=True)
        if any(have_loaded):
            llm.reset_prefix_cache()
        if len({*numbers}) == 1:
            return int(numbers[0])
    raise RuntimeError(f"vLLM's workers stay at updates {numbers}; all must see the same folder")


class Worker:
    """The class for vLLM's `worker_extension_cls`. It keeps a copy of the weights on the host."""

    _gradwire_receiver: WeightReceiver | None = None
    _gradwire_is_behind = False

    def gradwire_catch_up(self: Any, folder: str) -> tuple[int, bool]:
        """Returns the number of the last update, and whether the model has changed."""
        receiver = self._gradwire_receiver = self._gradwire_receiver or WeightReceiver()
        # If vLLM fails to load them, the next call must try again.
        self._gradwire_is_behind |= bool(receiver.catch_up(folder))
        if loads := self._gradwire_is_behind:
            # vLLM builds a fused or quantized layer anew, so it needs the unchanged parts too.
            self.reload_weights(weights_iterator=iter(receiver.weights().items()))
            self._gradwire_is_behind = False
        return receiver.number, loads
