"""Names what crosses between hosts uncompressed, from PyTorch's record of its latest calls."""

import contextlib
import re
import time
from collections import Counter

import torch.distributed as dist

from .._private_torch import recorded_calls
from .crossings import Tally, has_met_another_host, hosts_of

Calls = Counter[tuple[str, str, str]]
"""The bytes of the tensors, by the call's name, its group, and its cause."""
INSIDE_HOSTS = "Keep that inside hosts, and replicas across them"
CAUSES = {
    "send|recv": f"pipeline stages or ring attention. {INSIDE_HOSTS}",
    "all_?to_?all": f"experts or sequence parallelism. {INSIDE_HOSTS}",
    "broadcast": "weights or buffers that differ between ranks. Seed all ranks alike, and give DDP "
    "forward_sync_buffers=False if each may keep its own buffers",
    "all_?gather|reduce_scatter": f"tensor parallelism, or sharded weights. {INSIDE_HOSTS}",
    "all_?reduce": f"tensor parallelism, or a mean that the script takes itself. {INSIDE_HOSTS}, "
    "or call gradwire.torch.all_reduce",
}
"""By a pattern for the name of the call."""
WORTH_NAMING = 0.1
LEAST_NAMED = 10**6
UNRECORDED = (
    "this rank's record of calls does not explain what is not compressed. That may be pipeline "
    f"stages, or another library's traffic. {INSIDE_HOSTS}"
)
UNSEEN = (
    "the traffic between hosts is not on this job's TCP sockets, as with RDMA, so the ratio "
    "counts only what gradwire sends"
)


def notes(tally: Tally, began: int) -> list[tuple[str, str]]:
    """`tally` is one rank's, and `began` is when it did, in nanoseconds since the epoch."""
    is_little = tally.is_seen and tally.sent and tally.uncompressed < WORTH_NAMING * tally.carried
    calls: Calls = Counter()
    covered = 0.0
    if dist.is_initialized() and (tally.sent or has_met_another_host()) and not is_little:
        # The store that knows the hosts is gone if the rank that holds it has ended.
        with contextlib.suppress(dist.DistError):
            calls, covered = _crossing_calls(began)
    recorded = sum(calls.values())
    # A ring of n ranks on a host takes about 1/n of their tensors across.
    is_unseen = (tally.sent > 0 and not tally.is_seen) or recorded > 100 * tally.carried
    found = [("not seen", UNSEEN)] * is_unseen
    whole = max(recorded, covered * tally.uncompressed)
    for (call, group, cause), size in calls.most_common():
        if size > WORTH_NAMING * max(whole, covered * tally.sent):
            found.append(
                (f"{call} of {group}", f"{size / whole:.0%} of what is not compressed: {cause}")
            )
    # No call sends more than twice its tensors.
    is_unexplained = not found or 2 * recorded < covered * tally.uncompressed
    if is_unexplained and not is_little and tally.uncompressed > LEAST_NAMED:
        found.append(("not on record", UNRECORDED))
    return found


def _crossing_calls(began: int) -> tuple[Calls, float]:
    """Also gives the share of the time that the record covers."""
    recorded, now = [*recorded_calls()], time.time_ns()
    calls = [each for each in recorded if each.time >= began]
    hosts = hosts_of({rank for each in calls for rank in each.ranks}) if calls else {}
    sizes: Calls = Counter()
    for call in calls:
        # A channel's messages are bytes, and so are pickled objects.
        if call.dtype == "Byte" or len({hosts[each] for each in call.ranks if each in hosts}) < 2:
            continue
        for pattern, cause in CAUSES.items():
            if name := re.search(pattern, call.name):
                sizes[name[0], call.group, cause] += call.size
                break
    oldest = max(min((each.time for each in recorded), default=now), began)
    return sizes, (now - oldest) / max(now - began, 1)
