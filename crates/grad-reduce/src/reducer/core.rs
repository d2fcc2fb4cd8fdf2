//! What the CPU's and the GPU's reducer share: agreement, schedules, state and failure.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use quantize::{Element, Wide};

use super::Setup;
use super::saved::Saved;
use super::state::{Position, State};
use super::wire::Wire;
use crate::engine::Link;
use crate::schedule::{
    Buffers, Collective, Pace, Processor, RawBytes, Recipe, Schedule, Topology, Traffic, Vote,
};
use crate::{Error, Result, Round};

/// A collective on the reducer's bucket.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Call {
    /// The values travel with the setup's codecs.
    Packed(Collective),
    /// The values travel as plain bytes.
    Exact(Collective),
}

/// The bucket's length, and this rank's stripe.
#[derive(Clone, Debug)]
pub(super) struct Shape {
    pub(super) len: usize,
    pub(super) stripe: Range<usize>,
}

/// What the ranks have agreed on.
struct Agreed {
    setup: Setup,
    recipe: Recipe,
    topology: Topology,
    rank: usize,
}

impl Agreed {
    fn position(&self) -> Position<'_> {
        Position {
            setup: &self.setup,
            recipe: &self.recipe,
            topology: &self.topology,
            rank: self.rank,
        }
    }

    fn schedule(&self, call: Call) -> Result<Schedule> {
        let (recipe, ranks) = (&self.recipe, self.topology.ranks());
        match call {
            Call::Packed(collective) => {
                let recipe = recipe.clone().collective(collective);
                Schedule::new(&recipe, &self.topology, self.rank)
            }
            Call::Exact(collective) => {
                let size = recipe.bucket.element.size();
                let bytes = |rank| Ok(recipe.stripe(rank, ranks)?.len() * size);
                let lengths = (0..ranks).map(bytes).collect::<Result<Vec<_>>>()?;
                self.schedule_for_bytes(collective, &lengths)
            }
        }
    }

    fn schedule_for_bytes(&self, collective: Collective, lengths: &[usize]) -> Result<Schedule> {
        let recipe = Recipe::bytes(lengths)?.collective(collective);
        let recipe = recipe.levels(self.recipe.levels).pace(self.recipe.pace);
        Schedule::new(&recipe, &self.topology, self.rank)
    }
}

pub(super) struct Core {
    wire: Wire,
    agreed: Agreed,
    /// The schedule of each call, made when that is first needed.
    schedules: HashMap<Call, Arc<Schedule>>,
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
    ) -> Result<(Self, Shape)> {
        const ALL_REDUCE: Call = Call::Packed(Collective::AllReduce);
        let (member, round) = (link.membership(), Round::new(setup.seed, 0));
        let mut wire = Wire::new(link, processor);
        let vote = |recipe: &Recipe| recipe.vote(round, member.host, &[]);
        let (recipe, topology) = agree(&mut wire, setup.recipe::<T>(pace), vote)??;
        let agreed = Agreed {
            setup: setup.clone(),
            recipe,
            topology,
            rank: member.rank,
        };

        // How much memory a rank needs depends on the hosts, which the first vote has only now told
        // it. The ranks therefore vote again, so that all fail if one cannot allocate.
        let prepared = agreed.schedule(ALL_REDUCE).and_then(|schedule| {
            wire.reserve(schedule.scratch_bytes())?;
            let state = State::zeroed(agreed.position(), &wire.processor, round)?;
            Ok((schedule, state))
        });
        let ((schedule, state), _) = agree(&mut wire, prepared, |_| vote(&agreed.recipe))??;
        let shape = Shape {
            len: agreed.recipe.len(),
            stripe: schedule.stripe(),
        };
        let core = Self {
            wire,
            agreed,
            schedules: HashMap::from([(ALL_REDUCE, schedule.into())]),
            state,
            traffic: Traffic::default(),
            broken: None,
        };
        Ok((core, shape))
    }

    /// # Safety
    /// Both buffers must be the processor's memory, and this call's alone until its work is done.
    pub(super) unsafe fn call(
        &mut self,
        call: Call,
        input: RawBytes,
        output: RawBytes,
    ) -> Result<()> {
        self.together(|this| {
            let schedule = match this.schedules.get(&call) {
                Some(known) => known.clone(),
                None => {
                    let new = Arc::new(this.agreed.schedule(call)?);
                    this.schedules.insert(call, new.clone());
                    new
                }
            };
            // SAFETY: the caller's promise carries over.
            unsafe { this.run(&schedule, input, output) }
        })
    }

    /// Tells all ranks how many bytes this one has to gather, and returns where each rank's will lie.
    /// If they exceed any rank's limit, all ranks get an error and stay in step.
    pub(super) fn poll_lengths(&mut self, own: usize, limit: usize) -> Result<Vec<Range<usize>>> {
        let words = [own, limit].map(|number| (number as u64).to_le_bytes());
        let polled = self.together(|this| this.wire.poll(words.as_flattened()))?;
        let polled: Vec<[u64; 2]> = (polled.as_chunks().0.as_chunks().0.iter())
            .map(|words| words.map(u64::from_le_bytes))
            .collect();
        let total = polled.iter().map(|&[len, _]| u128::from(len)).sum();
        let limit = polled.iter().map(|&[_, limit]| limit).min().unwrap_or(0);
        if total > u128::from(limit) {
            return Err(Error::Limit { total, limit });
        }
        let places = polled.iter().scan(0, |end, &[len, _]| {
            *end += len as usize;
            Some(*end - len as usize..*end)
        });
        Ok(places.collect())
    }

    /// Gathers bytes into the places that [`poll_lengths`](Self::poll_lengths) gave.
    ///
    /// # Safety
    /// As for [`call`](Self::call).
    pub(super) unsafe fn gather_bytes(
        &mut self,
        places: &[Range<usize>],
        input: RawBytes,
        output: RawBytes,
    ) -> Result<()> {
        let lengths: Vec<_> = places.iter().map(Range::len).collect();
        self.together(|this| {
            let schedule = (this.agreed).schedule_for_bytes(Collective::AllGather, &lengths)?;
            // SAFETY: the caller's promise carries over.
            unsafe { this.run(&schedule, input, output) }
        })
    }

    /// # Safety
    /// As for [`call`](Self::call).
    unsafe fn run(&mut self, schedule: &Schedule, input: RawBytes, output: RawBytes) -> Result<()> {
        let buffers = Buffers {
            input,
            output,
            residuals: self.state.residuals(schedule),
            ..Buffers::default()
        };
        let round = self.state.round;
        // SAFETY: the caller vouches for its buffers, and the residuals are ours.
        unsafe { self.wire.run(schedule, round, buffers) }?;
        self.traffic += schedule.traffic();
        self.state.round = Round::new(round.seed(), round.step().wrapping_add(1));
        Ok(())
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
        let saved = self.state.save()?.to_bytes(self.agreed.position());
        self.check().map(|()| saved)
    }

    pub(super) fn restore(&mut self, saved: &[u8]) -> Result<()> {
        let saved = Saved::from_bytes(self.agreed.position(), saved);
        let (mut state, saved) = self.agree_on_state(saved.map(|saved| (saved.round, saved)))?;
        self.together(|this| state.load(&saved, this.agreed.position(), &mut this.wire))?;
        self.state = state;
        Ok(())
    }

    pub(super) fn reset(&mut self) -> Result<()> {
        let round = Round::new(self.state.round.seed(), 0);
        (self.state, ()) = self.agree_on_state(Ok((round, ())))?;
        Ok(())
    }

    pub(super) fn rescale<F: Wide>(&mut self, factor: f64) -> Result<()> {
        self.state.rescale::<F>(factor)
    }

    /// Makes a zeroed state for a round, on all ranks or on none. Ranks that ended up with different
    /// seeds would decode each other's messages as noise.
    fn agree_on_state<P>(&mut self, prepared: Result<(Round, P)>) -> Result<(State, P)> {
        let prepared = prepared.and_then(|(round, rest)| {
            let state = State::zeroed(self.agreed.position(), &self.wire.processor, round)?;
            Ok((state, rest))
        });
        let (recipe, host) = (self.agreed.recipe.clone(), self.wire.link.membership().host);
        let vote = |(state, _): &(State, P)| recipe.vote(state.round, host, &[]);
        Ok(self
            .together(|this| agree(&mut this.wire, prepared, vote))??
            .0)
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
        .poll(sent.bytes())
        .inspect_err(|error| wire.link.fail(error))?;
    Ok(own.and_then(|(vote, prepared)| Ok((prepared, vote.count(&votes)?))))
}
