"""The settings of the compressed collectives, and what they remember between steps."""

import dataclasses
import numbers
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from .._arrays import whole_number
from .._gradwire import Recipe, codec_name
from . import _saved
from ._bucket import Entry, Policy
from ._feedback import Feedback
from ._optimizers import Optimizers, choose
from ._report import Report, report
from ._rule import GivenRule, Rule
from ._run import Run, Settings


class _DefaultCodec(str):
    """Tells the default from the same codec named by the user, which overrules an optimizer."""


class _DefaultSize(int):
    """Tells the default from a size named by the user, below which every tensor stays exact."""


_DEFAULT_CODEC, _DEFAULT_SIZE = _DefaultCodec("rot4"), _DefaultSize(4096)


class State:
    """What `hook` and the collectives need. Make it alike on every rank.

    Args:
        codec: `rot4` sends an eighth of float32's bytes, and trains nearly as well.
        process_group: The ranks that take part. By default the hook takes DDP's group, and the
            collectives take all ranks.
        rule: Other codecs for some parameters: a mapping from modules or parameters to codecs, or
            a function from a parameter to a codec or None.
        warmup_steps: The hook, and each named tensor, is sent exactly this many times first.
        gather_codec: Another codec of the same family for the mean, on its way back.
        exact_below: Tensors of fewer values are sent exactly, unless the rule names them. Unless
            it is given, many small matrices, such as LoRA's, are packed together instead.
        error_feedback: Whether to add what a step loses to the next. By default the `cntk`
            codecs do, and the parameters of Muon.
        scaler: The `GradScaler` in use, if any. Error feedback needs it to follow the loss scale.
        seed: Picks the random signs of the `rot` codecs.
        levels: With `auto`, the ranks of a host sum their values without loss, and send one packed
            copy to the other hosts. With `flat`, every rank packs and sends its own.
        row_scales: Whether the `rot` codecs scale each row of a matrix first, so that a weak row
            does not take the noise of its neighbours, and a row of zeros stays zero.
        optimizer: One optimizer or a list. Unless `codec` is given, each parameter gets a setting
            that suits its optimizer, since Muon and its kin amplify the noise of 4 bits. `report`
            shows the choice.
        feedback_decay: The share of a residual that is kept for the next step. By default it is 1,
            or for `rot` codecs the momentum of `optimizer`, in which the noise then cancels.
        residual_dtype: `torch.float32`, or `torch.bfloat16` for half the memory. By default it is
            float32, or bfloat16 for `rot` codecs with an `optimizer`.
    """

    def __init__(
        self,
        codec: str = _DEFAULT_CODEC,
        process_group: dist.ProcessGroup | None = None,
        *,
        rule: GivenRule | None = None,
        warmup_steps: int = 0,
        gather_codec: str | None = None,
        exact_below: int = _DEFAULT_SIZE,
        error_feedback: bool | None = None,
        scaler: torch.amp.GradScaler | None = None,
        seed: int = 0,
        levels: str = "auto",
        row_scales: bool = True,
        optimizer: Optimizers | None = None,
        feedback_decay: float | None = None,
        residual_dtype: torch.dtype | None = None,
    ) -> None:
        # What `new_group` gives to the ranks that it leaves out.
        outside: object = dist.GroupMember.NON_GROUP_MEMBER
        if process_group != outside and not isinstance(process_group, dist.ProcessGroup | None):
            raise TypeError(f"process_group is a {type(process_group).__name__}, not a group")
        if not isinstance(scaler, torch.amp.GradScaler | None):
            raise TypeError(f"scaler is a {type(scaler).__name__}, not a GradScaler")
        policy = Policy(
            codec_name(codec),
            None if gather_codec is None else codec_name(gather_codec),
            int(whole_number(exact_below, "exact_below")),
            error_feedback,
            row_scales,
        )
        # Refuses codecs that don't go together now, and not in the backward pass.
        entries = [Entry((1,), 0, None)]
        Recipe(policy._replace(exact_below=0), "float64", entries, "all_reduce", False, False)
        warmup_steps = whole_number(warmup_steps, "warmup_steps")
        flat = _is_flat(levels)
        choices = None if optimizer is None else choose(optimizer, error_feedback is not False)
        chosen = choices if isinstance(codec, _DefaultCodec) else None
        own_rule = Rule(rule, chosen and chosen.settings, policy.exact_below)
        # CNTK's codecs are biased, so they need all of a residual to be sent in the end.
        is_unbiased = policy.codec.startswith("rot") and not own_rule.may_name_cntk()
        momentum = choices.momentum if choices and is_unbiased else 0
        settings = Settings(
            policy,
            process_group,
            own_rule,
            warmup_steps,
            scaler,
            flat,
            _feedback(feedback_decay, residual_dtype, momentum),
            shares_blocks=isinstance(exact_below, _DefaultSize) and policy.codec.startswith("rot"),
            choices=None if choices is None else chosen.summary if chosen else "",
        )
        self._run = Run(settings, _saved.Progress(whole_number(seed, "the seed"), flat, row_scales))

    @property
    def codec(self) -> str:
        return self._run.settings.policy.codec

    @property
    def levels(self) -> str:
        """`auto` or `flat`. Loading a run that was flat makes it `flat`; set it afterwards, on
        every rank, to move that run to two levels."""
        return "flat" if self._run.progress.flat else "auto"

    @levels.setter
    def levels(self, levels: str) -> None:
        self._run.progress.flat = _is_flat(levels)
        self._run.forget_plans()

    @property
    def row_scales(self) -> bool:
        """Like `levels`, this follows a loaded run that went without them, and can be set."""
        return self._run.progress.row_scales

    @row_scales.setter
    def row_scales(self, row_scales: bool) -> None:
        self._run.progress.row_scales = bool(row_scales)
        self._run.forget_plans()

    @property
    def step(self) -> int:
        """The backward passes that were reduced, plus the calls of the collectives."""
        return self._run.closed().step

    @property
    def bytes_sent(self) -> int:
        """The payload that this rank has sent to others."""
        return self._run.progress.bytes_sent

    @property
    def bytes_between_hosts(self) -> int:
        """The part of `bytes_sent` that went to other hosts."""
        return self._run.progress.bytes_between_hosts

    @property
    def bytes_inside_host(self) -> int:
        """The rest of `bytes_sent`."""
        return self.bytes_sent - self.bytes_between_hosts

    @property
    def bytes_saved(self) -> int:
        """How much more a ring would have sent, uncompressed in the tensors' own type."""
        return self._run.progress.bytes_saved

    def report(self) -> Report:
        """What compression has done on this rank, as a dict of numbers that prints as a table.

        Byte counts are totals. The rest is from samples of a few early steps, and then of every
        256th. This sends nothing and never waits, so one rank may call it alone.

        - `bytes_between_hosts` and `bytes_inside_host` are this rank's payload so far.
        - `ratio` is how many times more an uncompressed ring would send over the slowest link.
        - `coding_seconds` and `link_seconds` are a step's time in the codecs, and on the link.
        - `error` is the squared error of packing this rank's gradients once, over their squares.
          `error/NAME` is that of each of the five worst tensors, and `weight_error` that of the
          weights that FSDP gathers.
        """
        run = self._run
        return report(run.closed(), list(run.gauges.values()), run.settings.choices or "")

    def __repr__(self) -> str:
        return (
            f"State(codec={self.codec!r}, step={self.step}, "
            f"bytes_sent={self.bytes_sent}, bytes_saved={self.bytes_saved})"
        )

    def reset_residuals(self) -> None:
        """Forgets what error feedback still owes, and frees its memory. Call it on every rank."""
        self._run.progress.residuals, self._run.progress.residual_ranks = {}, 0
        self._run.forget_plans()

    def state_dict(self) -> dict[str, Any]:
        """A copy of the progress, without the settings. It loads with `weights_only=True`.

        Without error feedback one rank's copy serves all. With it, each rank has its own residuals.
        """
        self._run.count_votes(wait=True)
        self._run.end_pass_if_over()
        progress = self._run.closed()
        # A checkpoint loader fills in only the keys that it finds, so a new state has them too.
        if self._run.settings.may_have_residuals() and dist.is_initialized():
            residuals = {dist.get_rank(): {}, **progress.residuals}
            progress = dataclasses.replace(progress, residuals=residuals)
        return _saved.write(progress)

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Continues from `state_dict`; call it on every rank. If it raises, nothing changes."""
        progress = _saved.read(saved, self._run.settings.group)
        progress.flat |= self._run.settings.flat
        progress.row_scales &= self._run.settings.policy.row_scales
        self._run = self._run.continued_from(progress)

    def __getstate__(self) -> dict[str, Any]:
        # DDP holds its hook's state, so copying or pickling a model comes here.
        settings = self._run.settings
        if settings.group is dist.group.WORLD:
            settings = settings._replace(group=None)
        return {
            "settings": settings._asdict(),
            "keys": self._run.keys,
            "saved": self.state_dict(),
        }

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        if "_policy" in pickled:
            pickled = _upgraded(pickled)
        settings = Settings(**pickled["settings"])
        self._run = Run(settings, _saved.read(pickled["saved"], settings.group), pickled["keys"])


def _upgraded(old: dict[str, Any]) -> dict[str, Any]:
    """A state that was pickled with the attributes of format 1."""
    settings = {name: old[f"_{name}"] for name in ("policy", "group", "warmup_steps", "scaler")}
    saved = {name: old[f"_{name}"] for name in ("seed", "bytes_sent", "bytes_saved")}
    saved |= {"format": 1, "step": old["_step"] + (old["_open_bucket"] >= 0)}
    saved |= {"residuals": old["_kept"], "rank_and_ranks": old["_kept_by"]}
    return {
        "settings": {**settings, "rule": Rule(old["_rule"]), "flat": False},
        "keys": old["_keys"],
        "saved": saved,
    }


def _feedback(decay: float | None, dtype: torch.dtype | None, momentum: float) -> Feedback:
    """`momentum` sets the defaults, and is 0 if there is none to suit."""
    if not isinstance(decay, numbers.Real | None):
        raise TypeError(f"feedback_decay must be a number, not {type(decay).__name__}")
    if decay is not None and not 0 < decay <= 1:
        raise ValueError(f"feedback_decay must be above 0 and at most 1, not {decay}")
    if dtype not in (None, torch.float32, torch.bfloat16):
        raise ValueError(f"residual_dtype must be torch.float32 or torch.bfloat16, not {dtype!r}")
    in_bfloat16 = bool(momentum) if dtype is None else dtype == torch.bfloat16
    return Feedback(float(decay or min(momentum, 1) or 1), in_bfloat16)


def _is_flat(levels: str) -> bool:
    if levels not in ("auto", "flat"):
        raise ValueError(f"levels must be 'auto' or 'flat', not {levels!r}")
    return levels == "flat"


def run_of(state: Any, tensor: torch.Tensor) -> Run:
    """Checks what the hook and the collectives all need, before they change anything."""
    if not isinstance(state, State):
        raise TypeError(f"the state must be a gradwire.torch.State, not {type(state).__name__}")
    if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "gradwire cannot be captured in a CUDA graph: each replay would repeat one seed, "
            "and the codec's noise would never average out"
        )
    return state._run
