//! A caching allocator on the driver's memory pools.

mod buffer;
mod pool;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytemuck::Pod;
use cudarc::driver::sys::{self, CUresult};
use cudarc::driver::{CudaContext, CudaStream, DevicePtrMut, DriverError, result};

pub use buffer::DeviceBuffer;
use pool::Pool;

use crate::error::byte_size;
use crate::{During, Error, MemoryUsage, Result, fork};

/// Hands out GPU memory in stream order, and keeps what is freed for the next request.
///
/// It has a pool of its own, so its cap and figures cover only what it allocates, and it changes
/// nothing for other libraries in the process. Clones share the pool.
///
/// ```no_run
/// let device = gpu_device::Device::options().memory_cap(1 << 30).open(0)?;
/// let zeros = device.allocator().zeroed::<f32>(&device.stream()?, 1024)?;
/// assert_eq!(device.allocator().usage()?.in_use_bytes(), 4096);
/// # Ok::<(), gpu_device::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Allocator(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    /// Absent when caching is off, or the GPU has no pools.
    pool: Option<Pool>,
    cap: Option<u64>,
    in_use: AtomicU64,
    peak: AtomicU64,
    context: Arc<CudaContext>,
}

impl Allocator {
    pub(crate) fn new(context: &Arc<CudaContext>, caching: bool, cap: Option<u64>) -> Result<Self> {
        let pooled = caching && context.has_async_alloc();
        let pool = pooled
            .then(|| Pool::new(context, cap.unwrap_or(u64::MAX)))
            .transpose()?;
        let [in_use, peak] = [0, 0].map(AtomicU64::new);
        Ok(Self(Arc::new(Shared {
            pool,
            cap,
            in_use,
            peak,
            context: context.clone(),
        })))
    }

    /// Allocates `len` zeros on `stream`.
    ///
    /// # Errors
    ///
    /// Those of [`uninit`](Self::uninit).
    pub fn zeroed<T: Pod>(&self, stream: &Arc<CudaStream>, len: usize) -> Result<DeviceBuffer<T>> {
        // SAFETY: the buffer is filled before it is returned.
        let mut buffer = unsafe { self.uninit(stream, len) }?;
        if buffer.bytes() > 0 {
            let bytes = buffer.bytes();
            let (address, _written) = buffer.device_ptr_mut(stream);
            // SAFETY: the range is the buffer's own.
            unsafe { result::memset_d8_async(address, 0, bytes, stream.cu_stream()) }
                .during("clear a buffer", stream.context())?;
        }
        Ok(buffer)
    }

    /// Allocates a copy of `values` on `stream`, and waits for the copy.
    ///
    /// # Errors
    ///
    /// Those of [`uninit`](Self::uninit).
    pub fn copy_of<T: Pod>(
        &self,
        stream: &Arc<CudaStream>,
        values: &[T],
    ) -> Result<DeviceBuffer<T>> {
        // SAFETY: the buffer is filled before it is returned.
        let mut buffer = unsafe { self.uninit(stream, values.len()) }?;
        if buffer.bytes() > 0 {
            let (address, _written) = buffer.device_ptr_mut(stream);
            // SAFETY: the sizes are equal. `values` may be pinned, in which case the driver goes on
            // reading it after the call, so the wait is part of the argument.
            unsafe { result::memcpy_htod_async(address, values, stream.cu_stream()) }
                .and_then(|()| drain(stream))
                .during("copy to the GPU", stream.context())?;
        }
        Ok(buffer)
    }

    /// Allocates room for `len` values on `stream`.
    ///
    /// # Safety
    ///
    /// The values must be written before they are read.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfMemory`] if the cap or the GPU leaves no room even with the cache,
    /// [`Error::TooLarge`], [`Error::WrongStream`], or the driver's error.
    pub unsafe fn uninit<T>(
        &self,
        stream: &Arc<CudaStream>,
        len: usize,
    ) -> Result<DeviceBuffer<T>> {
        const OPERATION: &str = "allocate GPU memory";
        fork::refuse_fork(OPERATION)?;
        let Shared {
            context,
            cap,
            in_use,
            peak,
            ..
        } = &*self.0;
        if stream.context().cu_ctx() != context.cu_ctx() || is_per_thread(stream) {
            return Err(Error::WrongStream {
                index: context.ordinal(),
            });
        }
        let bytes = byte_size::<T>(len)?;
        if bytes == 0 {
            return Ok(DeviceBuffer::new(self, stream, 0, len));
        }
        context.bind_to_thread().during(OPERATION, context)?;

        let asked_bytes = bytes as u64;
        let within_cap = |used: u64| {
            used.checked_add(asked_bytes)
                .filter(|&sum| sum <= cap.unwrap_or(u64::MAX))
        };
        let Ok(before) = in_use.fetch_update(Relaxed, Relaxed, within_cap) else {
            return Err(Error::OutOfMemory {
                asked_bytes,
                usage: self.usage()?,
            });
        };
        let address = self.obtain(stream, bytes, before).inspect_err(|_| {
            in_use.fetch_sub(asked_bytes, Relaxed);
        });
        if matches!(address, Err(OUT_OF_MEMORY)) {
            return Err(Error::OutOfMemory {
                asked_bytes,
                usage: self.usage()?,
            });
        }
        let buffer = DeviceBuffer::new(self, stream, address.during(OPERATION, context)?, len);
        peak.fetch_max(before + asked_bytes, Relaxed);
        if let (Some(pool), Some(cap)) = (&self.0.pool, *cap) {
            pool.trim_excess(cap).during(OPERATION, context)?;
        }
        Ok(buffer)
    }

    /// `in_use` is what the allocator had handed out before this request.
    fn obtain(&self, stream: &CudaStream, bytes: usize, in_use: u64) -> Result<u64, DriverError> {
        let Some(pool) = &self.0.pool else {
            // SAFETY: the caller made the context current.
            return unsafe { result::malloc_sync(bytes) };
        };
        match pool.allocate(stream, bytes, in_use) {
            // Frees that are still queued on other streams may make the room.
            Err(OUT_OF_MEMORY) => {
                self.0.context.synchronize()?;
                pool.allocate(stream, bytes, in_use)
            }
            other => other,
        }
    }

    /// Frees a buffer's memory, once the work that `stream` has now is done.
    ///
    /// # Safety
    ///
    /// `address` must come from `obtain`, be released once, and be in use on no other stream.
    unsafe fn release(
        &self,
        stream: &CudaStream,
        address: u64,
        bytes: usize,
    ) -> Result<(), DriverError> {
        stream.context().bind_to_thread()?;
        if self.0.pool.is_some() {
            // SAFETY: the caller vouches for the address.
            unsafe { result::free_async(address, stream.cu_stream()) }?;
        } else {
            stream.synchronize()?;
            // SAFETY: as above, and the stream has finished with it.
            unsafe { result::free_sync(address) }?;
        }
        self.0.in_use.fetch_sub(bytes as u64, Relaxed);
        Ok(())
    }

    /// Waits for the GPU, then gives all cached memory back to the driver.
    ///
    /// # Errors
    ///
    /// The driver's error.
    pub fn trim(&self) -> Result<()> {
        const OPERATION: &str = "trim the memory cache";
        fork::refuse_fork(OPERATION)?;
        let Shared {
            context,
            pool: Some(pool),
            ..
        } = &*self.0
        else {
            return Ok(());
        };
        context
            .synchronize()
            .and_then(|()| pool.trim(0))
            .during(OPERATION, context)
    }

    /// The current and peak figures.
    ///
    /// # Errors
    ///
    /// The driver's error.
    pub fn usage(&self) -> Result<MemoryUsage> {
        const OPERATION: &str = "read the GPU's memory use";
        fork::refuse_fork(OPERATION)?;
        let Shared {
            context,
            pool,
            cap,
            in_use,
            peak,
        } = &*self.0;
        let (free, total) = context.mem_get_info().during(OPERATION, context)?;
        let reserved = pool
            .as_ref()
            .map_or(Ok(0), Pool::reserved)
            .during(OPERATION, context)?;
        let in_use = in_use.load(Relaxed);
        Ok(MemoryUsage {
            in_use,
            peak: peak.load(Relaxed),
            cached: reserved.saturating_sub(in_use),
            cap: *cap,
            free: free as u64,
            total: total as u64,
        })
    }

    /// Starts measuring the peak afresh, from what is in use now.
    pub fn reset_peak(&self) {
        self.0.peak.store(self.0.in_use.load(Relaxed), Relaxed);
    }
}

const OUT_OF_MEMORY: DriverError = DriverError(CUresult::CUDA_ERROR_OUT_OF_MEMORY);

/// Waits for a stream that is copying host memory. cudarc's own call returns at once if some drop
/// has left an error in the context, which would leave the copy running.
pub(crate) fn drain(stream: &CudaStream) -> Result<(), DriverError> {
    stream.synchronize().inspect_err(|_| {
        // SAFETY: the stream is alive.
        let _ = unsafe { result::stream::synchronize(stream.cu_stream()) };
    })
}

/// Whether this is `CU_STREAM_PER_THREAD`, one handle that means another stream on each thread.
fn is_per_thread(stream: &CudaStream) -> bool {
    const CU_STREAM_PER_THREAD: sys::CUstream = std::ptr::without_provenance_mut(2);
    stream.cu_stream() == CU_STREAM_PER_THREAD
}
