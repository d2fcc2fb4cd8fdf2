"""One-way migrations from the states that earlier releases saved or pickled."""

import math
import sys
import types
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from ..._arrays import whole_number
from .._channel.progress import ANY_LABEL, OWNER, SENDER, Progress

BY_ARRIVAL = "arrival "
"""Starts the name of a residual whose parameter is known by its place in DDP's first step."""


def upgraded(saved: Mapping[str, Any], group: dist.ProcessGroup | None) -> Mapping[str, Any]:
    if not isinstance(saved["format"], tuple | list):
        saved = _from_1(saved, group) if saved["format"] == 1 else {"format": (saved["format"], {})}
    return _from_2(saved) if saved["format"][0] == 2 else saved


def _from_1(saved: Mapping[str, Any], group: dist.ProcessGroup | None) -> dict[str, Any]:
    kept, residuals, ranks = {}, {}, 0
    for name, old in saved["residuals"].items():
        if len(old["sender"]) != math.prod(old["shape"]):
            raise ValueError(f"a saved residual does not fit its shape {old['shape']}")
        parts = [(SENDER, 0, old["sender"]), (OWNER, old["start"], old["owner"])]
        kept[name] = {**old, "parts": parts}
    if kept:
        rank, ranks = (whole_number(number, "a rank") for number in saved["rank_and_ranks"])
        if isinstance(group, dist.ProcessGroup) and rank < group.size():
            rank = dist.get_global_rank(group, rank)
        residuals[f"rank {rank}"] = (kept,)
    added = {"bytes_between_hosts": 0, "residual_ranks": ranks, "numbers_by_model": False}
    warmed = {"all_warmed": saved["step"], "warmed": {}}
    return {**saved, "format": (2, {**added, **warmed}), "residuals": residuals}


def _from_2(saved: Mapping[str, Any]) -> dict[str, Any]:
    added = saved["format"][1]
    warmed = {key: n + added["all_warmed"] for key, n in {ANY_LABEL: 0, **added["warmed"]}.items()}

    def named(name: str) -> str:
        is_by_arrival = name.startswith("parameter ") and not added["numbers_by_model"]
        return name.replace("parameter ", BY_ARRIVAL) if is_by_arrival else name

    def sized(old: Mapping[str, Any]) -> dict[str, Any]:
        # A run that was told of no loss scale wrote 1, whatever its scale was.
        return {
            **old,
            "scale": None if old["scale"] == 1 else old["scale"],
            "usual": [0, 0],
        }

    residuals = {
        rank: ({named(name): sized(old) for name, old in kept.items()},)
        for rank, (kept,) in saved["residuals"].items()
    }
    added = {**added, "warmed": warmed, "optimizers": []}
    return {**saved, "format": (3, added), "residuals": residuals}


def name_by_model(progress: Progress, keys: Sequence[int]) -> None:
    """Renames the residuals of the next bucket of a DDP's first step, which has these `keys`.

    Format 1 numbered each bucket's parameters from last to first, and went on in the next bucket.
    """
    for kept in progress.residuals.values():
        renamed = {}
        for name in [name for name in kept if name.startswith(BY_ARRIVAL)]:
            # A matrix that small ones share has its first member's number, plus 2**32.
            shared, place = divmod(int(name.removeprefix(BY_ARRIVAL)), 2**32)
            prefix, number = (
                ("parameter ", keys[-1 - place])
                if place < len(keys)
                else (BY_ARRIVAL, place - len(keys))
            )
            renamed[f"{prefix}{shared * 2**32 + number}"] = kept.pop(name)
        kept.update(renamed)


class _Fields(tuple[Any, ...]):
    """Takes the place of the classes that old pickles name."""

    def __new__(cls, *fields: Any) -> "_Fields":
        return super().__new__(cls, fields)


def let_pickles_find(hook: object) -> None:
    """Old pickles name modules that are gone."""
    gone = {"_bucket": "Policy", "_rule": "Rule", "_feedback": "Feedback", "_optimizers": "Setting"}
    for module, name in {**gone, "_hook": "hook"}.items():
        stand_in = sys.modules[f"gradwire.torch.{module}"] = types.ModuleType(module)
        setattr(stand_in, name, hook if name == "hook" else _Fields)


def upgraded_pickle(old: dict[str, Any]) -> dict[str, Any]:
    """Gives the `arguments` of a `State`, its `steppers` and what it `saved`."""
    if "_policy" in old:
        saved = {name: old[f"_{name}"] for name in ("seed", "bytes_sent", "bytes_saved")}
        saved |= {"format": 1, "step": old["_step"] + (old["_open_bucket"] >= 0)}
        saved |= {"residuals": old["_kept"], "rank_and_ranks": old["_kept_by"]}
        settings = {name: old[f"_{name}"] for name in ("group", "warmup_steps", "scaler")}
        settings |= {"policy": (*old["_policy"], True), "rule": (old["_rule"], {}), "flat": False}
        settings |= {"feedback": (1.0, False), "choices": None}
        old = {"settings": {**settings, "shares_blocks": old["_policy"][2] == 4096}, "saved": saved}
    if "settings" not in old:
        return old
    settings = old["settings"]
    (codec, gather_codec, exact_below, feedback, row_scales) = settings["policy"]
    (rule, chosen, *_), (decay, in_bfloat16) = settings["rule"], settings["feedback"]
    is_default = codec == "rot4" and settings["choices"] != ""
    arguments = {
        "codec": None if is_default else codec,
        "process_group": settings["group"],
        "rule": rule,
        "warmup_steps": settings["warmup_steps"],
        "gather_codec": gather_codec,
        "exact_below": None if settings["shares_blocks"] else exact_below,
        "error_feedback": feedback,
        "scaler": settings["scaler"],
        "levels": "flat" if settings["flat"] else "auto",
        "row_scales": row_scales,
        "feedback_decay": decay,
        "residual_dtype": torch.bfloat16 if in_bfloat16 else torch.float32,
    }
    kinds = {each: "muon" if codec == "rot5" else "other" for each, (codec, _) in chosen.items()}
    steppers = {each: (kind, decay, "its optimizer") for each, kind in kinds.items()}
    return {"arguments": arguments, "steppers": steppers, "saved": old["saved"]}
