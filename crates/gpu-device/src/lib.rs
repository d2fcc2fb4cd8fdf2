//! CUDA devices, streams and memory.

mod device;
mod driver;
mod error;
mod failure;
mod foreign;
mod info;
mod library;
mod per_thread;
mod pinned;
mod uuid;

pub use cudarc;
pub use cudarc::driver::{
    CudaContext, CudaEvent, CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut,
    DeviceSlice,
};

pub use device::{Device, DeviceId};
pub use driver::{CudaVersion, driver_version};
pub use error::{DriverFailure, Error, Result};
pub use failure::{During, abort_on_context_loss, check_context};
pub use foreign::{ForeignSlice, borrow_stream};
pub use info::{Capability, ComputeMode, DeviceInfo, devices};
pub use library::{Library, LoadedLibrary};
pub use pinned::PinnedBuffer;
pub use uuid::Uuid;
