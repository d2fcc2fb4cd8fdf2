"""Who the other sites are. Here they are a fixed group, which has only one round."""

from collections.abc import Callable, Generator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from .._private_torch import gloo_twin
from .line import Errand, Line
from .site import Site

Meeting = Generator[Errand, None, Any]
"""Yields each errand that must be through before it goes on. Training may go on meanwhile."""


class News(NamedTuple):
    """What a site has heard by the end of a step. All its ranks have the same."""

    step: int = 0
    """That of the site which is furthest on."""
    horizon: int = 0
    """The turns up to this step are called now, for a site that is leaving."""
    is_parted: bool = False
    must_leave: bool = False


class Membership:
    """The sites step in time with each other, so a run can be repeated bit for bit."""

    keeps_time = True

    def __init__(self, site: Site, between: dist.ProcessGroup | None) -> None:
        self.site, self.line = site, Line(site.device)
        self.inside = [gloo_twin(each) for each in site.groups]
        """Join the ranks of this site on their hosts."""
        self.speakers = site.replicas.size() if site.replicas else 1
        """The ranks of DDP that each send a share of the site's change."""
        self.steps_left: float = 0
        """How long training may go on beside a meeting."""
        self.members = 0
        if between is not None:
            self.line.add(gloo_twin(between))
            self.members = between.size()

    def enter(self) -> Meeting:
        """Gives `line` the groups of a new round."""
        yield from ()

    def ask(self, call: Callable[[], Any]) -> Meeting:
        """Makes a call of all sites in the background. Its result must fit in JSON."""
        yield (errand := self.line.begin(lambda _: call()))
        return self.result(errand)

    def begin_round(self) -> str:
        """Gives the round's name, once all its sites have the same state."""
        return "the only one"

    def news(self, step: int, has_change: bool) -> News:
        return News()

    def is_through(self, errand: Errand, waits: bool) -> bool:
        self.line.wait(errand.is_through)
        return True

    def result(self, errand: Errand) -> Any:
        return errand.result

    def hang_up(self) -> None:
        """Lets the errands end, before this site meets the others or loads a state."""
        self.line.wait(lambda: self.line.ended == self.line.begun)

    def close(self) -> None:
        """This site takes no further part."""

    def call_turns(self, horizon: int) -> None:
        """Only sites whose `news` can tell them to leave need this, and `leave`."""
        raise NotImplementedError

    def leave(self) -> None:
        raise NotImplementedError

    def most(self, *own: int) -> list[int]:
        """The greatest of each number on the ranks of this site."""
        if not self.inside:
            return list(own)
        numbers = torch.tensor(own, dtype=torch.int64, device="cpu")
        for group in self.inside:
            group.allreduce(numbers, dist.ReduceOp.MAX).wait()
        return numbers.tolist()


def group_of(given: Any) -> dist.ProcessGroup:
    if not dist.is_initialized():
        raise RuntimeError(
            "name a rendezvous, or call torch.distributed.init_process_group before making a DiLoCo"
        )
    if isinstance(given, DeviceMesh) and given.ndim != 1:
        raise ValueError(
            f"the mesh has {given.ndim} dimensions; pass the one that runs between sites, "
            'as in mesh["sites"]'
        )
    group = given.get_group() if isinstance(given, DeviceMesh) else given or dist.group.WORLD
    if group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError("this rank is not in process_group")
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"process_group is a {type(given).__name__}, not a group or a mesh")
    return group
