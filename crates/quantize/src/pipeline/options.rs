//! The options of a pipeline.

/// How to make a [`Pipeline`](super::Pipeline).
///
/// ```no_run
/// use quantize::{Gpu, gpu_device::Device, pipeline::PipelineOptions};
///
/// let device = Device::open(0)?;
/// let (gpu, stream) = (Gpu::new(device.context())?, device.stream()?);
/// let pipeline = PipelineOptions::new().dedicated_stream(true).gpu(&gpu, device.allocator(), &stream)?;
/// # Ok::<(), quantize::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct PipelineOptions {
    pub(super) dedicated_stream: bool,
    pub(super) synchronous: bool,
}

impl PipelineOptions {
    /// Kernels run on the caller's stream, and calls return at once.
    pub fn new() -> Self {
        Self::default()
    }

    /// Runs kernels on a stream of their own, which waits for what the caller's stream holds at
    /// each call. The caller's later work then runs beside them. A CPU ignores this.
    pub fn dedicated_stream(self, dedicated_stream: bool) -> Self {
        Self {
            dedicated_stream,
            ..self
        }
    }

    /// Makes each call end before it returns, for timing and debugging. On a GPU it first waits for
    /// the whole context and then for each of its stages, so that an error names the one at fault.
    pub fn synchronous(self, synchronous: bool) -> Self {
        Self {
            synchronous,
            ..self
        }
    }
}
