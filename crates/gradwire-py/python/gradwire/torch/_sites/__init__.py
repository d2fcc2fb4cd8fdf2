"""Training between sites, which take local steps and seldom talk."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from .._channel.report import Report, report_of
from .._private_torch import local, persistent_buffers
from .._saved import sites as saved_form
from .._training import Optimizers
from .arguments import USUAL_TIMEOUT, check_membership, checked
from .catch_up import LOADED, NEW, RUNNING, CatchUp
from .clock import Clock
from .elastic import Elastic
from .line import Errand, Parted
from .membership import Meeting, Membership, group_of
from .peers import Peers, checksum
from .rates import Rates
from .site import Site, ranks_of
from .timetable import Timetable
from .turns import Turns


class DiLoCo:
    """Lets each site train by itself, and joins the sites' progress once in `every` steps.

        sites = gradwire.torch.DiLoCo(model, optimizer)
        for batch in batches:
            model(batch).backward()
            optimizer.step()  # the outer steps hook into this
            optimizer.zero_grad()
        sites.synchronize()

    An outer step is Nesterov momentum on the sites' mean change of the weights (DiLoCo; Douillard
    and others, 2023). Fragments of the model take theirs in turn, and each travels while training
    goes on (Streaming DiLoCo; Douillard and others, 2025). Make it alike on every rank. All sites
    start from the first site's weights.

    Pass the optimizer as you tuned it for DDP over all sites. Under Adam and Muon, a site steps
    with a lower rate and decay, and under Adam with other betas. It evens out the singular values
    of each matrix's change (after IsoLoCo), and makes that longer. `report()` shows the settings.

    With a `rendezvous`, each site starts by itself and steps at its own pace, and the job goes on
    when sites come and go. Loop on `while sites.step < steps` then.

    Buffers, and whatever else changes outside the optimizer's step, are averaged exactly. So
    weights that you load, prune or freeze stay as you left them.

    Args:
        model: A plain model, or one under DDP or FSDP2 over the ranks of its own site.
        optimizer: One optimizer or a list.
        every: The steps in a period, in which each weight is sent once.
        codec: A `rot` codec, or `exact`.
        process_group: A group or a one-dimensional mesh of ranks that hold the same part of the
            model, on all sites. By default all ranks.
        rendezvous: The `host:port` of `gradwire rendezvous`, in the place of a process group.
        timeout: With a rendezvous, the most seconds that a silent site costs the others: 60 by
            default. A site that keeps them waiting for half of that is left behind.
        min_sites: With a rendezvous, the sites that must be there before a job starts.
        scheduler: One or a list that the loop steps after each step of the optimizer. They are
            advanced by the job's steps that this site misses.
        fragments: The parts that are sent at different steps. By default 6, or `every` if less.
        delay: The steps that a change may travel before it is waited for. By default a quarter of
            `every`, and with 0 nothing overlaps.
        adapt_optimizer: Whether to fit the settings of Adam and Muon to the number of sites. They
            change only during a step, so schedulers and checkpoints see your own.
        outer_lr: Name this or `outer_momentum` for the plain outer step of the papers, which
            leaves the optimizer and the changes as they are. Its rate is then 0.8 by default.
        outer_momentum: The plain step's momentum, which by default rises to 0.8 over 20 periods.
        offload: Whether to keep the outer state, two float32 copies of the weights, in pinned host
            memory and not on the GPU.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: Optimizers,
        every: int = 20,
        codec: str = "rot3",
        process_group: dist.ProcessGroup | DeviceMesh | None = None,
        *,
        rendezvous: str | None = None,
        timeout: float | None = None,
        min_sites: int | None = None,
        scheduler: Any = None,
        fragments: int | None = None,
        delay: int | None = None,
        adapt_optimizer: bool = True,
        outer_lr: float | None = None,
        outer_momentum: float | None = None,
        offload: bool = False,
    ) -> None:
        own = checked(every, codec, fragments, delay, outer_lr, outer_momentum, adapt_optimizer)
        check_membership(rendezvous, process_group, timeout, min_sites)
        group = group_of(process_group) if rendezvous is None else None
        self._site = site = Site(model, optimizer, ranks_of(group) if group else set(), own.every)
        rates, facts = Rates(site.param_groups, scheduler, own.every), own._asdict() | site.facts()
        self._peers: Peers | None = None
        self._sent_before = 0
        """The bytes of earlier rounds."""
        self._displaced: dict[int, tuple[Tensor, int]] = {}
        """Frozen parameters that gave way to the first site's, which may turn out to be new."""
        if rendezvous is None:
            self._membership = Membership(site, group)
            self._take_the_first_sites_weights(facts)
        else:
            timeout = timeout or USUAL_TIMEOUT
            self._membership = Elastic(site, rendezvous, facts, timeout, min_sites or 1, own.every)
        self._inside = [Peers("the ranks of a site", each) for each in self._membership.inside]
        self._timetable = Timetable(own.every, own.fragments, rates)
        self._turns = Turns(site, own, offload, self._timetable, self._membership)
        self._place = group.rank() if group else saved_form.NO_SITE
        self._origin = NEW
        self._meeting: Meeting | None = self._meet()
        self._awaited: Errand | None = None
        self._has_left = False
        self._failure: Exception | None = None
        restore, close = self._turns.adaptation.restore, self._membership.close
        self._clock = Clock(site.optimizers, self._before_step, restore, self._after_step, close)

    def _take_the_first_sites_weights(self, facts: dict[str, Any]) -> None:
        site, peers = self._site, self._bind()
        place = site.replicas and f"{site.replicas.rank()} of {site.replicas.size()}"
        peers.check_alike(facts | {"their place among the DDP ranks of a site": place})
        for index, values in peers.fetch(tensors := site.tensors(), 0).items():
            if index >= site.buffers.stop:
                self._displaced[index] = tensors[index].to("cpu", copy=True), checksum(values)
            tensors[index].copy_(values)

    @property
    def step(self) -> int:
        """The job's step, which is the fastest site's. Those that a GradScaler skips count too."""
        return self._timetable.step

    @property
    def members(self) -> int:
        """The sites that take part now. With a rendezvous, 0 until the first step."""
        return self._membership.members

    @property
    def skipped(self) -> int:
        """The outer steps of fragments that were skipped, since a change was not finite or huge."""
        return self._timetable.skipped + self._turns.unreported

    @property
    def bytes_sent(self) -> int:
        """The payload that this rank has sent to other sites for this object."""
        return self._sent_before + (self._peers.channel.progress.bytes_sent if self._peers else 0)

    def report(self) -> Report:
        """This rank's numbers by name, which print as a table. It waits for no other rank.

        `bytes_between_sites` is the payload, and `ratio` how many times more DDP would have sent.
        `waiting_seconds` is the time in which training stood still for other sites. `disagreement`
        is the share of the sites' last changes that cancelled in their mean: 0 if they were the
        same, and `1 - 1 / members` if they were unrelated. The attribute `settings` says in words
        what was chosen for the outer step and for the optimizer.
        """
        turns, sent = self._turns, self.bytes_sent
        numbers = {
            "step": self.step,
            "members": self.members,
            "bytes_between_sites": sent,
            "ratio": turns.plain_bytes / sent if sent and turns.plain_bytes else math.nan,
            "waiting_seconds": turns.waiting.seconds(),
            "disagreement": turns.disagreement.value(),
            "skipped": self.skipped,
        }
        return report_of(numbers, turns.adaptation.settings(self._timetable.outer_steps))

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
        average = functools.partial(self._average_all, self._timetable.synchronized)
        self._together(average, waits=True)
        if self._membership.news(self.step, has_change=False).must_leave:
            self._leave()

    def _average_all(self, synchronized: int) -> None:
        # A round may end just after the other sites have finished this call.
        if self._timetable.synchronized > synchronized:
            return
        site, timetable, peers = self._site, self._timetable, self._bind()
        self._turns.average_all()
        # Integers have no average, and a buffer may be newer than this object.
        buffers = [local(source()) for source in persistent_buffers(site.model)]
        arrived: dict[int, Tensor] = {}

        def finish(_: object) -> list[int]:
            arrived.update(peers.fetch(buffers, 0))
            return peers.gather(timetable.step)

        self._turns.is_through(errand := self._membership.line.begin(finish), waits=True)
        timetable.go_on_from(max(self._membership.result(errand)))
        for index, values in arrived.items():
            buffers[index].copy_(values)
        for inside in self._inside:
            inside.align(buffers)
        site.others.accept()
        timetable.synchronized += 1

    def state_dict(self) -> dict[str, Any]:
        """A copy of the outer state and of this site's weights, which loads with
        `weights_only=True`. It waits for no other rank, and also works after a site has died."""
        saved = self._turns.snapshot(self._place, is_new=self._origin == NEW)
        return saved_form.write(saved, self._site.shard)

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Continues from `state_dict`, and sets the model's weights. If it raises, nothing changes.

        At the next step the sites compare their states, and all take that which is furthest on. So
        before a job's first step, a site may load another's copy or none. Later, all sites of a
        process group must load. With a rendezvous, a job goes back only if all its sites restart.
        """
        site = self._site
        own = saved_form.Model(site.tensors(), site.buffers, self._turns.arguments.fragments)
        loaded = saved_form.read(saved, site.shard, own)
        with self._talking():
            for index, (values, theirs) in self._displaced.items():
                if checksum(site.tensor(index)) == theirs:
                    site.tensor(index).copy_(values)
            self._turns.resume(loaded)
        # Another site's copy says nothing of this one's scheduler.
        if loaded.site != self._place and saved_form.NO_SITE not in (loaded.site, self._place):
            self._turns.rates.missed = loaded.step
        self._origin = LOADED
        self._part()

    def _get_ready(self) -> None:
        if self._clock.is_stopped:
            raise RuntimeError("a newer DiLoCo has taken over this one's optimizer")
        if self._failure is not None:
            raise RuntimeError("an outer step has failed; start the job again") from self._failure
        if self._site.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("DiLoCo cannot count the optimizer steps that a CUDA graph replays")
        if self._origin != RUNNING:
            self._together(lambda: None, waits=True)

    def _before_step(self, optimizer: torch.optim.Optimizer) -> None:
        # A step that has raised an error has left the optimizer adapted.
        self._turns.adaptation.restore()
        self._site.check_is_not_wrapped_across_sites()
        self._get_ready()
        self._turns.rates.before_step(self.step)
        self._site.note_frozen(optimizer)
        self._site.weights.before_step()
        self._turns.adaptation.apply(optimizer)

    def _after_step(self) -> None:
        timetable = self._timetable
        timetable.count_step()
        self._site.weights.after_step()
        if self._has_left:
            return
        news, round = self._membership.news(timetable.step, has_change=True), timetable.round
        if not self._meeting:
            timetable.jump_to(max(timetable.step, news.step))
            if news.is_parted:
                self._part()
        if news.must_leave:
            self._together(self._hand_in, waits=True)
            self._leave()
        elif self._meeting or self._turns.has_work(news.horizon):
            self._site.check_no_new_parameters()
            # A horizon holds only in the round in which it was heard.
            self._together(
                lambda: self._turns.work(news.horizon * (timetable.round == round)), is_fresh=True
            )

    def _hand_in(self) -> None:
        """Calls one more turn of every part, without waiting for their steps."""
        horizon = self._timetable.step_of(len(self._turns.parts) - 1)
        self._membership.call_turns(horizon)
        self._turns.work(horizon)
        self._turns.merge_all()

    def _leave(self) -> None:
        self._has_left = True
        self._membership.leave()

    def _together(
        self, work: Callable[[], None], waits: bool = False, is_fresh: bool = False
    ) -> None:
        """Does the work once the sites have met, and again if they are parted in the middle."""
        with self._talking(is_fresh):
            while not self._has_left:
                try:
                    if self._advance_meeting(waits):
                        work()
                    return
                except Parted:
                    self._part()

    def _part(self) -> None:
        self._meeting, self._awaited = self._meet(), None

    def _advance_meeting(self, waits: bool) -> bool:
        while self._meeting:
            must_wait = waits or self._membership.steps_left <= 0
            if self._awaited and not self._turns.is_through(self._awaited, must_wait):
                return False
            if (errand := next(self._meeting, None)) is None:
                self._meeting = None
            self._awaited = errand
        return True

    def _bind(self) -> Peers:
        group = self._membership.line.groups[0]
        if self._peers is None or self._peers.link.group is not group:
            self._sent_before, self._peers = self.bytes_sent, Peers("the sites", group)
        return self._peers

    def _meet(self) -> Meeting:
        """Begins a round."""
        turns, timetable, membership = self._turns, self._timetable, self._membership
        membership.hang_up()
        own = timetable.rounds, timetable.round, turns.arrived()
        yield from membership.enter()
        turns.average = (peers := self._bind()).average
        everyone = yield from membership.ask(lambda: peers.gather(own))
        newest = max(rounds for rounds, _, _ in everyone)
        # A site merges a turn only once all have its mean, so none has merged more than this. A
        # site that has missed a round merges nothing, since the job may have dropped those turns.
        arrived = min(count for _, round, count in everyone if round == timetable.round)
        turns.end_round(arrived if timetable.rounds == newest else 0)

        catch_up = CatchUp(turns.outer, turns.averaging, timetable, membership, peers, self._inside)
        unmerged = [[each.part.start, each.due] for each in turns.loaded]
        is_resumed = yield from catch_up.run(self._origin, unmerged)
        timetable.rounds, timetable.round = newest + 1, membership.begin_round()
        timetable.merged = 0
        self._origin, self._displaced = RUNNING, {}
        loaded, turns.loaded = turns.loaded, []
        for each in loaded:
            (turns.send if is_resumed else turns.take_back)(each)

    @contextlib.contextmanager
    def _talking(self, is_fresh: bool = False) -> Iterator[None]:
        """What happens in here is no edit of the user's. If a collective fails, it leaves the model
        with the last synchronised weights. `is_fresh` says that the weights were just measured."""
        # Tensors that are made in inference mode could not be changed in later steps.
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.cuda.device_of(self._site.edited),
            self._site.weights.accepting(is_fresh),
        ):
            try:
                yield
            except (RuntimeError, ValueError) as error:
                self._failure = error
                self._membership.close()
                if self._origin == RUNNING:
                    self._turns.under_way.clear()
                    self._turns.outer.restore_the_weights()
                raise RuntimeError(
                    f"DiLoCo's outer step failed at step {self.step}. The model now has the last "
                    f"synchronised weights, and state_dict() still works. The cause: {error}"
                ) from error
