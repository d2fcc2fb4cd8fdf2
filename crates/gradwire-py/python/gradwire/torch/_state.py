"""The public face of a channel: its arguments, its counts, its report and its saved form."""

import dataclasses
import functools
import time
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from .._arrays import whole_number
from .._gradwire import codec_name, travel
from . import _saved
from ._channel import Channel, crossings, leftovers
from ._channel.call import Entry, Policy, Rule
from ._channel.report import Report, report
from ._channel.settings import Settings
from ._training import Optimizers, Stepper, listed, listen, steppers

# The defaults that `State` and `compress` share. All their other settings default to None.
DEFAULT_WARMUP_STEPS = 0
DEFAULT_SEED = 0
DEFAULT_LEVELS = "auto"
DEFAULT_ROW_SCALES = True


class State:
    """The settings and the progress of one run. `compress` returns one.

    Make one yourself, alike on every rank, for the collectives or for DDP's `hook`:

        state = gradwire.torch.State(optimizer=optimizer)
        gradwire.torch.all_reduce([p.grad for p in model.parameters()], state)

    The arguments that are not listed here are described under `compress`.

    Args:
        process_group: The ranks that take part. By default the hook takes DDP's group, and the
            collectives take all ranks.
    """

    def __init__(
        self,
        codec: str | None = None,
        process_group: dist.ProcessGroup | None = None,
        *,
        rule: Rule | None = None,
        warmup_steps: int = DEFAULT_WARMUP_STEPS,
        gather_codec: str | None = None,
        exact_below: int | None = None,
        error_feedback: bool | None = None,
        scaler: torch.amp.GradScaler | None = None,
        seed: int = DEFAULT_SEED,
        levels: str = DEFAULT_LEVELS,
        row_scales: bool = DEFAULT_ROW_SCALES,
        optimizer: Optimizers | None = None,
        feedback_decay: float | None = None,
        residual_dtype: torch.dtype | None = None,
    ) -> None:
        policy = Policy(
            None if codec is None else codec_name(codec),
            None if gather_codec is None else codec_name(gather_codec),
            None if exact_below is None else whole_number(exact_below, "exact_below"),
            error_feedback,
            row_scales,
        )
        optimizers = [] if optimizer is None else listed(optimizer)
        settings = Settings(
            policy,
            process_group,
            rule,
            dict(pair for each in optimizers for pair in steppers(each)),
            whole_number(warmup_steps, "warmup_steps"),
            scaler,
            _is_flat(levels),
            feedback_decay,
            residual_dtype,
        )
        self._channel = Channel(settings.checked(), whole_number(seed, "the seed"))
        self._begin_to_count()

    def _begin_to_count(self) -> None:
        listen()
        self._began, self._tally = time.time_ns(), crossings.tally()
        if dist.is_initialized():
            crossings.tell_host()

    @property
    def codec(self) -> str:
        """The codec of a gradient that nothing else decides for."""
        return travel(self._channel.settings.policy._replace(exact_below=0), Entry((1,), 0))[0]

    @property
    def levels(self) -> str:
        """`auto` or `flat`. It can be set between steps, on every rank."""
        return "flat" if self._channel.settings.flat else "auto"

    @levels.setter
    def levels(self, levels: str) -> None:
        self._channel.change(flat=_is_flat(levels))

    @property
    def row_scales(self) -> bool:
        """Whether rows and columns are scaled. It can be set between steps, on every rank."""
        return self._channel.settings.policy.row_scales

    @row_scales.setter
    def row_scales(self, row_scales: bool) -> None:
        policy = self._channel.settings.policy
        self._channel.change(policy=policy._replace(row_scales=bool(row_scales)))

    @property
    def step(self) -> int:
        """The backward passes that were reduced, plus the calls of the collectives."""
        return self._channel.ended().step

    @property
    def bytes_sent(self) -> int:
        """The bytes of payload that this rank has sent to other ranks."""
        return self._channel.ended().bytes_sent

    @property
    def bytes_between_hosts(self) -> int:
        """The part of `bytes_sent` that went to other hosts."""
        return self._channel.ended().bytes_between_hosts

    @property
    def bytes_inside_host(self) -> int:
        """The part of `bytes_sent` that went to ranks of this host."""
        return self.bytes_sent - self.bytes_between_hosts

    @property
    def bytes_saved(self) -> int:
        """How many more bytes an uncompressed ring would have sent, in the tensors' own type."""
        return self._channel.ended().bytes_saved

    def report(self) -> Report:
        """What compression has done on this rank, as a dict of numbers that prints as a table.

        Byte counts and the ratio are totals. Times and errors are sampled at steps 1, 4, 16 and 64,
        and then at every 256th, and are NaN until a sample has ended. This waits for no rank, and
        for a GPU only if it replays a CUDA graph, so one rank may call it alone.

        - `step`, `bytes_between_hosts` and `bytes_inside_host` are this state's counts.
        - `other_bytes_between_hosts` is what else its TCP sockets have carried between hosts. It is
          missing where they do not carry the job's traffic, as with RDMA.
        - `ratio` is how many times more would cross between hosts without gradwire, with all that
          is not compressed. On one host, it is that of the compressed traffic alone.
        - `coding_seconds` and `link_seconds` are a step's time in the codecs, and on the link.
        - `error` is the squared error of packing this rank's gradients once, over their squares.
          `error/NAME` is that of each of the five worst tensors, and `weight_error` that of the
          weights that FSDP gathers. `worst_error` is that of the worst row or column of any matrix,
          which the report's attribute `worst` names. Above 1, it gets more noise than gradient.

        The report's attribute `settings` says how each parameter travels.
        """
        channel = self._channel
        gauges, tally = [*channel.gauges.values()], crossings.tally().since(self._tally)
        # The counts of sockets end with their group.
        if not dist.is_initialized():
            tally = tally._replace(carried=0)
        optimizers = [*channel.choices.chosen_for]
        named = functools.partial(leftovers.notes, tally, self._began)
        return report(channel.ended(), gauges, optimizers, channel.notes, tally, named)

    def __repr__(self) -> str:
        return (
            f"State(codec={self.codec!r}, step={self.step}, "
            f"bytes_sent={self.bytes_sent}, bytes_saved={self.bytes_saved})"
        )

    def reset_residuals(self) -> None:
        """Forgets what error feedback still owes, and frees its memory. Call it on every rank."""
        self._channel.drop_residuals()

    def state_dict(self) -> dict[str, Any]:
        """A copy of the progress, without the settings. It loads with `weights_only=True`.

        This sends nothing and changes nothing, so one rank may call it alone. Without error
        feedback one rank's copy serves all. With it, each rank has its own residuals.
        """
        channel = self._channel
        channel.count_votes()
        progress = channel.ended()
        # A checkpoint loader fills in only the keys that it finds, so a new state has them too.
        if channel.settings.may_have_residuals() and dist.is_initialized():
            residuals = {dist.get_rank(): {}, **progress.residuals}
            progress = dataclasses.replace(progress, residuals=residuals)
        return _saved.write(progress, channel.choices.agreed)

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Continues from `state_dict`; call it on every rank. If it raises, nothing changes."""
        self._channel.resume(*_saved.read(saved, self._channel.settings.group))

    def __getstate__(self) -> dict[str, Any]:
        # DDP holds its hook's state, so copying or pickling a model comes here.
        arguments = self._channel.settings._asdict()
        policy, group, given = (arguments.pop(name) for name in ("policy", "group", "steppers"))
        del arguments["flat"]
        arguments |= {"process_group": None if group is dist.group.WORLD else group}
        return {
            "arguments": {**arguments, **policy._asdict(), "levels": self.levels},
            "steppers": {parameter: tuple(stepper) for parameter, stepper in given.items()},
            "saved": self.state_dict(),
        }

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        pickled = _saved.older.upgraded_pickle(pickled)
        given = {parameter: Stepper(*each) for parameter, each in pickled["steppers"].items()}
        settings = State(**pickled["arguments"])._channel.settings
        self._channel = Channel(settings._replace(steppers=given))
        self._begin_to_count()
        self.load_state_dict(pickled["saved"])


def channel_of(state: object) -> Channel:
    if not isinstance(state, State):
        raise TypeError(f"the state must be a gradwire.torch.State, not {type(state).__name__}")
    return state._channel


def _is_flat(levels: str) -> bool:
    if levels not in ("auto", "flat"):
        raise ValueError(f"levels must be 'auto' or 'flat', not {levels!r}")
    return levels == "flat"
