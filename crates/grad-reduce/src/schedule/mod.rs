//! A collective as data, for engines: the list of steps that one rank takes.
//!
//! Every algorithm is written here, once. An engine runs the steps in order and knows none of them:
//! it hands each [`Coding`] back to [`Schedule::code`], and moves the bytes of each [`Exchange`].
//! Messages lie only in one block of scratch memory, which the engine provides.
//!
//! To run collectives over a transport of your own without `unsafe` code, see
//! [`Group::over`](crate::Group::over). An engine takes these steps:
//!
//! 1. Every rank makes the same [`Recipe`].
//! 2. The ranks all-gather their [`Vote`]s, whose count gives the [`Topology`].
//! 3. Each rank makes its [`Schedule`] from the two, keeps it, and runs it once in each round.
//!
//! ```
//! use grad_reduce::schedule::{Recipe, Schedule, Topology};
//! use grad_reduce::{Policy, Tensor};
//!
//! let recipe = Recipe::new::<f32>(&Policy::default(), &[Tensor::new(&[8, 1024])])?;
//! let schedule = Schedule::new(&recipe, &Topology::new(["a", "a", "b", "b"]), 0)?;
//! assert_eq!(schedule.to_string(), "\
//! all-reduce by a swap on two levels, with 49152 bytes of scratch
//! copy input[0..16384] to terms#0[0..16384]
//! copy input[16384..32768] to copies#0[32768..49152]
//! start an exchange
//!   inside the host, send copies#0[32768..49152] to rank 1
//!   inside the host, receive terms#0[16384..32768] from rank 1
//! finish the oldest exchange
//! sum 2 in terms#0[0..32768] to sum#0[32768..49152]
//! encode sum#0[32768..49152] to both#0[0..2064]
//! start an exchange
//!   between hosts, send both#0[0..2064] to rank 2
//!   between hosts, receive both#0[4128..6192] from rank 2
//! finish the oldest exchange
//! start an exchange
//!   inside the host, send both#0[0..2064] to rank 1
//!   inside the host, receive both#0[2064..4128] from rank 1
//!   inside the host, send both#0[4128..6192] to rank 1
//!   inside the host, receive both#0[6192..8256] from rank 1
//! finish the oldest exchange
//! sum 2 in both#0[0..8256] to output[0..32768]
//! ");
//! # Ok::<(), grad_reduce::Error>(())
//! ```

mod algorithm;
mod chunk;
mod columns;
mod exchange;
mod order;
mod pace;
mod parcels;
mod print;
#[cfg(test)]
mod properties;
mod recipe;
mod scratch;
mod topology;
mod vote;

use std::ops::{AddAssign, Range};

pub(crate) use algorithm::Cut;
use algorithm::{Algorithm, Division};
pub use exchange::{Among, Exchange, Message, Pattern, Transfer};
pub use pace::Pace;
pub use recipe::{Collective, Recipe};
pub use topology::{Host, Topology};
pub use vote::Vote;

pub use crate::coding::{Buffers, Coding, CodingKind, Processor, RawBytes};
use crate::coding::{Scalars, Values};
use crate::error::check_len;
use crate::{Op, Result, Round};

/// One thing that an engine does. An engine must handle all three, so no others will be added.
#[derive(Clone, Debug)]
#[expect(
    clippy::large_enum_variant,
    reason = "steps are made once, and most are codings"
)]
pub enum Step {
    /// Computes, with [`Schedule::code`].
    Code(Coding),
    /// Starts sending and receiving. An engine may also finish the exchange at once.
    Start(Exchange),
    /// Waits for the oldest exchange that is not yet finished.
    Finish,
}

/// The bytes that a rank sends to other ranks, padding included.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// The bytes for ranks on other hosts.
    pub between_hosts: u64,
    /// The bytes for ranks on the sender's own host.
    pub inside_host: u64,
}

impl AddAssign for Traffic {
    fn add_assign(&mut self, other: Self) {
        self.between_hosts += other.between_hosts;
        self.inside_host += other.inside_host;
    }
}

/// One rank's steps for one collective. It holds no state, and prints as a list of the steps.
#[derive(Clone, Debug)]
pub struct Schedule {
    algorithm: Algorithm,
    has_two_levels: bool,
    steps: Vec<Step>,
    factor: f64,
    input: Values,
    output: Values,
    residuals: [Values; 2],
    stripe: Range<usize>,
    team: usize,
    scratch_bytes: usize,
    traffic: Traffic,
}

impl Schedule {
    /// The steps of rank `rank`.
    ///
    /// # Errors
    /// If the topology has no such rank or root, a size overflows, or plain bytes are to be reduced.
    pub fn new(recipe: &Recipe, topology: &Topology, rank: usize) -> Result<Self> {
        let division = Division::new(recipe, topology, rank)?;
        let mut chunks = Vec::new();
        for index in 0..division.chunks {
            let phases = division.phases(index, chunks.is_empty())?;
            chunks.extend((!phases.is_empty()).then_some(phases));
        }
        let mut steps = order::interleave(chunks, recipe.pace.depth, recipe.call());
        let (scales, team) = (&recipe.bucket.columns, division.teams.of(rank));
        if let Some(own) = division.own_columns() {
            columns::give_tables(&mut steps, &own.tables(team..team + 1), &own.tables(0..2));
        } else if recipe.reduces() && scales.levels_len() > 0 {
            let (phases, table) = columns::agree(
                &division.teams,
                rank,
                scales,
                &division.input,
                recipe.layout().packed_len(),
            );
            columns::give_tables(&mut steps, &table, &table);
            steps.splice(..0, order::interleave(vec![phases], 1, recipe.call()));
        }
        Ok(Self {
            algorithm: division.algorithm,
            has_two_levels: division.teams.have_two_levels(),
            factor: match recipe.op {
                Op::Mean => 1.0 / topology.ranks() as f64,
                Op::Sum => 1.0,
            },
            team,
            stripe: division.stripe,
            input: division.input,
            output: division.output,
            residuals: division.residuals,
            scratch_bytes: scratch::place(&mut steps),
            traffic: traffic(&steps, topology.hosts_of_ranks(), rank),
            steps,
        })
    }

    /// The steps, in the order in which to run them.
    pub fn steps(&self) -> &[Step] {
        &self.steps
    }

    /// The size of the scratch memory that a call needs. Nothing in it is kept between calls.
    pub fn scratch_bytes(&self) -> usize {
        self.scratch_bytes
    }

    /// This rank's [stripe](Recipe::stripe).
    pub fn stripe(&self) -> Range<usize> {
        self.stripe.clone()
    }

    /// Whether its transfers are inside hosts and between hosts, and not among all ranks.
    pub fn has_two_levels(&self) -> bool {
        self.has_two_levels
    }

    /// What this rank sends in one call.
    pub fn traffic(&self) -> Traffic {
        self.traffic
    }

    /// The ranges of the bucket that this rank's two residuals cover: the sender's residual, and then
    /// the owner's. They do not depend on the [`Pace`], and are empty without error feedback.
    ///
    /// Each residual holds its ranges back to back, in the values' wide type, and starts as zeros.
    /// A value has one owner's residual among all ranks, and one sender's in each [team](Self::team).
    pub fn residuals(&self) -> [&[Range<usize>]; 2] {
        self.residuals.each_ref().map(|residual| &residual.held[..])
    }

    /// The number of this rank's team: the ranks that send one packed copy of their sum together.
    /// With two levels a team is a host, and otherwise it is one rank.
    pub fn team(&self) -> usize {
        self.team
    }

    /// Runs one of this schedule's codings.
    ///
    /// # Safety
    /// The buffers must be memory of `processor` that nothing else uses until the call's work is
    /// done, apart from this schedule's exchanges. Only the input and the output may overlap.
    ///
    /// # Errors
    /// If a buffer's length or alignment does not fit, or the GPU fails.
    pub unsafe fn code(
        &self,
        coding: &Coding,
        processor: &Processor,
        round: Round,
        buffers: &Buffers,
    ) -> Result<()> {
        self.check(buffers)?;
        let factor = self.factor;
        // SAFETY: the caller vouches for the memory. Every coding reads or writes scratch, so none
        // uses both the input and the output.
        unsafe { processor.run(coding, Scalars { round, factor }, buffers) }
    }

    pub(crate) fn check(&self, buffers: &Buffers) -> Result<()> {
        let (input, output) = match self.algorithm {
            Algorithm::ReduceScatter => ("the bucket", "the stripe"),
            Algorithm::AllGather => ("the stripe", "the bucket"),
            _ => ("the bucket", "the bucket"),
        };
        let named = [
            (input, &self.input, buffers.input),
            (output, &self.output, buffers.output),
            (
                "the sender's residual",
                &self.residuals[0],
                buffers.residuals[0],
            ),
            (
                "the owner's residual",
                &self.residuals[1],
                buffers.residuals[1],
            ),
        ];
        named.into_iter().try_for_each(|(what, values, given)| {
            check_len(what, values.len(), given.len() / values.size)
        })
    }
}

/// The ranges of [`Schedule::residuals`] for stripes that `cut` makes, without the work of listing
/// the steps.
pub(crate) fn residuals(
    recipe: &Recipe,
    topology: &Topology,
    rank: usize,
    cut: Cut<'_>,
) -> Result<[Vec<Range<usize>>; 2]> {
    Ok(Division::new(recipe, topology, rank)?.residual_ranges(cut))
}

fn traffic(steps: &[Step], hosts: &[usize], rank: usize) -> Traffic {
    let mut traffic = Traffic::default();
    for step in steps {
        let Step::Start(exchange) = step else {
            continue;
        };
        for message in exchange.sends().filter(|message| message.peer != rank) {
            let bytes = message.bytes().len() as u64;
            match hosts[message.peer] == hosts[rank] {
                true => traffic.inside_host += bytes,
                false => traffic.between_hosts += bytes,
            }
        }
    }
    traffic
}
