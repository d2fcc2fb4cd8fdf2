"""When each part of the model leaves for the other sites, and when their answer is merged."""

import math
import warnings
import zlib
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.futures import Future
from torch.nn.functional import pad

from .._saved.sites import Saved
from .adaptation import Adaptation
from .arguments import Arguments
from .averaging import Averaging, numbers_in
from .bands import Band, cut, size_of
from .lengthen import Past, lengthen
from .line import Errand, gather_numbers
from .membership import Membership
from .outer import MOST_PERIODS, Effort, Fragment, Outer, Step, factor_of, is_broken, share_of
from .reading import Reading
from .report import Disagreement, Waiting
from .site import Site
from .timetable import Timetable

Average = Callable[[Tensor, list[tuple[int, ...]], str, int], Future[Tensor]]


class Parcel(NamedTuple):
    """A part's change since its last turn."""

    part: Fragment | Averaging
    sent: Tensor
    due: int | None
    """The step after which it is merged, or None in `synchronize`."""
    steps: int
    """The steps of this site's that are in it."""


class Posted(NamedTuple):
    """A parcel on its way between the sites. The errand's result is each site's `Note`."""

    parcel: Parcel
    errand: Errand
    share: Tensor
    """What this rank sends for its site. It turns into the sites' mean."""
    first: int
    """Where the share begins."""
    rates: list[float]


class Note(NamedTuple):
    """What a site tells the others ahead of each parcel."""

    label: int
    """A checksum of what the parcel holds, and of its turn."""
    is_training: bool
    effort: Effort
    rates: list[float]

    @staticmethod
    def read(numbers: list[float]) -> "Note":
        return Note(int(numbers[0]), bool(numbers[1]), Effort(*numbers[2:5]), numbers[5:])


class Turns:
    """All sites send their parts in one order, and merge them in that order."""

    average: Average
    """Averages over the sites of the present round."""

    def __init__(
        self,
        site: Site,
        arguments: Arguments,
        offload: bool,
        timetable: Timetable,
        membership: Membership,
    ) -> None:
        self.site, self.arguments = site, arguments
        self.timetable, self.rates, self.membership = timetable, timetable.rates, membership
        self.adaptation = Adaptation(site, arguments, lambda: membership.members)
        self.outer = Outer(site, arguments.fragments, offload, self.adaptation.matrices)
        self.averaging = Averaging(site, self.outer.anchors, self.outer.momenta)
        self.parts: list[Fragment | Averaging] = [*self.outer.fragments, self.averaging]
        self._averaged = 0
        self.under_way: deque[Posted] = deque()
        self.loaded: list[Parcel] = []
        """What was under way in a saved state."""
        self.unreported = 0
        """The skipped outer steps that this site has yet to report and recover from."""
        self.waiting, self.disagreement = Waiting(site.device), Disagreement()
        self.plain_bytes = 0.0
        """What an exact all-reduce in every step would have sent in the place of the parcels."""

    def has_work(self, horizon: int) -> bool:
        return self._is_called(horizon) or self._is_due()

    def work(self, horizon: int) -> None:
        """Does what is due after this step, and the turns up to the step `horizon`."""
        delay = self.arguments.delay
        self.site.mark_frozen()
        # A state that was loaded may hold a skip to recover from.
        self._review()
        while self._is_called(horizon):
            self._start(self.timetable.take_turn(), self.timetable.step + delay)
        # Sites at their own pace wait only when the part's next turn has come.
        while self._is_due() and self._merge_oldest(self.membership.keeps_time or not delay):
            pass
        self._review()

    def average_all(self) -> None:
        parts = self.parts
        self.site.mark_frozen()
        self.merge_all()
        # A site that still trains answers with an outer step, and its weights move on. So
        # this goes round until every part has been averaged with all sites here.
        self._averaged = 0
        while self._averaged < len(parts):
            if self._averaged + len(self.under_way) < len(parts):
                self._start(self.timetable.take_turn(), due=None)
            else:
                self._merge_oldest()
        if {*self.averaging.wanted()} - {*self.averaging.chosen}:
            self._start(parts.index(self.averaging), due=None)
            self.merge_all()
        self._review()

    def arrived(self) -> int:
        """The turns that all ranks of this site have merged, or have the mean of."""
        ended = sum(each.errand.has_ended() for each in self.under_way)
        return self.timetable.merged - self.membership.most(-ended)[0]

    def end_round(self, arrived_everywhere: int) -> None:
        """The other turns count on no site, so their changes are still in the weights."""
        while self.timetable.merged < arrived_everywhere:
            self._merge(self.under_way.popleft())
        while self.under_way:
            self.take_back(self.under_way.popleft().parcel)
        if arrived_everywhere:
            self._review()

    def take_back(self, parcel: Parcel) -> None:
        self.timetable.unsent[self.parts.index(parcel.part)] += parcel.steps
        if isinstance(parcel.part, Averaging):
            parcel.part.take_back(parcel.sent)

    def snapshot(self, rank: int, is_new: bool) -> Saved:
        """Changes nothing. A run that `is_new` starts from the weights that the model has now."""
        site, outer, averaging = self.site, self.outer, self.averaging
        outer.wait_for_copies()
        edited, calm, _ = site.weights.peek()
        edited = torch.cat([edited, site.others.peek()[0]]) & (not is_new)
        kept = {*range(site.buffers.stop), *numbers_in(edited | averaging.changed)}
        weights = {index: site.tensor(index) for index in sorted(kept)}
        return Saved(
            self.timetable.step,
            self.timetable.outer_steps,
            self.timetable.skipped,
            self.unreported,
            rank,
            torch.cat([weights[i].flatten() for i in site.trained]) if is_new else outer.anchor,
            outer.momentum,
            weights,
            unmerged=[(each.part.start, each.due or 0, each.sent) for each in self.parcels()],
            edited=numbers_in(edited),
            frozen=site.frozen,
            wanted=averaging.wanted(),
            calm=(site.weights.calm if is_new else calm).tolist(),
            trust=outer.trust.tolist(),
            missed=self.rates.missed,
        )

    def resume(self, saved: Saved) -> None:
        site, outer, averaging = self.site, self.outer, self.averaging
        self.membership.hang_up()
        self.under_way.clear()
        site.reshard()
        outer.wait_for_copies()
        outer.anchor.copy_(saved.anchor)
        outer.momentum.copy_(saved.momentum)
        for index, values in saved.weights.items():
            site.tensor(index).copy_(values)
        site.others.accept()
        site.edited.zero_()[saved.edited] = True
        site.frozen, site.weights.calm = saved.frozen, site.weights.calm.new_tensor(saved.calm)
        # A state that was cut into other fragments starts with full trust.
        fits = len(saved.trust) == len(outer.trust)
        outer.trust.copy_(outer.trust.new_tensor(saved.trust if fits else 1))
        averaging.changed[list(saved.weights)] = True
        averaging.want(saved.wanted)
        averaging.choose()
        self.timetable.resume(saved.step, saved.missed)
        self.timetable.outer_steps, self.timetable.skipped = saved.outer_steps, saved.skipped
        self.unreported = saved.unreported
        self.loaded = [
            Parcel(part, sent.to(site.device, site.wide), due, self.arguments.every)
            for start, due, sent in saved.unmerged
            if (part := self._part_at(start, len(sent), due))
        ]

    def _part_at(self, start: int, size: int, due: int) -> Fragment | Averaging | None:
        """With other fragments, a change that was under way stays in the weights until its turn."""
        own, pairs = self.arguments, zip(self.parts, self.timetable.phases, strict=True)
        found = [pair for pair in pairs if (pair[0].start, size_of(pair[0].bands)) == (start, size)]
        # Empty fragments differ only in the step of their turn.
        found.sort(key=lambda pair: (due - own.delay - pair[1]) % own.every)
        return found[0][0] if found else None

    def parcels(self) -> list[Parcel]:
        return self.loaded + [each.parcel for each in self.under_way]

    def _is_due(self) -> bool:
        return bool(self.under_way) and (self.under_way[0].parcel.due or 0) <= self.timetable.step

    def _is_called(self, horizon: int) -> bool:
        return self.timetable.step_of(0) <= max(self.timetable.step, horizon)

    def _start(self, place: int, due: int | None) -> None:
        part = self.parts[place]
        self.site.copies.search()
        while any(each.parcel.part is part for each in self.under_way):
            self._merge_oldest()
        # Edited weights are averaged while nothing else can move them.
        wanted = self.averaging.wanted() if part is self.averaging else []
        if has_weights := any(index in self.site.trained for index in wanted):
            self.merge_all()
        self.send(Parcel(part, part.change(), due, self.timetable.unsent[place]))
        self.timetable.unsent[place] = 0
        if has_weights:
            self.merge_all()

    def send(self, parcel: Parcel) -> None:
        part, values, codec = parcel.part, parcel.sent, self.arguments.codec
        if isinstance(part, Averaging):
            values, codec = part.message(values), "exact"
        bands, first = part.bands, 0
        if (replicas := self.site.replicas) is not None:
            # The ranks of a DDP site hold the same change, so none sends what another does.
            shares = cut(bands, self.membership.speakers)[: replicas.rank() + 1]
            bands = shares.pop() if replicas.rank() < len(shares) else []
            first = sum(map(size_of, shares))
        share = values[first:][: size_of(bands)]
        step = self.timetable.outer_steps + sum(
            isinstance(e.part, Fragment) for e in self.parcels()
        )
        if isinstance(part, Fragment):
            share = self._prepared(parcel, part, bands, share, first, step)
        else:
            share = share.clone()
        bands = [band for band in bands if band.size]
        norm, is_training = Reading(share.norm()), parcel.due is not None
        line, average, rates = self.membership.line, self.average, self.rates.note(is_training)
        shapes = [band.shape for band in bands]
        label = zlib.crc32(repr((step, codec, share.dtype, shapes)).encode())

        def exchange(let_the_next_begin: Callable[[], None]) -> list[list[float]]:
            own = Effort(parcel.steps, self.site.ranks, float(norm.value()))
            if own.norm == math.inf and not share.isfinite().all():
                own = own._replace(norm=math.nan)
            notes = gather_numbers(line.groups[0], [label, is_training, *own, *rates])
            if any(Note.read(each).label != label for each in notes):
                raise RuntimeError("the sites are out of step: they send different parts")
            factor = factor_of(own, [Note.read(each).effort for each in notes])
            if isinstance(part, Fragment) and factor != 1:
                share.mul_(factor)
            if bands:
                arrival = average(share, shapes, codec, step)
                let_the_next_begin()
                arrival.wait()
            return notes

        self.under_way.append(Posted(parcel, line.begin(exchange), share, first, self.rates.own()))

    def _prepared(
        self,
        parcel: Parcel,
        part: Fragment,
        bands: list[Band],
        share: Tensor,
        first: int,
        step: int,
    ) -> Tensor:
        """What is sent for a share of the change. It is a copy, since the merge needs both."""
        site = self.site
        size = sum(band.size * site.tensor(band.number).itemsize for band in bands)
        self.plain_bytes += parcel.steps * size * 2 * (1 - 1 / max(self.membership.members, 1))
        # `synchronize` only averages, and so does an outer step for part of a very long change.
        is_stepped = parcel.due is not None and parcel.steps <= MOST_PERIODS * self.arguments.every
        gains, own = self.adaptation.gains(), slice(first, first + len(share))
        if is_stepped and any(band.number in gains for band in part.bands):
            momentum, anchor = part.fetched(part.momentum[own]), part.fetched(part.anchor[own])
            past = Past(part.bands, part.trust, momentum, anchor)
            return lengthen(site, bands, share, past, gains, self.arguments.shortfall_after(step))
        return share.clone()

    def merge_all(self) -> None:
        while self.under_way:
            self._merge_oldest()

    def _merge_oldest(self, waits: bool = True) -> bool:
        if is_through := self.is_through(self.under_way[0].errand, waits):
            self._merge(self.under_way.popleft())
        return is_through

    def is_through(self, errand: Errand, waits: bool) -> bool:
        with self.waiting():
            return self.membership.is_through(errand, waits)

    def _merge(self, posted: Posted) -> None:
        (part, sent, *_), errand, mean, first, rates = posted
        notes, own = [Note.read(each) for each in self.membership.result(errand)], self.arguments
        are_all_here = not any(each.is_training for each in notes)
        self._averaged = self._averaged + 1 if are_all_here else 0
        self.timetable.merged += 1
        self.rates.hear([each.rates for each in notes], rates)
        efforts = [each.effort for each in notes]
        if isinstance(part, Fragment) and not are_all_here:
            self.disagreement.note(part, mean, [e.norm * factor_of(e, efforts) for e in efforts])
        if self.site.replicas is not None:
            mean = self.site.total(pad(mean, (first, len(sent) - first - len(mean))))
        if isinstance(part, Averaging):
            return part.merge(mean, sent)
        # Sites agree on the count of outer steps, but not on the step once one of them has stopped.
        share = share_of(efforts, own.every)
        step = Step(own.outer_lr, own.momentum_after(self.timetable.outer_steps), share)
        # The notes tell this, so all sites agree on it, and no host waits for its GPU. Each rank
        # has those for its own share.
        if self.membership.most(is_broken([Note.read(each).effort for each in errand.result]))[0]:
            part.restore_the_weights()
            self.unreported += 1
        else:
            part.merge(mean, sent, None if are_all_here else step)
        self.timetable.outer_steps += 1

    def _review(self) -> None:
        """Reports skipped outer steps, and heals this site if it was their cause."""
        skips, self.unreported = self.unreported, 0
        if not skips:
            return
        self.timetable.skipped += skips
        self.site.clear_broken_optimizer_state()
        self.averaging.heal()
        is_sound = all(each.change().isfinite().all() for each in self.outer.fragments)
        if self.site.anywhere(not is_sound):
            self.outer.restore_the_weights()
            # A merge expects the weights to hold the change that was sent.
            for part, sent, *_ in self.parcels():
                if isinstance(part, Fragment):
                    part.write(part.fetched(part.anchor) - sent.nan_to_num(0, 0, 0))
        warnings.warn(
            f"DiLoCo skipped an outer step on all sites by step {self.timetable.step}, since a "
            f"site's weights were not finite or huge ({self.timetable.skipped} skipped so far)",
            RuntimeWarning,
            stacklevel=1,
        )
