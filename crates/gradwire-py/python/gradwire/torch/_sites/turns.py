"""When each part of the model leaves for the other sites, and when their answer is merged."""

import itertools
import warnings
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.futures import Future
from torch.nn.functional import pad

from .._saved.sites import Saved
from .arguments import Arguments
from .averaging import Averaging, numbers_in
from .bands import cut, size_of
from .outer import Fragment, Outer
from .reading import Reading
from .site import Site


class Parcel(NamedTuple):
    """A change on its way between the sites."""

    part: Fragment | Averaging
    sent: Tensor
    due: int | None
    """The step after which it is merged, or None in `synchronize`."""
    arrival: Future[Tensor] | None = None
    first: int = 0
    """Where the share begins that this rank sends for its site."""


class Turns:
    """All sites send their parts in one order, and merge them in that order."""

    def __init__(
        self,
        site: Site,
        arguments: Arguments,
        offload: bool,
        average: Callable[[Tensor, list[tuple[int, ...]], str, int], Future[Tensor]],
        before_sending: Callable[[bool], None],
    ) -> None:
        self.site, self.arguments = site, arguments
        self.average, self.before_sending = average, before_sending
        every, count = arguments.every, arguments.fragments
        self.outer = Outer(site, count, offload)
        self.averaging = Averaging(site, self.outer.anchors, self.outer.momenta)
        self.parts: list[Fragment | Averaging] = [*self.outer.fragments, self.averaging]
        self.phases = [*((index + 1) * every // count for index in range(count)), every]
        """For each part, the step of a period after which it is sent, counted from 1."""
        self.step = self.outer_steps = self.skipped = self._averaged = 0
        self.under_way: deque[Parcel] = deque()
        self.skips: list[Reading] = []

    def has_work(self) -> bool:
        return bool(self._leaving()) or self._is_due()

    def work(self) -> None:
        """Does what is due after this step."""
        self.site.mark_frozen()
        self._review()
        for part in self._leaving():
            self._start(part, self.step + self.arguments.delay)
        while self._is_due():
            self._merge_oldest()
        if all(each.is_immediate() for each in self.skips):
            self._review()

    def average_all(self) -> None:
        parts = self.parts
        self.site.mark_frozen()
        self._merge_all()
        # A site that still trains answers with an outer step, and its weights move on. So
        # this goes round until every part has been averaged with all sites here.
        sent = sum(phase <= self.step % self.arguments.every for phase in self.phases)
        turns, self._averaged = itertools.cycle(parts[sent:] + parts[:sent]), 0
        while self._averaged < len(parts):
            if self._averaged + len(self.under_way) < len(parts):
                self._start(next(turns), due=None)
            else:
                self._merge_oldest()
        if {*self.averaging.wanted()} - {*self.averaging.chosen}:
            self._start(self.averaging, due=None)
            self._merge_all()
        self._review()

    def snapshot(self, rank: int, is_new: bool) -> Saved:
        """Changes nothing. A run that `is_new` starts from the weights that the model has now."""
        site, outer, averaging = self.site, self.outer, self.averaging
        outer.wait_for_copies()
        edited, calm, _ = site.weights.peek()
        edited = torch.cat([edited, site.others.peek()[0]]) & (not is_new)
        kept = {*range(site.buffers.stop), *numbers_in(edited | averaging.changed)}
        weights = {index: site.tensor(index) for index in sorted(kept)}
        return Saved(
            self.step,
            self.outer_steps,
            self.skipped,
            self.unread_skips(),
            rank,
            torch.cat([weights[i].flatten() for i in site.trained]) if is_new else outer.anchor,
            outer.momentum,
            weights,
            unmerged=[(each.part.start, each.due or 0, each.sent) for each in self.under_way],
            edited=numbers_in(edited),
            frozen=site.frozen,
            wanted=averaging.wanted(),
            calm=(site.weights.calm if is_new else calm).tolist(),
        )

    def resume(self, saved: Saved) -> None:
        site, outer, averaging = self.site, self.outer, self.averaging
        for arrival in filter(None, [each.arrival for each in self.under_way]):
            arrival.wait()
        site.reshard()
        outer.wait_for_copies()
        outer.anchor.copy_(saved.anchor)
        outer.momentum.copy_(saved.momentum)
        for index, values in saved.weights.items():
            site.tensor(index).copy_(values)
        site.others.accept()
        site.edited.zero_()[saved.edited] = True
        site.frozen, site.weights.calm = saved.frozen, site.weights.calm.new_tensor(saved.calm)
        averaging.changed[list(saved.weights)] = True
        averaging.want(saved.wanted)
        averaging.choose()
        self.step, self.outer_steps, self.skipped = saved[:3]
        self.skips = [Reading(torch.tensor(saved.unreported, device="cpu"))]
        # With other fragments, a change that was under way stays in the weights until its turn.
        by_place = {(part.start, size_of(part.bands)): part for part in self.parts}
        self.under_way = deque(
            Parcel(by_place[start, len(sent)], sent.to(site.device, site.wide), due)
            for start, due, sent in saved.unmerged
            if (start, len(sent)) in by_place
        )

    def _leaving(self) -> list[Fragment | Averaging]:
        phase = (self.step - 1) % self.arguments.every + 1
        return [part for part, own in zip(self.parts, self.phases, strict=True) if own == phase]

    def _is_due(self) -> bool:
        return bool(self.under_way) and (self.under_way[0].due or 0) <= self.step

    def _start(self, part: Fragment | Averaging, due: int | None) -> None:
        self.site.copies.search()
        self.before_sending(due is not None)
        # After a load with other arguments, the part may still be under way.
        while any(each.part is part for each in self.under_way):
            self._merge_oldest()
        # Edited weights are averaged while nothing else can move them.
        wanted = self.averaging.wanted() if part is self.averaging else []
        if has_weights := any(index in self.site.trained for index in wanted):
            self._merge_all()
        self.send(Parcel(part, part.change(), due))
        if has_weights:
            self._merge_all()

    def send(self, parcel: Parcel) -> None:
        part, values, codec = parcel.part, parcel.sent, self.arguments.codec
        if isinstance(part, Averaging):
            values, codec = part.message(values), "exact"
        bands, first = part.bands, 0
        if (replicas := self.site.replicas) is not None:
            # The ranks of a DDP site hold the same change, so each sends one share of it.
            shares = cut(bands, replicas.size())
            bands = shares[replicas.rank()]
            first = sum(map(size_of, shares[: replicas.rank()]))
        # One more value tells whether any site is still training, and not in `synchronize`.
        is_training = parcel.due is not None
        values = pad(values[first:][: size_of(bands)], (0, 1), value=is_training)
        step = self.outer_steps + sum(isinstance(each.part, Fragment) for each in self.under_way)
        arrival = self.average(values, [*(band.shape for band in bands), (1,)], codec, step)
        self.under_way.append(parcel._replace(arrival=arrival, first=first))

    def _merge_all(self) -> None:
        while self.under_way:
            self._merge_oldest()

    def _merge_oldest(self) -> None:
        part, sent, due, arrival, first = self.under_way.popleft()
        assert arrival is not None
        message, own = arrival.wait(), self.arguments
        mean, are_all_here = message[:-1], due is None and not message[-1].item()
        self._averaged = self._averaged + 1 if are_all_here else 0
        if self.site.replicas is not None:
            mean = self.site.total(pad(mean, (first, len(sent) - first - len(mean))))
        if isinstance(part, Averaging):
            return part.merge(mean, sent)
        # Sites agree on the count of outer steps, but not on the step once one of them has stopped.
        step = None if are_all_here else (own.outer_lr, own.momentum_after(self.outer_steps))
        self.skips.append(Reading(part.merge(mean, sent, step)))
        self.outer_steps += 1

    def unread_skips(self) -> int:
        return sum(int(each.value()) for each in self.skips)

    def _review(self) -> None:
        """Reports skipped outer steps, and heals this site if it was their cause."""
        skips, self.skips = self.unread_skips(), []
        if not skips:
            return
        self.skipped += skips
        self.site.clear_broken_optimizer_state()
        self.averaging.heal()
        is_sound = all(each.change().isfinite().all() for each in self.outer.fragments)
        if self.site.anywhere(not is_sound):
            self.outer.restore_the_weights()
            # A merge expects the weights to hold the change that was sent.
            for part, sent, *_ in self.under_way:
                if isinstance(part, Fragment):
                    part.write(part.fetched(part.anchor) - sent.nan_to_num(0, 0, 0))
        warnings.warn(
            f"DiLoCo skipped an outer step on all sites by step {self.step}, since a site's "
            f"weights were not finite ({self.skipped} skipped so far)",
            RuntimeWarning,
            stacklevel=1,
        )
