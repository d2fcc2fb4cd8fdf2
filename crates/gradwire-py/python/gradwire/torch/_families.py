"""Tells from what an optimizer holds how much of a codec's noise it bears.

An optimizer's settings give its algorithm away, whatever its class is called. One setting that
is not listed here makes it unknown, so a new algorithm gets more bits and not fewer.
`scripts/training/study.py` measures the loss of each family.
"""

from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor

COMMON = {
    *("lr", "weight_decay", "eps", "maximize", "foreach", "fused", "capturable", "differentiable"),
    *("decoupled_weight_decay", "corrected_weight_decay", "max_lr_snapshot", "caution"),
}
SCHEDULE_FREE = {
    *("r", "k", "warmup_steps", "train_mode", "weight_sum", "lr_max", "scheduled_lr"),
    *("weight_lr_power", "silent_sgd_phase"),
}
VALUE_BY_VALUE = [
    # SGD
    ({"momentum", "dampening"}, {"nesterov"}),
    # Adam of any precision, NAdam, RAdam and Lion. The last three settings are bitsandbytes'.
    (
        {"betas"},
        {"amsgrad", "bias_correction", "correct_bias", "momentum_decay", "schedule_decay"}
        | {"clipping_threshold", "cautious_factor", "cautious_wd", "alpha", "t_alpha", "t_beta3"},
    ),
    # LAMB
    (
        {"betas", "grad_averaging"},
        {"bias_correction", "max_grad_norm", "trust_clip", "always_adapt", "decoupled_decay"},
    ),
    # Adafactor, as PyTorch has it, and as transformers and timm do.
    ({"beta2_decay"}, {"d"}),
    (
        {"decay_rate", "clip_threshold"},
        {"beta1", "scale_parameter", "relative_step", "warmup_init"}
        | {"eps_scale", "min_dim_size_to_factor"},
    ),
    ({"betas", "weight_lr_power"}, SCHEDULE_FREE),
    ({"momentum", "weight_lr_power"}, SCHEDULE_FREE),
]
"""The families that scale each value by itself, and so bear noise as Adam does: the settings
that one must have, and those that it may."""
OF_MUON = {"use_muon", "ns_steps", "ns_coefficients", "backend_steps"}
OF_A_PROJECTION = {"update_proj_gap", "precondition_frequency"}
"""GaLore and its kin add these to a group of what otherwise looks like Adam."""
LEAST_MOMENTUM = 0.8
"""With less, too few steps' noise is in Muon's momentum for error feedback to gain much."""


def momentum_of(group: Mapping[str, Any]) -> float:
    momentum = group.get("momentum") or (group.get("betas") or [0])[0]
    return float(momentum) if isinstance(momentum, float | Tensor) else 0.0


def kind_of(group: Mapping[str, Any], settings: Collection[str], parameter: Tensor) -> str:
    """`adam`, `muon` or `other`. `settings` are the optimizer's own, since a group also holds
    what schedulers and users put there."""
    own = set(settings) - COMMON
    if group.keys() & OF_A_PROJECTION:
        return "other"
    # The first Muon has nothing but a momentum.
    if group.keys() & OF_MUON or own == {"momentum"}:
        # A mixed Muon leaves marked groups, and all that is not a matrix, to Adam.
        is_marked = group.get("use_fallback") or not group.get("use_muon", True)
        if "betas" in group and (is_marked or parameter.dim() < 2):
            return "adam"
        is_plain = group.get("algo", "muon") == "muon"
        return "muon" if is_plain and momentum_of(group) >= LEAST_MOMENTUM else "other"
    is_known = any(needed <= own <= needed | allowed for needed, allowed in VALUE_BY_VALUE)
    return "adam" if is_known else "other"


def is_plain_adam(group: Mapping[str, Any]) -> bool:
    """Of the kind `adam`, this leaves out SGD, Lion, LAMB, Adafactor and schedule-free ones."""
    is_other = group.keys() & {"weight_lr_power", "grad_averaging"}
    return "betas" in group and bool(group.get("eps")) and not is_other


def is_preconditioner(held: object, parameter: Tensor) -> bool:
    """Whether a part of a parameter's state is the square matrices of Shampoo and its kin."""
    if isinstance(held, list | tuple):
        return any(isinstance(each, Tensor) and each.dim() == 2 for each in held)
    if not isinstance(held, Tensor) or held.dim() != 2 or held.shape == parameter.shape:
        return False
    return held.shape[0] == held.shape[1] > 1
