"""This rank's part of a site: its tensors, and the ranks beside it under DDP or FSDP2."""

import functools
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from .._training import told

Source = Callable[[], Tensor]
"""Gives this rank's values of a tensor. FSDP and modules may replace the memory at any time."""


def local(tensor: Any) -> Tensor:
    values: Tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return values.detach()


def _buffer(module: nn.Module, name: str) -> Tensor:
    return local(getattr(module, name))


class Site:
    """Sorts the model's tensors: `trained` ones take outer steps, `averaged` buffers get the sites'
    mean, and `frozen` parameters and integer `counters` are copied from one site."""

    def __init__(
        self, model: nn.Module, optimizers: list[Optimizer], between: dist.ProcessGroup
    ) -> None:
        self.model, self.optimizers = model, optimizers
        self.reshard()
        in_model, optimized = dict.fromkeys(model.parameters()), self._optimized()
        if not any(each in in_model for each in optimized):
            raise ValueError(
                "the optimizer trains none of the model's parameters; make it after the model "
                "is sharded, and pass the model that it trains"
            )
        self.parameters = dict.fromkeys(
            each for each in [*in_model, *optimized] if each in optimized
        )
        buffers = {
            id(buffer): functools.partial(_buffer, module, name)
            for module in model.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if name not in module._non_persistent_buffers_set
        }.values()
        self.trained: list[Source] = [functools.partial(local, each) for each in self.parameters]
        self.frozen: list[Source] = [
            functools.partial(local, each) for each in in_model if each not in optimized
        ]
        self.averaged: list[Source] = [each for each in buffers if each().is_floating_point()]
        self.counters: list[Source] = [each for each in buffers if not each().is_floating_point()]
        self.changing = [*self.trained, *self.averaged, *self.counters]
        self.device = self.trained[0]().device
        self._check_tensors()

        self.groups: list[dist.ProcessGroup] = []
        """The process groups that join this rank to the rest of its site."""
        self.shard = "whole model"
        """The name of this rank's part of the model, which is also its key in a saved state."""
        self.replicas: dist.ProcessGroup | None = None
        """Ranks that hold the same weights as this one, and each send a share of them."""
        self._find_mesh_groups()
        self._find_ddp_group(between)
        ranks = set(dist.get_process_group_ranks(between))
        if len(ranks) > 1 and any(ranks <= _ranks(group) for group in self.groups):
            warnings.warn(
                "DDP or FSDP already joins all ranks of DiLoCo's process group in every step, so "
                "they are one site. For several, give DDP or fully_shard only the ranks of a site",
                stacklevel=3,
            )

    def facts(self) -> dict[str, Any]:
        """What must be alike on the ranks that exchange with this one, named for an error."""
        tensors = [source() for source in [*self.changing, *self.frozen]]
        place = self.replicas and f"{self.replicas.rank()} of {self.replicas.size()}"
        return {
            "their part of the model (pass the process_group that runs between sites)": self.shard,
            "their place among the DDP ranks of a site": place,
            "the number of trained parameters": len(self.trained),
            "the number of parameters and buffers": len(tensors),
            **{f"tensor {i}": f"{t.dtype} {list(t.shape)}" for i, t in enumerate(tensors)},
        }

    def _optimized(self) -> dict[Tensor, None]:
        groups = [group for each in self.optimizers for group in each.param_groups]
        return dict.fromkeys(p for group in groups for p in group["params"] if p.requires_grad)

    def _check_tensors(self) -> None:
        for tensor in (source() for source in [*self.trained, *self.averaged]):
            if tensor.is_meta:
                raise ValueError("the model is on the meta device; give it its weights first")
            if not tensor.is_floating_point() or tensor.layout != torch.strided:
                raise TypeError(
                    f"DiLoCo needs dense real weights, not {tensor.dtype} in {tensor.layout}"
                )
        for name, buffer in self.model.named_buffers():
            if local(buffer).shape != buffer.shape:
                raise ValueError(f"DiLoCo cannot average the buffer {name}, which is sharded")
        if devices := {str(source().device) for source in self.trained} - {str(self.device)}:
            raise ValueError(
                f"the parameters must be on one device, not on {self.device} and {devices.pop()}"
            )

    def _find_mesh_groups(self) -> None:
        splits = {}
        sharded: list[Any] = [each for each in self.parameters if hasattr(each, "device_mesh")]
        for mesh, placements in dict.fromkeys((p.device_mesh, p.placements) for p in sharded):
            for axis, placement in enumerate(placements):
                group = mesh.get_group(axis)
                if group.size() > 1 and group not in self.groups:
                    self.groups.append(group)
                if group.size() > 1 and not placement.is_replicate():
                    splits[group] = f"{group.rank()} of {group.size()}"
        if splits:
            self.shard = "shard " + ", ".join(splits.values())

    def _find_ddp_group(self, between: dist.ProcessGroup) -> None:
        # An earlier DDP of the same model may be garbage that is not collected yet.
        told.of_submodule(self.model)
        wrappers = told.ddps_of(next(iter(self.parameters)))[-1:]
        if not wrappers or wrappers[0].process_group.size() == 1:
            return
        ddp, group = wrappers[0], wrappers[0].process_group
        reduced = {
            parameter
            for name, parameter in ddp.module.named_parameters()
            if name not in ddp.parameters_to_ignore
        }
        # Where `between` holds the whole site, the collective itself sends one copy for each host.
        is_apart = len(_ranks(group) & _ranks(between)) == 1
        if is_apart and not self.groups and reduced.issuperset(self.parameters):
            self.replicas = group
        self.groups.append(group)

    def reshard(self) -> None:
        """FSDP2 may keep gathered weights after a forward pass, and would go on using them."""
        for module in self.model.modules():
            if any(kind.__name__ == "FSDPModule" for kind in type(module).__mro__):
                module.reshard()  # type: ignore[operator]

    def check_no_new_parameters(self) -> None:
        for parameter in self._optimized():
            if parameter not in self.parameters:
                raise RuntimeError(
                    f"a parameter of shape {list(parameter.shape)} was unfrozen or added to the "
                    "optimizer after DiLoCo was made, so the sites would drift apart. Before such "
                    "a change call synchronize(), and after it make a new DiLoCo"
                )

    def total(self, tensor: Tensor) -> Tensor:
        """Sums a tensor over the site, in place."""
        for group in self.groups:
            dist.all_reduce(tensor, group=group)
        return tensor

    def average(self, tensor: Tensor) -> None:
        for group in self.groups:
            dist.all_reduce(tensor.div_(group.size()), group=group)

    def anywhere(self, flag: Tensor | bool) -> Tensor:
        """Whether the flag is set on any rank of the site."""
        return self.total(torch.as_tensor(flag, device=self.device).float()) > 0

    def clear_broken_optimizer_state(self) -> None:
        """One NaN stays in a moving average for good, and would spoil every later step."""
        for optimizer in self.optimizers:
            for state in optimizer.state.values():
                tensors = [local(each) for each in state.values() if isinstance(each, Tensor)]
                if not _are_finite(each for each in tensors if each.layout == torch.strided):
                    for tensor in tensors:
                        tensor.zero_()


def _are_finite(tensors: Iterable[Tensor]) -> bool:
    return all(tensor.isfinite().all() for tensor in tensors)


def _ranks(group: dist.ProcessGroup) -> set[int]:
    return set(dist.get_process_group_ranks(group))
