"""Where the outer state lies, how it is cut into fragments, and when each fragment is sent."""

import functools

import torch

from .fragment import Fragment, Piece, buffer_pieces, cut
from .settings import Settings
from .site import Site


class Layout:
    """The anchor and the momentum are two flat tensors, whose order does not depend on the number
    of fragments. So a saved state also loads with another schedule."""

    def __init__(self, site: Site, settings: Settings, offload: bool) -> None:
        self.every, count, self.device = settings.every, settings.fragments, site.device
        parts = cut([Piece.whole(source) for source in site.trained], count)
        plans = [(part, True) for part in parts]
        self.phases = [(index + 1) * self.every // count for index in range(count)]
        """For each fragment, the step of a period after which it is sent, counted from 1."""
        if site.averaged:
            plans.append((buffer_pieces(site.averaged), False))
            self.phases.append(self.every)
        sizes = [sum(piece.size for piece in pieces) for pieces, _ in plans]
        dtypes = {source().dtype for source in [*site.trained, *site.averaged]}
        self.is_offloaded = offload and site.device.type != "cpu"
        self.anchor, self.momentum = (
            torch.zeros(
                sum(sizes),
                dtype=functools.reduce(torch.promote_types, dtypes, torch.float32),
                device="cpu" if self.is_offloaded else site.device,
                pin_memory=self.is_offloaded,
            )
            for _ in range(2)
        )
        self.fragments = [
            Fragment(pieces, anchor, momentum, site.device, is_trained)
            for (pieces, is_trained), anchor, momentum in zip(
                plans, self.anchor.split(sizes), self.momentum.split(sizes), strict=True
            )
        ]
        self.anchor_at_the_weights()

    def anchor_at_the_weights(self) -> None:
        for fragment in self.fragments:
            fragment.anchor.copy_(fragment.read())

    def restore_the_weights(self) -> None:
        for fragment in self.fragments:
            fragment.restore()

    def wait_for_copies(self) -> None:
        """The GPU copies an offloaded state in its own time, so the host waits before using it."""
        if self.is_offloaded:
            torch.cuda.current_stream(self.device).synchronize()

    def sent_after(self, step: int) -> list[Fragment]:
        phase = (step - 1) % self.every + 1
        return [each for each, own in zip(self.fragments, self.phases, strict=True) if own == phase]

    def in_turn_after(self, step: int) -> list[Fragment]:
        """All fragments, from the one that a site which goes on training would send next."""
        sent = sum(phase <= step % self.every for phase in self.phases)
        return self.fragments[sent:] + self.fragments[:sent]
