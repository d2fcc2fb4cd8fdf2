"""Decides when the changes of mirrored weights cross the link, and sends them.

Their sizes depend on the values, so the ranks must tell each other those first, and the host must
wait to hear them. Small layers share that wait: the changes of a *window* of layers that followed
each other in the last forward pass travel together, one window ahead of their use.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..._gradwire import Among
from .mirror import Changes, Mirror, Section
from .transport.link import SEND, Letters

WINDOW_BYTES = 2**26
"""Of one rank's own shards. While it packs them, a GPU holds them and their bases."""
WINDOW_LAYERS = 32


@dataclass
class Window:
    last: Mirror
    is_followed: bool = False
    """Whether the window after it has been sent."""


class Windows:
    """All ranks make the same calls, and so come to the same windows."""

    def __init__(self) -> None:
        self._numbers: dict[Mirror, int] = {}
        self._after: dict[Mirror, Mirror] = {}
        """For each mirror, the next one in the last forward pass that used it."""
        self._sent: dict[Mirror, Window] = {}
        """Those whose changes this forward pass has sent ahead of their gathers."""
        self._for_backward: set[Mirror] = set()
        self._is_in_pass = False
        self._previous: Mirror | None = None

    def mark_pass(self, begins: bool) -> None:
        """A model's forward pass begins or ends. Between passes, its weights may change."""
        if self._previous:
            self._after.pop(self._previous, None)
        self._is_in_pass, self._previous = begins, None
        self._sent.clear()

    def pass_over(self, mirror: Mirror) -> None:
        """Its weights were gathered in another way."""
        self._for_backward.discard(mirror)

    def gather(
        self, mirror: Mirror, shard: Tensor, whole: Tensor, in_backward: bool, section: Section
    ) -> tuple[int, int]:
        """Runs in order with the current stream. Returns the bytes between and inside hosts."""
        self._numbers.setdefault(mirror, len(self._numbers))
        # The backward pass needs the weights that the forward pass had.
        if in_backward and mirror in self._for_backward:
            self._for_backward.remove(mirror)
            return 0, mirror.fill(whole, None, section)
        shard, looks_ahead = shard.view(torch.uint8), self._is_in_pass and not in_backward
        window, between = self._sent.pop(mirror, None), 0
        if window is None:
            shards = self._window({mirror: shard}, mirror) if looks_ahead else {mirror: shard}
            sent = self._send(shards, section)
            if sent is None and (sent := self._send({mirror: shard}, section)) is None:
                raise RuntimeError("the ranks gather the weights of different modules")
            between = sent
            del self._sent[mirror], shards
        inside = mirror.fill(whole, shard, section)
        if window and not window.is_followed:
            window.is_followed = True
            between += self._send(self._window({}, window.last), section) or 0
        if looks_ahead:
            if self._previous:
                self._after[self._previous] = mirror
            self._previous = mirror
        if not in_backward:
            self._for_backward.add(mirror)
        return between, inside

    def _window(self, shards: dict[Mirror, Tensor], last: Mirror) -> dict[Mirror, Tensor]:
        """Adds the mirrors that follow `last`, with this rank's shard of each, while they fit."""
        room = WINDOW_BYTES - sum(mirror.shard_bytes for mirror in shards)
        while (mirror := self._after.get(last)) and len(shards) < WINDOW_LAYERS:
            is_alike = (mirror.link.group, mirror.link.device) == (
                last.link.group,
                last.link.device,
            )
            is_due = mirror not in shards and mirror not in self._sent
            if not (is_alike and is_due and mirror.shard_bytes <= room and mirror.peek):
                break
            if (shard := mirror.peek()) is None or len(shard) != mirror.shard_bytes:
                break
            shards[mirror], last, room = shard, mirror, room - mirror.shard_bytes
        return shards

    def _send(self, shards: dict[Mirror, Tensor], section: Section) -> int | None:
        """Returns the bytes that this rank sends, or None if the ranks' copies are out of step."""
        if not shards:
            return 0
        link = next(iter(shards)).link
        if link.side is not None:
            link.side.wait_stream(torch.cuda.current_stream(link.device))
            for shard in shards.values():
                shard.record_stream(link.side)
        with torch.cuda.stream(link.side):
            sent = self._exchange(shards, section)
        if sent is not None:
            self._sent.update(dict.fromkeys(shards, Window(next(reversed(shards)))))
            return sent
        # An error has cut a gather short on some ranks, so all will send whole shards again.
        for mirror in self._numbers:
            mirror.version, mirror.pending = 0, []
        for stale in self._after, self._sent, self._for_backward:
            stale.clear()
        return None

    def _exchange(self, shards: dict[Mirror, Tensor], section: Section) -> int | None:
        first, versions = next(iter(shards)), [mirror.version for mirror in shards]
        link, facts = first.link, hash((*map(self._numbers.get, shards), *versions))
        with section("encode"):
            encodings = [mirror.encode(shard) for mirror, shard in shards.items()]
        with section(SEND):
            rest = encodings[0].size.new_full([1 + WINDOW_LAYERS - len(shards)], facts)
            told = link.gather_tensor(torch.cat([*(each.size for each in encodings), rest]))
            *all_sizes, all_facts = told.view(link.ranks, -1).T.tolist()
        if {*all_facts} != {facts}:
            return None

        sends: Letters = []
        receives: Letters = []
        arrivals = []
        for (mirror, shard), encoding, sizes in zip(
            shards.items(), encodings, all_sizes, strict=False
        ):
            same, mirror.version = encoding.size_if_unchanged if mirror.version else -1, 0
            if sizes[link.rank] != same:
                with section("encode"):
                    packed = encoding.packed(sizes[link.rank])
                    mirror.store([(link.rank, shard)])
                sends += [(relay, packed) for relay in mirror.own_relays]
            lengths = {owner: sizes[owner] for owner in mirror.others if sizes[owner] != same}
            parts = shard.new_empty(sum(lengths.values())).split([*lengths.values()])
            arrivals.append(dict(zip(lengths, parts, strict=True)))
            receives += arrivals[-1].items()
        with section(SEND):
            link.trade(sends, receives, (first.schedule, Among.Hosts))
        arrived = torch.cuda.current_stream(link.device).record_event() if link.on_gpu else None
        for mirror, version, by_owner in zip(shards, versions, arrivals, strict=True):
            mirror.pending.append(Changes(by_owner, version > 0, arrived))
            mirror.version = version + 1
        return sum(len(packed) for _, packed in sends)
