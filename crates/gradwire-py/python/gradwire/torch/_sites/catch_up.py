"""Brings the sites of a new round to the state of the one that is furthest on."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from .averaging import Averaging, numbers_in
from .membership import Meeting, Membership
from .outer import Outer
from .timetable import Timetable

NEW, HAS_WEIGHTS, LOADED, RUNNING = range(4)
"""Where a site's state comes from."""


class Group(Protocol):
    """The part of `Peers` that is used here."""

    def gather(self, own: Any) -> list[Any]: ...
    def check_alike(self, facts: Mapping[str, Any]) -> None: ...
    def fetch(self, tensors: Sequence[Tensor], leader: int, asks: bool) -> dict[int, Tensor]: ...
    def align(self, tensors: Sequence[Tensor]) -> None: ...


class Card(NamedTuple):
    """What a site tells the others. Of two cards, the greater belongs to the site further on."""

    outer_steps: int
    step: int
    origin: int
    synchronized: int
    skipped: int
    unmerged: list[list[int | None]]
    wanted: list[int]
    changed: list[int]
    history: list[Any]
    """Sites that agree in this have merged the same turns, so their states need no comparing."""
    rates: list[float]

    def age(self) -> tuple[Any, ...]:
        return self[:-3]


class CatchUp:
    """No outer step is taken meanwhile, so the state stays still while the sites go on stepping."""

    def __init__(
        self,
        outer: Outer,
        averaging: Averaging,
        timetable: Timetable,
        membership: Membership,
        peers: Group,
        inside: Sequence[Group],
    ) -> None:
        self.site, self.outer, self.averaging = outer.site, outer, averaging
        self.timetable, self.membership = timetable, membership
        self.peers, self.inside = peers, inside
        self._kept: list[Tensor] = []
        self._arrived: dict[int, Tensor] = {}

    def run(self, origin: int, unmerged: list[list[int | None]]) -> Meeting:
        """Tells whether all sites have loaded the same moment, and so can go on exactly from it."""
        site, outer, timetable = self.site, self.outer, self.timetable
        own, rates = self._card(origin, unmerged), timetable.rates.own()
        cards = [Card(*each) for each in (yield from self._gather(own))]
        leader = max(range(len(cards)), key=lambda index: cards[index].age())
        job, is_resumed = cards[leader], False
        if own.outer_steps < job.outer_steps:
            self.membership.steps_left = 0
        if not timetable.round or any(each.history != own.history for each in cards):
            asks = not timetable.round or own.history != job.history
            has_news = yield from self._fetch([*outer.anchors, *outer.momenta], leader, asks)
            is_behind = bool(site.anywhere(has_news))
            is_anyone_behind = any((yield from self._gather(is_behind)))
            is_out_of_step = origin != LOADED or any(each.age() != own.age() for each in cards)
            is_resumed = not site.anywhere(is_anyone_behind or is_out_of_step)
            stay = {*site.trained, *itertools.chain(*(e.changed for e in cards if is_resumed))}
            others = [each for index, each in enumerate(site.tensors()) if index not in stay]
            yield from self._fetch(others, leader, asks)
            if asks:
                self._take(job, is_behind)
        timetable.synchronized = job.synchronized
        timetable.go_on_from(max((yield from self._gather(timetable.step))))
        timetable.rates.hear([each.rates for each in cards], rates)
        return is_resumed

    def _card(self, origin: int, unmerged: list[list[int | None]]) -> Card:
        site, own = self.site, self.timetable
        if origin == NEW:
            # The user may have loaded weights into the model since DiLoCo was made.
            origin = HAS_WEIGHTS if site.anywhere(site.weights.peek()[0].any()) else NEW
            self.outer.anchor_at_the_weights()
        elif origin == LOADED:
            site.weights.look()
            site.others.look()
        site.copies.search()
        self.outer.wait_for_copies()
        age = own.outer_steps, own.step, origin, own.synchronized, own.skipped, unmerged
        changed = numbers_in(self.averaging.changed | site.edited)
        rates = own.rates.note(is_training=True)
        return Card(*age, self.averaging.wanted(), changed, [own.round, own.merged], rates)

    def _gather(self, own: Any) -> Meeting:
        return self.membership.ask(lambda: self.peers.gather(own))

    def _fetch(self, tensors: list[Tensor], leader: int, asks: bool) -> Meeting:
        """Sets aside the leader's values, and tells whether an anchor is among them."""
        first = len(self._kept)
        self._kept += tensors

        def fetch() -> bool:
            found = self.peers.fetch(tensors, leader, asks)
            self._arrived |= {first + index: values for index, values in found.items()}
            return any(place in self.site.trained for place in self._arrived)

        return self.membership.ask(fetch)

    def _take(self, job: Card, is_behind: bool) -> None:
        """Nothing changes until all has arrived, so a state never claims what it lacks."""
        site, timetable, averaging = self.site, self.timetable, self.averaging
        for inside in self.inside:
            # Ranks at different steps would start different collectives, and hang.
            inside.check_alike({"the step of their loaded state": job.step, "its age": job[0]})
        site.reshard()
        for place, values in self._arrived.items():
            self._kept[place].copy_(values)
        if site.replicas and self.membership.speakers == 1:
            self.inside[0].align(self._kept)
        if is_behind:
            site.weights.edited.zero_()
            self.outer.restore_the_weights()
            timetable.unsent = [0] * len(timetable.unsent)
            # This step's gradients belong to the weights that were replaced.
            for gradient in (each.grad for each in site.parameters if each.grad is not None):
                gradient.zero_()
        timetable.outer_steps, timetable.skipped = job.outer_steps, job.skipped
        timetable.jump_to(job.step if is_behind else max(job.step, timetable.step))
        averaging.changed[job.changed] = True
        averaging.want(job.wanted)
        averaging.note_sound()
        site.others.accept()
