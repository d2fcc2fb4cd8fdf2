//! The engines that move packed bytes. They know nothing of what the bytes mean.

mod host;
#[cfg(feature = "mpi")]
mod mpi;
#[cfg(feature = "nccl")]
pub(crate) mod nccl;
mod staged;
#[cfg(feature = "threads")]
mod threads;

pub use host::Group;
pub(crate) use host::HostLink;
pub(crate) use staged::Staged;

use crate::{Error, Result};

/// Long enough for one rank to write a checkpoint while the others wait.
#[cfg(any(feature = "threads", feature = "mpi", feature = "nccl"))]
const DEFAULT_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(300);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Collective {
    AllToAll,
    AllGather,
}

/// A collective and its buffers, each of which holds at least `stride` bytes for each rank.
pub(crate) struct Exchange<B> {
    pub(crate) collective: Collective,
    /// Bytes that arrive from each rank; never zero.
    pub(crate) stride: usize,
    pub(crate) from: B,
    pub(crate) to: B,
}

impl<B> Exchange<B> {
    /// The bytes of `from` and of `to` that take part.
    fn lens(&self, ranks: usize) -> [usize; 2] {
        match self.collective {
            Collective::AllToAll => [ranks * self.stride; 2],
            Collective::AllGather => [self.stride, ranks * self.stride],
        }
    }
}

/// Collectives over buffers of type `B`. A link owns the buffers that are in flight.
pub(crate) trait Link<B>: Send {
    /// This rank, and the number of ranks.
    fn place(&self) -> (usize, usize);

    fn start(&mut self, exchange: Exchange<B>) -> Result<()>;

    /// The oldest exchange. On a GPU it may still be running, ahead of the coding stream's later work.
    fn finish(&mut self) -> Result<Exchange<B>>;

    /// Tells the other ranks that this one will take no further part.
    fn fail(&mut self, error: &Error);

    /// Checks that finished exchanges, which the caller has waited for, brought their data.
    fn check(&self) -> Result<()> {
        Ok(())
    }

    /// Checks that another thread may use the link.
    fn check_background(&self) -> Result<()>;
}

fn nothing_in_flight() -> Error {
    Error::engine("finish a collective", "none was started")
}
