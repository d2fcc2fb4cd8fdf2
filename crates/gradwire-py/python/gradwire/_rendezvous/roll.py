"""The one record at the meeting point, and the rule for who may begin the job's next round.

A member calls only once it has hung up, which stops its round's outer steps on all sites. So a
member may begin the next round. Any other site must first see the members fall quiet for longer
than they go on without the meeting point.
"""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from .doors import Address, Answer

MOST_SITES, MOST_BYTES = 64, 2**20


class Times(NamedTuple):
    """All waits follow from `timeout`, the most that a silent site costs the others."""

    timeout: float

    @property
    def silence(self) -> float:
        """A site that is silent for this long is lost, and so is a round's hold on the job."""
        return self.timeout / 2

    @property
    def moment(self) -> float:
        """Long enough for a site that is there to be heard."""
        return min(self.timeout / 6, 2)


class Caller(NamedTuple):
    """A site that asks to be in the next round."""

    door: Address
    job: str
    """A digest of its model's shapes and its arguments."""
    reaches: dict[str, bool]


class Roll(NamedTuple):
    round: str
    """A random name, which is empty until the server has seen a round."""
    members: dict[str, Address]
    facts: dict[str, Any]
    """What all sites must have alike."""
    beats: int
    """Rises while the members reach the meeting point."""
    callers: dict[str, Caller]

    def to_json(self) -> bytes:
        if len(text := json.dumps(self, separators=(",", ":")).encode()) > MOST_BYTES:
            raise ValueError(f"the list of sites has {len(text)} bytes, over {MOST_BYTES}")
        return text

    @staticmethod
    def from_json(text: bytes | None) -> "Roll":
        if text is None or len(text) > MOST_BYTES:
            return Roll("", {}, {}, 0, {})
        round, members, facts, beats, callers = json.loads(text)
        members = {name: tuple(door) for name, door in members.items()}
        callers = {name: Caller(tuple(door), *rest) for name, (door, *rest) in callers.items()}
        return Roll(round, members, facts, beats, callers)


def next_members(
    roll: Roll,
    own: str,
    former: Mapping[str, Address],
    answers: Mapping[str, Answer],
    quiet: float,
    times: Times,
) -> list[str]:
    """The sites with which `own` may begin a round now, if any.

    `former` are the members as far as it knows, `answers` what it has heard at the other sites'
    doors, and `quiet` the seconds since it saw the round or its beats change.
    """
    callers = roll.callers
    others = [name for name in {**former, **callers} if name != own]
    if any(name not in answers for name in others):
        return []
    here = [own, *(name for name in others if answers[name] is Answer.HERE)]
    if any(name not in callers for name in here):
        return []
    here = [name for name in here if callers[name].job == callers[own].job]
    if any(b not in callers[a].reaches for a in here for b in here if a != b):
        return []
    # Members come first, so that a new site with a bad link displaces none of them.
    chosen: list[str] = []
    for name in here:
        if all(callers[name].reaches[each] and callers[each].reaches[name] for each in chosen):
            chosen.append(name)
    living = [name for name in former if answers.get(name) is not Answer.GONE]
    if own in roll.members:
        # The smaller side of a partition lets the larger go first.
        is_most = 2 * len({*chosen} & {*living}) > len(living)
        must_wait = 0 if is_most else 2 * times.moment
    else:
        must_wait = times.moment if {*living} <= {*here} else times.timeout
    return chosen[:MOST_SITES] if quiet >= must_wait else []
