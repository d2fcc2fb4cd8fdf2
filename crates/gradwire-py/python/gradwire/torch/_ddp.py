"""What the hook must know of DDP and is not told: its group, its model, and where a step ends."""

import gc
import weakref
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


class Wrapper(NamedTuple):
    ddp: Callable[[], DistributedDataParallel | None] | None
    """A weak reference, or None if no DDP was found."""
    subgroup: dist.ProcessGroup | None
    """DDP's group, unless that has all ranks."""
    world: object


class Wrappers:
    """Finds the DDP that a parameter belongs to. A hook is given no reference to it, so this asks
    the garbage collector for all of them, once for each model."""

    def __init__(self) -> None:
        self.known: dict[int, Wrapper] = {}

    def of(self, parameter: torch.Tensor, needs_group: bool) -> Wrapper:
        known = self.known.get(id(parameter))
        if known and known.world is dist.group.WORLD and (known.ddp is None or known.ddp()):
            return known
        found = wrappers_of(parameter)
        if needs_group and len({tuple(_ranks(ddp.process_group)) for ddp in found}) > 1:
            raise ValueError(
                "a parameter is in several DistributedDataParallel models with different groups; "
                "give each its own State(process_group=...)"
            )
        if not found:
            return self.known.setdefault(id(parameter), Wrapper(None, None, dist.group.WORLD))
        ddp = min(found, key=lambda ddp: str(ddp.process_group.group_name))
        has_all = ddp.process_group.size() == dist.get_world_size()
        wrapper = Wrapper(
            weakref.ref(ddp), None if has_all else ddp.process_group, dist.group.WORLD
        )
        self.known.update(dict.fromkeys(map(id, ddp.parameters()), wrapper))
        return wrapper


def wrappers_of(parameter: torch.Tensor) -> list[DistributedDataParallel]:
    found = _tracked_wrappers_of(parameter)
    if not found and gc.get_freeze_count():
        # The collector does not report objects that the program has frozen.
        gc.unfreeze()
        found = _tracked_wrappers_of(parameter)
        gc.freeze()
    if len(found) > 1:
        # An earlier DDP of the same model may be garbage that is not collected yet.
        del found
        gc.collect()
        found = _tracked_wrappers_of(parameter)
    return found


def _tracked_wrappers_of(parameter: torch.Tensor) -> list[DistributedDataParallel]:
    classes = [DistributedDataParallel]
    for known in classes:
        classes.extend(known.__subclasses__())
    # Every instance refers to its class.
    models = [each for each in gc.get_referrers(*classes) if type(each) in classes]
    return [
        ddp
        for ddp in models
        # One whose constructor failed has no reducer.
        if hasattr(ddp, "reducer")
        and _ranks(ddp.process_group)
        and any(p is parameter for p in ddp.parameters())
    ]


def _ranks(group: dist.ProcessGroup) -> list[int]:
    """Empty if the group has been destroyed."""
    try:
        return dist.get_process_group_ranks(group)
    except (KeyError, ValueError):
        return []


class Pass:
    """The buckets that the current backward pass has presented.

    FSDP marks no last bucket. DDP does, but it may skip that one if its parameters went unused,
    and in the first step of a static graph it numbers every bucket 0. So a pass has also ended
    when a parameter comes again.
    """

    def __init__(self) -> None:
        self.seen: set[int] = set()

    def is_repeated_by(self, parameters: tuple[int, ...]) -> bool:
        return not self.seen.isdisjoint(parameters)

    def is_over(self) -> bool:
        """Whether a pass was left open, though autograd no longer runs it."""
        return bool(self.seen) and torch._C._current_graph_task_id() < 0
