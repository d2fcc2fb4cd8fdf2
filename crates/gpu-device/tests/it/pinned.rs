use std::sync::Arc;

use gpu_device::cudarc::driver::sys::CUresult;
use gpu_device::cudarc::driver::{DriverError, SyncOnDrop};
use gpu_device::{
    CudaStream, Device, DeviceBuffer, DevicePtr, DevicePtrMut, DeviceSlice, Error, PinnedBuffer,
};

use crate::fake_driver;
use crate::process::isolated;

#[test]
fn pinned_copies_check_their_lengths() {
    isolated(fake_driver("well"), || {
        let device = Device::open(0).unwrap();
        let stream = device.stream().unwrap();
        let mut three = device.allocator().copy_of(&stream, &[1u32, 2, 3]).unwrap();
        let [mut short, mut long] =
            [2, 4].map(|len| PinnedBuffer::zeroed(device.context(), len).unwrap());
        for refused in [
            short.copy_from_device(&stream, &three),
            short.copy_to_device(&stream, &mut three),
        ] {
            assert_eq!(
                refused.unwrap_err().to_string(),
                "the pinned buffer holds 2 values, but the copy needs 3"
            );
        }
        long.copy_from_device(&stream, &three).unwrap();
        assert_eq!(long.as_slice().unwrap(), [1, 2, 3, 0]);
        assert!(matches!(
            PinnedBuffer::<u32>::zeroed(device.context(), usize::MAX),
            Err(Error::TooLarge { .. })
        ));
    });
}

/// Safe code may implement cudarc's traits, and nothing makes its answers agree.
struct Inconsistent(DeviceBuffer<u32>);

impl DeviceSlice<u32> for Inconsistent {
    fn len(&self) -> usize {
        1
    }

    fn num_bytes(&self) -> usize {
        self.0.num_bytes()
    }

    fn stream(&self) -> &Arc<CudaStream> {
        self.0.stream()
    }
}

impl DevicePtr<u32> for Inconsistent {
    fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
        self.0.device_ptr(stream)
    }
}

impl DevicePtrMut<u32> for Inconsistent {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
        self.0.device_ptr_mut(stream)
    }
}

#[test]
fn pinned_copies_move_only_the_length_that_they_checked() {
    isolated(fake_driver("well"), || {
        let device = Device::open(0).unwrap();
        let stream = device.stream().unwrap();
        let mut memory = Inconsistent(device.allocator().copy_of(&stream, &[1, 2]).unwrap());
        let mut host = PinnedBuffer::from_slice(device.context(), &[7, 8]).unwrap();
        host.copy_from_device(&stream, &memory).unwrap();
        assert_eq!(host.as_slice().unwrap(), [1, 8]);
        host.as_mut_slice().unwrap()[0] = 7;
        host.copy_to_device(&stream, &mut memory).unwrap();
        assert_eq!(memory.0.to_vec().unwrap(), [7, 2]);
    });
}

/// Fails to order a use as cudarc's slices do: by leaving the error in the context.
struct Unordered(DeviceBuffer<u32>);

impl DeviceSlice<u32> for Unordered {
    fn len(&self) -> usize {
        self.0.len()
    }

    fn stream(&self) -> &Arc<CudaStream> {
        self.0.stream()
    }
}

impl DevicePtr<u32> for Unordered {
    fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
        let failure = DriverError(CUresult::CUDA_ERROR_INVALID_HANDLE);
        stream.context().record_err::<()>(Err(failure));
        self.0.device_ptr(stream)
    }
}

#[test]
fn a_pinned_copy_that_could_not_be_ordered_is_an_error() {
    isolated(fake_driver("well"), || {
        let device = Device::open(0).unwrap();
        let stream = device.stream().unwrap();
        let memory = Unordered(device.allocator().copy_of(&stream, &[1]).unwrap());
        let mut host = PinnedBuffer::zeroed(device.context(), 1).unwrap();
        let error = host.copy_from_device(&stream, &memory).unwrap_err();
        assert_eq!(
            error.driver_failure().unwrap().code(),
            CUresult::CUDA_ERROR_INVALID_HANDLE as u32
        );
    });
}

#[test]
fn a_pinned_buffer_serves_a_stream_of_another_gpu() {
    isolated(fake_driver("well"), || {
        let [first, other] = [0, 2].map(|index| Device::open(index).unwrap());
        let stream = other.stream().unwrap();
        let memory = other.allocator().copy_of(&stream, &[5u8]).unwrap();
        let mut host = PinnedBuffer::zeroed(first.context(), 1).unwrap();
        host.copy_from_device(&stream, &memory).unwrap();
        assert_eq!(host.as_slice().unwrap(), [5]);
    });
}
