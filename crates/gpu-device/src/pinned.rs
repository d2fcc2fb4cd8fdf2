//! Host memory that the GPU copies at full speed, without blocking the caller.

use std::ptr::NonNull;
use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::{CudaContext, CudaEvent, CudaStream, DevicePtr, DevicePtrMut, result, sys};

use crate::error::byte_size;
use crate::memory::drain;
use crate::{During, Error, Result, fork};

/// Page-locked host memory that is as fast for the CPU to read as any other.
///
/// Copies return at once. The buffer remembers them, so that reading, writing or dropping it first
/// waits for them, and so that copies on different streams happen in the order of the calls.
///
/// ```no_run
/// # let device = gpu_device::Device::open(0)?;
/// let stream = device.stream()?;
/// let on_gpu = stream.clone_htod(&[1.0f32, 2.0])?;
/// let mut host = gpu_device::PinnedBuffer::zeroed(device.context(), 2)?;
/// host.copy_from_device(&stream, &on_gpu)?;
/// assert_eq!(host.as_slice()?, [1.0, 2.0]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct PinnedBuffer<T> {
    start: NonNull<T>,
    len: usize,
    /// What the driver gave, which `start` rounds up for `T`.
    allocation: *mut std::ffi::c_void,
    last_use: CudaEvent,
}

// SAFETY: the buffer owns its memory, as a `Vec` does.
unsafe impl<T: Send> Send for PinnedBuffer<T> {}
// SAFETY: a shared reference can only read, and no copy can start while there is one.
unsafe impl<T: Sync> Sync for PinnedBuffer<T> {}

impl<T: Pod> PinnedBuffer<T> {
    /// Allocates `len` zeros. This takes milliseconds, so keep buffers for reuse.
    ///
    /// # Errors
    ///
    /// [`Error::TooLarge`], or the driver's error if it cannot lock that much memory.
    pub fn zeroed(context: &Arc<CudaContext>, len: usize) -> Result<Self> {
        let bytes = byte_size::<T>(len)?;
        let operation = format!("allocate {bytes} bytes of pinned host memory");
        fork::refuse_fork(&operation)?;
        let last_use = context.new_event(None).during(&operation, context)?;
        // The driver promises no alignment, and refuses a size of zero.
        let padded = bytes + align_of::<T>();
        // SAFETY: making the event made the context current.
        let allocation = unsafe { result::malloc_host(padded, sys::CU_MEMHOSTALLOC_PORTABLE) }
            .during(&operation, context)?;
        // SAFETY: a successful allocation is not null, and holds `len` values after the padding.
        let start = unsafe {
            let first = NonNull::new_unchecked(allocation.cast::<u8>());
            let start = first.add(first.align_offset(align_of::<T>())).cast::<T>();
            start.write_bytes(0, len);
            start
        };
        Ok(Self {
            start,
            len,
            allocation,
            last_use,
        })
    }

    /// Allocates a copy of `values`.
    ///
    /// # Errors
    ///
    /// Those of [`zeroed`](Self::zeroed).
    pub fn from_slice(context: &Arc<CudaContext>, values: &[T]) -> Result<Self> {
        let mut buffer = Self::zeroed(context, values.len())?;
        buffer.as_mut_slice()?.copy_from_slice(values);
        Ok(buffer)
    }

    /// Waits for the buffer's copies, and gives its values.
    ///
    /// # Errors
    ///
    /// [`Error::ContextLost`] if work on the GPU faulted.
    pub fn as_slice(&self) -> Result<&[T]> {
        self.wait()?;
        // SAFETY: the values are initialised, and the GPU has finished with them.
        Ok(unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.len) })
    }

    /// Waits for the buffer's copies, and gives its values to change.
    ///
    /// # Errors
    ///
    /// [`Error::ContextLost`] if work on the GPU faulted.
    pub fn as_mut_slice(&mut self) -> Result<&mut [T]> {
        self.wait()?;
        // SAFETY: as in `as_slice`, and the borrow is exclusive.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.len) })
    }

    /// Starts copying all of `source` to the start of this buffer.
    ///
    /// # Errors
    ///
    /// [`Error::TooShort`] if it does not fit, or the driver's error.
    pub fn copy_from_device(
        &mut self,
        stream: &CudaStream,
        source: &impl DevicePtr<T>,
    ) -> Result<()> {
        let bytes = self.bytes_of(source.len())?;
        self.enqueue(stream, "copy from the GPU to pinned memory", |host| {
            let (address, _read) = source.device_ptr(stream);
            // SAFETY: both sides hold that many bytes, and stay allocated until the copy ends.
            unsafe { sys::cuMemcpyDtoHAsync_v2(host.cast(), address, bytes, stream.cu_stream()) }
        })
    }

    /// Starts filling all of `target` from the start of this buffer.
    ///
    /// # Errors
    ///
    /// [`Error::TooShort`] if this buffer is the shorter, or the driver's error.
    pub fn copy_to_device(
        &mut self,
        stream: &CudaStream,
        target: &mut impl DevicePtrMut<T>,
    ) -> Result<()> {
        let bytes = self.bytes_of(target.len())?;
        self.enqueue(stream, "copy from pinned memory to the GPU", |host| {
            let (address, _written) = target.device_ptr_mut(stream);
            // SAFETY: both sides hold that many bytes, and stay allocated until the copy ends.
            unsafe { sys::cuMemcpyHtoDAsync_v2(address, host.cast(), bytes, stream.cu_stream()) }
        })
    }

    /// The size of a copy of `needed` values. It is not taken from `num_bytes`, which safe code can
    /// make disagree with the length that is checked here.
    fn bytes_of(&self, needed: usize) -> Result<usize> {
        if needed > self.len {
            return Err(Error::TooShort {
                len: self.len,
                needed,
            });
        }
        Ok(needed * size_of::<T>())
    }

    fn enqueue(
        &mut self,
        stream: &CudaStream,
        operation: &str,
        copy: impl FnOnce(*mut T) -> sys::CUresult,
    ) -> Result<()> {
        fork::refuse_fork(operation)?;
        let context = stream.context();
        stream.wait(&self.last_use).during(operation, context)?;
        let copied = copy(self.start.as_ptr());
        if let Err(error) = self.last_use.record(stream) {
            // Without an event, later uses of the buffer could not wait for the copy. So this call
            // does.
            drain(stream).during(operation, context)?;
            // Recording is expected to fail on a stream of another context than the event's. On a
            // stream of the same context, the failure is an error.
            if context == self.context() {
                return Err(error).during(operation, context);
            }
        }
        copied.during(operation, context)
    }
}

impl<T> PinnedBuffer<T> {
    /// The number of values.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no values.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The context that it was allocated in.
    pub fn context(&self) -> &Arc<CudaContext> {
        self.last_use.context()
    }

    /// The address, which kernels can use too. This does not wait, and the buffer knows nothing of
    /// work that is given the address: the caller must see it finish before any other use.
    pub fn as_ptr(&self) -> *mut T {
        self.start.as_ptr()
    }

    /// Whether the buffer's copies have finished.
    ///
    /// # Errors
    ///
    /// [`Error::ContextLost`] if work on the GPU faulted.
    pub fn is_ready(&self) -> Result<bool> {
        const OPERATION: &str = "poll a copy of pinned memory";
        fork::refuse_fork(OPERATION)?;
        self.last_use
            .try_is_complete()
            .during(OPERATION, self.context())
    }

    fn wait(&self) -> Result<()> {
        const OPERATION: &str = "wait for a copy of pinned memory";
        fork::refuse_fork(OPERATION)?;
        self.last_use
            .synchronize()
            .during(OPERATION, self.context())
    }
}

impl<T> Drop for PinnedBuffer<T> {
    fn drop(&mut self) {
        // Unless the copies are known to have ended, leaking is the safe choice.
        let freed = self.wait().and_then(|()| {
            // SAFETY: the allocation came from `cuMemHostAlloc`, and nothing uses it any more.
            unsafe { result::free_host(self.allocation) }
                .during("free pinned memory", self.context())
        });
        if let Err(error) = freed {
            tracing::debug!("pinned memory was not freed: {error}");
        }
    }
}
