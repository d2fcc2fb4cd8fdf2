"""Fits an optimizer that was tuned for DDP to a site's share of the batch.

Adam and Muon take steps of one length whatever the noise, so with a smaller batch more of each
step is noise. A site therefore takes shorter steps, and the outer step makes up for that once the
sites' noise has cancelled. `scripts/training/study.py` measures the result.
"""

import logging
import math
from collections import Counter
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .._families import is_plain_adam
from .._training import steppers, told
from .arguments import USUAL_MOMENTUM, USUAL_RATE, Arguments
from .flatten import is_matrix
from .site import Site

RATE_POWERS = {"adam": 0.5, "muon": 0.25}
"""A site's rate is divided by this power of the number of sites."""
GAINS = {"adam": 2.0, "muon": 0.7, "vector": 1.5, "tied": math.sqrt(0.5)}
"""How much further a change goes, before a factor of the root of the number of sites. Flattening
shortens Adam's changes much more than Muon's, which are nearly flat. An embedding is not flattened,
so one that also gives the logits would overshoot with Adam's gain."""


class Adaptation:
    """The optimizer's settings are changed only while it steps. So schedulers and checkpoints see
    the user's own, and nothing can be applied twice."""

    def __init__(self, site: Site, own: Arguments, members: Callable[[], int]) -> None:
        self.site, self.own, self.members = site, own, members
        self.kinds: dict[Tensor, str] = {}
        """The parameters that Adam or Muon steps. No other optimizer is touched."""
        for optimizer in [] if own.is_plain else site.optimizers:
            kinds = {parameter: stepper.kind for parameter, stepper in steppers(optimizer)}
            for group in optimizer.param_groups:
                known = {"muon", "adam"} if is_plain_adam(group) else {"muon"}
                self.kinds |= {p: kinds[p] for p in group["params"] if kinds[p] in known}
        self.matrices: dict[int, str] = {}
        """The kind of gain for each tensor whose change is flattened and scaled."""
        self._scaled: dict[int, str] = {}
        """The same for those whose change is only scaled."""
        # An embedding counts as tied unless just one other matrix has its shape. That is the head.
        shapes = Counter(p.shape for p in site.model.parameters() if not told.is_table(p))
        for number, p in enumerate(site.parameters):
            if p not in self.kinds:
                continue
            if p.dim() < 2:
                self._scaled[number] = "vector"
            elif is_matrix(p) and told.is_table(p):
                self._scaled[number] = self.kinds[p] if shapes[p.shape] == 1 else "tied"
            elif is_matrix(p):
                self.matrices[number] = self.kinds[p]
        self._changed: list[tuple[dict[str, Any], str, Any, Any]] = []
        """During a step: each group and key, the user's value, and that which is in its place."""
        self._shown_for = 1

    @property
    def sites(self) -> int:
        return max(self.members() // self.site.ranks_in_group, 1)

    def gains(self) -> dict[int, float]:
        """For each trained tensor whose change is not sent as it is."""
        scaled = self._scaled if self.own.adapt_optimizer and self.sites > 1 else {}
        return {n: self._gain_under(kind) for n, kind in (self.matrices | scaled).items()}

    def _gain_under(self, kind: str) -> float:
        return max(GAINS[kind] * math.sqrt(self.sites if self.own.adapt_optimizer else 1), 1)

    def _share_of_rate(self, kind: str) -> float:
        return math.pow(self.sites, -RATE_POWERS[kind])

    def _share_of_decay(self, kind: str) -> float:
        """What makes a matrix decay as fast as under DDP, once the outer momentum has risen."""
        outer = USUAL_RATE / (1 - USUAL_MOMENTUM)
        return 1 / (self._share_of_rate(kind) * self._gain_under(kind) * outer)

    def _kind_of(self, group: dict[str, Any]) -> str:
        return next((self.kinds[p] for p in group["params"] if p in self.kinds), "")

    def _changes(self, group: dict[str, Any]) -> dict[str, Any]:
        """The settings that a group of parameters has while it steps."""
        if not self.kinds or self.sites == 1 or not self.own.adapt_optimizer:
            return {}
        if not (kind := self._kind_of(group)):
            return {}
        changes = {"lr": group["lr"] * self._share_of_rate(kind)}
        # The outer step repeats a decay like any other change. One that is a part of the gradient
        # is balanced against the loss, and stays.
        if group.get("weight_decay") and group.get("decoupled_weight_decay", True):
            changes["weight_decay"] = group["weight_decay"] * self._share_of_decay(kind)
        if kind == "adam":
            # The outer momentum remembers the past, so the first moment may forget it twice as
            # fast. The second stays an average over as many samples as DDP's.
            first, second, *others = group["betas"]
            changes["betas"] = first**2, second ** (1 / self.sites), *others
        return changes

    def apply(self, optimizer: Optimizer) -> None:
        if self.sites != self._shown_for and not any(each.rank() for each in self.site.groups):
            self._shown_for = self.sites
            if described := "; ".join(dict.fromkeys(self._described().values())):
                logging.getLogger("gradwire").warning(
                    f"gradwire: on {self.sites} sites, the optimizer steps with {described}. "
                    "DiLoCo(adapt_optimizer=False) turns this off"
                )
        # Groups may share a tensor, so nothing is set until all has been read.
        self._changed = [
            (group, key, _copy(group[key]), _copy(value))
            for group in optimizer.param_groups
            for key, value in self._changes(group).items()
        ]
        for group, key, _, value in self._changed:
            group[key] = _set(group[key], value)

    def restore(self) -> None:
        while self._changed:
            group, key, users, ours = self._changed.pop()
            # The step's closure may have set a new number, which stands.
            if not isinstance(group[key], float) or group[key] == ours:
                group[key] = _set(group[key], users)

    def settings(self, outer_steps: int) -> dict[str, str]:
        own, site = self.own, self.site
        momentum = own.momentum_after(outer_steps)
        chosen = {
            "period": f"{own.every} steps, in {own.fragments} fragments with {own.delay} to travel",
            "codec": own.codec,
            "outer step": f"rate {own.outer_lr:.3g}, momentum {momentum:.3g}",
        }
        alike = Counter((number in self.matrices, gain) for number, gain in self.gains().items())
        for (is_flattened, gain), count in alike.items():
            name = "flattened and scaled" if is_flattened else "scaled"
            text = f"{count} of {len(site.trained)} tensors by {gain:.3g}"
            chosen[name] = f"{chosen[name]}, {text}" if name in chosen else text
        return chosen | self._described()

    def _described(self) -> dict[str, str]:
        """What changes in each group of parameters."""
        texts = {}
        for index, group in enumerate(self.site.param_groups()):
            if not (changes := self._changes(group)):
                continue
            parts = [f"lr times {self._share_of_rate(self._kind_of(group)):.3g}"]
            if "weight_decay" in changes:
                parts.append(f"weight_decay {float(changes['weight_decay']):.3g}")
            if "betas" in changes:
                parts.append("betas " + " and ".join(f"{float(b):.4g}" for b in changes["betas"]))
            texts[f"group {index}"] = ", ".join(parts)
        return texts


def _copy(setting: Any) -> Any:
    if isinstance(setting, tuple | list):
        return type(setting)(map(_copy, setting))
    return setting.clone() if isinstance(setting, Tensor) else setting


def _set(old: Any, new: Any) -> Any:
    """A compiled step knows a setting that is a tensor by its address, so that stays."""
    if isinstance(old, tuple | list):
        return type(old)(map(_set, old, new))
    return old.copy_(new) if isinstance(old, Tensor) else new
