//! A range of any device buffer. cudarc has views of its own slices only.

use std::{ops::Range, sync::Arc};

use gpu_device::cudarc::driver::SyncOnDrop;
use gpu_device::{CudaStream, DevicePtr, DevicePtrMut, DeviceSlice};

/// `R` is a reference to the buffer, and `range` must lie inside it.
pub(super) struct Window<R> {
    pub(super) buffer: R,
    pub(super) range: Range<usize>,
}

impl<R> Window<R> {
    fn offset<T>(&self) -> u64 {
        (self.range.start * size_of::<T>()) as u64
    }
}

impl<T, R: std::ops::Deref<Target: DeviceSlice<T>>> DeviceSlice<T> for Window<R> {
    fn len(&self) -> usize {
        self.range.len()
    }

    fn stream(&self) -> &Arc<CudaStream> {
        self.buffer.stream()
    }
}

impl<T, B: DevicePtr<T> + ?Sized> DevicePtr<T> for Window<&B> {
    fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
        let (address, read) = self.buffer.device_ptr(stream);
        (address + self.offset::<T>(), read)
    }
}

impl<T, B: DevicePtrMut<T> + ?Sized> DevicePtrMut<T> for Window<&mut B> {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
        let offset = self.offset::<T>();
        let (address, written) = self.buffer.device_ptr_mut(stream);
        (address + offset, written)
    }
}
