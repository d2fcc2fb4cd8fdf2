//! The memory that stands behind a schedule's buffer names during one call.

use std::ops::Range;
use std::{ptr, slice};

use super::{Buffer, Region};
use crate::{Error, Result};

/// An address and a length, in the memory of the host or of a GPU. The default is empty.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RawBytes {
    address: u64,
    len: usize,
}

impl RawBytes {
    /// `len` bytes from `address` on.
    pub fn new(address: u64, len: usize) -> Self {
        Self { address, len }
    }

    pub(crate) fn of<X>(values: &[X]) -> Self {
        Self::new(
            values.as_ptr().expose_provenance() as u64,
            size_of_val(values),
        )
    }

    pub(crate) fn of_mut<X>(values: &mut [X]) -> Self {
        let len = size_of_val(values);
        Self::new(values.as_mut_ptr().expose_provenance() as u64, len)
    }

    pub(crate) fn address(self) -> u64 {
        self.address
    }

    pub(crate) fn len(self) -> usize {
        self.len
    }

    pub(crate) fn part(self, bytes: Range<usize>) -> Result<Self> {
        if bytes.start > bytes.end || bytes.end > self.len {
            return Err(Error::Length {
                what: "a buffer",
                expected: bytes.end,
                actual: self.len,
            });
        }
        Ok(Self::new(self.address + bytes.start as u64, bytes.len()))
    }

    pub(crate) fn pointer<X>(self) -> *mut X {
        match self.len {
            0 => ptr::dangling_mut(),
            _ => ptr::with_exposed_provenance_mut(self.address as usize),
        }
    }

    /// Returns how many values of type `X` these bytes hold, after checking that the address is
    /// neither null nor misaligned, as a slice needs.
    pub(super) fn count<X>(self) -> Result<usize> {
        let is_aligned = self.address != 0 && self.address.is_multiple_of(size_of::<X>() as u64);
        if self.len > 0 && !is_aligned {
            let cause = "it is not aligned to the size of its values; pass a copy of it";
            return Err(Error::engine("use a buffer", cause));
        }
        Ok(self.len / size_of::<X>())
    }

    /// # Safety
    /// This must be host memory that nothing writes during `'a`, and any bits must be a valid `X`.
    pub(crate) unsafe fn read<'a, X>(self) -> Result<&'a [X]> {
        // SAFETY: `count` checks the address, and the caller vouches for the rest.
        Ok(unsafe { slice::from_raw_parts(self.pointer(), self.count::<X>()?) })
    }

    /// # Safety
    /// This must be host memory that nothing else uses during `'a`, and any bits must be a valid `X`.
    pub(crate) unsafe fn write<'a, X>(self) -> Result<&'a mut [X]> {
        // SAFETY: `count` checks the address, and the caller vouches for the rest.
        Ok(unsafe { slice::from_raw_parts_mut(self.pointer(), self.count::<X>()?) })
    }
}

/// Where the buffers of one call lie. Those that a schedule has no use for may stay empty.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Buffers {
    /// The bucket, or this rank's stripe for an all-gather. A broadcast reads only its root's.
    pub input: RawBytes,
    /// The bucket, or this rank's stripe for a reduce-scatter. It may share the input's memory, if
    /// each value has the same place in both.
    pub output: RawBytes,
    /// The sender's and the owner's residual; see [`Schedule::residuals`].
    ///
    /// [`Schedule::residuals`]: crate::schedule::Schedule::residuals
    pub residuals: [RawBytes; 2],
    /// [`Schedule::scratch_bytes`] of any content, aligned to 8 bytes.
    ///
    /// [`Schedule::scratch_bytes`]: crate::schedule::Schedule::scratch_bytes
    pub scratch: RawBytes,
    /// On a GPU, this may be one u64 that is added to the round's step when each kernel runs. A CUDA
    /// graph that counts it up has new seeds in every replay.
    pub steps: RawBytes,
}

impl Buffers {
    pub(super) fn find(&self, region: &Region) -> Result<RawBytes> {
        let whole = match region.buffer {
            Buffer::Input => self.input,
            Buffer::Output => self.output,
            Buffer::SenderResidual => self.residuals[0],
            Buffer::OwnerResidual => self.residuals[1],
            Buffer::Scratch { .. } => self.scratch,
        };
        whole.part(region.bytes.clone())
    }
}
