"""The settings of a compressed all-reduce, and what it remembers between steps."""

import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from .._arrays import inspect, whole_number
from .._gradwire import Plan, codec_name
from ._bucket import Bucket, Entry, Policy
from ._feedback import Kept, Residuals, copied
from ._gloo import connect
from ._job import Job

FORMAT = 1
MOST_LOOSE_PLANS = 1024

Rule = Callable[[torch.Tensor], str | None] | Mapping[Any, str]


class State:
    """What `hook`, `all_reduce` and `reduce_scatter` need. Make it alike on every rank.

    Args:
        codec: `rot4` sends an eighth of float32's bytes, and trains nearly as well.
        process_group: The ranks that take part, by default all. For the hook, give DDP's.
        rule: Other codecs for some parameters: a mapping from modules or parameters to codecs, or
            a function from a parameter to a codec or None.
        warmup_steps: This many steps are sent exactly first.
        gather_codec: Another codec of the same family for the mean, on its way back.
        exact_below: Tensors of fewer values are sent exactly, unless the rule names them.
        error_feedback: Whether to add what a step loses to the next. By default only the `cntk`
            codecs do.
        scaler: The `GradScaler` in use, if any. Error feedback needs it to follow the loss scale.
        seed: Picks the random signs of the `rot` codecs.
    """

    def __init__(
        self,
        codec: str = "rot4",
        process_group: dist.ProcessGroup | None = None,
        *,
        rule: Rule | None = None,
        warmup_steps: int = 0,
        gather_codec: str | None = None,
        exact_below: int = 4096,
        error_feedback: bool | None = None,
        scaler: torch.amp.GradScaler | None = None,
        seed: int = 0,
    ) -> None:
        # What `new_group` gives to the ranks that it leaves out.
        outside: object = dist.GroupMember.NON_GROUP_MEMBER
        if process_group != outside and not isinstance(process_group, dist.ProcessGroup | None):
            raise TypeError(f"process_group is a {type(process_group).__name__}, not a group")
        if not isinstance(scaler, torch.amp.GradScaler | None):
            raise TypeError(f"scaler is a {type(scaler).__name__}, not a GradScaler")
        self._policy = Policy(
            codec_name(codec),
            None if gather_codec is None else codec_name(gather_codec),
            whole_number(exact_below, "exact_below"),
            error_feedback,
        )
        # Refuses codecs that don't go together now, and not in the backward pass.
        Plan(self._policy._replace(exact_below=0), "float64", [((1,), 0, None)], 0, 1)
        self._group, self._rule, self._scaler = process_group, _checked_rule(rule), scaler
        self._warmup_steps = whole_number(warmup_steps, "warmup_steps")
        self._seed = whole_number(seed, "the seed")
        self._step = self._bytes_sent = self._bytes_saved = 0
        self._kept: dict[str, Kept] = {}
        self._kept_by: list[int] | None = None
        self._keys: dict[torch.Tensor, int] = {}
        self._unnamed: set[tuple[int, ...]] = set()
        self._forget_plans()

    @property
    def codec(self) -> str:
        return self._policy.codec

    @property
    def step(self) -> int:
        """The backward passes that were reduced, plus the calls of the two collectives."""
        return self._step + (self._open_bucket >= 0)

    @property
    def bytes_sent(self) -> int:
        """The payload that this rank has sent to others."""
        return self._bytes_sent

    @property
    def bytes_saved(self) -> int:
        """How much more a ring would have sent, uncompressed in the tensors' own type."""
        return self._bytes_saved

    def __repr__(self) -> str:
        return (
            f"State(codec={self.codec!r}, step={self.step}, "
            f"bytes_sent={self.bytes_sent}, bytes_saved={self.bytes_saved})"
        )

    def state_dict(self) -> dict[str, Any]:
        """A copy of the progress, without the settings. It loads with `weights_only=True`.

        Without error feedback it is the same on every rank. With it, each rank saves its own.
        """
        return {
            "format": FORMAT,
            "seed": self._seed,
            "step": self.step,
            "bytes_sent": self._bytes_sent,
            "bytes_saved": self._bytes_saved,
            "residuals": {name: copied(kept) for name, kept in self._kept.items()},
            "rank_and_ranks": self._kept_by,
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Continues from `state_dict`; call it on every rank. If it raises, nothing changes."""
        try:
            if whole_number(saved["format"], "format") != FORMAT:
                raise ValueError(f"it has format {saved['format']!r}; this version reads {FORMAT}")
            seed, step = (whole_number(saved[name], name) for name in ("seed", "step"))
            counts = operator.index(saved["bytes_sent"]), operator.index(saved["bytes_saved"])
            kept = {name: copied(kept) for name, kept in saved["residuals"].items()}
            kept_by = saved["rank_and_ranks"]
            if kept_by is not None:
                kept_by = [whole_number(number, "a rank") for number in kept_by]
            if kept and dist.is_initialized():
                _check_rank(kept_by, dist.get_rank(self._group), dist.get_world_size(self._group))
        except KeyError as missing:
            raise ValueError(f"cannot load the state: it has no {missing}") from None
        except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
            raise ValueError(f"cannot load the state: {error}") from None
        self._seed, self._step, self._kept, self._kept_by = seed, step, kept, kept_by
        self._bytes_sent, self._bytes_saved = counts
        self._forget_plans()

    def __getstate__(self) -> dict[str, Any]:
        # DDP holds its hook's state, so copying or pickling a model comes here.
        group = None if self._group is dist.group.WORLD else self._group
        return {**vars(self), "_group": group, "_buckets": {}, "_loose": {}}

    def _forget_plans(self) -> None:
        self._buckets: dict[tuple[Hashable, ...], Bucket] = {}
        self._loose: dict[Hashable, Bucket] = {}
        self._open_bucket = -1

    def _enter_bucket(self, index: int) -> None:
        # DDP may skip a bucket of unused parameters, even the last.
        if index <= self._open_bucket:
            self._step += 1
        self._open_bucket = index

    def _end_step(self) -> None:
        self._step, self._open_bucket = self._step + 1, -1

    def _count(self, sent: int, plain: int) -> None:
        self._bytes_sent += sent
        self._bytes_saved += plain - sent

    def _codec_of(self, tensor: torch.Tensor) -> str | None:
        rule = self._rule
        return rule.get(tensor) if isinstance(rule, Mapping) else rule(tensor)

    def _bucket_of(self, parameters: list[torch.Tensor], buffer: torch.Tensor) -> Bucket:
        """The plan of one of DDP's buckets. Ranks meet new ones together, and compare those."""
        identity = (buffer.dtype, *map(id, parameters))
        known = self._buckets.get(identity)
        if known and self._is_current(known):
            return known
        inspect(buffer, "a bucket of gradients")
        # DDP's first buckets run from the model's end, so these keys don't depend on their size.
        for parameter in reversed(parameters):
            self._keys.setdefault(parameter, len(self._keys))
        entries = [
            Entry((*p.shape, *[2] * p.is_complex()), self._keys[p], self._codec_of(p))
            for p in parameters
        ]
        bucket = Bucket(connect(self._group, buffer.device), self._policy, buffer.dtype, entries)
        self._prepare(bucket, {f"parameter {entry.key}": entry.shape for entry in entries})
        moved = set(identity[1:])
        self._buckets = {ids: b for ids, b in self._buckets.items() if moved.isdisjoint(ids)}
        self._buckets[identity] = bucket
        return bucket

    def _loose_bucket(
        self, values: torch.Tensor, entries: Sequence[Entry], name: str, gathers: bool, order: int
    ) -> Bucket:
        """The plan of a collective. Any rank may pass a new tensor, so all compare each time."""
        identity = (name, values.dtype, values.device, *entries)
        bucket = self._loose.get(identity)
        if bucket is None or not self._is_current(bucket):
            link = connect(self._group, values.device)
            bucket = Bucket(link, self._policy, values.dtype, entries, gathers)
        if bucket.residuals and self._kept[name] is not bucket.residuals.views[name]:
            bucket.residuals = None
        self._prepare(bucket, {name: values.shape}, order)
        self._loose[identity] = bucket
        if len(self._loose) > MOST_LOOSE_PLANS:
            del self._loose[next(iter(self._loose))]
        return bucket

    def _is_current(self, bucket: Bucket) -> bool:
        """False once the default group has been destroyed and made again."""
        return bucket.link.group is (self._group or dist.group.WORLD)

    def _prepare(self, bucket: Bucket, shapes: Mapping[str, Sequence[int]], order: int = 0) -> None:
        """Checks that the ranks agree, and gives the bucket its residuals if it lacks them."""
        link = bucket.link
        if link.ranks == 1:
            return
        lacking = bucket.plan.has_error_feedback and bucket.residuals is None
        kept = {name: self._kept[name] for name in shapes if lacking and name in self._kept}
        facts = {
            "warmup_steps": self._warmup_steps,
            "the memory format": order,
            "which residuals they have; load a saved state on every rank": len(kept),
        }
        bucket.agree((self._seed, self._step), facts)
        if not lacking:
            return
        for name, old in kept.items():
            _check_rank(self._kept_by, link.rank, link.ranks)
            if old["shape"] != list(shapes[name]):
                raise ValueError(
                    f"the residual of {name} has shape {old['shape']}, not {list(shapes[name])}"
                )
        wide = torch.promote_types(bucket.dtype, torch.float32)
        scale = self._loss_scale(link.device)
        bucket.residuals = Residuals(link, shapes, bucket.plan.stripe, wide, scale)
        if kept:
            self._count(bucket.residuals.adopt(kept), 0)
        self._kept.update(bucket.residuals.views)
        self._kept_by = [link.rank, link.ranks]

    def _loss_scale(self, device: torch.device) -> torch.Tensor:
        one = torch.ones((), dtype=torch.float32, device=device)
        return one if self._scaler is None else self._scaler.scale(one)

    def _job(self, bucket: Bucket, values: torch.Tensor, shard: torch.Tensor | None = None) -> Job:
        warming = self._step < self._warmup_steps
        route, kept = (bucket.exact, None) if warming else (bucket.coded, bucket.residuals)
        if kept and self._scaler is not None:
            kept.rescale(self._loss_scale(values.device))
        self._count(route.bytes_sent, bucket.plain_bytes)
        residuals = (kept.sender, kept.owner) if kept else None
        when = (self._seed, self._step)
        return Job(route.chunks, bucket.link.ranks, when, values, shard, residuals)


def _checked_rule(rule: Rule | None) -> Rule:
    if callable(rule):
        return rule
    if not isinstance(rule, Mapping | None):
        raise TypeError(f"the rule must be a mapping or a function, not {type(rule).__name__}")
    codecs: dict[torch.Tensor, str] = {}
    for part, codec in (rule or {}).items():
        if not isinstance(part, torch.nn.Module | torch.Tensor):
            raise TypeError(f"the rule's keys must be modules or parameters, not {part!r}")
        parameters = part.parameters() if isinstance(part, torch.nn.Module) else [part]
        codecs.update(dict.fromkeys(parameters, codec_name(codec)))
    return codecs


def _check_rank(kept_by: Sequence[int] | None, rank: int, ranks: int) -> None:
    if kept_by != [rank, ranks]:
        raise ValueError(
            f"its residuals are those of [rank, ranks] = {kept_by}, not {[rank, ranks]}; "
            "with error feedback, each rank saves and loads its own state"
        )
