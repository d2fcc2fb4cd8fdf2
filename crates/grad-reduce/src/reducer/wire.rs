//! Runs a schedule's steps over a link, in scratch memory that it owns.

use super::block::Block;
use crate::engine::Link;
use crate::schedule::{Buffers, Exchange, Processor, Schedule, Step};
use crate::{Result, Round};

pub(super) struct Wire {
    /// Comes first, so that it is dropped before the scratch that its exchanges use.
    pub(super) link: Box<dyn Link>,
    pub(super) processor: Processor,
    scratch: Block,
}

impl Wire {
    /// The link must move the processor's kind of memory.
    pub(super) fn new(link: Box<dyn Link>, processor: Processor) -> Self {
        let scratch = Block::default();
        Self {
            link,
            processor,
            scratch,
        }
    }

    /// Grows the scratch to at least `len` bytes. No exchange may be using the old scratch. That is
    /// so between calls, unless a call has failed.
    pub(super) fn reserve(&mut self, len: usize) -> Result<()> {
        if self.scratch.len() < len {
            self.scratch = Block::zeroed(&self.processor, len)?;
        }
        Ok(())
    }

    /// # Safety
    /// `buffers` must be as [`Schedule::code`] wants them, apart from the scratch, which this adds.
    pub(super) unsafe fn run(
        &mut self,
        schedule: &Schedule,
        round: Round,
        mut buffers: Buffers,
    ) -> Result<()> {
        schedule.check(&buffers)?;
        self.reserve(schedule.scratch_bytes())?;
        buffers.scratch = self.scratch.raw();
        schedule.steps().iter().try_for_each(|step| match step {
            // SAFETY: the caller vouches for its buffers, and the scratch is ours.
            Step::Code(coding) => unsafe {
                schedule.code(coding, &self.processor, round, &buffers)
            },
            // SAFETY: a schedule leaves the bytes of an exchange alone until it is finished, and
            // `drop` leaks the scratch if the link is still busy.
            Step::Start(exchange) => unsafe { self.link.start(exchange, buffers.scratch) },
            Step::Finish => self.link.finish(),
        })?;
        // SAFETY: the caller vouches for the output.
        unsafe { self.link.guard(buffers.output) }
    }

    /// Sends a short message, as long on every rank, to all ranks. Returns theirs back to back.
    pub(super) fn poll(&mut self, own: &[u8]) -> Result<Vec<u8>> {
        let ranks = self.link.membership().ranks;
        let len = (1 + ranks) * own.len();
        self.reserve(len)?;
        self.scratch.write(own)?;
        // SAFETY: the scratch is next read once the exchange is finished, or else as in `run`.
        unsafe {
            self.link
                .start(&Exchange::poll(ranks, own.len()), self.scratch.raw())
        }?;
        self.link.finish()?;
        let mut votes = self.scratch.read(len)?;
        votes.drain(..own.len());
        self.link.check().map(|()| votes)
    }
}

impl Drop for Wire {
    fn drop(&mut self) {
        // MPI cannot recall a message, and may yet write to the scratch.
        if self.link.is_busy() {
            std::mem::forget(std::mem::take(&mut self.scratch));
        }
    }
}
