"""What PyTorch tells us of this process's models, optimizers and loss scale.

A hook gets nothing but gradients, and how those should travel depends on all three. Everything
here is held weakly.
"""

import functools
import inspect
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

import torch
import torch.distributed as dist
from torch import nn, optim
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakTensorKeyDictionary

from ._families import is_preconditioner, kind_of, momentum_of
from ._private_torch import untraced

Optimizers = optim.Optimizer | Sequence[optim.Optimizer]
TABLES = (nn.Embedding, nn.EmbeddingBag)

KINDS = ("adam", "muon", "other")
"""The names of `grad_reduce::Optimizer`, in the order of the bits that they need."""


class Stepper(NamedTuple):
    """The optimizer of a parameter."""

    kind: str = "adam"
    momentum: float = 0.0
    name: str = ""

    def need(self) -> int:
        return KINDS.index(self.kind)


class Told:
    def __init__(self) -> None:
        self.ddps: WeakKeyDictionary[DistributedDataParallel, None] = WeakKeyDictionary()
        """Those made since the package was imported, oldest first."""
        self.groups_at_import = dist.get_pg_count()
        """An earlier one has one of these process groups."""
        self.modules: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()
        self.steppers: Any = WeakTensorKeyDictionary()
        """For each parameter that was stepped, the `Stepper` that needs the most bits."""
        self.group_sizes: WeakKeyDictionary[optim.Optimizer, list[int]] = WeakKeyDictionary()
        self.news = 0
        """Counts the changes of the above."""
        self.tables: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()
        """The embeddings, by the ids of their parameters."""
        self.tables_as_of = -1
        self.scalers: WeakSet[torch.amp.GradScaler] = WeakSet()
        """The one that scaled the loss of the running or last backward pass, if any."""

    def of_member(self, owner: nn.Module, _name: str = "", member: object = None) -> None:
        """A module has been given a submodule or a parameter."""
        if isinstance(owner, DistributedDataParallel):
            self.ddps[owner] = None
        self.modules.update({id(m): m for m in (owner, member) if isinstance(m, nn.Module)})
        self.news += 1

    def of_model(self, model: nn.Module) -> None:
        """For a model that was copied, or made before the package was imported."""
        for module in model.modules():
            self.of_member(module)

    def of_step(self, optimizer: optim.Optimizer) -> None:
        # The first step makes the state, so the second looks again.
        states = getattr(optimizer, "state", {})
        sizes = [bool(states), *(len(group["params"]) for group in optimizer.param_groups)]
        if self.group_sizes.get(optimizer) != sizes:
            self.group_sizes[optimizer], self.news = sizes, self.news + 1
            held = (
                (p, each) for p, s in states.items() if isinstance(s, dict) for each in s.values()
            )
            whitened = {p for p, each in held if is_preconditioner(each, p)}
            for parameter, stepper in steppers(optimizer):
                stepper = stepper._replace(kind="other") if parameter in whitened else stepper
                known = self.steppers.get(parameter, stepper)
                self.steppers[parameter] = max(stepper, known, key=Stepper.need)

    def tensors(self) -> Iterator[torch.Tensor]:
        """The parameters and buffers of all models, and whatever else an optimizer has stepped."""
        yield from self.steppers.keys()
        for module in list(self.modules.values()):
            yield from (*module.parameters(recurse=False), *module.buffers(recurse=False))

    def is_table(self, parameter: torch.Tensor) -> bool:
        if self.tables_as_of != self.news:
            tables = [each for each in self.modules.values() if isinstance(each, TABLES)]
            self.tables = WeakValueDictionary({id(p): t for t in tables for p in t.parameters()})
            self.tables_as_of = self.news
        # A new tensor may get the id of a parameter that is gone, and on one rank only.
        table = self.tables.get(id(parameter))
        return table is not None and any(each is parameter for each in table.parameters())

    def ddps_of(self, parameter: torch.Tensor) -> list[DistributedDataParallel]:
        # One whose constructor has failed has no reducer.
        made = [ddp for ddp in self.ddps if hasattr(ddp, "reducer")]
        return [ddp for ddp in made if any(each is parameter for each in ddp.parameters())]


told = Told()
register_module_module_registration_hook(told.of_member)
register_module_parameter_registration_hook(told.of_member)


@functools.cache
def listen() -> None:
    """Starts to hear of optimizers and loss scales. Only a process with a `State` pays for that."""
    register_optimizer_step_pre_hook(untraced(lambda optimizer, *_: told.of_step(optimizer)))
    # A GradScaler has no hooks.
    scale = torch.amp.GradScaler.scale

    @functools.wraps(scale)
    def noting(scaler: torch.amp.GradScaler, outputs: Any) -> Any:
        scaled, own = scale(scaler, outputs), WeakSet([scaler])
        for loss in scaled if isinstance(scaled, list | tuple) else [scaled]:
            if scaler.is_enabled() and getattr(loss, "requires_grad", False):
                loss.register_hook(lambda _: setattr(told, "scalers", own.copy()))
        return scaled

    torch.amp.GradScaler.scale = noting  # type: ignore[assignment, method-assign]


def unwrapped(optimizer: Any) -> Any:
    """Accelerate and Lightning wrap the user's optimizer, and keep it under this name."""
    inner = getattr(optimizer, "optimizer", None)
    return unwrapped(inner) if isinstance(inner, optim.Optimizer) else optimizer


def listed(given: Any) -> list[optim.Optimizer]:
    optimizers: list[optim.Optimizer] = []
    for each in given if isinstance(given, list | tuple) else [given]:
        # Some wrappers and containers do not derive from `Optimizer`.
        if not (found := [each] if isinstance(each, optim.Optimizer) else _inside(each)):
            raise TypeError(
                f"optimizer must be an optimizer or a list of them, not {type(each).__name__}"
            )
        optimizers += found
    return list(dict.fromkeys(map(unwrapped, optimizers)))


def _inside(wrapper: object) -> list[optim.Optimizer]:
    """The optimizers that a wrapper or container holds, under whatever name."""
    found: list[optim.Optimizer] = []
    for member in getattr(wrapper, "__dict__", {}).values():
        member = list(member.values()) if isinstance(member, dict) else member
        several = member if isinstance(member, list | tuple) else [member]
        found += (each for each in several if isinstance(each, optim.Optimizer))
    return found


def steppers(
    optimizer: optim.Optimizer, around: tuple[optim.Optimizer, ...] = ()
) -> Iterator[tuple[torch.Tensor, Stepper]]:
    """A parameter is judged by the innermost optimizer that has it."""
    around = (*around, optimizer)
    inner = [each for each in _inside(optimizer) if each not in around]
    judged = dict(pair for each in inner for pair in steppers(each, around))
    yield from judged.items()
    # The inner one of ZeroRedundancyOptimizer has the same groups, with this rank's parameters.
    judge = inner[0] if len(inner) == 1 and _is_part(inner[0], optimizer) else optimizer
    is_disguised = _replaces_a_step(type(judge))
    for group in optimizer.param_groups:
        settings = () if is_disguised else getattr(judge, "defaults", ())
        for parameter in (each for each in group["params"] if each not in judged):
            kind = kind_of(group, settings, parameter)
            yield parameter, Stepper(kind, momentum_of(group), type(judge).__name__)


def _is_part(inner: optim.Optimizer, outer: optim.Optimizer) -> bool:
    own, all_ = ([{*group["params"]} for group in each.param_groups] for each in (inner, outer))
    return len(own) == len(all_) and all(map(set.issubset, own, all_))


def _replaces_a_step(kind: type[optim.Optimizer]) -> bool:
    """Such a subclass has the settings of PyTorch's optimizer, and may do anything with them."""
    torchs = [each for each in kind.__mro__ if each.__module__.startswith("torch.optim.")]
    steps = {inspect.unwrap(each.step) for each in torchs if issubclass(each, optim.Optimizer)}
    return torchs[0] is not optim.Optimizer and inspect.unwrap(kind.step) not in steps
