"""Training between sites, which take local steps and seldom talk."""

import contextlib
import itertools
import warnings
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from .._channel import Channel
from .._channel.call import Policy
from .._channel.settings import Settings
from .._training import Optimizers, listed
from .clock import Clock
from .exchange import Exchange, Verdict
from .fragment import EXACT_BELOW, Fragment, Outer
from .layout import Layout
from .peers import align, check_alike, gathered, group_of
from .saved import Saved, Unmerged, read, write
from .settings import checked
from .site import Site


class DiLoCo:
    """Lets each site train by itself, and joins the sites' progress once in `every` steps.

        sites = gradwire.torch.DiLoCo(model, optimizer, every=30)
        for batch in batches:
            model(batch).backward()
            optimizer.step()  # the outer steps hook into this
            optimizer.zero_grad()
        sites.synchronize()

    An outer step is Nesterov momentum on the sites' mean change of the weights (DiLoCo; Douillard
    and others, 2023). Fragments of the model take theirs in turn, and each travels while training
    goes on (Streaming DiLoCo; Douillard and others, 2025), at 2 bits (MuLoCo; Thérien and others,
    2025). Make it alike on every rank. All sites start from the first site's weights.

    Args:
        model: A plain model, or one under DDP or FSDP2 over the ranks of its own site.
        optimizer: One optimizer or a list.
        every: The steps in a period, in which each weight is sent once.
        codec: A `rot` codec, or `exact`.
        process_group: A group or a one-dimensional mesh of ranks that hold the same part of the
            model, on all sites. By default all ranks.
        fragments: The parts that are sent at different steps. By default 6, or `every` if less.
        delay: The steps that an exchange may take before it is waited for. By default a third of
            `every`, and with 0 nothing overlaps.
        outer_lr: The learning rate of the outer step.
        outer_momentum: Its momentum. By default that rises to 0.8 over the first 20 periods.
        offload: Whether to keep the outer state, two float32 copies of the weights, in pinned host
            memory and not on the GPU.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: Optimizers,
        every: int = 30,
        codec: str = "rot2",
        process_group: dist.ProcessGroup | DeviceMesh | None = None,
        *,
        fragments: int | None = None,
        delay: int | None = None,
        outer_lr: float = 0.8,
        outer_momentum: float | None = None,
        offload: bool = False,
    ) -> None:
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
        if not (optimizers := listed(optimizer)):
            raise ValueError("the list of optimizers is empty")
        settings = checked(every, codec, fragments, delay, outer_lr, outer_momentum)
        self._group = group = group_of(process_group)
        self._site = site = Site(model, optimizers, group)
        check_alike(settings._asdict() | site.facts(), group, "the sites")
        align([source() for source in [*site.changing, *site.frozen]], 0, group, site.device)

        self._channel = Channel(Settings(Policy(settings.codec, exact_below=EXACT_BELOW), group))
        self._layout, self._settings = Layout(site, settings, offload), settings
        self._step = self._exchanges = self._skipped = self._unreported = 0
        self._under_way: deque[Exchange] = deque()
        self._verdicts: list[Verdict] = []
        self._has_met = self._is_loaded = False
        self._failure: Exception | None = None
        self._clock = Clock(optimizers, self._before_step, self._after_step)

    @property
    def step(self) -> int:
        """The local steps so far, with those that a GradScaler skipped."""
        return self._step

    @property
    def skipped(self) -> int:
        """The outer steps of fragments that were skipped, since a change was not finite."""
        return self._skipped + self._unread_skips()

    @property
    def bytes_sent(self) -> int:
        """The payload that this rank has sent in the exchanges of this object."""
        return self._channel.progress.bytes_sent

    def synchronize(self) -> None:
        """Gives every rank the sites' mean weights and buffers. Call it on every rank.

        Training can go on afterwards: the momentum keeps the change, and the period is not cut
        short. A site that comes here early serves the others' exchanges until they come too.
        """
        self._before_step()
        self._site.check_no_new_parameters()
        with self._talking():
            self._site.reshard()
            while self._under_way:
                self._merge_oldest()
            # A site that still trains answers with an outer step, and its weights move on. So
            # this goes round until every fragment has been averaged with all sites here.
            fragments = self._layout.in_turn_after(self._step)
            turns, averaged = itertools.cycle(fragments), 0
            while averaged < len(fragments):
                for fragment in itertools.islice(turns, len(fragments) - averaged):
                    self._start(fragment, due=None)
                while self._under_way:
                    averaged = averaged + 1 if self._merge_oldest() else 0
            self._review()
            self._step = max(gathered(self._step, self._group))
            for group in [self._group, *self._site.groups]:
                align([source() for source in self._site.counters], 0, group, self._site.device)

    def state_dict(self) -> dict[str, Any]:
        """A copy of the outer state and of this site's weights, which loads with
        `weights_only=True`. It waits for no other rank, and also works after a site has died."""
        self._layout.wait_for_copies()
        saved = Saved(
            self._step,
            self._exchanges,
            self._skipped,
            self._unread_skips(),
            self._layout.anchor,
            self._layout.momentum,
            [source() for source in self._site.changing],
            [Unmerged(each.fragment.start, each.due or 0, each.sent) for each in self._under_way],
        )
        return write(saved, self._site.shard)

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Continues from `state_dict`, and sets the model's weights. If it raises, nothing changes.

        At the next step the sites compare their states, and all take that which is furthest on. So
        before a job's first step, a site may load another's copy or none. Later, all must load.
        """
        site, layout = self._site, self._layout
        weights = [source() for source in site.changing]
        loaded = read(saved, site.shard, layout.anchor, weights)
        if self._has_met:
            with self._talking():
                for exchange in self._under_way:
                    exchange.arrival.wait()
        site.reshard()
        layout.wait_for_copies()
        kept = [layout.anchor, layout.momentum, *weights]
        for own, new in zip(kept, [loaded.anchor, loaded.momentum, *loaded.weights], strict=True):
            own.copy_(new.detach())
        self._step, self._exchanges, self._skipped, self._unreported = loaded[:4]
        # With other fragments, a change that was under way stays in the weights until its turn.
        by_place = {(each.start, len(each.anchor)): each for each in layout.fragments}
        self._under_way = deque(
            Exchange(by_place[start, len(sent)], sent.to(site.device, layout.anchor.dtype), due)
            for start, due, sent in loaded.unmerged
            if (start, len(sent)) in by_place
        )
        self._verdicts, self._has_met, self._is_loaded = [], False, True

    def _before_step(self) -> None:
        if self._clock.is_stopped:
            raise RuntimeError("a newer DiLoCo has taken over this one's optimizer")
        if self._failure is not None:
            raise RuntimeError("an exchange has failed; start the job again") from self._failure
        if self._site.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("DiLoCo cannot count the optimizer steps that a CUDA graph replays")
        if not self._has_met:
            if not self._is_loaded:
                # The user may have loaded weights into the model since this object was made.
                self._layout.anchor_at_the_weights()
            with self._talking():
                self._meet()

    def _meet(self) -> None:
        """Brings all sites to the state of the one that is furthest on, before their first step."""
        site, group, fragments = self._site, self._group, self._layout.fragments
        places = [(each.fragment.start, each.due) for each in self._under_way]
        everyone = gathered((self._exchanges, self._step, self._skipped, places), group)
        leader = everyone.index(max(everyone))
        self._exchanges, self._step, self._skipped, _ = everyone[leader]
        align([source() for source in site.frozen], leader, group, site.device)
        align([each.momentum for each in fragments], leader, group, site.device)
        moved = align([each.anchor for each in fragments], leader, group, site.device)
        for inside in site.groups:
            # Ranks at different steps would start different collectives, and hang.
            age = {"the step of their loaded state": self._step, "its outer steps": self._exchanges}
            check_alike(age, inside, "the ranks of a site")
            # Buffers differ as soon as ranks have seen different batches, also inside a site.
            align(
                [each.anchor for each in fragments if not each.is_trained], 0, inside, site.device
            )
        has_other_weights = any(each.is_trained for each in itertools.compress(fragments, moved))
        if is_behind := bool(site.anywhere(has_other_weights)):
            site.reshard()
            self._layout.restore_the_weights()
            # This step's gradients belong to the weights that were replaced.
            for parameter in site.parameters:
                if parameter.grad is not None:
                    parameter.grad.zero_()
        # Saved exchanges can be sent again only if every site has loaded the same ones.
        is_resumed = everyone.count(everyone[0]) == len(everyone)
        if site.anywhere(any(gathered(is_behind, group)) or not is_resumed):
            self._under_way.clear()
        # The count of exchanges picks the codec's random signs.
        self._channel.progress.step = self._exchanges
        for exchange in self._under_way:
            exchange.start(self._channel, site)
        self._has_met = True

    def _after_step(self) -> None:
        self._step += 1
        leaving = self._layout.sent_after(self._step)
        if not leaving and not self._is_due():
            return
        if leaving:
            self._site.check_no_new_parameters()
        with self._talking():
            self._review()
            for fragment in leaving:
                # After a load with other settings, the fragment may still be under way.
                while any(each.fragment is fragment for each in self._under_way):
                    self._merge_oldest()
                self._start(fragment, self._step + self._settings.delay)
            while self._is_due():
                self._merge_oldest()
            if all(verdict.is_immediate() for verdict in self._verdicts):
                self._review()

    def _is_due(self) -> bool:
        return bool(self._under_way) and (self._under_way[0].due or 0) <= self._step

    def _start(self, fragment: Fragment, due: int | None) -> None:
        change = fragment.change()
        if not fragment.is_trained:
            self._site.average(change)
        self._under_way.append(Exchange(fragment, change, due))
        self._under_way[-1].start(self._channel, self._site)

    def _merge_oldest(self) -> bool:
        # Sites agree on the count of exchanges, but not on the step once one of them has stopped.
        momentum = self._settings.momentum_after(self._exchanges // len(self._layout.fragments))
        outer = Outer(self._settings.outer_lr, momentum)
        verdict, only_averaged = self._under_way.popleft().merge(self._site, outer)
        self._verdicts.append(verdict)
        self._exchanges += 1
        return only_averaged

    def _unread_skips(self) -> int:
        return self._unreported + sum(verdict.is_skipped() for verdict in self._verdicts)

    def _review(self) -> None:
        """Reports skipped outer steps, and heals this site if it was their cause."""
        skips, self._verdicts, self._unreported = self._unread_skips(), [], 0
        if not skips:
            return
        self._skipped += skips
        self._site.clear_broken_optimizer_state()
        is_sound = all(each.change().isfinite().all() for each in self._layout.fragments)
        if self._site.anywhere(not is_sound):
            self._layout.restore_the_weights()
            # A merge expects the weights to hold the change that was sent.
            for each in self._under_way:
                anchor = each.fragment.fetched(each.fragment.anchor)
                each.fragment.write(anchor - each.sent.nan_to_num(0, 0, 0))
        warnings.warn(
            f"DiLoCo skipped an outer step on all sites by step {self._step}, since a site's "
            f"weights or buffers were not finite ({self._skipped} skipped so far)",
            RuntimeWarning,
            stacklevel=1,
        )

    @contextlib.contextmanager
    def _talking(self) -> Iterator[None]:
        """If a collective fails, leaves the model with the last synchronised weights."""
        try:
            # Tensors that are made in inference mode could not be changed in later steps.
            with torch.inference_mode(False), torch.no_grad():
                yield
        except (RuntimeError, ValueError) as error:
            self._failure = error
            self._under_way.clear()
            self._layout.restore_the_weights()
            raise RuntimeError(
                f"DiLoCo's exchange between sites failed at step {self._step}. The model now has "
                f"the last synchronised weights, and state_dict() still works. The cause: {error}"
            ) from error
