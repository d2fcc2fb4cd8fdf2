//! The engines, which move the messages of a schedule's exchanges and know nothing of their meaning.

mod group;
#[cfg(feature = "mpi")]
mod mpi;
#[cfg(feature = "nccl")]
pub(crate) mod nccl;
#[cfg(feature = "cuda")]
mod pinned;
#[cfg(feature = "threads")]
mod threads;
mod transport;

pub use group::Group;
#[cfg(feature = "cuda")]
pub(crate) use pinned::ThroughPinned;
pub use transport::Transport;

use crate::schedule::{Exchange, Host, RawBytes};
use crate::{Error, Result};

/// Long enough for one rank to write a checkpoint while the others wait.
const DEFAULT_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(300);

/// Where one rank stands in its group.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Membership {
    pub(crate) rank: usize,
    pub(crate) ranks: usize,
    pub(crate) host: Host,
}

/// One reducer's way to the other ranks.
pub(crate) trait Link: Send {
    fn membership(&self) -> Membership;

    /// # Safety
    /// `scratch` must be the kind of memory that this link moves. The exchange's bytes must stay
    /// untouched until it is finished, and allocated for as long as [`is_busy`](Self::is_busy).
    unsafe fn start(&mut self, exchange: &Exchange, scratch: RawBytes) -> Result<()>;

    /// Finishes the oldest exchange. On a GPU, this may only make the coding stream wait for it.
    fn finish(&mut self) -> Result<()>;

    /// Ends a call whose exchanges may yet fail on the GPU, so that a failure spoils its output.
    ///
    /// # Safety
    /// `output` must be the call's, and the kind of memory that this link moves.
    unsafe fn guard(&mut self, _output: RawBytes) -> Result<()> {
        Ok(())
    }

    /// Whether an exchange that never finished may still use its memory.
    fn is_busy(&self) -> bool;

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
    Error::engine("finish an exchange", "none was started")
}
