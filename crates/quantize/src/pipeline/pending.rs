//! The handle of a call in flight.

use std::fmt;

use gpu_device::CudaStream;

use super::buffers::Hold;
use super::failure::{Failure, outcome};
use super::gpu::Flight;
use super::ticket::Ticket;
use crate::Result;

/// A call in flight, which owns its buffers `B`. Dropping it waits for the call.
#[must_use = "dropping this waits for the call, and drops its buffers"]
pub struct Pending<B>(pub(super) Work<B>);

#[expect(
    clippy::large_enum_variant,
    reason = "a box would be an allocation in every call"
)]
pub(super) enum Work<B> {
    Cpu(Ticket<B>),
    Gpu {
        /// Declared before the buffers, because fields drop in order, and dropping the flight is
        /// what waits for the GPU to finish with them.
        flight: Flight,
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
