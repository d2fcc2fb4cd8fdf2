"""The arguments of a `State`, checked."""

import numbers
from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..._gradwire import Recipe, codec_name, travel
from .._training import Stepper
from .call import Entry, Policy, Rule


class Settings(NamedTuple):
    policy: Policy
    group: dist.ProcessGroup | None = None
    rule: Rule | None = None
    steppers: Mapping[Tensor, Stepper] | None = None
    """Those of the optimizers that the user passed."""
    warmup_steps: int = 0
    scaler: torch.amp.GradScaler | None = None
    flat: bool = False
    feedback_decay: float | None = None
    residual_dtype: torch.dtype | None = None

    def checked(self) -> "Settings":
        # What `new_group` gives to the ranks that it leaves out.
        outside: object = dist.GroupMember.NON_GROUP_MEMBER
        if self.group != outside and not isinstance(self.group, dist.ProcessGroup | None):
            raise TypeError(f"process_group is a {type(self.group).__name__}, not a group")
        if not isinstance(self.scaler, torch.amp.GradScaler | None):
            raise TypeError(f"scaler is a {type(self.scaler).__name__}, not a GradScaler")
        decay, dtype = self.feedback_decay, self.residual_dtype
        if not isinstance(decay, numbers.Real | None):
            raise TypeError(f"feedback_decay must be a number, not {type(decay).__name__}")
        if decay is not None and not 0 < decay <= 1:
            raise ValueError(f"feedback_decay must be above 0 and at most 1, not {decay}")
        if dtype not in (None, torch.float32, torch.bfloat16):
            raise ValueError(f"residual_dtype must be torch.float32 or torch.bfloat16, not {dtype}")
        # Refuses codecs that don't go together now, and not in the backward pass.
        policy = self.policy._replace(exact_below=0)
        Recipe(policy, "float64", [Entry((1,), 0)], "all_reduce", False, False)
        return self._replace(rule=self.rule if callable(self.rule) else _by_parameter(self.rule))

    def may_have_residuals(self) -> bool:
        """As far as the arguments tell, before any step."""
        if callable(self.rule) and self.policy.error_feedback is None:
            return True
        kinds = {stepper.kind for stepper in (self.steppers or {}).values()}
        entries = [Entry((1,), 0, optimizer=kind) for kind in {"adam", *kinds}]
        entries += [Entry((1,), 0, codec) for codec in self._ruled_codecs()]
        policy = self.policy._replace(exact_below=0)
        return bool(policy.error_feedback) or any(travel(policy, each)[2] for each in entries)

    def feedback(self, momentum: float) -> tuple[float, bool]:
        """The share of a residual that is kept for the next step, and whether as bfloat16."""
        # CNTK's codecs are biased, so they need all of a residual to be sent in the end.
        codecs = [self.policy.codec or "", *self._ruled_codecs()]
        if callable(self.rule) or any(codec.startswith("cntk") for codec in codecs):
            momentum = 0
        dtype = self.residual_dtype or (torch.bfloat16 if momentum else torch.float32)
        return float(self.feedback_decay or min(momentum, 1) or 1), dtype == torch.bfloat16

    def _ruled_codecs(self) -> set[str]:
        return {*self.rule.values()} if isinstance(self.rule, Mapping) else set()


def _by_parameter(rule: object) -> dict[Tensor, str]:
    if not isinstance(rule, Mapping | None):
        raise TypeError(f"the rule must be a mapping or a function, not {type(rule).__name__}")
    codecs: dict[Tensor, str] = {}
    for part, codec in (rule or {}).items():
        if not isinstance(part, nn.Module | Tensor):
            raise TypeError(f"the rule's keys must be modules or parameters, not {part!r}")
        parameters = part.parameters() if isinstance(part, nn.Module) else [part]
        codecs.update(dict.fromkeys(parameters, codec_name(codec)))
    return codecs
