"""What one site does at the meeting point: it calls for a round, and keeps it alive."""

import hashlib
import json
import math
import secrets
import time
import warnings
from collections.abc import Callable
from time import monotonic
from typing import Any

from .board import Board
from .doors import Answer, Door, Knocks
from .roll import MOST_SITES, Caller, Roll, Times, next_members

Pause = Callable[[float], None]
"""Sleeps, and raises if the caller no longer cares for the result."""


class Seat:
    def __init__(
        self,
        board: Board,
        facts: dict[str, Any],
        times: Times,
        least_sites: int,
        is_awake: Callable[[], bool],
    ) -> None:
        self.board, self.facts, self.times, self.least_sites = board, facts, times, least_sites
        self.name, self.is_awake = secrets.token_hex(8), is_awake
        self.job = hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]
        self.door = Door(board.own_host(), self.name, is_awake)
        self.roll = Roll.from_json(None)
        """The last round that this site was in."""
        self.held_at = -math.inf
        """The last time at which that round was sure to be the job."""

    def call(self, pause: Pause) -> Roll:
        """Waits until this site is in a new round."""
        times, knocks = self.times, Knocks(self.times.moment)
        began = quiet_since = monotonic()
        seen, called_in, read_at, rest, misfit_since = None, None, -math.inf, times.moment, math.inf
        while True:
            try:
                read_before, read_at = read_at, monotonic()
                roll, token = self.board.read()
                if self.name in roll.members and roll.round != self.roll.round:
                    self.roll, self.held_at = roll, read_before
                    return roll
                if called_in not in (None, roll.round):
                    # A site that is left out again and again must not keep the others meeting.
                    pause(rest)
                    called_in, rest = None, min(2 * rest, times.timeout)
                    continue
                if seen != (roll.round, roll.beats):
                    seen, quiet_since = (roll.round, roll.beats), monotonic()
                former = roll.members or self.roll.members
                doors = {**former, **{name: each.door for name, each in roll.callers.items()}}
                answers = knocks.at({name: doors[name] for name in doors.keys() - {self.name}})
                is_running = any(answers.get(name) is Answer.HERE for name in roll.members)
                misfit = is_running and self._misfit(roll)
                # The members may be about to make the same change.
                misfit_since = min(misfit_since, read_at) if misfit else math.inf
                if read_at - misfit_since > 2 * times.moment:
                    raise ValueError(misfit)
                if not misfit and self.is_awake():
                    new = self._with_own_call(roll, answers)
                    quiet = read_at - quiet_since
                    chosen = next_members(new, self.name, former, answers, quiet, times)
                    if chosen and (len(chosen) >= self.least_sites or self.roll.round):
                        members = {name: new.callers[name].door for name in sorted(chosen)}
                        new = Roll(secrets.token_hex(8), members, self.facts, 0, {})
                    if new != roll and self.board.replace(token, new):
                        called_in = roll.round
                        continue
                lost = [doors[name][0] for name in answers if answers[name] is Answer.SILENT]
                cause = (
                    f"it cannot reach those at {', '.join(lost)}" if lost else "they are not there"
                )
            except OSError as error:
                seen, called_in, cause = None, None, f"the rendezvous does not serve it: {error}"
            if monotonic() - began > 2 * times.timeout:
                began = math.inf
                warnings.warn(f"this site waits for the others, since {cause}", stacklevel=1)
            pause(times.moment / 20)

    def _with_own_call(self, roll: Roll, answers: dict[str, Answer]) -> Roll:
        reaches = {name: answer is Answer.HERE for name, answer in answers.items()}
        callers = {n: each for n, each in roll.callers.items() if answers.get(n) is not Answer.GONE}
        return roll._replace(
            callers={**callers, self.name: Caller(self.door.address, self.job, reaches)}
        )

    def _misfit(self, roll: Roll) -> str | None:
        for name, theirs in roll.facts.items():
            if (own := self.facts.get(name)) != theirs:
                return f"the sites differ in {name}: the job has {theirs}, and this site has {own}"
        is_full = len(roll.members) >= MOST_SITES and self.name not in roll.members
        return f"the job has {MOST_SITES} sites, which is the most" if is_full else None

    def keep(
        self, pause: Pause, is_connected: Callable[[], bool], is_open: Callable[[], bool]
    ) -> str:
        """Holds the job for this round, and tells why the round must end."""
        own, knocks = self.roll, Knocks(self.times.moment)
        beats, read_at = None, -math.inf
        while True:
            read_before, read_at = read_at, monotonic()
            is_held = read_at - self.held_at < self.times.silence
            try:
                roll, token = self.board.read()
                if not roll.round and is_held:
                    roll, beats = own._replace(callers=roll.callers), own.beats
                if roll.round not in ("", own.round) or roll.callers.keys() & own.members:
                    return "another site has left the round"
                # One member's beat serves all.
                if roll.round and beats not in (None, roll.beats):
                    self.held_at, beats = max(self.held_at, read_before), roll.beats
                elif roll.round and self.board.replace(token, roll._replace(beats=roll.beats + 1)):
                    self.held_at, beats = read_at, roll.beats + 1
                if not is_connected():
                    others = {name: own.members[name] for name in own.members.keys() - {self.name}}
                    if {*knocks.at(others).values()} - {Answer.HERE} or not self.is_awake():
                        return "a site was lost while the sites connected"
                elif is_open() and Answer.HERE in knocks.at(self._fit_callers(roll)).values():
                    return "a site wants to join"
            except OSError as error:
                beats = None
                # While no server runs, no other round can begin.
                if isinstance(error, ConnectionRefusedError) and is_held:
                    self.held_at = read_at
            pause(self.times.moment / 4)

    def _fit_callers(self, roll: Roll) -> dict[str, tuple[str, int]]:
        return {
            name: each.door
            for name, each in roll.callers.items()
            if each.job == self.job and all(map(each.reaches.get, roll.members))
        }


def first_contact(board: Board, seconds: float) -> None:
    """The rendezvous may be started at the same time as the sites."""
    deadline = monotonic() + seconds
    while True:
        try:
            board.read()
            return
        except PermissionError:
            raise
        except OSError as error:
            if monotonic() > deadline:
                raise ConnectionError(
                    f"cannot reach a rendezvous at {board.address}: {error}. Start `gradwire "
                    "rendezvous` there, with --bind if the sites are on other machines"
                ) from None
        time.sleep(0.2)
