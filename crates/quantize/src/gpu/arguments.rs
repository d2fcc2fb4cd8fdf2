//! The structs that kernels take by value. Each has a twin in `kernels/quantize`.

use bytemuck::{Pod, Zeroable};

use crate::codec::{Family, Width};
use crate::layout::Part;
use crate::reference::rot::{gain_at_unit_norm, mix64};
use crate::{Codec, Decode};

/// Addresses of the old and the new residual, or zeros.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Residuals {
    pub(super) old: u64,
    pub(super) next: u64,
}

impl Residuals {
    pub(super) fn is_some(self) -> bool {
        self.next != 0
    }

    pub(super) fn of_part(self, part: &Part) -> Self {
        let skip = if self.is_some() {
            (part.offset * part.word_bytes) as u64
        } else {
            0
        };
        Self {
            old: self.old + skip,
            next: self.next + skip,
        }
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Inputs {
    packed: u64,
    stride: u64,
    seed: u64,
    mixed_seed: u64,
    factor: f64,
    pub(super) count: u32,
    pub(super) accumulate: u32,
}

impl Inputs {
    pub(super) fn new(how: Decode<'_>, packed: u64) -> Self {
        Self {
            packed,
            stride: how.layout.packed_len() as u64,
            seed: how.seed,
            mixed_seed: mix64(how.seed),
            factor: how.factor,
            count: how.inputs as u32,
            accumulate: how.accumulate.into(),
        }
    }

    pub(super) fn of_part(self, part: &Part) -> Self {
        Self {
            packed: self.packed + part.packed_offset as u64,
            ..self
        }
    }
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Entry {
    pub(super) first_worker: u64,
    pub(super) address: u64,
    pub(super) offset: u64,
    pub(super) len: u64,
    pub(super) packed_offset: u64,
    pub(super) format: Format,
}

/// The bytes of a [`Blocks`] or of a [`Columns`].
pub(super) type Format = [u64; 6];

/// How a tensor's blocks are packed.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Blocks {
    first_block: u64,
    bits: u32,
    gain_at_unit_norm: f32,
    /// This field and the following ones are zero unless the tensor has row scales.
    row_bytes: u64,
    row_len: u64,
    /// `u64::MAX / row_len`, which saves every warp a division.
    row_reciprocal: u64,
    skipped: u64,
}

impl Blocks {
    pub(super) fn new(part: &Part) -> Self {
        let gain = match part.codec.family() {
            // These are the cases of `with_each_width` in rot.cuh, which a new width needs too.
            Family::Rot(
                width @ (Width::One
                | Width::Two
                | Width::Three
                | Width::Four
                | Width::Five
                | Width::Six
                | Width::Eight),
            ) => gain_at_unit_norm(width),
            Family::Cntk { .. } | Family::Exact => None,
        };
        Self {
            first_block: part.first_block,
            bits: part.bits() as u32,
            gain_at_unit_norm: gain.unwrap_or_default(),
            row_bytes: part.rows.map_or(0, |rows| rows.bytes as u64),
            row_len: part.rows.map_or(0, |rows| rows.len as u64),
            row_reciprocal: part.rows.map_or(0, |rows| u64::MAX / rows.len as u64),
            skipped: part.rows.map_or(0, |rows| rows.skipped as u64),
        }
    }
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Table {
    pub(super) only: Entry,
    pub(super) entries: u64,
    pub(super) count: u64,
    pub(super) workers: u64,
    pub(super) run: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Matrix {
    rows: u64,
    columns: u64,
    words: u64,
    bits: u32,
    split_at_mean: u32,
}

impl Matrix {
    pub(super) fn new(part: &Part) -> Self {
        Self {
            rows: part.unit_len as u64,
            columns: part.units() as u64,
            words: part.words() as u64,
            bits: part.bits() as u32,
            split_at_mean: (part.codec == Codec::Cntk1Mean).into(),
        }
    }
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Tiling {
    pub(super) columns: u32,
    pub(super) team: u32,
    pub(super) words_reciprocal: u32,
}

/// How a tensor's columns are packed, and cut into tiles.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Columns {
    pub(super) matrix: Matrix,
    pub(super) tiling: Tiling,
    pub(super) unused: u32,
}

/// The values of `enum Measure`.
pub(super) const TOTAL: u32 = 0;
pub(super) const SPLIT: u32 = 1;
pub(super) const SQUARES: u32 = 2;
