"""Counts the steps of a training loop from its optimizers, also those that a GradScaler skips."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from .._private_torch import local
from .._training import unwrapped

ATTRIBUTE = "_gradwire_clock"


class Clock:
    """Calls `before` and `after` around each optimizer's step, and `tick` once all have stepped.

    An optimizer has one clock, so a new clock stops the one that its optimizers had.
    """

    def __init__(
        self,
        optimizers: list[Optimizer],
        before: Callable[[Optimizer], None],
        after: Callable[[], None],
        tick: Callable[[], None],
        stopped: Callable[[], None],
    ) -> None:
        self.optimizers, self.before, self.after = optimizers, before, after
        self.tick, self.stopped = tick, stopped
        self.stepped: set[Optimizer] = set()
        self.calls, self.is_stepping, self.is_stopped = 0, False, False
        # A compiled step must run the hooks as they are, and not trace them.
        enter, leave = torch.compiler.disable(self.enter), torch.compiler.disable(self.leave)
        self.hooks = [each.register_step_pre_hook(enter) for each in optimizers]
        self.hooks += [each.register_step_post_hook(leave) for each in optimizers]
        # A step that is interrupted runs no hook, and a checkpoint is likely to follow.
        self.hooks += [each.register_state_dict_pre_hook(lambda _: after()) for each in optimizers]
        for each in optimizers:
            if hasattr(each, ATTRIBUTE):
                getattr(each, ATTRIBUTE).stop()
            setattr(each, ATTRIBUTE, self)
        _count_skipped_steps()

    def stop(self) -> None:
        self.is_stopped = True
        self.after()
        for hook in self.hooks:
            hook.remove()
        for each in self.optimizers:
            delattr(each, ATTRIBUTE)
        self.stopped()

    def enter(self, optimizer: Optimizer, *_: Any) -> None:
        if not _only_makes_its_state(optimizer):
            self.before(optimizer)
            self.is_stepping = True

    def leave(self, optimizer: Optimizer, *_: Any) -> None:
        # A step that calls its parent class's step runs the hooks twice.
        if not self.is_stepping:
            return
        self.is_stepping, self.calls = False, self.calls + 1
        self.after()
        # An optimizer that steps again does not wait for one that is seldom or never used.
        is_repeated = optimizer in self.stepped
        self.stepped = {optimizer} if is_repeated else self.stepped | {optimizer}
        if is_complete := len(self.stepped) == len(self.optimizers):
            self.stepped = set()
        if is_complete or is_repeated:
            self.tick()


def _only_makes_its_state(optimizer: Optimizer) -> bool:
    """`torch.distributed.checkpoint` steps an optimizer without state, with a learning rate and
    gradients of zero. The first step of a warm-up has such a rate too, but real gradients."""
    groups = optimizer.param_groups
    if optimizer.state or any(_is_set(group.get("lr", 0)) for group in groups):
        return False
    gradients = [each.grad for group in groups for each in group["params"] if each.requires_grad]
    return all(each is not None and not local(each).any() for each in gradients)


def _is_set(rate: Any) -> bool:
    # The rate that a checkpoint sets is never on a GPU, where reading it would wait.
    return bool(getattr(rate, "is_cuda", False) or rate)


@functools.cache
def _count_skipped_steps() -> None:
    """After an overflow, a GradScaler does not call an optimizer that is not fused, and it has no
    hook of its own. A site that missed such a step would fall behind the others for good."""
    plain_step = torch.amp.GradScaler.step

    @functools.wraps(plain_step)
    def step(self: torch.amp.GradScaler, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        inner = unwrapped(optimizer)
        clock: Clock | None = getattr(inner, ATTRIBUTE, None)
        calls = clock and clock.calls
        result = plain_step(self, optimizer, *args, **kwargs)
        if clock and clock.calls == calls:
            clock.enter(inner)
            clock.leave(inner)
        return result

    torch.amp.GradScaler.step = step  # type: ignore[method-assign]
