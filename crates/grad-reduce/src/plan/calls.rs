//! Checks the lengths of a step's buffers and runs its codings, on whichever processor.

use quantize::{Element, Wide};

use crate::coding::{
    self, Buffer, Buffers, Coding, Processor, RawBytes, Scalars, Seed, Terms, Values,
};
use crate::error::check_len;
use crate::{Plan, Result, Round};

/// One step's memory: what it reads, its residual or else nothing, and what it writes.
///
/// Whoever makes one vouches that the parts are apart, belong to the processor, and are not used
/// otherwise until the step's work is done.
pub(super) struct Lent(Processor, [RawBytes; 3]);

impl Lent {
    /// # Safety
    /// The promise above must hold.
    pub(super) unsafe fn new(processor: Processor, parts: [RawBytes; 3]) -> Self {
        Self(processor, parts)
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Calls<'a> {
    plan: &'a Plan,
    pub(super) scalars: Scalars,
}

impl<'a> Calls<'a> {
    pub(super) fn new(plan: &'a Plan, round: Round) -> Self {
        let factor = 1.0 / plan.ranks() as f64;
        let scalars = Scalars { round, factor };
        Self { plan, scalars }
    }

    pub(super) fn encode<T: Element>(self, lent: Lent) -> Result<()> {
        let (plan, [values, residual, sent]) = (self.plan, lent.1);
        check_len("the bucket", plan.len(), values.len() / size_of::<T>())?;
        self.check_residual::<T::Wide>("the sender's residual", plan.len(), residual)?;
        check_len("the send buffer", plan.scattered(), sent.len())?;
        let from = self.whole::<T>(Buffer::Input);
        let residual = self.whole::<T::Wide>(Buffer::SenderResidual);
        let (seed, to) = (Seed::Sender(plan.rank()), Buffer::Output.at(0, sent.len()));
        let codings = coding::encode(&plan.scatter.all, seed, &from, Some(&residual), &to);
        self.run(&codings, lent)
    }

    pub(super) fn recode<F: Wide>(self, lent: Lent) -> Result<()> {
        let (plan, [received, residual, mean]) = (self.plan, lent.1);
        self.check_residual::<F>("the owner's residual", plan.stripe().len(), residual)?;
        check_len("the packed mean", plan.gather_bytes(), mean.len())?;
        check_len("the receive buffer", plan.scattered(), received.len())?;
        let codings = coding::recode(
            [&plan.scatter.own, &plan.gather.own],
            Terms::of_senders(plan.ranks()),
            &Buffer::Input.at(0, received.len()),
            &Values::new(Buffer::OwnerResidual, F::TYPE, [plan.stripe()]),
            &Buffer::Output.at(0, mean.len()),
        );
        self.run(&codings, lent)
    }

    pub(super) fn decode<T: Element>(self, lent: Lent) -> Result<()> {
        let (plan, [gathered, _, values]) = (self.plan, lent.1);
        check_len("the gathered buffer", plan.gathered(), gathered.len())?;
        check_len("the bucket", plan.len(), values.len() / size_of::<T>())?;
        let (from, to) = (
            Buffer::Input.at(0, gathered.len()),
            self.whole::<T>(Buffer::Output),
        );
        self.run(
            &coding::decode(&plan.gather.all, Terms::GATHERED, &from, &to),
            lent,
        )
    }

    pub(super) fn reduce<T: Element>(self, lent: Lent) -> Result<()> {
        let (plan, [received, _, stripe]) = (self.plan, lent.1);
        check_len("the receive buffer", plan.scattered(), received.len())?;
        check_len(
            "the stripe",
            plan.stripe().len(),
            stripe.len() / size_of::<T>(),
        )?;
        let (terms, from) = (
            Terms::of_senders(plan.ranks()),
            Buffer::Input.at(0, received.len()),
        );
        let to = Values::new(Buffer::Output, T::TYPE, [plan.stripe()]);
        self.run(&coding::decode(&plan.scatter.own, terms, &from, &to), lent)
    }

    fn whole<T: Element>(self, buffer: Buffer) -> Values {
        Values::new(buffer, T::TYPE, Some(0..self.plan.len()))
    }

    fn check_residual<F>(self, what: &'static str, len: usize, given: RawBytes) -> Result<()> {
        if self.plan.has_error_feedback() {
            check_len(what, len, given.len() / size_of::<F>())?;
        }
        Ok(())
    }

    fn run(self, codings: &[Coding], Lent(processor, parts): Lent) -> Result<()> {
        let [input, residual, output] = parts;
        let buffers = Buffers {
            input,
            output,
            // A step uses either the sender's residual or the owner's, so one buffer serves as
            // both.
            residuals: [residual; 2],
            scratch: RawBytes::default(),
        };
        // SAFETY: the maker of `Lent` vouched for the memory.
        let run = |coding| unsafe { processor.run(coding, self.scalars, &buffers) };
        codings.iter().try_for_each(run)
    }
}
