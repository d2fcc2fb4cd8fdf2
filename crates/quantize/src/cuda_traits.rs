//! The traits of cudarc that the CPU's side of the interface names, or stand-ins without `cuda`.

#[cfg(feature = "cuda")]
pub(crate) use gpu_device::cudarc::driver::{DevicePtr, DeviceRepr, ValidAsZeroBits};
#[cfg(not(feature = "cuda"))]
pub(crate) use stand_ins::*;

#[cfg(not(feature = "cuda"))]
mod stand_ins {
    pub trait DeviceRepr {}
    impl<T> DeviceRepr for T {}

    pub trait ValidAsZeroBits {}
    impl<T> ValidAsZeroBits for T {}

    /// Nothing implements it, since there is no device memory.
    pub trait DevicePtr<T> {
        fn len(&self) -> usize;
    }
}
