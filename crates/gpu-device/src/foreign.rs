//! Streams and memory that belong to another library.

use std::marker::PhantomData;
use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, SyncOnDrop};

/// Borrows a `CUstream` or `cudaStream_t`, such as PyTorch's `current_stream().cuda_stream`.
///
/// Zero is the default stream. This makes no driver call, and dropping the result destroys nothing.
///
/// # Safety
///
/// `raw` must be a stream of `context` that outlives the result, its clones and whatever is
/// allocated on it. cudarc orders a slice's uses across streams only once `context` has made a
/// stream of its own, as [`Device::stream`](crate::Device::stream) does; until then the caller must.
pub unsafe fn borrow_stream(context: &Arc<CudaContext>, raw: usize) -> Arc<CudaStream> {
    // SAFETY: the caller vouches for the stream.
    unsafe { context.wrap_borrowed_stream(std::ptr::with_exposed_provenance_mut(raw)) }
}

/// Device memory that another library owns, usable wherever cudarc takes a slice.
///
/// Making, using and dropping one makes no driver call.
#[derive(Debug)]
pub struct ForeignSlice<T> {
    address: u64,
    len: usize,
    stream: Arc<CudaStream>,
    element: PhantomData<T>,
}

impl<T> ForeignSlice<T> {
    /// Borrows `len` values at `address`, such as a contiguous tensor's `data_ptr()`.
    ///
    /// # Safety
    ///
    /// The memory must be aligned for `T`, reachable from `stream`'s context, and stay allocated
    /// until all work that is given this slice has finished on the GPU. No events track it: the
    /// caller must order that work against every other use, which is so if all are on `stream`.
    pub unsafe fn new(stream: &Arc<CudaStream>, address: u64, len: usize) -> Self {
        Self {
            address,
            len,
            stream: stream.clone(),
            element: PhantomData,
        }
    }
}

impl<T> DeviceSlice<T> for ForeignSlice<T> {
    fn len(&self) -> usize {
        self.len
    }

    fn stream(&self) -> &Arc<CudaStream> {
        &self.stream
    }
}

impl<T> DevicePtr<T> for ForeignSlice<T> {
    fn device_ptr<'a>(&'a self, _: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
        (self.address, SyncOnDrop::Record(None))
    }
}

impl<T> DevicePtrMut<T> for ForeignSlice<T> {
    fn device_ptr_mut<'a>(&'a mut self, _: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
        (self.address, SyncOnDrop::Record(None))
    }
}
