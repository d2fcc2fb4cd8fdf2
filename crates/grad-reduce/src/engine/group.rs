//! Engines that move host memory.

use std::fmt;
use std::time::Duration;

use super::{Link, Membership};
use crate::schedule::{Exchange, Host, RawBytes};
use crate::{Error, Result};

/// Each method is that of the same name on [`Link`], for scratch in host memory.
pub(super) trait Engine: Send {
    unsafe fn start(&mut self, exchange: &Exchange, scratch: RawBytes) -> Result<()>;

    fn finish(&mut self, timeout: Duration) -> Result<()>;

    fn is_busy(&self) -> bool;

    fn fail(&mut self, cause: &str);

    fn check_background(&self) -> Result<()> {
        Ok(())
    }
}

/// One rank's membership of a group that exchanges host memory: threads, MPI processes, or the
/// ranks that a [`Transport`](super::Transport) joins.
///
/// A reducer takes it for its own, so make one for each bucket.
pub struct Group {
    engine: Box<dyn Engine>,
    rank: usize,
    ranks: usize,
    host: Host,
    timeout: Duration,
}

impl Group {
    pub(super) fn new(engine: Box<dyn Engine>, rank: usize, ranks: usize) -> Self {
        Self {
            engine,
            rank,
            ranks,
            host: Host::current(),
            timeout: super::DEFAULT_TIMEOUT,
        }
    }

    /// Names this rank's host, in place of [`Host::current`].
    #[must_use]
    pub fn on_host(self, name: &str) -> Self {
        let host = Host::named(name);
        Self { host, ..self }
    }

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

impl Link for Group {
    fn membership(&self) -> Membership {
        let Self {
            rank, ranks, host, ..
        } = *self;
        Membership { rank, ranks, host }
    }

    unsafe fn start(&mut self, exchange: &Exchange, scratch: RawBytes) -> Result<()> {
        // SAFETY: the caller's promise carries over.
        unsafe { self.engine.start(exchange, scratch) }
    }

    fn finish(&mut self) -> Result<()> {
        self.engine.finish(self.timeout)
    }

    fn is_busy(&self) -> bool {
        self.engine.is_busy()
    }

    fn fail(&mut self, error: &Error) {
        // `Error::Peer` means that another rank failed first, and it has told all ranks already.
        if !matches!(error, Error::Peer { .. }) {
            self.engine.fail(&error.to_string());
        }
    }

    fn check_background(&self) -> Result<()> {
        self.engine.check_background()
    }
}
