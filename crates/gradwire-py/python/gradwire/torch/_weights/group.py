"""A process group of trainers and workers."""

import json
from typing import Any

import torch.distributed as dist

from .._channel.transport import Link, connect


def link_of(group: dist.ProcessGroup | None) -> Link:
    if (group := group or dist.group.WORLD) is None:
        raise RuntimeError("call torch.distributed.init_process_group before sending weights")
    return connect(group)


def roll_call(link: Link, number: int | None) -> dict[int, Any]:
    """Each worker's rank, and the number of its last update. A trainer gives None."""
    answers = map(json.loads, link.gather_bytes(json.dumps(number).encode(), limit=32))
    return {rank: answer for rank, answer in enumerate(answers) if answer is not None}
