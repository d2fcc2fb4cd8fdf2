"""A DDP model with many small matrices, whose gradients travel together at the end of the pass.

Matrices that share a block affect each other's rounding. DDP cuts its buckets anew after the first
step of every run, so a resumed run gives the same bits only if the blocks ignore those buckets.
"""

from collections.abc import Callable, Sequence

import torch
from torch import nn
from torch._C._distributed_c10d import GradBucket
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from ._small import FlatList

MOST_VALUES = 2**23
"""That is about one of DDP's buckets, so little overlap with the backward pass is lost."""


def parameters_of_small_model(ddp: DistributedDataParallel) -> list[nn.Parameter]:
    """The parameters that are trained, or none if they cannot wait for DDP's last bucket."""
    parameters = [each for each in ddp._module_parameters if each.requires_grad]
    # In the first step of a static graph, DDP marks the last bucket only if it is the only one.
    has_one_first_bucket = len({each.dtype for each in parameters}) == 1 and not getattr(
        ddp, "bucket_bytes_cap_list", None
    )
    can_wait = (
        (has_one_first_bucket or not ddp.static_graph)
        and not getattr(ddp, "skip_all_reduce_unused_params", False)
        and not any(table.sparse and table.weight.requires_grad for table in embeddings(ddp))
        and len({each.device for each in parameters}) == 1
        and not any(each.is_complex() for each in parameters)
    )
    is_small = sum(each.numel() for each in parameters) <= MOST_VALUES
    return parameters if can_wait and is_small else []


def embeddings(model: nn.Module) -> list[nn.Embedding | nn.EmbeddingBag]:
    return [each for each in model.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag)]


LayOut = Callable[[Sequence[torch.Tensor]], FlatList]
Reduce = Callable[[Sequence[torch.Tensor], FlatList, torch.Tensor], Future[torch.Tensor]]
"""Starts to reduce the flat gradients of these parameters, which have this layout."""


class WholeModel:
    def __init__(self, model: nn.Module, lay_out: LayOut) -> None:
        self.places = {id(each): place for place, each in enumerate(model.parameters())}
        self.lay_out = lay_out
        self.layout: FlatList | None = None
        self.waiting: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        """Each parameter that this pass has presented and its gradient, by its place."""
        self.done: Future[torch.Tensor] = Future()

    def add(self, bucket: GradBucket) -> Future[torch.Tensor]:
        """Holds one of DDP's buckets back, until `send`."""
        buffer, parameters = bucket.buffer(), bucket.parameters()
        if bucket.index() == 0:
            self.waiting = {}
            self.done = Future(devices=[buffer.device] if buffer.is_cuda else None)
        gradients = buffer.split([each.numel() for each in parameters])
        for parameter, gradient in zip(parameters, gradients, strict=True):
            self.waiting[self.places[id(parameter)]] = parameter, gradient
        # Asking for the value raises the error, if there was one.
        return self.done.then(lambda whole: (whole.value(), buffer)[1])

    def send(self, reduce: Reduce) -> None:
        """Reduces all that was held back as one flat tensor. DDP presents the same parameters in
        every pass, so they are laid out once."""
        parameters, vectors = zip(*map(self.waiting.pop, sorted(self.waiting)), strict=True)
        self.layout = layout = self.layout or self.lay_out(parameters)
        done = self.done

        def hand_back(reduced: Future[torch.Tensor]) -> None:
            try:
                layout.unflatten(reduced.value(), vectors)
                done.set_result(reduced.value())
            except Exception as error:
                done.set_exception(error)  # type: ignore[arg-type]

        reduce(parameters, layout, layout.flatten(vectors)).add_done_callback(hand_back)
