"""Counts all that this process sends between hosts: what the channels send, and what its sockets
carry. The difference crosses uncompressed."""

import contextlib
import operator
import os
import socket
import struct
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch.distributed as dist

from ..._gradwire import Pace, Recipe, Vote
from .._private_torch import Store, default_store
from .call import Entry, Policy

FIRST_FREE_PORT = 1024
"""A connection to a lower port, such as that of HTTPS, is not between ranks."""
TCP_INFO = struct.Struct("=128xQ8xI52xQQ")
"""The bytes received, not sent yet, sent, and sent again, in `struct tcp_info` of Linux 4.19."""


class Tally(NamedTuple):
    """Bytes of one rank, or the sum of several ranks'."""

    sent: float = 0
    """What the channels sent to other hosts."""
    inside: float = 0
    """What they sent inside the host."""
    plain: float = 0
    """What PyTorch would have sent to other hosts in place of `sent`."""
    carried: float = 0
    """What the sockets to other hosts carried: the mean of both directions, since a broadcast or
    a ring may only reach this rank, or only leave it."""

    def plus(self, other: "Tally") -> "Tally":
        return Tally(*map(operator.add, self, other))

    def since(self, earlier: "Tally") -> "Tally":
        return Tally(*map(operator.sub, self, earlier))

    @property
    def is_seen(self) -> bool:
        """Whether TCP carries the job's traffic. Some of what was sent may still be queued."""
        return self.carried > self.sent / 2

    @property
    def uncompressed(self) -> float:
        return max(self.carried - self.sent, 0)

    @property
    def ratio(self) -> float:
        return (self.plain + self.uncompressed) / (self.sent + self.uncompressed)


_counts = [0.0, 0.0, 0.0]
_by_socket: dict[str, float] = {}
"""A socket that is closed keeps the count that was last read."""
replayed: list[Callable[[], tuple[float, float, float]]] = []
"""Each gives what a channel's CUDA graphs have sent, which no call of `count` tells."""


def count(sent: float, inside: float, plain: float) -> None:
    _counts[0] += sent
    _counts[1] += inside
    _counts[2] += plain


def tally() -> Tally:
    """Since the process began."""
    with contextlib.suppress(OSError):
        for descriptor in os.listdir("/proc/self/fd"):
            with contextlib.suppress(OSError, struct.error):
                name = os.readlink(f"/proc/self/fd/{descriptor}")
                if name.startswith("socket:") and (carried := _carried(int(descriptor))):
                    _by_socket[name] = carried
    sent, inside, plain = map(sum, zip(_counts, *(each() for each in replayed), strict=True))
    return Tally(sent, inside, plain, sum(_by_socket.values()))


def has_met_another_host() -> bool:
    return bool(_by_socket)


def _carried(descriptor: int) -> float:
    # Told that a socket does not block, Python leaves its mode alone.
    borrowed = socket.socket(
        socket.AF_INET6, socket.SOCK_STREAM | socket.SOCK_NONBLOCK, 0, descriptor
    )
    try:
        info = borrowed.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, TCP_INFO.size)
        crosses = is_between_hosts(borrowed.getsockname()[:2], borrowed.getpeername()[:2])
    finally:
        borrowed.detach()
    received, queued, sent, repeated = TCP_INFO.unpack(info)
    return float(received + queued + sent - repeated) / 2 if crosses else 0


def is_between_hosts(own: tuple[str, int], peer: tuple[str, int]) -> bool:
    """By the address and the port of each end of a connection."""
    is_local = own[0] == peer[0] or peer[0].removeprefix("::ffff:").startswith("127.")
    return not is_local and min(own[1], peer[1]) >= FIRST_FREE_PORT


def vote_on(facts: Iterable[tuple[str, int]] = ()) -> Vote:
    """The vote of any collective finds the hosts, and names a fact or version that differs."""
    recipe = Recipe(Policy("exact"), "float32", [Entry((1,), 0)], "all_reduce", False, False)
    return Vote(recipe, Pace(1), (0, 0), list(facts))


def job_store() -> Store:
    """Our keys in the job's store, which torchrun may keep when it restarts the ranks."""
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return default_store(f"gradwire {attempt}")


def tell_host() -> None:
    """Lets any rank look up this one's host, without a collective."""
    job_store().set(f"host of {dist.get_rank()}", vote_on().message.hex())


def hosts_of(ranks: Iterable[int]) -> dict[int, int]:
    """The host of each of these global ranks that has told it."""
    store, keys = job_store(), {rank: f"host of {rank}" for rank in ranks}
    if not store.check([*keys.values()]):
        keys = {rank: key for rank, key in keys.items() if store.check([key])}
    votes = b"".join(store.multi_get([*keys.values()])).decode() if keys else ""
    return dict(zip(keys, vote_on().count(bytes.fromhex(votes)) if keys else [], strict=True))
