//! Engines that move host memory.

use std::collections::VecDeque;
use std::fmt;
use std::time::Duration;

use gpu_device::PinnedBuffer;

use super::{Collective, Exchange, Link, nothing_in_flight};
use crate::{Error, Result};

pub(super) trait Engine: Send {
    /// # Safety
    /// Both buffers must stay allocated and untouched until `finish` has succeeded for them.
    unsafe fn start(&mut self, collective: Collective, from: &[u8], to: &mut [u8]) -> Result<()>;

    /// Waits for the oldest collective.
    fn finish(&mut self, timeout: Duration) -> Result<()>;

    fn fail(&mut self, cause: &str);

    fn check_background(&self) -> Result<()> {
        Ok(())
    }
}

/// One rank's membership of a group that exchanges host memory: threads, or MPI processes.
///
/// A reducer takes it for its own, so make one for each bucket.
pub struct Group {
    pub(super) engine: Box<dyn Engine>,
    pub(super) rank: usize,
    pub(super) ranks: usize,
    pub(super) timeout: Duration,
}

impl Group {
    /// Sets how long to wait for a collective before it is an error. The default is five minutes.
    #[must_use]
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// This rank.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    pub fn ranks(&self) -> usize {
        self.ranks
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Group")
            .field("rank", &self.rank)
            .field("ranks", &self.ranks)
            .finish_non_exhaustive()
    }
}

/// Bytes that stay where they are when their owner moves.
pub(crate) trait HostBytes: Send {
    fn bytes(&mut self) -> Result<&mut [u8]>;
}

impl HostBytes for Vec<u8> {
    fn bytes(&mut self) -> Result<&mut [u8]> {
        Ok(self)
    }
}

impl HostBytes for PinnedBuffer<u8> {
    fn bytes(&mut self) -> Result<&mut [u8]> {
        Ok(self.as_mut_slice()?)
    }
}

pub(crate) struct HostLink<B> {
    group: Group,
    in_flight: VecDeque<Exchange<B>>,
}

impl<B> HostLink<B> {
    pub(crate) fn new(group: Group) -> Self {
        let in_flight = VecDeque::new();
        Self { group, in_flight }
    }
}

impl<B: HostBytes> Link<B> for HostLink<B> {
    fn place(&self) -> (usize, usize) {
        (self.group.rank, self.group.ranks)
    }

    fn start(&mut self, exchange: Exchange<B>) -> Result<()> {
        let [sent, received] = exchange.lens(self.group.ranks);
        let exchange = self.in_flight.push_back_mut(exchange);
        let from = &exchange.from.bytes()?[..sent];
        let to = &mut exchange.to.bytes()?[..received];
        // SAFETY: the queue gives the buffers up only after a successful `finish`, or leaks them.
        unsafe { self.group.engine.start(exchange.collective, from, to) }
    }

    fn finish(&mut self) -> Result<Exchange<B>> {
        self.group.engine.finish(self.group.timeout)?;
        self.in_flight.pop_front().ok_or_else(nothing_in_flight)
    }

    fn fail(&mut self, error: &Error) {
        // A rank that failed first has told everyone already.
        if !matches!(error, Error::Peer { .. }) {
            self.group.engine.fail(&error.to_string());
        }
    }

    fn check_background(&self) -> Result<()> {
        self.group.engine.check_background()
    }
}

impl<B> Drop for HostLink<B> {
    fn drop(&mut self) {
        // MPI cannot cancel a collective, and may yet write to these.
        self.in_flight.drain(..).for_each(std::mem::forget);
    }
}
