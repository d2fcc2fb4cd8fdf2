"""A model that `gradwire run` has found: whether it can be compressed, and how."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule

from .._arrays import FLOATS, dtype_name
from ..torch import State, _ddp, _zero, compress, hook
from ..torch import _private_torch as private
from ..torch._channel import Channel
from ..torch._state import channel_of

HOOKED = "it has a communication hook already"


class Model(ABC):
    layout: str

    def __init__(self, module: Any, inner: nn.Module) -> None:
        self.module, self.name = module, type(inner).__name__.removeprefix("FSDP")
        self.parameters = [each for each in module.parameters() if each.requires_grad]
        self.trained = sum(each.numel() for each in self.parameters)

    def obstacle(self) -> str | None:
        if self.is_hooked():
            return HOOKED
        for each in self.parameters:
            if each.device.type not in ("cpu", "cuda"):
                return f"gradwire has no codecs for the device {each.device.type}"
            if dtype_name(each.dtype.to_real()) not in FLOATS:
                return f"gradwire has no codecs for {each.dtype}"
        return None

    @abstractmethod
    def is_hooked(self) -> bool: ...

    @abstractmethod
    def group(self) -> dist.ProcessGroup | None:
        """The ranks that average its gradients, or under HSDP the replicas."""

    @abstractmethod
    def compress(self, codec: str | None, gives_way: Callable[[], None]) -> Channel:
        """`gives_way` is called if the script brings a hook of its own later."""


class Ddp(Model):
    layout = "DDP"

    def __init__(self, module: Any) -> None:
        super().__init__(module, module.module)

    def is_hooked(self) -> bool:
        return private.has_comm_hook(self.module)

    def obstacle(self) -> str | None:
        if private.divides_by_ranks_not_joined(self.module):
            return "a hook cannot serve join(divide_by_initial_world_size=False)"
        return super().obstacle()

    def group(self) -> dist.ProcessGroup:
        group: dist.ProcessGroup = self.module.process_group
        return group

    def compress(self, codec: str | None, gives_way: Callable[[], None]) -> Channel:
        state = State(codec, self.group())
        _ddp.meet(state, self.module)
        _zero.serve(channel_of(state), "host")
        private.hook_until_replaced(self.module, state, hook, gives_way)
        return channel_of(state)


class Fsdp(Model):
    def __init__(self, module: Any) -> None:
        super().__init__(module, module)
        sharded = [each for each in module.modules() if isinstance(each, FSDPModule)]
        self.groups = [group for each in sharded for group in private.FsdpGroup.all_of(each)]
        self.layout = "HSDP" if any(each.has_replicas for each in self.groups) else "FSDP2"

    def is_hooked(self) -> bool:
        return any(each.has_custom_collectives() for each in self.groups)

    def group(self) -> dist.ProcessGroup | None:
        groups = (each.replica_group() or each.shard_group for each in self.groups if each.shards())
        return max(filter(None, groups), key=dist.get_world_size, default=None)

    def compress(self, codec: str | None, gives_way: Callable[[], None]) -> Channel:
        return channel_of(compress(self.module, codec=codec))
