//! Memory that a reducer owns, on whichever processor it codes with.

use gpu_device::{CudaSlice, DevicePtr, During};

use crate::schedule::{Processor, RawBytes};
use crate::{Error, Result};

/// Zeroed bytes that keep their address, aligned for any type of value.
#[derive(Default)]
pub(super) struct Block {
    /// Holds the bytes on a CPU.
    words: Vec<u64>,
    /// Holds them on a GPU, where they are used and freed on the coding stream alone.
    on_gpu: Option<CudaSlice<u8>>,
    len: usize,
}

impl Block {
    pub(super) fn zeroed(processor: &Processor, len: usize) -> Result<Self> {
        const ALLOCATE: &str = "allocate a reducer's memory";
        let mut block = Self {
            len,
            ..Self::default()
        };
        match processor {
            _ if len == 0 => {}
            Processor::Cpu(_) => {
                // A bucket too large for memory is an error, where `vec!` would abort.
                let reserved = block.words.try_reserve_exact(len.div_ceil(8));
                reserved.map_err(|cause| Error::engine(ALLOCATE, cause))?;
                block.words.resize(len.div_ceil(8), 0);
            }
            Processor::Gpu(gpu, stream) => {
                block.on_gpu = Some(stream.alloc_zeros(len).during(ALLOCATE, gpu.context())?);
            }
        }
        Ok(block)
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn raw(&mut self) -> RawBytes {
        let address = match &self.on_gpu {
            Some(slice) => slice.device_ptr(slice.stream()).0,
            None => RawBytes::of_mut(&mut self.words).address(),
        };
        RawBytes::new(address, self.len)
    }

    /// Overwrites the first bytes.
    pub(super) fn write(&mut self, bytes: &[u8]) -> Result<()> {
        let Some(slice) = &mut self.on_gpu else {
            bytemuck::cast_slice_mut(&mut self.words)[..bytes.len()].copy_from_slice(bytes);
            return Ok(());
        };
        let stream = slice.stream().clone();
        let copied = stream.memcpy_htod(bytes, &mut slice.slice_mut(..bytes.len()));
        let copied = copied.and_then(|()| stream.synchronize());
        Ok(copied.during("fill a reducer's memory", stream.context())?)
    }

    /// A copy of the first `len` bytes.
    pub(super) fn read(&self, len: usize) -> Result<Vec<u8>> {
        let Some(slice) = &self.on_gpu else {
            return Ok(bytemuck::cast_slice(&self.words)[..len].to_vec());
        };
        let stream = slice.stream();
        let copy = stream.clone_dtoh(&slice.slice(..len));
        let copy = copy.and_then(|copy| stream.synchronize().map(|()| copy));
        Ok(copy.during("read a reducer's memory", stream.context())?)
    }
}
