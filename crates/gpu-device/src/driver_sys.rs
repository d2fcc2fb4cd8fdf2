//! Raw handles for programs on `cuda-driver-sys`.

use cudarc::driver::{CudaContext, CudaEvent, CudaStream};

use crate::Device;
use crate::sealed::Sealed;

/// Gives a handle as its `cuda-driver-sys` type. It is valid while `self` lives.
///
/// Addresses need no conversion: both bindings make `CUdeviceptr` a `u64`.
pub trait AsDriverSys: Sealed {
    /// The handle's type in `cuda-driver-sys`.
    type Raw;

    /// The handle, which the caller must not destroy.
    fn as_driver_sys(&self) -> Self::Raw;
}

macro_rules! handles {
    ($($owner:ty as $raw:ident: $get:expr;)+) => {$(
        impl Sealed for $owner {}

        impl AsDriverSys for $owner {
            type Raw = cuda_driver_sys::$raw;

            fn as_driver_sys(&self) -> Self::Raw {
                $get(self) as Self::Raw
            }
        }
    )+};
}

handles! {
    CudaContext as CUcontext: CudaContext::cu_ctx;
    CudaStream as CUstream: CudaStream::cu_stream;
    CudaEvent as CUevent: CudaEvent::cu_event;
    Device as CUdevice: |device: &Device| device.context().cu_device();
}
