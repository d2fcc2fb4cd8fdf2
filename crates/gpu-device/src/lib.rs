#![doc = include_str!("../README.md")]

#[cfg(not(target_pointer_width = "64"))]
compile_error!("gpu-device supports only 64-bit systems");

mod compute_mode;
mod device;
mod driver;
#[cfg(feature = "cuda-driver-sys")]
mod driver_sys;
mod error;
mod failure;
mod foreign;
mod fork;
mod handle;
mod health;
mod id;
mod info;
mod library;
mod memory;
mod options;
mod parse;
mod per_thread;
mod pinned;
mod profile;
mod usage;
mod uuid;
mod version;

mod sealed {
    pub trait Sealed {}
}

pub use bytemuck;
#[cfg(feature = "cuda-driver-sys")]
pub use cuda_driver_sys;
pub use cudarc;
pub use cudarc::driver::{
    CudaContext, CudaEvent, CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut,
    DeviceSlice,
};

pub use compute_mode::ComputeMode;
pub use device::Device;
pub use driver::driver_version;
#[cfg(feature = "cuda-driver-sys")]
pub use driver_sys::AsDriverSys;
pub use error::{DriverFailure, Error, Result};
pub use failure::{During, abort_on_context_loss, check_context};
pub use foreign::{ForeignSlice, borrow_stream};
pub use handle::Handle;
pub use id::DeviceId;
pub use info::{DeviceInfo, devices};
pub use library::{Library, LoadedLibrary};
pub use memory::{Allocator, DeviceBuffer};
pub use options::DeviceOptions;
pub use pinned::PinnedBuffer;
pub use profile::{Profile, ProfileEntry, Profiler, Scope};
pub use usage::MemoryUsage;
pub use uuid::Uuid;
pub use version::{Capability, CudaVersion};
