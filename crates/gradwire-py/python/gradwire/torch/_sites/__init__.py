"""Training between sites, which take local steps and seldom talk."""

import contextlib
import itertools
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from .._private_torch import local, over_gloo, persistent_buffers
from .._saved import sites as saved_form
from .._training import Optimizers
from .arguments import checked
from .averaging import numbers_in
from .clock import Clock
from .peers import Peers, checksum, group_of
from .site import Site, ranks_of
from .turns import Turns

MOST_RATIO_OF_RATES = 1.1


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

    Buffers, and whatever else changes outside the optimizer's step, are averaged exactly. So
    weights that you load, prune or freeze stay as you left them.

    Args:
        model: A plain model, or one under DDP or FSDP2 over the ranks of its own site.
        optimizer: One optimizer or a list.
        every: The steps in a period, in which each weight is sent once.
        codec: A `rot` codec, or `exact`.
        process_group: A group or a one-dimensional mesh of ranks that hold the same part of the
            model, on all sites. By default all ranks.
        fragments: The parts that are sent at different steps. By default 6, or `every` if less.
        delay: The steps that a change may travel before it is waited for. By default a third of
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
        own = checked(every, codec, fragments, delay, outer_lr, outer_momentum)
        group = group_of(process_group)
        self._site = site = Site(model, optimizer, ranks_of(group), own.every)
        self._peers = Peers("the sites", over_gloo(group, site.device), torch.device("cpu"))
        self._inside = [Peers("the ranks of a site", each, site.device) for each in site.groups]
        self._peers.check_alike(own._asdict() | site.facts())
        self._displaced: dict[int, tuple[Tensor, int]] = {}
        """Frozen parameters that gave way to the first site's, which may turn out to be new."""
        for index, values in self._peers.fetch(tensors := site.tensors(), 0).items():
            if index >= site.buffers.stop:
                self._displaced[index] = tensors[index].to("cpu", copy=True), checksum(values)
            tensors[index].copy_(values)

        self._turns = Turns(site, own, offload, self._peers.average, self._check_rates)
        self._loaded_from: int | None = None
        """The site that saved the state which this one has loaded."""
        self._rates_unchecked_since: int | None = None
        self._has_met = False
        self._failure: Exception | None = None
        self._clock = Clock(site.optimizers, self._before_step, self._after_step)

    @property
    def step(self) -> int:
        """The local steps so far, with those that a GradScaler skipped."""
        return self._turns.step

    @property
    def skipped(self) -> int:
        """The outer steps of fragments that were skipped, since a change was not finite."""
        return self._turns.skipped + self._turns.unread_skips()

    @property
    def bytes_sent(self) -> int:
        """The payload that this rank has sent to other sites for this object."""
        return self._peers.channel.progress.bytes_sent

    def synchronize(self) -> None:
        """Gives every rank the sites' mean weights and buffers. Call it on every rank.

        Training can go on afterwards: the momentum keeps the change, and the period is not cut
        short. A site that comes here early serves the others' outer steps until they come too.
        """
        site = self._site
        site.reshard()
        self._get_ready()
        site.check_no_new_parameters()
        for optimizer in site.optimizers:
            site.note_frozen(optimizer)
        with self._talking():
            site.weights.look()
            # The codec's noise would be the last word on weights that the loop masks or clamps.
            site.weights.edited |= site.weights.calm < site.weights.habit
            self._turns.average_all()
            self._turns.step = max(self._peers.gather(self._turns.step))
            # Integers have no average, and a buffer may be newer than this object.
            for peers in [self._peers, *self._inside]:
                peers.align([local(source()) for source in persistent_buffers(site.model)])
            site.others.accept()

    def state_dict(self) -> dict[str, Any]:
        """A copy of the outer state and of this site's weights, which loads with
        `weights_only=True`. It waits for no other rank, and also works after a site has died."""
        is_new = not self._has_met and self._loaded_from is None
        return saved_form.write(self._turns.snapshot(self._peers.rank, is_new), self._site.shard)

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Continues from `state_dict`, and sets the model's weights. If it raises, nothing changes.

        At the next step the sites compare their states, and all take that which is furthest on. So
        before a job's first step, a site may load another's copy or none. Later, all must load.
        """
        site = self._site
        own = saved_form.Model(site.tensors(), site.buffers, self._turns.arguments.fragments)
        loaded = saved_form.read(saved, site.shard, own)
        with self._talking():
            for index, (values, theirs) in self._displaced.items():
                if checksum(site.tensor(index)) == theirs:
                    site.tensor(index).copy_(values)
            self._turns.resume(loaded)
        self._loaded_from, self._has_met = loaded.site, False

    def _get_ready(self) -> None:
        if self._clock.is_stopped:
            raise RuntimeError("a newer DiLoCo has taken over this one's optimizer")
        if self._failure is not None:
            raise RuntimeError("an outer step has failed; start the job again") from self._failure
        if self._site.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("DiLoCo cannot count the optimizer steps that a CUDA graph replays")
        if not self._has_met:
            with self._talking():
                self._meet()

    def _meet(self) -> None:
        """Brings all sites to the state of the one that is furthest on, before their first step.
        Nothing changes until all of it has arrived, so a state never claims what it lacks."""
        site, peers, turns = self._site, self._peers, self._turns
        outer, averaging = turns.outer, turns.averaging
        if is_loaded := self._loaded_from is not None:
            has_weights = True
            site.weights.look()
            site.others.look()
        else:
            # The user may have loaded weights into the model since this object was made.
            has_weights = bool(site.anywhere(site.weights.peek()[0].any()))
            outer.anchor_at_the_weights()
        site.copies.search()
        outer.wait_for_copies()
        places = [(each.part.start, each.due) for each in turns.under_way]
        age = [
            turns.outer_steps,
            turns.step,
            is_loaded + has_weights,
            turns.skipped,
            places,
            averaging.wanted(),
        ]
        own = age, numbers_in(averaging.changed | site.edited), self._loaded_from == peers.rank
        ages, changed, have_their_own = zip(*peers.gather(own), strict=True)
        leader = ages.index(max(ages))
        outer_steps, step, _, skipped, _, wanted = ages[leader]
        kept = [*outer.anchors, *outer.momenta]
        arrived = peers.fetch(kept, leader)
        is_behind = bool(site.anywhere(any(place in site.trained for place in arrived)))
        # Only if all sites have loaded the same moment can they go on exactly from it.
        is_out_of_step = not is_loaded or ages.count(ages[0]) < len(ages)
        is_resumed = not site.anywhere(any(peers.gather(is_behind)) or is_out_of_step)
        stay = {*site.trained, *itertools.chain(*changed if is_resumed else [])}
        others = [each for index, each in enumerate(site.tensors()) if index not in stay]
        arrived |= {len(kept) + i: new for i, new in peers.fetch(others, leader).items()}
        for inside in self._inside:
            # Ranks at different steps would start different collectives, and hang.
            inside.check_alike({"the step of their loaded state": step, "its age": outer_steps})

        site.reshard()
        kept += others
        for place, values in arrived.items():
            kept[place].copy_(values)
        if is_behind:
            site.weights.edited.zero_()
            outer.restore_the_weights()
            # This step's gradients belong to the weights that were replaced.
            for gradient in (each.grad for each in site.parameters if each.grad is not None):
                gradient.zero_()
        turns.outer_steps, turns.step, turns.skipped = outer_steps, step, skipped
        may_have_jumped = step and not (is_resumed and all(have_their_own))
        self._rates_unchecked_since = step if may_have_jumped else None
        averaging.changed[changed[leader]] = True
        averaging.want(wanted)
        averaging.note_sound()
        site.others.accept()
        self._has_met, self._displaced = True, {}
        unmerged, turns.under_way = turns.under_way, deque()
        for each in unmerged if is_resumed else []:
            turns.send(each)

    def _before_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._get_ready()
        self._site.warn_of_one_site()
        self._site.note_frozen(optimizer)
        self._site.weights.before_step()

    def _after_step(self) -> None:
        self._turns.step += 1
        self._site.weights.after_step()
        if self._turns.has_work():
            self._site.check_no_new_parameters()
            with self._talking():
                self._turns.work()

    def _check_rates(self, is_training: bool) -> None:
        """A site's step may jump when the sites meet, and its schedule does not jump with it.
        A loop that works out its rate from `step` is right from its second step on."""
        if (since := self._rates_unchecked_since) is None:
            return
        is_ready = is_training and self._turns.step > since + 1
        everyone = self._peers.gather(self._site.rates() if is_ready else None)
        if None in everyone:
            return
        self._rates_unchecked_since = None
        groups = zip(*everyone, strict=False)
        if any(max(rates) > MOST_RATIO_OF_RATES * min(rates) for rates in groups):
            raise ValueError(
                f"the sites went on from step {since}, but their learning rates differ: "
                f"{everyone}. After loading, call synchronize(), and then advance each site's "
                "scheduler to sites.step"
            )

    @contextlib.contextmanager
    def _talking(self) -> Iterator[None]:
        """What happens in here is no edit of the user's. If a collective fails, it leaves the model
        with the last synchronised weights."""
        # Tensors that are made in inference mode could not be changed in later steps.
        with torch.inference_mode(False), torch.no_grad(), torch.cuda.device_of(self._site.edited):
            try:
                yield
            except (RuntimeError, ValueError) as error:
                self._failure = error
                if self._has_met:
                    self._turns.under_way.clear()
                    self._turns.outer.restore_the_weights()
                raise RuntimeError(
                    f"DiLoCo's outer step failed at step {self.step}. The model now has the last "
                    f"synchronised weights, and state_dict() still works. The cause: {error}"
                ) from error
            finally:
                self._site.weights.accept()
