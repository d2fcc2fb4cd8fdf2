//! Driver calls that an earlier error, which cudarc has stored in the context, cannot cut short.

use gpu_device::cudarc::driver::{DriverError, result};
use gpu_device::{CudaContext, CudaEvent};

/// Makes a context current. cudarc's own call first returns any error that some drop has parked,
/// which would end a wait early, and so free buffers that are still in use.
pub(super) fn bind(context: &CudaContext) -> Result<(), DriverError> {
    // SAFETY: the context is alive.
    unsafe { result::ctx::set_current(context.cu_ctx()) }
}

/// Waits for an event. It fails only if the context can run nothing more.
pub(super) fn synchronize(event: &CudaEvent) -> Result<(), DriverError> {
    bind(event.context())?;
    // SAFETY: the event is alive.
    unsafe { result::event::synchronize(event.cu_event()) }
}
