//! The arithmetic of a collective, as data: each [`Coding`] is one call of a codec, or one copy.

mod copies;
mod cpu;
#[cfg(feature = "cuda")]
mod gpu;
mod memory;
mod processor;
mod region;
mod runs;

use std::sync::Arc;

pub(crate) use copies::{Copied, Rows, copies};
pub use memory::{Buffers, RawBytes};
pub use processor::Processor;
pub(crate) use processor::Scalars;
use quantize::{ColumnScales, ElementType, Layout};
pub(crate) use region::{Buffer, Region, Values, joined};
pub(crate) use runs::{Run, Runs, Slots};

use crate::Round;

/// A step that computes: it encodes, decodes, sums or copies. [`Schedule::code`] runs it.
///
/// [`Schedule::code`]: crate::schedule::Schedule::code
#[derive(Clone, Debug)]
pub struct Coding {
    pub(crate) action: Action,
    pub(crate) from: Region,
    pub(crate) to: Region,
    pub(crate) residual: Option<Region>,
    /// The table of column factors, in a schedule that has one.
    pub(crate) columns: Option<Region>,
}

/// What a [`Coding`] does, for an engine that times its steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CodingKind {
    /// Copies bytes.
    Copy,
    /// Packs values.
    Encode,
    /// Unpacks one input.
    Decode,
    /// Sums several packed inputs, and perhaps packs the sum.
    Sum,
    /// Works out the scales of columns.
    Scale,
}

impl CodingKind {
    /// Its name in lower case.
    pub fn name(self) -> &'static str {
        match self {
            Self::Copy => "copy",
            Self::Encode => "encode",
            Self::Decode => "decode",
            Self::Sum => "sum",
            Self::Scale => "scale",
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) enum Action {
    Copy(Rows),
    Encode(ElementType, Layout, Seed),
    Decode(ElementType, Layout, Terms),
    /// Sums packed inputs of the first layout, and packs the result into the second.
    Recode(ElementType, Layout, Terms, Layout),
    /// Gives each column a level. The levels may leave some padding at the end of their region.
    Measure(ElementType, Arc<ColumnScales>),
    /// Merges stretches of levels into one.
    Merge,
    /// Makes the table of factors from measures that lie this many bytes apart.
    Factors(Arc<ColumnScales>, usize),
}

/// Which of a round's seeds gives the random signs.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Seed {
    /// The seed of the sender with this number.
    Sender(usize),
    /// The seed of values on their way back to all ranks.
    Gather,
}

impl Seed {
    fn of(self, round: Round) -> u64 {
        match self {
            Self::Sender(number) => round.scatter_seed(number),
            Self::Gather => round.gather_seed(),
        }
    }
}

/// The packed inputs that a decode sums.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Terms {
    pub(crate) count: usize,
    /// The seed of the first input. Each later input has the next seed.
    pub(crate) seed: Seed,
    /// Whether the sum is multiplied by the collective's factor, as for a mean.
    pub(crate) scaled: bool,
    /// Whether each input has its own table of column factors.
    pub(crate) table_for_each: bool,
}

impl Terms {
    /// One finished result, which is only unpacked.
    pub(crate) const GATHERED: Self = Self {
        count: 1,
        seed: Seed::Gather,
        scaled: false,
        table_for_each: false,
    };

    /// One input from each sender, whose scaled sum is the result.
    pub(crate) fn of_senders(count: usize) -> Self {
        Self {
            count,
            seed: Seed::Sender(0),
            scaled: true,
            table_for_each: false,
        }
    }
}

impl Coding {
    /// What it does.
    pub fn kind(&self) -> CodingKind {
        match &self.action {
            Action::Copy(_) => CodingKind::Copy,
            Action::Encode(..) => CodingKind::Encode,
            Action::Decode(_, _, terms) if terms.count == 1 => CodingKind::Decode,
            Action::Decode(..) | Action::Recode(..) => CodingKind::Sum,
            Action::Measure(..) | Action::Merge | Action::Factors(..) => CodingKind::Scale,
        }
    }

    pub(crate) fn new(action: Action, from: Region, to: Region) -> Self {
        Self {
            action,
            from,
            to,
            residual: None,
            columns: None,
        }
    }

    fn with_residual(self, run: &Run, residual: Option<&Values>) -> Self {
        let residual = residual.filter(|_| run.feedback);
        Self {
            residual: residual.map(|residual| residual.region(&run.values())),
            ..self
        }
    }
}

pub(crate) fn encode(
    runs: &[Run],
    seed: Seed,
    from: &Values,
    residual: Option<&Values>,
    to: &Region,
) -> Vec<Coding> {
    let coding = |run: &Run| {
        let action = Action::Encode(from.element, run.layout.clone(), seed);
        Coding::new(action, from.region(&run.values()), to.clone()).with_residual(run, residual)
    };
    runs.iter().map(coding).collect()
}

pub(crate) fn decode(runs: &[Run], terms: Terms, from: &Region, to: &Values) -> Vec<Coding> {
    let coding = |run: &Run| {
        let action = Action::Decode(to.element, run.layout.clone(), terms);
        Coding::new(action, from.clone(), to.region(&run.values()))
    };
    runs.iter().map(coding).collect()
}

/// Returns the codings that sum packed inputs and pack the sum again. The two lists of runs cover
/// the same values: one in the inputs' layout, and one in the result's.
pub(crate) fn recode(
    [received, result]: [&[Run]; 2],
    terms: Terms,
    from: &Region,
    residual: &Values,
    to: &Region,
) -> Vec<Coding> {
    let coding = |(old, new): (&Run, &Run)| {
        let (old_layout, new_layout) = (old.layout.clone(), new.layout.clone());
        let action = Action::Recode(residual.element, old_layout, terms, new_layout);
        Coding::new(action, from.clone(), to.clone()).with_residual(old, Some(residual))
    };
    received.iter().zip(result).map(coding).collect()
}
