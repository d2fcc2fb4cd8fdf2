//! Holding up a stream until the test lets it go, so that no test depends on timing.

use std::ffi::c_void;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use gpu_device::CudaStream;
use gpu_device::cudarc::driver::sys;

/// Work that is queued behind this does not start until it is dropped.
///
/// Calls that wait for the whole GPU wait for it too, so tests that use one run isolated. It gives
/// way after some seconds, so that a call that blocks wrongly fails its test rather than hanging.
pub(crate) struct Gate(#[allow(dead_code, reason = "dropping it opens the gate")] Sender<()>);

impl Gate {
    pub(crate) fn close(stream: &CudaStream) -> Self {
        unsafe extern "C" fn wait(opened: *mut c_void) {
            // SAFETY: this is the box from below, and the driver calls once.
            let _ = unsafe { Box::<Receiver<()>>::from_raw(opened.cast()) }
                .recv_timeout(Duration::from_secs(5));
        }
        let (open, opened) = channel::<()>();
        // SAFETY: the callback makes no CUDA call.
        unsafe {
            sys::cuLaunchHostFunc(
                stream.cu_stream(),
                Some(wait),
                Box::into_raw(Box::new(opened)).cast(),
            )
        }
        .result()
        .unwrap();
        Self(open)
    }
}

pub(crate) fn is_busy(stream: &CudaStream) -> bool {
    // SAFETY: the stream is alive.
    unsafe { sys::cuStreamQuery(stream.cu_stream()) == sys::CUresult::CUDA_ERROR_NOT_READY }
}

/// Whether a stream stays busy for long enough that it can only be waiting for a gate.
pub(crate) fn is_held(stream: &CudaStream) -> bool {
    std::thread::sleep(Duration::from_millis(100));
    is_busy(stream)
}
