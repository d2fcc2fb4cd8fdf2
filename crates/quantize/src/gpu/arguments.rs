//! The structs that kernels take by value. Each has a twin in `kernels/quantize`.

use bytemuck::{Pod, Zeroable};

use crate::codec::{Family, Width};
use crate::layout::Part;
use crate::reference::rot::{mix64, top};
use crate::rows::Rows;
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

/// What a rotated tensor's bytes depend on, besides its values.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Context {
    seed: u64,
    mixed_seed: u64,
    steps: u64,
    columns: u64,
}

impl Context {
    /// `steps` and `columns` are addresses, or zeros.
    pub(super) fn new(seed: u64, steps: u64, columns: u64) -> Self {
        Self {
            seed,
            mixed_seed: mix64(seed),
            steps,
            columns,
        }
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Inputs {
    packed: u64,
    stride: u64,
    context: Context,
    factor: f64,
    pub(super) count: u32,
    pub(super) accumulate: u32,
    pub(super) table_stride: u64,
}

impl Inputs {
    pub(super) fn new(how: Decode<'_>, context: Context, packed: u64) -> Self {
        Self {
            packed,
            stride: how.layout.packed_len() as u64,
            context,
            factor: how.factor,
            count: how.inputs as u32,
            accumulate: how.accumulate.into(),
            table_stride: how.table_stride() as u64,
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
    /// What a block is scaled to, so that its rotation times 4 has the outer levels at -0.5 and 0.5.
    norm: f32,
    row_bytes: u32,
    /// All ones without column scales.
    first_column: u32,
    /// Zero if the tensor has no scales.
    row_len: u64,
    /// `u64::MAX / row_len`, which saves every warp a division.
    row_reciprocal: u64,
    skipped: u64,
}

impl Blocks {
    pub(super) fn new(part: &Part) -> Self {
        let rows = part.rows;
        let span = match part.codec.family() {
            // These are the cases of `with_each_width` in rot.cuh, which a new width needs too.
            Family::Rot(
                width @ (Width::One
                | Width::Two
                | Width::Three
                | Width::Four
                | Width::Five
                | Width::Six
                | Width::Eight),
            ) => width.step().map(|step| step * top(width)),
            Family::Cntk { .. } | Family::Exact => None,
        };
        Self {
            first_block: part.first_block,
            bits: part.bits() as u32,
            norm: 8.0 / span.unwrap_or(1.0),
            row_bytes: rows.bytes as u32,
            first_column: rows.first_factor.unwrap_or(u32::MAX),
            row_len: if rows == Rows::NONE {
                0
            } else {
                rows.len as u64
            },
            row_reciprocal: u64::MAX / rows.len as u64,
            skipped: rows.skipped as u64,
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
