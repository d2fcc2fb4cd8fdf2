#![doc = include_str!("../README.md")]

mod device;
mod driver;
#[cfg(feature = "cuda-driver-sys")]
mod driver_sys;
mod error;
mod failure;
mod foreign;
mod handle;
mod health;
mod id;
mod info;
mod library;
mod memory;
mod options;
mod per_thread;
mod pinned;
mod profile;
mod uuid;

pub use cudarc;
pub use cudarc::driver::{
    CudaContext, CudaEvent, CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut,
    DeviceSlice,
};

pub use device::Device;
pub use driver::{CudaVersion, driver_version};
#[cfg(feature = "cuda-driver-sys")]
pub use driver_sys::AsDriverSys;
pub use error::{DriverFailure, Error, Result};
pub use failure::{During, abort_on_context_loss, check_context};
pub use foreign::{ForeignSlice, borrow_stream};
pub use handle::Handle;
pub use id::DeviceId;
pub use info::{Capability, ComputeMode, DeviceInfo, devices};
pub use library::{Library, LoadedLibrary};
pub use memory::{Allocator, DeviceBuffer, MemoryUsage};
pub use options::DeviceOptions;
pub use pinned::PinnedBuffer;
pub use profile::{Profile, ProfileEntry, Profiler, Scope};
pub use uuid::Uuid;
