//! Keeps the output of an aborted collective from passing for a result.
//!
//! An abort ends NCCL's kernels as if they had finished, and the work that is queued behind them
//! goes on with whatever the scratch held. The host learns of that only at its next call. So each
//! call ends with a kernel that turns its output into NaN if the communicator was aborted.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use gpu_device::{CudaContext, CudaStream, PinnedBuffer};
use ptx_jit::{Kernel, LaunchConfig, Module, args};

use crate::Result;
use crate::schedule::RawBytes;

const PTX: &str = include_str!("../../../ptx/spoil.ptx");
const LAUNCH: LaunchConfig = LaunchConfig {
    grid_dim: (16, 1, 1),
    block_dim: (256, 1, 1),
    shared_mem_bytes: 0,
};

pub(super) struct Alarm {
    /// The host sets it without calling the driver, whose locks a waiting thread may hold.
    flag: PinnedBuffer<u32>,
    spoil: Kernel,
}

impl Alarm {
    pub(super) fn new(context: &Arc<CudaContext>) -> Result<Self> {
        let spoil = Module::from_ptx(context, PTX).and_then(|all| all.kernel("spoil_if_set"));
        Ok(Self {
            flag: PinnedBuffer::zeroed(context, 1)?,
            spoil: spoil.map_err(quantize::Error::from)?,
        })
    }

    pub(super) fn raise(&self) {
        // SAFETY: the buffer holds one aligned word, which only this and the kernel use.
        unsafe { AtomicU32::from_ptr(self.flag.as_ptr()) }.store(1, Ordering::SeqCst);
    }

    /// # Safety
    /// `output` must be device memory whose other uses are ordered with `stream`.
    pub(super) unsafe fn guard(&self, stream: &Arc<CudaStream>, output: RawBytes) -> Result<()> {
        let flag = self.flag.as_ptr().expose_provenance() as u64;
        let args = args![flag, output.address(), output.len() as u64];
        // SAFETY: the kernel writes only the output, and `drop` waits for it before the flag goes.
        Ok(unsafe { self.spoil.launch(stream, LAUNCH, args) }.map_err(quantize::Error::from)?)
    }
}

impl Drop for Alarm {
    fn drop(&mut self) {
        // If this fails the context is lost, and runs nothing more.
        let _ = self.flag.context().synchronize();
    }
}
