"""Exact averages of all that no optimizer has changed: buffers, parameters that the loop updates
by itself, and weights that the user has loaded, pruned or frozen.

Once in a period the sites tell each other which tensors they have changed. The next time, those
travel. So a frozen model or a constant mask costs one value a tensor.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .bands import Band
from .edits import are_finite
from .reading import Reading
from .site import Site


class Averaging:
    """Its message has a flag for each tensor of the site, and then the `chosen` tensors. Their
    average is over the sites that have changed them, so one site's edit stands too."""

    start = -1
    """Stands for its place in a saved state, where a fragment has its start."""

    def __init__(self, site: Site, anchors: Sequence[Tensor], momenta: Sequence[Tensor]) -> None:
        self.site, self.anchors, self.momenta = site, anchors, momenta
        self.count = len(site.sources)
        self.changed = torch.zeros_like(site.edited)
        """The tensors that have ever been edited, and so belong in a saved state."""
        self.sound: dict[int, Tensor] = {}
        """The last values of buffers that had no NaN."""
        # Statistics are vectors, and need not wait a period.
        buffers = [(index, site.tensor(index)) for index in site.buffers]
        self.want([index for index, each in buffers if each.is_floating_point() and each.dim() < 2])
        self.choose()

    def want(self, numbers: list[int]) -> None:
        self.is_wanted = torch.zeros_like(self.changed)
        self.is_wanted[numbers] = True
        self.reading = Reading(self.is_wanted)

    def wanted(self) -> list[int]:
        """The tensors that travel next, or are under way."""
        return numbers_in(self.reading.value())

    def choose(self) -> None:
        site, wanted = self.site, self.wanted()
        # Ranks of one site differ in these, as soon as they have seen different batches.
        whole = [i for i in wanted if i not in site.trained and not site.is_sharded(i)]
        self.chosen = [*whole, *sorted({*wanted} - {*whole})]
        self.sizes = [site.tensor(index).numel() for index in self.chosen]
        self.whole = slice(self.count, self.count + sum(self.sizes[: len(whole)]))
        self.bands = [Band(0, 0, (self.count + sum(self.sizes),))]

    def change(self) -> Tensor:
        """This rank's flags, which are -inf for a tensor that is not finite, and its values."""
        site = self.site
        site.others.look()
        self.choose()
        is_finite = are_finite(torch.cat([site.weights.seen, site.others.seen]))
        flags = site.edited.to(site.wide).where(is_finite, -math.inf)
        self.changed |= site.edited
        site.edited &= ~self.is_wanted
        return torch.cat([flags, self._values()])

    def take_back(self, sent: Tensor) -> None:
        """What was sent will never be merged."""
        self.site.edited |= sent[: self.count] > 0

    def message(self, sent: Tensor) -> Tensor:
        flags = self.site.total(sent[: self.count].clone()) > 0
        message = torch.cat([flags, sent[self.count :].where(self._spread(flags), 0)])
        if self.whole.stop > self.count:
            self.site.total(message[self.whole]).div_(math.prod(g.size() for g in self.site.groups))
        return message

    def merge(self, mean: Tensor, sent: Tensor) -> None:
        site, trained = self.site, len(self.site.trained)
        site.others.look()
        shares, own, now = mean[: self.count], sent[self.count :], self._values()
        spread = self._spread(shares)
        average = mean[self.count :] / spread
        # A tensor keeps what was added to it meanwhile. It stays between its own value and the
        # average, so that a variance cannot turn negative.
        moved = (average + (now - own)).clamp(now.minimum(average), now.maximum(average))
        moved = now.where(average == own, moved)
        moved = moved.where(moved.isfinite() & (now != own), average)
        # After the user has loaded weights, an average of what was there before is out of date.
        is_stale = (site.weights.edited & (sent[:trained] <= 0)).any()
        new = moved.where((spread > 0) & ~is_stale, now)
        for index, values in zip(self.chosen, new.split(self.sizes), strict=True):
            site.write(index, values)
            if index in site.trained:
                anchor = self.anchors[index].to(site.device)
                self.anchors[index].copy_(values.where(shares[index] > 0, anchor))
                self.momenta[index].zero_()
            else:
                self.sound[index] = values.where(~values.isnan(), self.sound.get(index, values))
        site.others.accept()
        site.others.edited |= is_stale & (sent[trained : self.count] > 0)
        self.changed |= shares > 0
        # Weights are done with once they are averaged, while a buffer is likely to change again.
        self.is_wanted[trained:] = False
        self.is_wanted = (shares > 0) & ~self.is_wanted
        self.reading = Reading(self.is_wanted)

    def note_sound(self) -> None:
        buffers = {*self.wanted()} & {*self.site.buffers}
        self.sound = {i: self.site.tensor(i).flatten().to(self.site.device) * 1 for i in buffers}

    def heal(self) -> None:
        for index, values in self.sound.items():
            if self.site.tensor(index).isnan().any():
                self.site.write(index, values)

    def _values(self) -> Tensor:
        empty = self.site.others.nothing[:0]
        return torch.cat([empty, *(self.site.tensor(i).flatten().to(empty) for i in self.chosen)])

    def _spread(self, each: Tensor) -> Tensor:
        """Repeats each chosen tensor's entry for all its values."""
        pairs = zip(self.chosen, self.sizes, strict=True)
        return torch.cat([each[:0], *(each[index].expand(size) for index, size in pairs)])


def numbers_in(flags: Tensor) -> list[int]:
    return [index for index, flag in enumerate(flags.tolist()) if flag]
