"""This rank's part of a site: its tensors, and the ranks beside it under DDP or FSDP2."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from .._private_torch import has_step_hooks, local, persistent_buffers
from .._training import listed, told, unwrapped
from .copies import Copies
from .edits import Watch, is_averaged
from .flatten import Layout

WRAPPED_ACROSS_SITES = (
    "DDP or FSDP already joins all ranks of DiLoCo's process group in every step, so they are one "
    "site. Start each site as a job of its own and name a rendezvous, or give DDP or fully_shard "
    "only the ranks of a site"
)


class Site:
    """Numbers the model's tensors: first the `trained` parameters, then the buffers, and then
    the parameters that no optimizer steps."""

    def __init__(self, model: nn.Module, given: Any, between: set[int], every: int) -> None:
        """`between` has the global ranks of a fixed group between the sites."""
        if not isinstance(model, nn.Module):
            raise TypeError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
        self.model, self.optimizers = model, listed(given)
        if not self.optimizers:
            raise ValueError("the list of optimizers is empty")
        for each in self.optimizers:
            if not has_step_hooks(each):
                raise TypeError(
                    f"{type(each).__name__} has not run Optimizer.__init__, so DiLoCo cannot hook "
                    "into its steps; pass the optimizer that it wraps"
                )
        self.reshard()
        in_model, optimized = dict.fromkeys(model.parameters()), self._optimized()
        if not any(each in in_model for each in optimized):
            raise ValueError(
                "the optimizer trains none of the model's parameters; make it after the model "
                "is sharded, and pass the model that it trains"
            )
        self.parameters = [each for each in in_model | optimized if each in optimized]
        others = [each for each in in_model if each not in optimized]
        self.sources: list[Callable[[], Any]] = [
            *(functools.partial(_itself, each) for each in self.parameters),
            *sorted(persistent_buffers(model), key=lambda source: not source().is_floating_point()),
            *(functools.partial(_itself, each) for each in others),
        ]
        """Modules may replace their buffers at any time."""
        self.trained = range(len(self.parameters))
        self.buffers = range(len(self.trained), len(self.sources) - len(others))
        self.device = self.tensor(0).device
        self._check_tensors()
        dtypes = {each.dtype for each in self.tensors() if is_averaged(each)}
        self.wide = functools.reduce(torch.promote_types, dtypes, torch.float32)

        wrapped = list(given) if isinstance(given, list | tuple) else [given]
        self.copies = Copies([(each, unwrapped(each)) for each in wrapped], [*in_model, *optimized])
        self.edited = torch.zeros(len(self.sources), dtype=torch.bool, device=self.device)
        """The tensors that the user has changed since the sites last averaged them."""
        count = len(self.trained)
        self.weights = Watch(self.sources[:count], self.edited[:count], self.wide, every)
        self.others = Watch(self.sources[count:], self.edited[count:], self.wide, 0)
        self.moving = {each: {*map(id, self.parameters)} for each in self.optimizers}
        """The ids of the parameters that were not frozen in each optimizer's last step."""
        self.frozen: list[int] = []

        self.groups: list[dist.ProcessGroup] = []
        """The process groups that join this rank to the rest of its site."""
        self.shard = "whole model"
        """The name of this rank's part of the model, which is also its key in a saved state."""
        self.replicas: dist.ProcessGroup | None = None
        """Ranks that hold the same weights as this one, and each send a share of them."""
        self._is_one_site = False
        self._hooks: list[RemovableHandle] = []
        self._find_mesh_groups(between)
        self._find_ddp_group(between)
        self.layouts = [Layout.of(each) for each in self.parameters]
        apart = [each for each in self.groups if len(ranks_of(each) & between) <= 1]
        self.ranks = math.prod(each.size() for each in apart)
        """The ranks whose work is in this one's change."""
        self.ranks_in_group = math.prod(each.size() for each in self.groups) // self.ranks
        """The ranks of this site that are in the group between the sites."""

    def tensor(self, index: int) -> Tensor:
        return local(self.sources[index]())

    def tensors(self) -> list[Tensor]:
        return [local(source()) for source in self.sources]

    def is_sharded(self, index: int) -> bool:
        return hasattr(self.sources[index](), "device_mesh")

    def write(self, index: int, new: Tensor, rows: slice = slice(None)) -> None:
        """Sets rows of a tensor, and moves the optimizer's copies of them as far."""
        old = torch.atleast_1d(self.tensor(index))[rows]
        new = new.view(old.shape)
        for each in self.copies.of(self.sources[index]()):
            copy = torch.atleast_1d(local(each))[rows]
            rounded = new.to(old.dtype).to(copy)
            moved = copy + (rounded - old.to(copy))
            copy.copy_(moved.where(moved.isfinite(), rounded))
        old.copy_(new)

    def facts(self) -> dict[str, Any]:
        """What must be alike on the ranks that exchange with this one, named for an error."""
        return {
            "their part of the model (pass the process_group that runs between sites)": self.shard,
            "the number of parameter groups": len(self.param_groups()),
            "the number of trained parameters": len(self.trained),
            "the number of parameters and buffers": len(self.sources),
            **{f"tensor {i}": f"{t.dtype} {list(t.shape)}" for i, t in enumerate(self.tensors())},
        }

    def param_groups(self) -> list[dict[str, Any]]:
        return [group for each in self.optimizers for group in each.param_groups]

    def _optimized(self) -> dict[Tensor, None]:
        return {p: None for own in self.param_groups() for p in own["params"] if p.requires_grad}

    def note_frozen(self, optimizer: Optimizer) -> None:
        """A loop with two optimizers may freeze the parameters of each while the other steps."""
        groups = optimizer.param_groups
        # A rate of zero for all is the start or the end of a schedule.
        if any(map(_has_no_rate, groups)) and not all(map(_has_no_rate, self.param_groups())):
            groups = [each for each in groups if not _has_no_rate(each)]
        self.moving[optimizer] = {id(p) for own in groups for p in own["params"] if p.requires_grad}

    def mark_frozen(self) -> None:
        """To freeze a parameter is an edit, so that the outer momentum lets go of it."""
        moving = set().union(*self.moving.values())
        frozen = [index for index, each in enumerate(self.parameters) if id(each) not in moving]
        if newly := sorted({*frozen} - {*self.frozen}):
            self.edited[newly] = True
        self.frozen = frozen

    def _check_tensors(self) -> None:
        for index, tensor in enumerate(self.tensors()):
            if tensor.is_meta:
                raise ValueError("the model is on the meta device; give it its weights first")
            is_real = tensor.is_floating_point() or index not in self.trained
            if not is_real or tensor.layout != torch.strided:
                raise TypeError(
                    f"DiLoCo needs dense real weights, not {tensor.dtype} in {tensor.layout}"
                )
            if index in self.trained and tensor.device != self.device:
                raise ValueError(f"the parameters are on both {self.device} and {tensor.device}")
            if index in self.buffers and tensor.shape != self.sources[index]().shape:
                raise ValueError("DiLoCo cannot average a buffer that is sharded")

    def _find_mesh_groups(self, between: set[int]) -> None:
        splits = {}
        sharded: list[Any] = [each for each in self.parameters if hasattr(each, "device_mesh")]
        for mesh, placements in dict.fromkeys((p.device_mesh, p.placements) for p in sharded):
            for group, placement in zip(mesh.get_all_groups(), placements, strict=True):
                if group.size() > 1 and group not in self.groups:
                    self.groups.append(group)
                    self._is_one_site |= len(between) > 1 and between <= ranks_of(group)
                if group.size() > 1 and not placement.is_replicate():
                    splits[group] = f"{group.rank()} of {group.size()}"
        if splits:
            self.shard = "shard " + ", ".join(splits.values())

    def _find_ddp_group(self, between: set[int]) -> None:
        # An earlier DDP of the same model may be garbage that is not collected yet.
        told.of_model(self.model)
        for ddp in told.ddps_of(self.parameters[0])[-1:]:
            group, named = ddp.process_group, ddp.module.named_parameters()
            reduced = {each for name, each in named if name not in ddp.parameters_to_ignore}
            if len(between) > 1 and between <= ranks_of(group):
                self._hooks.append(ddp.register_forward_pre_hook(self._note_forward))
            elif group.size() > 1:
                # Where `between` holds the whole site, its collective sends one copy for each host.
                is_apart = len(ranks_of(group) & between) <= 1
                if is_apart and not self.groups and reduced.issuperset(self.parameters):
                    self.replicas = group
                self.groups.append(group)

    def check_is_not_wrapped_across_sites(self) -> None:
        """Only a step shows whether the loop keeps DDP from reducing, with `no_sync`."""
        if self._is_one_site:
            raise ValueError(WRAPPED_ACROSS_SITES)
        while self._hooks:
            self._hooks.pop().remove()

    def _note_forward(self, ddp: Any, _inputs: Any) -> None:
        self._is_one_site |= ddp.require_backward_grad_sync and torch.is_grad_enabled()

    def reshard(self) -> None:
        """FSDP2 may keep gathered weights after a forward pass, and would go on using them."""
        for module in self.model.modules():
            if any(kind.__name__ == "FSDPModule" for kind in type(module).__mro__):
                module.reshard()  # type: ignore[operator]

    def check_no_new_parameters(self) -> None:
        for parameter in self._optimized().keys() - self.parameters:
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

    def anywhere(self, flag: Tensor | bool) -> Tensor:
        """Whether the flag is set on any rank of the site."""
        return self.total(torch.as_tensor(flag, device=self.device).float()) > 0

    def clear_broken_optimizer_state(self) -> None:
        """One NaN stays in a moving average for good, and would spoil every later step."""
        for parameter, state in (item for each in self.optimizers for item in each.state.items()):
            kept = {*map(id, self.copies.of(parameter))}
            own = [local(t) for t in state.values() if isinstance(t, Tensor) and id(t) not in kept]
            if not all(each.isfinite().all() for each in own if each.layout == torch.strided):
                for each in own:
                    each.zero_()


def _itself(parameter: Tensor) -> Tensor:
    return parameter


def _has_no_rate(group: dict[str, Any]) -> bool:
    return isinstance(rate := group.get("lr"), int | float) and rate == 0


def ranks_of(group: dist.ProcessGroup) -> set[int]:
    return set(dist.get_process_group_ranks(group))
