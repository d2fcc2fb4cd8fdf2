"""One run of the collectives: its plans, their residuals, and their jobs."""

import dataclasses
import warnings
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from ._bucket import Bucket, Call, Policy
from ._channel.transport import Job, Poll, Route, connect
from ._ddp import Pass, Wrapper, Wrappers
from ._feedback import Feedback, Kept, Residuals
from ._optimizers import Setting, Watch
from ._rule import Rule
from ._sample import Gauge, Sample
from ._saved import Progress
from ._whole import WholeModel

HOOK = "hook"
"""The label of DDP's and FSDP's gradients. Direct calls have labels of their own."""
WEIGHTS = "weights"
MOST_GAUGES = 4096


class Settings(NamedTuple):
    policy: Policy
    group: dist.ProcessGroup | None
    rule: Rule
    warmup_steps: int
    scaler: torch.amp.GradScaler | None
    flat: bool
    feedback: Feedback = Feedback()
    shares_blocks: bool = False
    """Whether small matrices may be packed together."""
    choices: str | None = None
    """What was chosen for the optimizers, in words. None if the state was given none."""

    def may_have_residuals(self) -> bool:
        if self.policy.feedback is not None:
            return self.policy.feedback
        is_chosen = any(setting.feedback for setting in self.rule.chosen.values())
        return is_chosen or self.policy.codec.startswith("cntk") or self.rule.may_name_cntk()


class Run:
    def __init__(
        self, settings: Settings, progress: Progress, keys: dict[torch.Tensor, int] | None = None
    ) -> None:
        self.settings, self.progress = settings, progress
        self.keys = keys or {}
        """The number of each parameter that the hook has met."""
        self.wrappers, self.current_pass = Wrappers(), Pass()
        self.watch = Watch()
        self.uncounted: deque[Poll] = deque()
        self.unnamed: set[str] = set()
        self.has_checked_residuals = False
        self.forget_plans()

    def continued_from(self, progress: Progress) -> "Run":
        numbers_alike = progress.numbers_by_model == self.progress.numbers_by_model
        run = Run(self.settings, progress, self.keys if numbers_alike else None)
        run.watch = self.watch
        if dist.is_initialized():
            # The size of the group is known only once the hook has met its DDP.
            run.own_residuals(ranks=None)
        return run

    def forget_plans(self) -> None:
        self.hook_buckets: dict[tuple[Hashable, tuple[int, ...]], Bucket] = {}
        self.plain_buckets: dict[Hashable, Bucket] = {}
        """Those of direct calls without residuals. They cost little to make again."""
        self.named_buckets: dict[str, Bucket] = {}
        """For each label with residuals, the bucket that holds them."""
        self.whole_models: dict[Wrapper, WholeModel | None] = {}
        self.gauges: dict[Bucket | str, Gauge] = {}
        """For each bucket of a model, and each label of direct calls."""

    def group(self, subgroup: dist.ProcessGroup | None = None) -> dist.ProcessGroup:
        group = self.settings.group or subgroup or dist.group.WORLD
        if group is None:
            raise RuntimeError("call torch.distributed.init_process_group before reducing")
        if not isinstance(group, dist.ProcessGroup):
            raise ValueError("this rank is not in the state's process group")
        return group

    def new_bucket(
        self,
        group: dist.ProcessGroup,
        device: torch.device,
        call: Call,
        exact_below: int | None = None,
    ) -> Bucket:
        policy = self.settings.policy._replace(row_scales=self.progress.row_scales)
        if exact_below is not None:
            policy = policy._replace(exact_below=min(exact_below, policy.exact_below))
        return Bucket(connect(group, device), policy, self.progress.flat, call)

    def shared_settings(self, parameters: Sequence[torch.Tensor]) -> tuple[Setting | None, ...]:
        """For each small matrix that may share blocks, its setting there. None for the others."""
        # Only row scales keep the tensors of a shared block from drowning each other.
        may_share = self.settings.shares_blocks and self.progress.row_scales
        rule = self.settings.rule
        return tuple(rule.shared_setting_of(each) if may_share else None for each in parameters)

    def watch_optimizers(self, bucket: Bucket, members: Sequence[Sequence[torch.Tensor]]) -> None:
        """`members` are the parameters in each of the bucket's first entries."""
        if self.settings.choices is None and bucket.link.ranks > 1:
            for entry, parameters in zip(bucket.call.entries, members, strict=False):
                for parameter in parameters:
                    self.watch.add(parameter, bucket.setting_of(entry))

    def gradient_bucket(
        self,
        kind: Hashable,
        ids: tuple[int, ...],
        group: dist.ProcessGroup,
        plan: Callable[[], Bucket],
    ) -> Bucket:
        """The bucket for the gradients of some parameters, which are known by their `ids`.

        DDP and FSDP give all ranks the same buckets, so they vote only when they meet a new one.
        """
        bucket = self.hook_buckets.get((kind, ids))
        if bucket is not None and bucket.link.group is group:
            return bucket
        bucket = plan()
        if bucket.link.ranks > 1:
            self.prepare(
                bucket,
                HOOK,
                {f"parameter {entry.key}": entry.shape for entry in bucket.call.entries},
                {},
            )
        # The residuals of these parameters have left the buckets that held them.
        moved = set(ids)
        for key in [key for key in self.hook_buckets if not moved.isdisjoint(key[1])]:
            self.gauges.pop(self.hook_buckets.pop(key), None)
        self.hook_buckets[kind, ids] = bucket
        return bucket

    def enter_pass(self, ids: tuple[int, ...]) -> None:
        if self.current_pass.is_repeated_by(ids):
            self.end_pass()
        self.current_pass.seen.update(ids)

    def end_pass_if_over(self) -> None:
        if self.current_pass.is_over():
            self.end_pass()

    def end_step(self, label: str) -> None:
        progress = self.progress
        progress.step += 1
        if self.is_warming(label):
            progress.warmed[label] = progress.warmed.get(label, 0) + 1

    def end_pass(self) -> None:
        self.current_pass.seen.clear()
        self.end_step(HOOK)
        self.settings.rule.note_call(HOOK, None)

    def closed(self) -> Progress:
        """The progress as it is once the current backward pass has ended."""
        progress = self.progress
        if not self.current_pass.seen:
            return progress
        warmed = {**progress.warmed, HOOK: progress.warmed.get(HOOK, 0) + self.is_warming(HOOK)}
        return dataclasses.replace(progress, step=progress.step + 1, warmed=warmed)

    def is_warming(self, label: str) -> bool:
        progress = self.progress
        return progress.all_warmed + progress.warmed.get(label, 0) < self.settings.warmup_steps

    def count_votes(self, wait: bool) -> None:
        """Raises if the ranks disagreed on an earlier call that did not wait for its votes."""
        while self.uncounted and (wait or self.uncounted[0].is_ready()):
            self.uncounted.popleft().hosts()

    def poll(
        self, bucket: Bucket, label: str, facts: Mapping[str, int], lacks_residuals: bool = False
    ) -> Poll:
        facts = {
            **facts,
            "warmup_steps": self.settings.warmup_steps,
            "residual_dtype": self.settings.feedback.in_bfloat16,
            "whether this tensor is warming up; name it alike on all ranks": self.is_warming(label),
            "which residuals they have; load or reset the state on every rank": lacks_residuals,
        }
        return bucket.poll((self.progress.seed, self.progress.step), facts)

    def prepare(
        self,
        bucket: Bucket,
        label: str,
        shapes: Mapping[str, Sequence[int]],
        facts: Mapping[str, int],
    ) -> None:
        """Waits until the ranks agree, and gives the bucket its residuals if it lacks them."""
        self.count_votes(wait=True)
        lacks = bucket.recipe.has_error_feedback and bucket.residuals is None
        bucket.hosts = self.poll(bucket, label, facts, lacks).hosts()
        if lacks:
            self._adopt_residuals(bucket, shapes)

    def _adopt_residuals(self, bucket: Bucket, shapes: Mapping[str, Sequence[int]]) -> None:
        link, hosts = bucket.link, bucket.hosts
        scale = self.loss_scale(link.device)
        if scale is None:
            scale = torch.ones((), dtype=torch.float32, device=link.device)
        residuals = Residuals(
            link, bucket.coded.schedule, bucket.call.dtype, self.settings.feedback, scale
        )
        views, kept = residuals.views(shapes), self.own_residuals(link.ranks)
        sent = residuals.adopt(views, kept)
        between = sum(
            size for size, host in zip(sent, hosts, strict=True) if host != hosts[link.rank]
        )
        self.count((between, sum(sent) - between), 0)
        kept.update(views)
        bucket.residuals = residuals
        self.progress.residuals[dist.get_rank()] = kept
        self.progress.residual_ranks = link.ranks

    def own_residuals(self, ranks: int | None) -> dict[str, Kept]:
        """This rank's residuals by name. It warns once if a loaded state lacks some ranks'."""
        progress, rank = self.progress, dist.get_rank()
        own = progress.residuals.get(rank, {})
        progress.residuals = {rank: own} if own else {}
        is_resized = ranks is not None and ranks != progress.residual_ranks
        if progress.residual_ranks and not self.has_checked_residuals and (is_resized or not own):
            self.has_checked_residuals = True
            warnings.warn(
                "the loaded state has no residuals for some ranks, or was saved by another number "
                f"of ranks ({progress.residual_ranks}); those that are missing start at zero. "
                "To go on bit for bit with error feedback, let each rank save and load its own",
                stacklevel=4,
            )
        self.has_checked_residuals |= ranks is not None
        return own

    def loss_scale(self, device: torch.device) -> torch.Tensor | None:
        scaler = self.settings.scaler
        return (
            None
            if scaler is None
            else scaler.scale(torch.ones((), dtype=torch.float32, device=device))
        )

    def count(self, traffic: tuple[int, int], plain_bytes: int) -> None:
        progress, (between, inside) = self.progress, traffic
        progress.bytes_between_hosts += between
        progress.bytes_sent += between + inside
        progress.bytes_saved += plain_bytes - between - inside

    def sample(self, bucket: Bucket, route: Route, label: str) -> Sample | None:
        """A sample for the job to fill in, if one is due."""
        key, is_warming = bucket if bucket.names else label, route is not bucket.coded
        gauge = self.gauges.get(key)
        if gauge is None or gauge.is_warming != is_warming:
            gauge = self.gauges[key] = Gauge(is_warming, holds_weights=label == WEIGHTS)
            if len(self.gauges) > MOST_GAUGES:
                del self.gauges[next(iter(self.gauges))]
        if not gauge.is_due(self.progress.step):
            return None
        gauge.sampled[-1].append(bucket.sample(route, label))
        return gauge.sampled[-1][-1]

    def job(
        self,
        bucket: Bucket,
        label: str,
        turn: int,
        input: torch.Tensor,
        output: torch.Tensor,
        poll: Poll | None = None,
    ) -> Job | None:
        """The bucket's collective, or None for a lone rank. `poll` has uncounted votes."""
        link = bucket.link
        if link.ranks == 1:
            if output is not input:
                output.detach().copy_(input.detach().view_as(output))
            return None
        route = bucket.exact if self.is_warming(label) else bucket.coded
        when = (self.progress.seed, self.progress.step)
        sample = self.sample(bucket, route, label)
        job = bucket.job(route, when, turn, input, output, self.loss_scale, sample)
        if poll is not None and link.runs_side_by_side:
            job.before.append(poll.hosts)
        elif poll is not None:
            self.uncounted.append(poll)
        self.count(route.traffic, bucket.plain_bytes)
        return job
