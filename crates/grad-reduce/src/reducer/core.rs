//! What the CPU's and the GPU's reducer share: agreement, schedules, state and failure.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use quantize::{Element, Wide};

use super::Setup;
use super::state::{Position, State};
use super::wire::Wire;
use crate::engine::Link;
use crate::schedule::{
    Buffers, Collective, Pace, Processor, RawBytes, Recipe, Schedule, Topology, Traffic, Vote,
};
use crate::{Error, Plan, Result, Round};

pub(super) struct Core {
    wire: Wire,
    recipe: Recipe,
    topology: Topology,
    /// The schedule of each collective, made at that collective's first call.
    schedules: HashMap<Collective, Schedule>,
    state: State,
    pub(super) traffic: Traffic,
    /// Why an earlier call failed. The ranks are then out of step for good.
    broken: Option<String>,
}

impl Core {
    /// Checks that all ranks have the same setup, and prepares the all-reduce. `pace` holds the
    /// engine's default chunk sizes. The link must move the processor's kind of memory.
    pub(super) fn new<T: Element>(
        setup: &Setup,
        pace: Pace,
        processor: Processor,
        link: Box<dyn Link>,
    ) -> Result<(Self, Plan)> {
        let (member, round) = (link.membership(), Round::new(setup.seed, 0));
        let (rank, mut wire) = (member.rank, Wire::new(link, processor));
        let recipe = setup.recipe::<T>(pace);
        let vote = |recipe: &Recipe| recipe.vote(round, member.host, &[]);
        let (recipe, topology) = agree(&mut wire, recipe, vote)??;

        // How much memory a rank needs depends on the hosts, which the first vote has only now told
        // it. The ranks therefore vote again, so that all fail if one cannot allocate.
        let mut prepare = || {
            let plan = Plan::of_bucket(recipe.bucket.clone(), rank, member.ranks)?;
            let schedule = Schedule::new(&recipe, &topology, rank)?;
            wire.reserve(schedule.scratch_bytes())?;
            let (recipe, topology, processor) = (&recipe, &topology, &wire.processor);
            let at = Position {
                recipe,
                topology,
                rank,
                processor,
            };
            Ok((plan, schedule, State::zeroed(at, recipe.levels, round)?))
        };
        let prepared = prepare();
        let ((plan, schedule, state), _) = agree(&mut wire, prepared, |_| vote(&recipe))??;
        let core = Self {
            wire,
            recipe,
            topology,
            schedules: HashMap::from([(Collective::AllReduce, schedule)]),
            state,
            traffic: Traffic::default(),
            broken: None,
        };
        Ok((core, plan))
    }

    /// # Safety
    /// Both buffers must be the processor's memory, and this call's alone until its work is done.
    pub(super) unsafe fn call(
        &mut self,
        collective: Collective,
        input: RawBytes,
        output: RawBytes,
    ) -> Result<()> {
        self.together(|this| {
            let schedule = match this.schedules.entry(collective) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(place) => {
                    let recipe = this
                        .recipe
                        .clone()
                        .levels(this.state.levels)
                        .collective(collective);
                    let rank = this.wire.link.membership().rank;
                    place.insert(Schedule::new(&recipe, &this.topology, rank)?)
                }
            };
            let buffers = Buffers {
                input,
                output,
                residuals: this.state.residuals(collective),
                ..Buffers::default()
            };
            // SAFETY: the caller vouches for its buffers, and the residuals are ours.
            unsafe { this.wire.run(schedule, this.state.round, buffers) }?;
            this.traffic += schedule.traffic();
            this.state.round.step = this.state.round.step.wrapping_add(1);
            Ok(())
        })
    }

    /// Runs `work`, which the other ranks are waiting for. If it fails, they are told, and this
    /// reducer refuses all later calls.
    pub(super) fn together<R>(&mut self, work: impl FnOnce(&mut Self) -> Result<R>) -> Result<R> {
        self.check()?;
        // `work` may call into the caller's buffer type, which can panic. The reducer is marked as
        // broken beforehand, so that it stays broken in that case.
        self.broken = Some("a call panicked".to_owned());
        let result = work(self).inspect_err(|error| self.wire.link.fail(error));
        self.broken = result.as_ref().err().map(Error::to_string);
        result
    }

    pub(super) fn check(&self) -> Result<()> {
        match self.broken.clone() {
            Some(cause) => Err(Error::Broken { cause }),
            None => self.wire.link.check(),
        }
    }

    pub(super) fn check_background(&self) -> Result<()> {
        self.wire.link.check_background()
    }

    pub(super) fn round(&self) -> Round {
        self.state.round
    }

    pub(super) fn save(&self) -> Result<Vec<u8>> {
        // On a GPU, reading the residuals waits for the queued calls. A failure of one of those
        // shows only after that wait, so the check comes second.
        let saved = self.state.save()?;
        self.check().map(|()| saved)
    }

    pub(super) fn restore(&mut self, saved: &[u8]) -> Result<()> {
        self.replace_state(State::restore(self.position(), saved))
    }

    pub(super) fn reset(&mut self) -> Result<()> {
        let round = Round::new(self.state.round.seed, 0);
        self.replace_state(State::zeroed(self.position(), self.recipe.levels, round))
    }

    pub(super) fn rescale<F: Wide>(&mut self, factor: f64) -> Result<()> {
        self.state.rescale::<F>(factor)
    }

    fn position(&self) -> Position<'_> {
        Position {
            recipe: &self.recipe,
            topology: &self.topology,
            rank: self.wire.link.membership().rank,
            processor: &self.wire.processor,
        }
    }

    /// Replaces the state on all ranks or on none. Ranks that ended up with different seeds would
    /// decode each other's messages as noise.
    fn replace_state(&mut self, new: Result<State>) -> Result<()> {
        let (recipe, host) = (self.recipe.clone(), self.wire.link.membership().host);
        let vote = |new: &State| recipe.levels(new.levels).vote(new.round, host, &[]);
        let (new, _) = self.together(|this| agree(&mut this.wire, new, vote))??;
        if new.levels != self.state.levels {
            self.schedules.clear();
        }
        self.state = new;
        Ok(())
    }
}

/// Has the ranks vote, and returns what this rank prepared only if all prepared the same.
///
/// The outer error means that the link failed. The inner error means that the ranks disagree or
/// that one of them refused: every rank gets it, so they are still in step.
fn agree<P>(
    wire: &mut Wire,
    prepared: Result<P>,
    vote: impl FnOnce(&P) -> Result<Vote>,
) -> Result<Result<(P, Topology)>> {
    let own = prepared.and_then(|prepared| Ok((vote(&prepared)?, prepared)));
    let sent = own
        .as_ref()
        .map_or_else(Vote::refusal, |(vote, _)| vote.clone());
    let votes = wire
        .poll(&sent)
        .inspect_err(|error| wire.link.fail(error))?;
    Ok(own.and_then(|(vote, prepared)| Ok((prepared, vote.count(&votes)?))))
}
