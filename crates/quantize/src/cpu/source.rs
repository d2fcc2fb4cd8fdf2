//! Where values come from, a chunk at a time: a caller's tensors, or a sum of packed inputs.

use std::ops::Range;

use super::cntk;
use super::lanes::Simd;
use super::memory::{Ahead, Lines, Scratch};
use super::rot::{Block, DecodeBlock};
use super::rows::RowFactors;
use crate::codec::{BLOCK, Family};
use crate::layout::Part;
use crate::reference::rot::block_key;
use crate::{Decode, Element, Wide};

/// A caller's tensors: all in one buffer, or each in its own.
pub(super) enum Tensors<'a, B> {
    Flat(B),
    List(&'a [B]),
}

impl<B> Tensors<'_, B> {
    /// The buffer that holds a tensor, and a range of the tensor as a range of the buffer.
    pub(super) fn find(
        &self,
        tensor: usize,
        part: &Part,
        range: Range<usize>,
    ) -> (&B, Range<usize>) {
        match self {
            Self::Flat(all) => (all, part.offset + range.start..part.offset + range.end),
            Self::List(each) => (&each[tensor], range),
        }
    }
}

/// Space that a [`Source`] works in.
pub(super) struct Workspace<F> {
    /// Where a chunk is put.
    pub(super) values: Scratch<F>,
    term: Scratch<F>,
    rotation: Rotation,
}

/// Space to decode a rotated block in.
struct Rotation {
    blocks: [Block; 2],
    factors: RowFactors,
}

impl<F: Wide> Workspace<F> {
    pub(super) fn new() -> Self {
        Self {
            values: Scratch::new(),
            term: Scratch::new(),
            rotation: Rotation {
                blocks: [Block([0.0; BLOCK]), Block([0.0; BLOCK])],
                factors: RowFactors::new(),
            },
        }
    }
}

pub(super) trait Source<F>: Sync {
    /// Gives a range of a tensor, which is at most a chunk, or one block. `None` says that it was
    /// put into `space.values`.
    fn read(&self, tensor: usize, range: Range<usize>, space: &mut Workspace<F>) -> Option<&[F]>;

    /// The memory that a read of this range would wait for.
    fn lines(&self, _tensor: usize, _range: Range<usize>) -> Lines {
        Lines::default()
    }
}

pub(super) struct Values<'a, T> {
    pub(super) simd: Simd,
    pub(super) parts: &'a [Part],
    pub(super) tensors: Tensors<'a, &'a [T]>,
}

impl<T: Element> Source<T::Wide> for Values<'_, T> {
    fn read(
        &self,
        tensor: usize,
        range: Range<usize>,
        space: &mut Workspace<T::Wide>,
    ) -> Option<&[T::Wide]> {
        let (buffer, range) = self.tensors.find(tensor, &self.parts[tensor], range);
        let values = &buffer[range];
        if size_of::<T>() == size_of::<T::Wide>() {
            return Some(bytemuck::cast_slice(values));
        }
        let wide = &mut space.values.0[..values.len()];
        self.simd.run(
            #[cfg_attr(optimized, inline(always))]
            || T::widen_all(values, wide),
        );
        None
    }

    fn lines(&self, tensor: usize, range: Range<usize>) -> Lines {
        let (buffer, range) = self.tensors.find(tensor, &self.parts[tensor], range);
        Lines::of(buffer, range)
    }
}

/// The scaled sum of packed inputs.
pub(super) struct Sum<'a> {
    pub(super) simd: Simd,
    pub(super) how: Decode<'a>,
    pub(super) columns: Option<&'a [f32]>,
    pub(super) packed: &'a [u8],
}

impl Sum<'_> {
    /// Whether the columns' factors are applied to each input, and not to the sum. For one input
    /// alone that gives the same, and saves a pass.
    fn scales_each_input(&self) -> bool {
        self.how.table_stride() > 0 || (self.how.inputs == 1 && self.how.factor == 1.0)
    }

    /// Puts a range of a tensor into `space.values`, or a whole block into `output`.
    pub(super) fn fill<F: Wide>(
        &self,
        part: &Part,
        range: Range<usize>,
        space: &mut Workspace<F>,
        output: Option<&mut [F]>,
        mut ahead: Ahead,
    ) {
        let Workspace {
            values: Scratch(sum),
            term: Scratch(term),
            rotation,
        } = space;
        let (sum, len) = (output.unwrap_or(sum), range.len());
        self.input(0, part, range.clone(), sum, rotation, &mut ahead);
        for input in 1..self.how.inputs {
            self.input(input, part, range.clone(), term, rotation, &mut ahead);
            add(self.simd, &mut sum[..len], term);
        }
        if self.how.factor != 1.0 {
            let factor = F::of(self.how.factor);
            self.simd.run(
                #[cfg_attr(optimized, inline(always))]
                || sum[..len].iter_mut().for_each(|sum| *sum = *sum * factor),
            );
        }
        if self.scales_each_input() {
            return;
        }
        if let Some([_, factors]) = part.rows.after(range.start / BLOCK).columns(self.columns) {
            multiply(self.simd, &mut sum[..len], factors);
        }
    }

    fn input<F: Wide>(
        &self,
        input: usize,
        part: &Part,
        range: Range<usize>,
        values: &mut [F],
        Rotation {
            blocks: [block, scratch],
            factors,
        }: &mut Rotation,
        ahead: &mut Ahead,
    ) {
        let packed = &self.packed[input * self.how.layout.packed_len() + part.packed_offset..];
        let (unit, unit_bytes) = (range.start / part.unit_len, part.unit_bytes());
        let packed = &packed[unit * unit_bytes..];
        match part.codec.family() {
            Family::Exact => {
                let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut values[..range.len()]);
                bytes.copy_from_slice(&packed[..bytes.len()]);
            }
            Family::Rot(width) => {
                let seed = self.how.seed.wrapping_add(input as u64);
                let keys = block_key(seed, part.first_block + unit as u64);
                // The processor does not fetch these by itself, as it reads them in short bursts.
                Lines::of(packed, 2 * unit_bytes..3 * unit_bytes).fetch_all();
                let (packed, rows) = (&packed[..unit_bytes], part.rows.after(unit));
                let tables = self.columns.filter(|_| self.scales_each_input());
                let table = tables.map(|all| &all[input * self.how.table_stride()..]);
                let columns = rows.columns(table).map(|[_, factors]| factors);
                let is_f32 = size_of::<F>() == size_of::<f32>();
                let mut decode = |values: &mut [f32; BLOCK]| {
                    self.simd.run(DecodeBlock {
                        width,
                        rows,
                        columns: columns.filter(|_| is_f32),
                        scratch,
                        factors,
                        keys,
                        packed,
                        values,
                        ahead,
                    })
                };
                let direct = bytemuck::cast_slice_mut(values).first_chunk_mut();
                if let Some(values) = direct.filter(|_| is_f32) {
                    return decode(values);
                }
                decode(&mut block.0);
                self.simd.run(
                    #[cfg_attr(optimized, inline(always))]
                    || {
                        let pairs = values.iter_mut().zip(&block.0);
                        pairs.for_each(|(to, &from)| *to = F::of(from.into()));
                    },
                );
                if let Some(factors) = columns.filter(|_| !is_f32) {
                    multiply(self.simd, values, factors);
                }
            }
            Family::Cntk { .. } => self.simd.run(
                #[cfg_attr(optimized, inline(always))]
                || {
                    let (mut start, mut row, mut done) = (0, range.start % part.unit_len, 0);
                    while done < range.len() {
                        let len = (part.unit_len - row).min(range.len() - done);
                        cntk::decode_rows(
                            part,
                            &packed[start..],
                            (row, len),
                            &mut values[done..],
                            ahead,
                        );
                        (start, row, done) = (start + unit_bytes, 0, done + len);
                    }
                },
            ),
        }
    }
}

impl<F: Wide> Source<F> for Sum<'_> {
    fn read(&self, tensor: usize, range: Range<usize>, space: &mut Workspace<F>) -> Option<&[F]> {
        self.fill(
            &self.how.layout.parts()[tensor],
            range,
            space,
            None,
            Ahead::default(),
        );
        None
    }
}

fn multiply<F: Wide>(simd: Simd, values: &mut [F], factors: &[f32; BLOCK]) {
    simd.run(
        #[cfg_attr(optimized, inline(always))]
        || {
            let pairs = values.iter_mut().zip(factors);
            pairs.for_each(|(value, &factor)| *value = value.saturating_mul(factor));
        },
    );
}

pub(super) fn add<F: Wide>(simd: Simd, sum: &mut [F], term: &[F]) {
    simd.run(
        #[cfg_attr(optimized, inline(always))]
        || {
            sum.iter_mut()
                .zip(term)
                .for_each(|(sum, &term)| *sum = *sum + term)
        },
    );
}
