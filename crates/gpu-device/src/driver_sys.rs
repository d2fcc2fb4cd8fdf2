//! Raw handles for programs on `cuda-driver-sys`.

use cudarc::driver::{CudaContext, CudaEvent, CudaStream};

/// Gives a handle as its `cuda-driver-sys` type. It is valid while `self` lives.
///
/// Addresses need no conversion: both bindings make `CUdeviceptr` a `u64`.
pub trait AsDriverSys {
    /// The handle's type in `cuda-driver-sys`.
    type Raw;

    /// The handle, which the caller must not destroy.
    fn as_driver_sys(&self) -> Self::Raw;
}

impl AsDriverSys for CudaContext {
    type Raw = cuda_driver_sys::CUcontext;

    fn as_driver_sys(&self) -> Self::Raw {
        self.cu_ctx().cast()
    }
}

impl AsDriverSys for CudaStream {
    type Raw = cuda_driver_sys::CUstream;

    fn as_driver_sys(&self) -> Self::Raw {
        self.cu_stream().cast()
    }
}

impl AsDriverSys for CudaEvent {
    type Raw = cuda_driver_sys::CUevent;

    fn as_driver_sys(&self) -> Self::Raw {
        self.cu_event().cast()
    }
}

impl AsDriverSys for crate::Device {
    type Raw = cuda_driver_sys::CUdevice;

    fn as_driver_sys(&self) -> Self::Raw {
        self.context().cu_device()
    }
}
