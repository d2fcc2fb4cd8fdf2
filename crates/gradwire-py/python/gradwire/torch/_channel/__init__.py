"""The one way to the wire. Adapters turn their callers' tensors into calls of a `Channel`."""

import dataclasses
import warnings
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from threading import Event
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from ..._arrays import Place
from .._private_torch import after_backward, is_in_backward, named_section
from .._training import Stepper, told
from . import crossings
from .call import Call
from .choices import Choices
from .feedback import Residuals, Shapes
from .mirror import Mirror, Peek
from .plan import Plan
from .progress import Kept, Progress
from .replays import Replays, is_capturing
from .sample import Gauge, Sample
from .settings import Settings
from .transport import Job, MoverOf, Poll, Route, connect, finished
from .windows import Windows

GRADIENTS, WEIGHTS = "hook", "weights"
"""The labels of a model's gradients and of its gathered weights. Direct calls bring their own."""
MOST_KEPT = 4096
"""The plans, and the gauges, that a channel remembers."""
NOT_WARMED_UP = (
    "before you capture a step in a CUDA graph, run the same step without one, and past "
    "warmup_steps: the ranks must first agree on it"
)
WHOLE_IN_A_GRAPH = (
    "a CUDA graph cannot hold messages whose sizes change, so in each replay FSDP2's weights cross "
    "between hosts uncompressed, as part of the bytes sent. On a slow link, train without the "
    "graph (in torchtitan, set training.disable_cuda_graphs), or keep the shards inside hosts "
    "with HSDP"
)


class Channel:
    """Owns the plans, the vote, the step, the residuals and the counters of one run.

    A step is a direct call, or a backward pass with all its gradients. The ranks vote at the start
    of each step, and on each new plan. Residuals and gauges are kept for each *account*: the label
    of a direct call, or the key of a model's plan.
    """

    def __init__(self, settings: Settings, seed: int = 0) -> None:
        self.settings, self.progress = settings, Progress(seed)
        self.choices = Choices(settings.rule, settings.steppers, settings.policy.codec is not None)
        self.notes: dict[str, str] = {}
        """What the user was warned of, by subject."""
        self.windows = Windows()
        self.gauges: dict[Hashable, Gauge] = {}
        self._plans: dict[Hashable, Plan] = {}
        self.residuals: dict[Hashable, Residuals] = {}
        self._uncounted: deque[Poll] = deque()
        self._account_of: dict[int, Hashable] = {}
        """Where each parameter's gradient was last reduced, by the parameter's key."""
        self._in_pass: set[int] = set()
        """The keys of the parameters that the running backward pass has reduced."""
        self._replays: Replays | None = None
        self.captured: list[Replays] = []
        """Holds `_replays` once a step is captured, for a report that outlives the channel."""
        self._agreed_at = 0

    def change(self, **settings: Any) -> None:
        """Takes other settings, or binds to another group. The step and what is owed stay."""
        self.settings = self.settings._replace(**settings)
        self._forget(list(self._plans))
        self.windows = Windows()
        self.residuals.clear()

    def resume(self, progress: Progress, steppers: dict[int, Stepper]) -> None:
        self.progress = progress
        if self._replays:
            crossings.count(*self._replays.crossed())
            self._replays.resume(progress.step)
        self.choices.agreed, self._agreed_at = {}, max(progress.step - 1, 0)
        for key, stepper in steppers.items():
            self.choices.agree(key, stepper)
        self.notes.pop("residuals", None)
        self._forget({*self._account_of.values()})
        for stale in self._in_pass, self.residuals, self._uncounted:
            stale.clear()
        if dist.is_initialized():
            self._own_residuals(progress.residual_ranks)

    def drop_residuals(self) -> None:
        self.progress.residuals, self.progress.residual_ranks = {}, 0
        self.residuals.clear()

    def group(self, otherwise: dist.ProcessGroup | None = None) -> dist.ProcessGroup:
        group = self.settings.group or otherwise or dist.group.WORLD
        if group is None:
            raise RuntimeError("call torch.distributed.init_process_group before reducing")
        if not isinstance(group, dist.ProcessGroup):
            raise ValueError("this rank is not in the state's process group")
        return group

    def warn(self, subject: str, text: str) -> None:
        """Says something once, and again in each report."""
        if subject not in self.notes:
            self.notes[subject] = text
            warnings.warn(text, stacklevel=2)

    def plan(
        self, key: Hashable, describe: Callable[[], Call], group: dist.ProcessGroup, like: Tensor
    ) -> Plan:
        """The plan that is known by `key`, for tensors on the device of `like`."""
        plan = self._plans.get(key)
        if plan is None or plan.link.group is not group or plan.link.device != like.device:
            link, settings = connect(group, like.device), self.settings
            plan = Plan(key, link, describe(), settings.policy, settings.flat)
            _keep(self._plans, key, plan)
        if is_capturing(like.device):
            self._begin_capture(plan)
        elif like.is_cuda and self._replays is None:
            self._replays = Replays(like.device)
        return plan

    def call(
        self,
        call: Call,
        label: str,
        input: Tensor,
        output: Tensor,
        in_background: bool,
        memory_order: int = 0,
        is_agreed: bool = False,
    ) -> Future[Tensor] | None:
        """A step of its own. `label` says whose residuals and warm-up to use. If the caller has
        checked that the call `is_agreed` among the ranks, that saves their vote's round trips."""
        if not is_in_backward():
            self.end_pass()
        plan, poll = self.plan(call, lambda: call, self.group(), input), None
        if not (is_agreed and plan.hosts):
            # One rank cannot know whether another passed a new shape, so a call that may wait does.
            shapes = {label: input.shape}
            poll = self._vote(plan, label, label, shapes, not in_background, memory_order)
        future = self._send(plan, label, label, input, output, in_background, poll, True)
        if not is_capturing(input.device):
            self.progress.end_step(label, self._is_warming(label))
        return future

    def enter_pass(self, keys: Sequence[int], group: dist.ProcessGroup, like: Tensor) -> bool:
        """Announces the gradients of some parameters, and tells whether they begin a step."""
        # A pass is still open if an error ended it, or if all its gradients came in inner passes.
        if not self._in_pass.isdisjoint(keys):
            self.end_pass()
        if (begins := not self._in_pass) and not self._is_capturing():
            self.count_votes()
            self._agree_on_optimizers(group, like)
        self._in_pass.update(keys)
        after_backward(self._end_backward)
        return begins

    def reduce(
        self, plan: Plan, input: Tensor, output: Tensor, begins: bool, in_background: bool
    ) -> Future[Tensor] | None:
        """Reduces gradients that were announced. DDP and FSDP give all ranks the same buffers."""
        poll = None
        if begins or not plan.hosts or self._lacks_residuals(plan, plan.key):
            poll = self._vote(plan, GRADIENTS, plan.key, None, waits=False)
        return self._send(plan, GRADIENTS, plan.key, input, output, in_background, poll, begins)

    def gather(
        self,
        plan: Plan,
        shard: Tensor,
        whole: Tensor,
        in_background: bool,
        copy_on: str | None,
        peek: Peek | None = None,
        for_backward: bool = False,
    ) -> Future[Tensor] | None:
        """Gathers weights. That is no step, and its result depends on the weights alone. With
        `copy_on`, hosts keep a copy of them in that kind of memory, and send only the changes.
        A gather `for_backward` wants the weights that the last one gave to a forward pass."""
        if not plan.hosts:
            self._vote(plan, WEIGHTS, plan.key, None, waits=True)
        if copy_on and len({*plan.hosts}) > 1 and shard.numel() and not is_capturing(shard.device):
            if plan.mirror is None:
                plan.mirror = Mirror(plan.link, plan.coded.schedule, shard, copy_on == "gpu", peek)
            if plan.mirror.fits:
                sample = self._sample(plan, plan.coded, WEIGHTS, plan.key, False)
                section = sample.section if sample else named_section
                traffic = self.windows.gather(plan.mirror, shard, whole, for_backward, section)
                self._count(plan, *traffic)
                if sample:
                    sample.link_bytes = sample.link_bytes[0], traffic[0]
                    sample.finish()
                return finished(whole) if in_background else None
            self.warn(
                "weights",
                "a host has too little memory for a copy of all the weights, so some travel whole "
                "in every gather, and not as their changes",
            )
        elif plan.mirror:
            self.windows.pass_over(plan.mirror)
            self.warn("CUDA graph", WHOLE_IN_A_GRAPH)
        if plan.call.dtype == torch.uint8:
            shard, whole = shard.view(torch.uint8), whole.view(torch.uint8)
        return self._send(plan, WEIGHTS, plan.key, shard, whole, in_background, None, False)

    def _count(self, plan: Plan, between: int, inside: int) -> None:
        self.progress.count(between, inside, plan.plain_bytes)
        crossings.count(between, inside, plan.plain_between_hosts)

    def gather_json(self, own: Any, device: torch.device) -> list[Any]:
        """Every rank's short message. That is no step either."""
        return connect(self.group(), device).gather_json(own)

    def end_pass(self) -> None:
        if self._in_pass:
            self._in_pass.clear()
            if not self._is_capturing():
                self.progress.end_step(GRADIENTS, self._is_warming(GRADIENTS))
            self.choices.note_round(GRADIENTS)

    def ended(self) -> Progress:
        """The progress once an open pass has ended, with what CUDA graphs have replayed."""
        progress = self.progress
        if self._in_pass:
            progress = dataclasses.replace(progress, warmed={**progress.warmed})
            progress.end_step(GRADIENTS, self._is_warming(GRADIENTS))
        if self._replays and self._replays.origin is not None:
            return self._replays.added_to(progress)
        return progress

    def count_votes(self, waits: bool = True) -> None:
        """Raises if the ranks disagreed on an earlier step that did not wait for its votes."""
        while self._uncounted and (waits or self._uncounted[0].is_ready()):
            self._uncounted.popleft().hosts()

    def _agree_on_optimizers(self, group: dist.ProcessGroup, like: Tensor) -> None:
        """Ranks may step different parameters, so each tells the others what it has heard. That
        waits for them, so it happens at steps 1, 2, 4 and so on, and then at every 256th."""
        before, step = self._agreed_at, self.progress.step
        is_due = step.bit_length() > before.bit_length() or step // 256 > before // 256
        if not is_due or self.settings.policy.codec or group.size() == 1:
            return
        self._agreed_at = step
        for heard in connect(group, like.device).gather_json(self.choices.heard()):
            for key, stepper in heard:
                self.choices.agree(key, Stepper(*stepper))
                self._forget([self._account_of.get(key)])

    def _end_backward(self) -> None:
        self.end_pass()
        told.scalers.clear()

    def _is_capturing(self) -> bool:
        return self._replays is not None and is_capturing(self._replays.device)

    def _begin_capture(self, plan: Plan) -> None:
        """From now on the GPU counts the steps, so that each replay has seeds of its own."""
        if plan.link.runs_side_by_side:
            raise RuntimeError("a CUDA graph cannot capture gloo; use NCCL")
        if plan.recipe.has_error_feedback:
            raise RuntimeError(
                "a CUDA graph cannot capture error feedback, whose guard against spikes runs on "
                "the host; pass error_feedback=False with a rot codec, or give `gradwire run` "
                "`--codec rot8`"
            )
        if plan.link.ranks > 1 and not self.settings.policy.codec and self.choices.heard():
            raise RuntimeError(
                "this step is captured before the ranks have chosen their optimizer's codec, so "
                "every replay would have too few bits; pass codec='rot8', or give `gradwire run` "
                "`--codec rot8`"
            )
        is_known = self._replays and self._replays.device == plan.link.device
        if not self._replays or not is_known or not (plan.hosts or plan.link.ranks == 1):
            raise RuntimeError(NOT_WARMED_UP)
        if self._replays.origin is None:
            self._replays.origin = self.progress.step - 1
            crossings.replayed.append(self._replays.crossed)
            self.captured.append(self._replays)

    def _is_warming(self, label: str) -> bool:
        return label != WEIGHTS and self.progress.warmed_for(label) < self.settings.warmup_steps

    def _round(self, label: str) -> tuple[int, int]:
        return self.progress.seed, 0 if label == WEIGHTS else self.progress.step

    def _forget(self, accounts: Iterable[Hashable]) -> None:
        for account in accounts:
            for kept in self._plans, self.residuals, self.gauges:
                kept.pop(account, None)

    def _lacks_residuals(self, plan: Plan, account: Hashable) -> bool:
        if not plan.recipe.has_error_feedback or (plan.hosts and plan.misses_the_link):
            return False
        residuals = self.residuals.get(account)
        return not (residuals and plan.hosts and residuals.schedule is plan.coded.schedule)

    def _vote(
        self,
        plan: Plan,
        label: str,
        account: Hashable,
        shapes: Shapes | None,
        waits: bool,
        memory_order: int = 0,
    ) -> Poll | None:
        """Checks that the ranks are in step. Returns the votes if they are still on their way."""
        link, settings = plan.link, self.settings
        if link.ranks == 1:
            return None
        lacks = self._lacks_residuals(plan, account)
        if self._is_capturing():
            # The ranks agreed on this plan before, and a replay could not act on a vote.
            if self._is_warming(label):
                raise RuntimeError(NOT_WARMED_UP)
            return None
        waits = waits or lacks or not plan.hosts
        self.count_votes(waits)
        facts = {
            "the memory format": memory_order,
            "warmup_steps": settings.warmup_steps,
            "residual_dtype": settings.feedback(self.choices.momentum)[1],
            "whether this tensor is warming up; name it alike on all ranks": self._is_warming(
                label
            ),
            "which residuals they have; load or reset the state on every rank": (
                2 * len(self.residuals) + lacks
            ),
        }
        poll = link.poll(plan.recipe, self._round(label), facts)
        if not waits:
            return poll
        plan.hosts = poll.hosts()
        if plan.misses_the_link:
            self.warn(
                "not compressed",
                "the ranks that share these gradients are all on one host, so the gradients travel "
                "exactly. What crosses between hosts, such as HSDP's shards or tensor and pipeline "
                "parallelism, is not compressed: keep that inside hosts, and replicas across them",
            )
        if label == GRADIENTS:
            # The residuals of these parameters leave the buffers that held them.
            self._forget({self._account_of.get(key) for key in plan.call.members} - {account})
            self._account_of.update(dict.fromkeys(plan.call.members, account))
        if self._lacks_residuals(plan, account):
            shapes = shapes or {f"parameter {each.key}": each.shape for each in plan.call.entries}
            self.residuals[account] = self._adopted_residuals(plan, shapes)
        return None

    def _adopted_residuals(self, plan: Plan, shapes: Shapes) -> Residuals:
        link, wide = plan.link, torch.promote_types(plan.call.dtype, torch.float32)
        decay, in_bfloat16 = self.settings.feedback(self.choices.momentum)
        stored = torch.bfloat16 if in_bfloat16 else wide
        residuals = Residuals(link, plan.coded.schedule, wide, stored, decay)
        views, kept = residuals.views(shapes), self._own_residuals(link.ranks)
        old = {name: kept[name] for name in views if name in kept}
        if plan.call.entries[0].shard_of:
            # Another number of ranks cuts other shards.
            old = {name: each for name, each in old.items() if each.shape == views[name].shape}
        sent = residuals.adopt(views, old, self._loss_scale(plan))
        own_host = plan.hosts[link.rank]
        between = sum(size for size, host in zip(sent, plan.hosts, strict=True) if host != own_host)
        self.progress.count(between, sum(sent) - between, 0)
        kept.update(views)
        self.progress.residuals, self.progress.residual_ranks = {dist.get_rank(): kept}, link.ranks
        return residuals

    def _own_residuals(self, ranks: int) -> dict[str, Kept]:
        progress, rank = self.progress, dist.get_rank()
        own = progress.residuals.get(rank, {})
        progress.residuals = {rank: own} if own else {}
        if progress.residual_ranks and (ranks != progress.residual_ranks or not own):
            self.warn(
                "residuals",
                "the loaded state has no residuals for some ranks, or was saved by another number "
                f"of ranks ({progress.residual_ranks}); those that are missing start at zero. To "
                "go on bit for bit, pass the optimizer, and let each rank save and load its own",
            )
        return own

    def _loss_scale(self, plan: Plan) -> Tensor | None:
        scaler = self.settings.scaler
        if scaler is None and plan.call.holds_gradients:
            scaler = next(iter(told.scalers), None)
        if scaler is None:
            return None
        return scaler.scale(torch.ones((), dtype=torch.float32, device=plan.link.device))

    def _send(
        self,
        plan: Plan,
        label: str,
        account: Hashable,
        input: Tensor,
        output: Tensor,
        in_background: bool,
        poll: Poll | None,
        begins_step: bool,
    ) -> Future[Tensor] | None:
        link = plan.link
        if link.ranks == 1:
            if output is not input:
                output.detach().copy_(input.detach().view_as(output))
            return finished(output) if in_background else None
        is_exact = plan.misses_the_link or self._is_warming(label)
        route, when = plan.exact if is_exact else plan.coded, self._round(label)
        residuals = self.residuals[account] if route.recipe.has_error_feedback else None
        scale = None if residuals is None else self._loss_scale(plan)

        replays, steps, replayed = self._replays, None, None
        if replays and replays.origin is not None and replays.device == link.device:
            if label != WEIGHTS:
                when, steps = (when[0], replays.origin), replays.steps
            if is_capturing(link.device):
                replayed = Progress(0, step=int(begins_step))
                replayed.count(*route.traffic, plan.plain_bytes)
        else:
            replays = None
        if not replayed:
            self._count(plan, *route.traffic)

        sample = None if replayed else self._sample(plan, route, label, account, is_exact)
        section = sample.section if sample else named_section

        def work(place: Place, mover_of: MoverOf) -> None:
            if replays:
                replays.count(begins_step, replayed, plan.plain_between_hosts)
            if sample and input.is_floating_point():
                first = link.rank * input.numel() * (plan.call.collective == "all_gather")
                with named_section("sample"):
                    sample.measure_error(route.recipe, input, first, place, when[1])
            if residuals is None:
                route.run(when, (input, output, None, None, steps), place, mover_of, section)
            else:
                with section("feedback"):
                    loaded = residuals.load(input, scale)
                route.run(when, (input, output, *loaded, steps), place, mover_of, section)
                with section("feedback"):
                    residuals.store(loaded)
            if sample:
                sample.finish()

        tensors = [input] if input is output else [input, output]
        job = Job(work, tensors, output, link.next_turn())
        if residuals is not None:
            tensors += [*residuals.memory(), *([] if scale is None else [scale])]
            if link.runs_side_by_side:
                # Jobs that share residuals must still run one after the other.
                job.before.append(residuals.idle.wait)
                job.ended = residuals.idle = Event()
        if poll is not None and link.runs_side_by_side:
            job.before.append(poll.hosts)
        elif poll is not None:
            self._uncounted.append(poll)
        return link.start(job) if in_background else link.run(job)

    def _sample(
        self, plan: Plan, route: Route, label: str, account: Hashable, is_exact: bool
    ) -> Sample | None:
        gauge = self.gauges.get(account)
        if gauge is None or gauge.is_exact != is_exact:
            gauge = _keep(self.gauges, account, Gauge(is_exact, holds_weights=label == WEIGHTS))
        return gauge.sample(self.progress.step, lambda: plan.sample(route, label, is_exact))


def _keep(kept: dict[Hashable, Any], key: Hashable, value: Any) -> Any:
    kept[key] = value
    if len(kept) > MOST_KEPT:
        del kept[next(iter(kept))]
    return value
