//! Memory that a reducer owns, on whichever processor it codes with.

use crate::schedule::{Processor, RawBytes};
use crate::{Error, Result};

const ALLOCATE: &str = "allocate a reducer's memory";

/// Zeroed bytes that keep their address, aligned for any type of value.
pub(super) struct Block {
    memory: Box<dyn Memory>,
    len: usize,
}

trait Memory: Send + Sync {
    fn address(&mut self) -> u64;
    fn write(&mut self, bytes: &[u8]) -> Result<()>;
    fn read(&self, len: usize) -> Result<Vec<u8>>;
}

impl Default for Block {
    fn default() -> Self {
        Self {
            memory: Box::new(Vec::new()),
            len: 0,
        }
    }
}

impl Block {
    pub(super) fn zeroed(processor: &Processor, len: usize) -> Result<Self> {
        let memory: Box<dyn Memory> = match processor {
            _ if len == 0 => return Ok(Self::default()),
            Processor::Cpu(_) => {
                // A bucket too large for memory is an error, where `vec!` would abort.
                let mut words = Vec::new();
                let reserved = words.try_reserve_exact(len.div_ceil(8));
                reserved.map_err(|cause| Error::engine(ALLOCATE, cause))?;
                words.resize(len.div_ceil(8), 0);
                Box::new(words)
            }
            #[cfg(feature = "cuda")]
            Processor::Gpu(_, stream) => Box::new(on_gpu::zeroed(stream, len)?),
        };
        Ok(Self { memory, len })
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn raw(&mut self) -> RawBytes {
        RawBytes::new(self.memory.address(), self.len)
    }

    /// Overwrites the first bytes.
    pub(super) fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.memory.write(bytes)
    }

    /// A copy of the first `len` bytes.
    pub(super) fn read(&self, len: usize) -> Result<Vec<u8>> {
        self.memory.read(len)
    }
}

impl Memory for Vec<u64> {
    fn address(&mut self) -> u64 {
        RawBytes::of_mut(self).address()
    }

    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        bytemuck::cast_slice_mut(self)[..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }

    fn read(&self, len: usize) -> Result<Vec<u8>> {
        Ok(bytemuck::cast_slice(self)[..len].to_vec())
    }
}

/// On a GPU the bytes are used and freed on the coding stream alone.
#[cfg(feature = "cuda")]
mod on_gpu {
    use std::sync::Arc;

    use gpu_device::{CudaSlice, CudaStream, DevicePtr, During};

    use super::{ALLOCATE, Memory, Result};

    pub(super) fn zeroed(stream: &Arc<CudaStream>, len: usize) -> Result<CudaSlice<u8>> {
        Ok(stream.alloc_zeros(len).during(ALLOCATE, stream.context())?)
    }

    impl Memory for CudaSlice<u8> {
        fn address(&mut self) -> u64 {
            self.device_ptr(self.stream()).0
        }

        fn write(&mut self, bytes: &[u8]) -> Result<()> {
            let stream = self.stream().clone();
            let copied = stream.memcpy_htod(bytes, &mut self.slice_mut(..bytes.len()));
            let copied = copied.and_then(|()| stream.synchronize());
            Ok(copied.during("fill a reducer's memory", stream.context())?)
        }

        fn read(&self, len: usize) -> Result<Vec<u8>> {
            let stream = self.stream();
            let copy = stream.clone_dtoh(&self.slice(..len));
            let copy = copy.and_then(|copy| stream.synchronize().map(|()| copy));
            Ok(copy.during("read a reducer's memory", stream.context())?)
        }
    }
}
