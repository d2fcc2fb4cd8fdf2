//! Making a pipeline.

use std::sync::Arc;

use gpu_device::{Allocator, CudaStream, Device};

use super::{Pipeline, cpu, gpu};
use crate::{Cpu, Gpu, Result};

/// How to make a [`Pipeline`].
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

    /// A pipeline whose calls follow the work on `stream`, with staging memory from `allocator`.
    ///
    /// # Errors
    /// If the stream is of another context or is CUDA's per-thread stream, or the
    /// driver cannot make more streams.
    pub fn gpu(
        self,
        gpu: &Gpu,
        allocator: &Allocator,
        stream: &Arc<CudaStream>,
    ) -> Result<Pipeline<Gpu>> {
        gpu::Queue::new(self, gpu, allocator, stream).map(|queue| Pipeline { queue })
    }

    /// A pipeline that runs its calls in order, from a thread of its own, on `cpu`'s threads.
    ///
    /// # Errors
    /// If the thread cannot be started.
    pub fn cpu(self, cpu: &Cpu) -> Result<Pipeline<Cpu>> {
        cpu::Queue::new(self, cpu.clone()).map(|queue| Pipeline { queue })
    }
}

impl Pipeline<Gpu> {
    /// A pipeline with the default [options](PipelineOptions), on this thread's stream of `device`.
    ///
    /// # Errors
    /// If the driver cannot make more streams.
    pub fn gpu(device: &Device) -> Result<Self> {
        let gpu = Gpu::new(device.context())?;
        PipelineOptions::new().gpu(&gpu, device.allocator(), &device.stream()?)
    }
}

impl Pipeline<Cpu> {
    /// A pipeline with the default [options](PipelineOptions), on `cpu`'s threads.
    ///
    /// # Errors
    /// If its thread cannot be started.
    pub fn cpu(cpu: &Cpu) -> Result<Self> {
        PipelineOptions::new().cpu(cpu)
    }
}
