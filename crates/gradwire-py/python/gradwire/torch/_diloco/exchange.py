"""One fragment's change on its way between the sites, and what came of it."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.futures import Future

from .._channel import Channel
from .._channel.call import Call, Entry
from .fragment import Fragment, Outer, cut
from .site import Site


class Exchange:
    def __init__(self, fragment: Fragment, sent: Tensor, due: int | None) -> None:
        """`due` is the step after which the exchange is merged, or None in `synchronize`."""
        self.fragment, self.sent, self.due = fragment, sent, due

    def start(self, channel: Channel, site: Site) -> None:
        pieces, first = self.fragment.pieces, 0
        # The ranks of a DDP site hold the same change, so each sends one share of it.
        self.replicas = site.replicas if self.fragment.is_trained else None
        if self.replicas is not None:
            shares = cut(pieces, self.replicas.size())
            pieces = shares[self.replicas.rank()]
            first = sum(piece.size for share in shares[: self.replicas.rank()] for piece in share)
        self.share = slice(first, first + sum(piece.size for piece in pieces))
        # One more value tells whether any site is still training, and not in `synchronize`.
        is_training = self.sent.new_full([1], self.due is not None)
        message = torch.cat([self.sent[self.share], is_training])
        self.arrival = _average(message, [*(piece.shape for piece in pieces), (1,)], channel)

    def merge(self, site: Site, outer: Outer) -> tuple["Verdict", bool]:
        """Takes the outer step. Also tells whether all sites were in `synchronize`."""
        message = self.arrival.wait()
        mean = message[:-1]
        if self.replicas is not None:
            mean = torch.zeros_like(self.sent)
            mean[self.share] = message[:-1]
            site.total(mean)
        is_skipped = site.anywhere(~mean.isfinite().all())
        only_averages = self.due is None and not message[-1].item()
        self.fragment.merge(mean, self.sent, is_skipped, None if only_averages else outer)
        return Verdict(is_skipped), only_averages


def _average(flat: Tensor, shapes: Sequence[tuple[int, ...]], channel: Channel) -> Future[Tensor]:
    """Starts to average tensors that lie back to back in `flat`, in place.

    `all_reduce` of a list would copy them twice more. On a GPU its copy back also waits for the
    link on a stream from PyTorch's shared pool, and would hold up DDP if that got the same stream.
    """
    entries = tuple(Entry(shape, key) for key, shape in enumerate(shapes))
    call = Call("all_reduce", flat.dtype, entries)
    arrival = channel.call(call, "outer step", flat, flat, in_background=True)
    assert arrival is not None
    return arrival


class Verdict:
    """Whether an outer step was skipped. A GPU decides that by itself, and the host reads the
    answer some steps later, so that the GPU never runs out of queued work."""

    def __init__(self, is_skipped: Tensor) -> None:
        self.on_host, self.arrival = is_skipped.to("cpu", non_blocking=True), None
        if is_skipped.is_cuda:
            self.arrival = torch.cuda.current_stream(is_skipped.device).record_event()

    def is_immediate(self) -> bool:
        return self.arrival is None

    def is_skipped(self) -> bool:
        if self.arrival is not None:
            self.arrival.synchronize()
        return bool(self.on_host)
