"""Sites that come and go. Whenever one does, the others hang up and begin a new round."""

import atexit
import functools
import math
from collections.abc import Sequence
from datetime import timedelta
from time import monotonic
from typing import Any

import torch.distributed as dist

from ..._rendezvous.board import Board
from ..._rendezvous.roll import Times
from ..._rendezvous.seat import Seat, first_contact
from .._channel.transport import connect
from .._private_torch import gloo_group
from .admission import connect_to
from .line import Errand, Line, Parted, gather_numbers
from .membership import Meeting, Membership, News
from .notice import Notice
from .site import Site

PULSE_SECONDS = 0.1
MOST_GROWTH = 4
"""One site's edit goes to all. One that makes the weights this many times as large must not."""


class Elastic(Membership):
    """The site's first rank has its seat at the rendezvous. Each shard's rank talks with the same
    shard's on the other sites. Under DDP only the first rank talks, so sites may differ in size."""

    keeps_time = False

    def __init__(
        self,
        site: Site,
        address: str,
        facts: dict[str, Any],
        timeout: float,
        least_sites: int,
        every: int,
    ) -> None:
        super().__init__(site, None)
        self.speakers, self.times, self.every, self._round = 1, Times(timeout), every, ""
        self._board = Board(address, self.times.silence)
        self._seat: Seat | None = None
        first_contact(self._board, timeout)
        self._awake_at, self._stride = monotonic(), 0.0
        self._told = self._heard = News()
        self._has_met = False
        self.notice = Notice(timeout)
        facts = facts | {
            "timeout": timeout,
            "their mesh": [] if site.replicas else [group.size() for group in self.inside],
        }
        self._make_seat = functools.partial(
            Seat, self._board, facts, self.times, least_sites, self._is_awake
        )
        # The newest runs first, so the threads are told before anything waits for them.
        atexit.register(self.close)

    def enter(self) -> Meeting:
        # A site that is cut off must not go on for long, as if it were the job.
        self.steps_left = min(self.steps_left, self.every)
        self.line = line = Line(self.site.device)
        self._told, self._heard, self._has_met = News(), News(), False
        yield (call := line.begin(lambda _: self._call(line)))
        round, rank, members = self._of_the_first(call.result, self.inside)
        yield line.begin(lambda _: self._connect(line, round, rank, members))
        self._round, self.members, self.steps_left = round, members, math.inf

    def _call(self, line: Line) -> tuple[str, int, int] | None:
        if any(group.rank() for group in self.inside):
            return None
        self._seat = seat = self._seat or self._make_seat()
        roll = seat.call(line.pause)

        def has_pulse() -> bool:
            return line.begun_everywhere < math.inf

        def keep() -> None:
            raise Parted(seat.keep(line.pause, has_pulse, lambda: self._has_met))

        line.beside(keep)
        return roll.round, list(roll.members).index(seat.name), len(roll.members)

    def _connect(self, line: Line, round: str, rank: int, members: int) -> None:
        if self.site.replicas and self.site.replicas.rank():
            # This rank is alone in its errands, and takes their results from the first.
            store = dist.HashStore()  # type: ignore[attr-defined]
            line.add(gloo_group(store, 0, 1, timedelta(days=1), "localhost"))
            return
        lane = [] if self.site.replicas else [group.rank() for group in self.inside]
        # The pulse has connections of its own, where it does not queue behind the weights.
        for use in "errands", "pulse":
            connect_to(line, self._board, f"{round} {lane} {use}", rank, members)
        line.set(begun_everywhere=line.begun, ended_everywhere=line.begun)
        line.beside(lambda: self._beat(line))

    def _beat(self, line: Line) -> None:
        """Tells the other sites how far this one is, and hears the same, until one falls silent."""
        while True:
            own = line.begun, line.ended
            unheld = monotonic() - self._seat.held_at if self._seat else 0
            rows = gather_numbers(line.groups[1], [*own, *self._told[:2], unheld])
            begun, ended, steps, horizons, unhelds = zip(*rows, strict=True)
            if min(unhelds) > self.times.silence:
                raise Parted("no site reaches the rendezvous, so others may have taken the job")
            if max(begun) > line.begun and not self._is_awake():
                raise Parted("the other sites are waiting, and this one takes no steps")
            with line.changed:
                line.pause(0)
                self._heard = News(int(max(steps)), int(max(horizons)))
                line.set(begun_everywhere=min(begun), ended_everywhere=min(ended))
            line.wait(lambda own=own: own != (line.begun, line.ended), PULSE_SECONDS)  # type: ignore[misc]

    def _is_awake(self) -> bool:
        return monotonic() - self._awake_at < self.times.silence + 2 * self._stride

    def begin_round(self) -> str:
        self._has_met, self.steps_left = True, math.inf
        self.site.weights.most_growth = MOST_GROWTH
        return self._round

    def news(self, step: int, has_change: bool) -> News:
        self._stride, self._awake_at = monotonic() - self._awake_at, monotonic()
        self.steps_left -= 1
        self.notice.hold_back(has_change)
        if self._has_met:
            self._told = self._told._replace(step=step)
        is_parted = self.line.failure is not None
        step, horizon, *flags = self.most(*self._heard[:2], is_parted, self.notice.is_given)
        return News(step, horizon, *map(bool, flags))

    def call_turns(self, horizon: int) -> None:
        self._told = self._told._replace(horizon=horizon)

    def is_through(self, errand: Errand, waits: bool) -> bool:
        line = errand.line
        while True:
            self._awake_at = monotonic()
            # Whatever else is raised would be raised again in every round.
            if line.failure and not isinstance(line.failure, Parted | OSError | RuntimeError):
                raise line.failure
            has_failed = line.failure is not None
            is_pending, has_failed_here = self.most(not errand.is_through(), has_failed)
            if is_pending and has_failed_here:
                raise Parted
            if not is_pending or not waits:
                return not is_pending
            with line.changed:
                line.changed.wait_for(lambda: errand.is_through() or line.failure, PULSE_SECONDS)

    def result(self, errand: Errand) -> Any:
        return self._of_the_first(errand.result, self.inside if self.site.replicas else [])

    @staticmethod
    def _of_the_first(own: Any, groups: Sequence[dist.ProcessGroup]) -> Any:
        for group in groups:
            own = connect(group).gather_json(own)[0]
        return own

    def hang_up(self) -> None:
        self.line.hang_up(Parted("this site has hung up"))

    def close(self) -> None:
        atexit.unregister(self.close)
        if self._seat:
            self._seat.door.close()
        self.hang_up()
        self.members = 0
        self.notice.hold_back(False)

    def leave(self) -> None:
        self.close()
        self.notice.pass_on()
