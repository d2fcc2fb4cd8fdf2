//! The arithmetic between the collectives, on buffers that the caller owns.

mod cpu;
mod gpu;
mod window;

use std::ops::Range;

pub use cpu::CpuSteps;
pub use gpu::GpuSteps;
use quantize::{Decode, Encode};

use crate::error::check_len;
use crate::plan::Run;
use crate::{Plan, Result, Round};

/// What a codec call covers of the values, and of the residual if it has feedback.
struct Span {
    values: Range<usize>,
    residual: Option<Range<usize>>,
}

impl Span {
    fn of(run: &Run, origin: usize) -> Self {
        let values = run.values.start - origin..run.values.end - origin;
        Self {
            residual: run.feedback.then(|| values.clone()),
            values,
        }
    }
}

/// Checks each step's lengths and lists its codec calls, for whichever device makes them.
#[derive(Clone, Copy, Debug)]
struct Calls<'a> {
    plan: &'a Plan,
    round: Round,
    factor: f64,
}

impl<'a> Calls<'a> {
    fn new(plan: &'a Plan, round: Round) -> Self {
        Self {
            plan,
            round,
            factor: 1.0 / plan.ranks() as f64,
        }
    }

    fn encode(
        self,
        values: usize,
        residual: Option<usize>,
        sent: usize,
    ) -> Result<impl Iterator<Item = (Encode<'a>, Span)>> {
        let plan = self.plan;
        check_len("the bucket", plan.len(), values)?;
        self.check_residual("the sender's residual", plan.len(), residual)?;
        check_len("the send buffer", plan.scattered(), sent)?;
        let seed = self.round.scatter_seed(plan.rank());
        let call = move |run: &'a Run| (Encode::new(&run.layout).seed(seed), Span::of(run, 0));
        Ok(plan.scatter.all.iter().map(call))
    }

    fn recode(
        self,
        received: usize,
        residual: Option<usize>,
        mean: usize,
    ) -> Result<impl Iterator<Item = (Decode<'a>, Encode<'a>, Span)>> {
        let stripe = self.plan.stripe().len();
        self.check_residual("the owner's residual", stripe, residual)?;
        check_len("the packed mean", self.plan.gather_bytes(), mean)?;
        let seed = self.round.gather_seed();
        let pairs = self.reduce(received, stripe)?.zip(&self.plan.gather.own);
        Ok(pairs.map(move |((from, span), to)| (from, Encode::new(&to.layout).seed(seed), span)))
    }

    fn reduce(
        self,
        received: usize,
        stripe: usize,
    ) -> Result<impl Iterator<Item = (Decode<'a>, Span)>> {
        let (plan, owned) = (self.plan, self.plan.stripe());
        check_len("the receive buffer", plan.scattered(), received)?;
        check_len("the stripe", owned.len(), stripe)?;
        Ok(plan.scatter.own.iter().map(move |run| {
            let sum = Decode::new(&run.layout).seed(self.round.scatter_seed(0));
            let mean = sum.inputs(plan.ranks()).factor(self.factor);
            (mean, Span::of(run, owned.start))
        }))
    }

    fn decode(
        self,
        gathered: usize,
        values: usize,
    ) -> Result<impl Iterator<Item = (Decode<'a>, Span)>> {
        let plan = self.plan;
        check_len("the gathered buffer", plan.gathered(), gathered)?;
        check_len("the bucket", plan.len(), values)?;
        let seed = self.round.gather_seed();
        let call = move |run: &'a Run| (Decode::new(&run.layout).seed(seed), Span::of(run, 0));
        Ok(plan.gather.all.iter().map(call))
    }

    fn check_residual(self, what: &'static str, len: usize, given: Option<usize>) -> Result<()> {
        if self.plan.has_error_feedback() {
            check_len(what, len, given.unwrap_or(0))?;
        }
        Ok(())
    }
}
