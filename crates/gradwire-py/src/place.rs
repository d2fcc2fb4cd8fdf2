//! Where a call runs.

use std::sync::Arc;

use gradwire::gpu_device::{CudaStream, Device, borrow_stream};
use gradwire::grad_reduce::schedule;
use gradwire::quantize::{Cpu, Gpu};
use pyo3::prelude::*;

use crate::error::Result;

enum Codecs {
    Cpu(Cpu),
    Gpu(Gpu),
}

/// Some threads of the CPU, or one GPU with its kernels.
#[pyclass(frozen, module = "gradwire._gradwire")]
pub(crate) struct Processor(Codecs);

#[pymethods]
impl Processor {
    /// Zero threads means one for each core.
    #[staticmethod]
    fn cpu(threads: usize) -> Result<Self> {
        Ok(Self(Codecs::Cpu(Cpu::new().with_threads(threads)?)))
    }

    /// Opens the primary context, which is PyTorch's too.
    #[staticmethod]
    fn cuda(py: Python<'_>, index: usize) -> Result<Self> {
        py.detach(|| Ok(Self(Codecs::Gpu(Gpu::new(Device::open(index)?.context())?))))
    }
}

/// A processor and a `cudaStream_t`. Python promises that the stream is that GPU's, and lives on.
#[derive(FromPyObject)]
pub(crate) struct Place(Py<Processor>, usize);

pub(crate) enum On<'a> {
    Cpu(&'a Cpu),
    Gpu(&'a Gpu, Arc<CudaStream>),
}

impl Place {
    pub(crate) fn processor(&self) -> schedule::Processor {
        match self.on() {
            On::Cpu(cpu) => schedule::Processor::Cpu(cpu.clone()),
            On::Gpu(gpu, stream) => schedule::Processor::Gpu(gpu.clone(), stream),
        }
    }

    pub(crate) fn on(&self) -> On<'_> {
        match &self.0.get().0 {
            Codecs::Cpu(cpu) => On::Cpu(cpu),
            // SAFETY: Python passes only the default stream or one from PyTorch's pool, and both
            // last as long as the process.
            Codecs::Gpu(gpu) => On::Gpu(gpu, unsafe { borrow_stream(gpu.context(), self.1) }),
        }
    }
}
