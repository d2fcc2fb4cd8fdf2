//! The handle of a call in flight, and the error that gives buffers back.

use std::fmt;

use gpu_device::CudaStream;

use super::buffers::Hold;
use super::{cpu, gpu};
use crate::{Error, Result};

/// A call in flight, which owns its buffers `B`. Dropping it waits for the call.
#[must_use = "dropping this waits for the call, and drops its buffers"]
pub struct Pending<B>(pub(super) Work<B>);

#[expect(
    clippy::large_enum_variant,
    reason = "a box would be an allocation in every call"
)]
pub(super) enum Work<B> {
    Cpu(cpu::Ticket<B>),
    Gpu {
        /// Declared before the buffers, because fields drop in order, and dropping the flight is
        /// what waits for the GPU to finish with them.
        flight: gpu::Flight,
        buffers: B,
        guard: fn(&mut B, Hold<'_>) -> Result<()>,
    },
}

impl<B> Pending<B> {
    /// Whether the call has ended, with its copies, so that [`wait`](Self::wait) would not block.
    ///
    /// # Errors
    /// If work on the GPU faulted.
    pub fn is_done(&self) -> Result<bool> {
        match &self.0 {
            Work::Cpu(ticket) => Ok(ticket.is_done()),
            Work::Gpu { flight, .. } => flight.is_done(),
        }
    }

    /// Blocks until the call has ended, and gives back its buffers in the order they were passed.
    ///
    /// # Errors
    /// If work on the GPU faulted.
    pub fn wait(self) -> Result<B, Failure<B>> {
        match self.0 {
            Work::Cpu(ticket) => ticket.redeem(),
            Work::Gpu {
                mut flight,
                buffers,
                ..
            } => outcome(flight.wait(), buffers),
        }
    }

    /// Makes whatever is queued on `stream` from now on wait for the call, with its copies. A call
    /// on the CPU has no event for a stream to wait for, so this thread waits instead.
    ///
    /// # Errors
    /// The driver's error.
    pub fn order_before(&self, stream: &CudaStream) -> Result<()> {
        match &self.0 {
            Work::Cpu(ticket) => {
                ticket.wait();
                Ok(())
            }
            Work::Gpu { flight, .. } => flight.order_before(stream),
        }
    }

    /// Gives back the buffers at once, with each one's later uses ordered after the call: a device
    /// buffer's own stream waits for the kernels, and a pinned buffer waits for its copy when it is
    /// next used. Plain host memory cannot wait, so on the CPU this is [`wait`](Self::wait).
    ///
    /// # Errors
    /// The driver's error.
    pub fn detach(self) -> Result<B, Failure<B>> {
        match self.0 {
            Work::Cpu(ticket) => ticket.redeem(),
            Work::Gpu {
                flight,
                mut buffers,
                guard,
            } => outcome(flight.detach(|hold| guard(&mut buffers, hold)), buffers),
        }
    }
}

impl<B> fmt::Debug for Pending<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").finish_non_exhaustive()
    }
}

pub(super) fn outcome<B>(result: Result<()>, buffers: B) -> Result<B, Failure<B>> {
    match result {
        Ok(()) => Ok(buffers),
        Err(error) => Err(Failure::new(error, buffers)),
    }
}

/// Why a call was refused or failed, with its buffers, which no work uses any more.
///
/// A call that was refused has changed none of them. `?` turns this into an [`Error`].
pub struct Failure<B>(Box<(Error, B)>);

impl<B> Failure<B> {
    pub(super) fn new(error: Error, buffers: B) -> Self {
        Self(Box::new((error, buffers)))
    }

    /// The cause.
    pub fn error(&self) -> &Error {
        &self.0.0
    }

    /// The cause, and the buffers in the order they were passed.
    pub fn into_parts(self) -> (Error, B) {
        *self.0
    }
}

impl<B> From<Failure<B>> for Error {
    fn from(failure: Failure<B>) -> Self {
        failure.into_parts().0
    }
}

impl<B> fmt::Debug for Failure<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Failure")
            .field(self.error())
            .finish_non_exhaustive()
    }
}

impl<B> fmt::Display for Failure<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self.error(), f)
    }
}

impl<B> std::error::Error for Failure<B> {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.error().source()
    }
}
