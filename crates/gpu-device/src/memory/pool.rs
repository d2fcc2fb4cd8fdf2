//! One of the driver's memory pools.

use std::sync::Arc;

use cudarc::driver::sys::{self, CUmemPool_attribute as Attribute};
use cudarc::driver::{CudaContext, CudaStream, DriverError};

use super::OUT_OF_MEMORY;
use crate::{During, Result};

#[derive(Debug)]
pub(super) struct Pool {
    raw: sys::CUmemoryPool,
    context: Arc<CudaContext>,
}

// SAFETY: the driver's pool calls are thread-safe.
unsafe impl Send for Pool {}
// SAFETY: as above.
unsafe impl Sync for Pool {}

impl Pool {
    /// A pool that keeps up to `keep` bytes across synchronisations. The driver's default is none.
    pub(super) fn new(context: &Arc<CudaContext>, mut keep: u64) -> Result<Self> {
        const OPERATION: &str = "create a memory pool";
        const PINNED: i32 = 1;
        const ON_DEVICE: i32 = 1;
        // `CUmemPoolProps` keeps its size and its first fields, but its Rust type differs with
        // cudarc's version feature, which is the program's to choose.
        let mut properties = [0i32; size_of::<sys::CUmemPoolProps>() / 4];
        properties[..4].copy_from_slice(&[PINNED, 0, ON_DEVICE, context.cu_device()]);
        let properties: [u64; size_of::<sys::CUmemPoolProps>() / 8] = bytemuck::cast(properties);

        let mut raw = std::ptr::null_mut();
        // SAFETY: `properties` has the struct's size and alignment, and zero is right for the rest.
        unsafe { sys::cuMemPoolCreate(&mut raw, properties.as_ptr().cast()) }
            .during(OPERATION, context)?;
        let pool = Self {
            raw,
            context: context.clone(),
        };
        let threshold = Attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
        // SAFETY: this attribute is a 64-bit integer.
        unsafe { sys::cuMemPoolSetAttribute(raw, threshold, (&raw mut keep).cast()) }
            .during(OPERATION, context)?;
        Ok(pool)
    }

    /// Allocates from the pool. Before the driver's pool fails a request, it takes all the GPU's
    /// free memory, and afterwards it keeps that. So a request that cannot fit is refused without
    /// asking the pool, and the pool is emptied if it runs out of memory anyway.
    pub(super) fn allocate(
        &self,
        stream: &CudaStream,
        bytes: usize,
        in_use: u64,
    ) -> Result<u64, DriverError> {
        let cached = self.reserved()?.saturating_sub(in_use);
        let growth = (bytes as u64).saturating_sub(cached);
        if growth > 0 && growth > self.context.mem_get_info()?.0 as u64 {
            return Err(OUT_OF_MEMORY);
        }
        let mut address = 0;
        // SAFETY: the pool and the stream are alive.
        let status = unsafe {
            sys::cuMemAllocFromPoolAsync(&mut address, bytes, self.raw, stream.cu_stream())
        };
        if status == OUT_OF_MEMORY.0 {
            self.context.synchronize()?;
            self.trim(0)?;
        }
        status.result().map(|()| address)
    }

    /// The bytes that the pool holds, whether in use or not.
    pub(super) fn reserved(&self) -> Result<u64, DriverError> {
        let mut bytes = 0u64;
        let reserved = Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT;
        // SAFETY: this attribute is a 64-bit integer.
        unsafe { sys::cuMemPoolGetAttribute(self.raw, reserved, (&raw mut bytes).cast()) }
            .result()?;
        Ok(bytes)
    }

    pub(super) fn trim(&self, keep: u64) -> Result<(), DriverError> {
        // SAFETY: the pool is alive, and the driver releases only what is unused.
        unsafe { sys::cuMemPoolTrimTo(self.raw, keep as usize) }.result()
    }

    pub(super) fn trim_excess(&self, cap: u64) -> Result<(), DriverError> {
        if self.reserved()? > cap {
            self.trim(cap)
        } else {
            Ok(())
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        // SAFETY: every buffer keeps the pool alive, and the driver waits for queued frees itself.
        let destroyed = unsafe { sys::cuMemPoolDestroy(self.raw) };
        if let Err(error) = destroyed.during("destroy a memory pool", &self.context) {
            tracing::debug!("{error}");
        }
    }
}
