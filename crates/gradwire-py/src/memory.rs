//! Python's memory as Rust's slices.

use std::sync::Arc;
use std::{ptr, slice};

use gradwire::gpu_device::{CudaStream, ForeignSlice};
use gradwire::grad_reduce::schedule::RawBytes;
use gradwire::quantize::ElementType;
use pyo3::prelude::*;

use crate::error::{Error, Result};

/// An address and a number of bytes.
///
/// Python promises that the memory is on the call's device, that it is writable if the call writes
/// it, and that it stays allocated and otherwise unused until the call's work is done.
#[derive(Clone, Copy, FromPyObject)]
pub(crate) struct Extent(usize, usize);

impl Extent {
    pub(crate) fn raw(self) -> RawBytes {
        RawBytes::new(self.0 as u64, self.1)
    }

    /// The number of `T`s in it.
    fn len<T>(self) -> Result<usize> {
        let Self(address, bytes) = self;
        let size = size_of::<T>();
        if bytes > 0 && address == 0 {
            Err(Error::Refused("an array has no memory behind it".into()))
        } else if bytes > 0 && !(address.is_multiple_of(size) && bytes.is_multiple_of(size)) {
            Err(Error::Refused(format!(
                "an array is not aligned to its {size}-byte values; pass a copy of it"
            )))
        } else {
            Ok(bytes / size)
        }
    }

    fn start<T>(self) -> *mut T {
        match self {
            Self(_, 0) => ptr::dangling_mut(),
            Self(address, _) => ptr::with_exposed_provenance_mut(address),
        }
    }

    /// # Safety
    /// Python's promise must hold for `'a`, in host memory, and any bits must be a valid `T`.
    pub(crate) unsafe fn read<'a, T>(self) -> Result<&'a [T]> {
        // SAFETY: `len` refuses null and unaligned addresses; the caller vouches for the rest.
        Ok(unsafe { slice::from_raw_parts(self.start(), self.len::<T>()?) })
    }

    /// # Safety
    /// As for [`read`](Self::read), and no other slice may overlap it: see [`check_apart`].
    pub(crate) unsafe fn write<'a, T>(self) -> Result<&'a mut [T]> {
        // SAFETY: as in `read`.
        Ok(unsafe { slice::from_raw_parts_mut(self.start(), self.len::<T>()?) })
    }

    /// # Safety
    /// Python's promise must hold, with the memory's other uses ordered against `stream`.
    pub(crate) unsafe fn on<T>(self, stream: &Arc<CudaStream>) -> Result<ForeignSlice<T>> {
        // SAFETY: as in `read`.
        Ok(unsafe { ForeignSlice::new(stream, self.0 as u64, self.len::<T>()?) })
    }
}

/// The host's memory and how much of it is available, in bytes, within a container's limit.
#[pyfunction]
pub(crate) fn host_memory() -> (u64, u64) {
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    let available = system.available_memory();
    match system.cgroup_limits() {
        // A group's own count of free memory leaves out its page cache, which it would give up.
        Some(group) => (
            group.total_memory,
            available.min(group.total_memory.saturating_sub(group.rss)),
        ),
        None => (system.total_memory(), available),
    }
}

/// Refuses arguments that share memory.
pub(crate) fn check_apart(first: Extent, second: Extent, third: Option<Extent>) -> Result<()> {
    let overlap = |Extent(a, a_len), Extent(b, b_len)| {
        a.max(b) < usize::saturating_add(a, a_len).min(usize::saturating_add(b, b_len))
    };
    if overlap(first, second) || third.is_some_and(|s| overlap(s, first) || overlap(s, second)) {
        return Err(Error::Refused("two of the arrays share memory".into()));
    }
    Ok(())
}

/// The type that NumPy and PyTorch both call `name`.
pub(crate) fn element_type(name: &str) -> Result<ElementType> {
    match name {
        "float16" => Ok(ElementType::F16),
        "bfloat16" => Ok(ElementType::Bf16),
        "float32" => Ok(ElementType::F32),
        "float64" => Ok(ElementType::F64),
        _ => Err(Error::Refused(format!(
            "cannot pack {name:?} values, only float16, bfloat16, float32 and float64"
        ))),
    }
}

/// Calls a generic function with the type that an [`element_type`] stands for.
macro_rules! typed {
    ($element:expr, $($function:ident)::+($($argument:expr),* $(,)?)) => {{
        use gradwire::quantize::{ElementType, bf16, f16};
        match $element {
            ElementType::F16 => $($function)::+::<f16>($($argument),*),
            ElementType::Bf16 => $($function)::+::<bf16>($($argument),*),
            ElementType::F32 => $($function)::+::<f32>($($argument),*),
            _ => $($function)::+::<f64>($($argument),*),
        }
    }};
}
pub(crate) use typed;
