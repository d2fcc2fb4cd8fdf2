//! Cuts a tensor into pieces, so that memory does not grow with it.

use std::ops::Range;

use anyhow::Result;
use bytemuck::Pod;
use gradwire::quantize::Layout;

use crate::files::{Tensor, allocate};

/// Values in a piece: enough for many threads, and few enough to stay in the cache between steps.
const PIECE: usize = 1 << 20;

/// Whole blocks or columns of a tensor.
pub(crate) struct Piece {
    pub(crate) layout: Layout,
    /// The index of its first value in the tensor.
    pub(crate) start: usize,
    /// The index of its first byte in the packed tensor.
    pub(crate) packed_start: usize,
}

/// Cuts a tensor into pieces. A column that is longer than a piece stays whole.
pub(crate) fn pieces<'a>(
    tensor: &'a Tensor,
    layout: &'a Layout,
) -> impl Iterator<Item = Result<Piece>> + 'a {
    let step = match layout.boundary(PIECE) {
        0 => tensor.column_len().max(1),
        step => step,
    };
    ranges(layout.len(), step).map(|values| {
        Ok(Piece {
            start: values.start,
            packed_start: layout.packed_range(values.clone())?.start,
            layout: layout.slice(values)?,
        })
    })
}

/// Cuts the bytes of a tensor, between values.
pub(crate) fn byte_pieces(tensor: &Tensor) -> impl Iterator<Item = Range<usize>> {
    ranges(tensor.size(), PIECE)
}

pub(crate) fn ranges(len: usize, step: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len)
        .step_by(step)
        .map(move |start| start..len.min(start + step))
}

/// Memory that is used again for each piece, whatever its type.
#[derive(Default)]
pub(crate) struct Buffer(Vec<u64>);

impl Buffer {
    /// Room for `len` values, which are arbitrary.
    pub(crate) fn take<T: Pod>(&mut self, len: usize) -> Result<&mut [T]> {
        let words = (len * size_of::<T>()).div_ceil(size_of::<u64>());
        if self.0.len() < words {
            self.0 = Vec::new();
            self.0 = allocate(words)?;
        }
        Ok(&mut bytemuck::cast_slice_mut(&mut self.0)[..len])
    }
}
