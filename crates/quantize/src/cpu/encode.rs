//! Walks a layout to encode it. Each task owns whole blocks, whole columns, or whole words of one
//! column, and with them those values of the residual and those packed bytes.

use std::ops::Range;

use bytemuck::Zeroable;

use super::cntk;
use super::lanes::Simd;
use super::memory::{Ahead, CHUNK, Scratch, Shared};
use super::rot::{Block, DecodeBlock, EncodeBlock};
use super::rows::RowFactors;
use super::source::{Source, Workspace, add};
use super::tasks::{TASK, Tasks, after, pieces};
use crate::codec::{BLOCK, Family, Width};
use crate::layout::Part;
use crate::reference::cntk::{Levels, Measure, Sums, bounds};
use crate::reference::rot::block_key;
use crate::{Encode, HostResidual, Residual, Wide};

pub(super) fn encode<F: Wide>(
    (simd, tasks): (Simd, Tasks),
    (how, columns): (Encode<'_>, Option<&[f32]>),
    source: &dyn Source<F>,
    residual: HostResidual<'_, F>,
    packed: &mut [u8],
) {
    let (old, new) = match residual {
        Residual::None => (None, None),
        Residual::InPlace(both) => (None, Some(Shared::new(both))),
        Residual::Separate(old, new) => (Some(old), Some(Shared::new(new))),
    };
    let (new, packed, parts) = (new.as_ref(), &Shared::new(packed), how.layout.parts());
    tasks.each(parts.len(), 1, &|tensors| {
        let (tensor, part) = (tensors.start, &parts[tensors.start]);
        let job = Job {
            simd,
            tasks,
            source,
            columns,
            old,
            new,
            packed,
            tensor,
            part,
        };
        match part.codec.family() {
            Family::Rot(width) => {
                tasks.each(part.len, TASK, &|task| job.rotated(task, width, how.seed))
            }
            Family::Exact => tasks.each(part.len, TASK, &|task| job.exact(task)),
            Family::Cntk { .. } if part.unit_len <= CHUNK => {
                let size = TASK / part.unit_len * part.unit_len;
                tasks.each(part.len, size, &|task| job.short_columns(task));
            }
            Family::Cntk { .. } => {
                tasks.each(part.len, part.unit_len, &|column| {
                    job.tall_column(column.start)
                });
            }
        }
    });
}

/// The encoding of one tensor. Ranges count from the tensor's first value.
struct Job<'a, F> {
    simd: Simd,
    tasks: Tasks,
    source: &'a dyn Source<F>,
    columns: Option<&'a [f32]>,
    /// The old residual, unless it is where the new one goes.
    old: Option<&'a [F]>,
    new: Option<&'a Shared<'a, F>>,
    packed: &'a Shared<'a, u8>,
    tensor: usize,
    part: &'a Part,
}

impl<F: Wide> Job<'_, F> {
    fn in_layout(&self, range: &Range<usize>) -> Range<usize> {
        self.part.offset + range.start..self.part.offset + range.end
    }

    /// The new residual of values that the calling task owns.
    #[expect(clippy::mut_from_ref, reason = "see the module's comment")]
    fn residual(&self, range: &Range<usize>) -> Option<&mut [F]> {
        // SAFETY: one task owns these values, and it holds one such slice at a time.
        self.new
            .map(|new| unsafe { new.range(self.in_layout(range)) })
    }

    /// Packed bytes that the calling task owns, counted from the start of a unit.
    #[expect(clippy::mut_from_ref, reason = "see the module's comment")]
    fn bytes(&self, unit: usize, bytes: Range<usize>) -> &mut [u8] {
        let start = self.part.packed_offset + unit * self.part.unit_bytes();
        // SAFETY: one task owns these bytes, and it holds one such slice at a time.
        unsafe { self.packed.range(start + bytes.start..start + bytes.end) }
    }

    /// The values plus their old residual.
    fn input<'s>(&'s self, range: &Range<usize>, space: &'s mut Workspace<F>) -> &'s [F] {
        let borrowed = self.source.read(self.tensor, range.clone(), space);
        let sum = &mut space.values.0[..range.len()];
        let old = self.old.map(|old| &old[self.in_layout(range)]);
        match (
            borrowed,
            old.or_else(|| self.residual(range).map(|both| &*both)),
        ) {
            (Some(values), None) => return values,
            (Some(values), Some(old)) => self.simd.run(
                #[cfg_attr(optimized, inline(always))]
                || {
                    for (sum, (&value, &old)) in sum.iter_mut().zip(values.iter().zip(old)) {
                        *sum = value + old;
                    }
                },
            ),
            (None, Some(old)) => add(self.simd, sum, old),
            (None, None) => {}
        }
        sum
    }

    fn ahead(&self, range: &Range<usize>) -> Ahead {
        let next = after(range);
        let residual = self.new.map(|new| new.lines(self.in_layout(&next)));
        Ahead([
            self.source.lines(self.tensor, next),
            residual.unwrap_or_default(),
        ])
    }

    #[inline(never)]
    fn exact(&self, task: Range<usize>) {
        let mut space = Workspace::new();
        for range in pieces(task, BLOCK) {
            let bytes: &[u8] = bytemuck::cast_slice(self.input(&range, &mut space));
            self.bytes(range.start / BLOCK, 0..bytes.len())
                .copy_from_slice(bytes);
            self.residual(&range)
                .into_iter()
                .for_each(|residual| residual.fill(F::ZERO));
        }
    }

    #[inline(never)]
    fn rotated(&self, task: Range<usize>, width: Width, seed: u64) {
        let mut space = Workspace::new();
        let factors = &mut RowFactors::new();
        let narrowed = &mut Block([0.0; BLOCK]);
        let scratch = &mut [Block([0.0; BLOCK]), Block([0.0; BLOCK])];
        for range in pieces(task, BLOCK) {
            let (unit, input) = (range.start / BLOCK, self.input(&range, &mut space));
            let whole = bytemuck::cast_slice::<F, f32>(input).first_chunk();
            let values = whole
                .filter(|_| size_of::<F>() == size_of::<f32>())
                .unwrap_or_else(|| {
                    narrowed.0[input.len()..].fill(0.0);
                    self.simd.run(
                        #[cfg_attr(optimized, inline(always))]
                        || {
                            narrowed
                                .0
                                .iter_mut()
                                .zip(input)
                                .for_each(|(to, from)| *to = from.as_f64() as f32);
                        },
                    );
                    &narrowed.0
                });
            let keys = block_key(seed, self.part.first_block + unit as u64);
            let rows = self.part.rows.after(unit);
            let (size, columns) = (self.part.unit_bytes(), rows.columns(self.columns));
            // As in decoding, the processor does not fetch the coming packed bytes by itself.
            let soon = self.part.packed_offset + (unit + 2) * size;
            self.packed.lines(soon..soon + size).fetch_all();
            let packed = self.bytes(unit, 0..size);
            self.simd.run(EncodeBlock {
                width,
                rows,
                factors,
                keys,
                values,
                columns: columns.map(|[reciprocals, _]| reciprocals),
                scratch,
                packed,
                ahead: self.ahead(&range),
            });
            if let Some(residual) = self.residual(&range) {
                let [decoded, scratch] = &mut *scratch;
                self.simd.run(DecodeBlock {
                    width,
                    rows,
                    factors,
                    keys,
                    packed,
                    columns: None,
                    scratch,
                    values: &mut decoded.0,
                    ahead: &mut Ahead::default(),
                });
                self.simd.run(
                    #[cfg_attr(optimized, inline(always))]
                    || {
                        let each = residual.iter_mut().zip(input.iter().zip(&decoded.0));
                        let factors = columns.map_or(&[1.0; BLOCK], |[_, factors]| factors);
                        for ((new, (&input, &decoded)), &factor) in each.zip(factors) {
                            *new = (input - F::of(decoded.into()).saturating_mul(factor))
                                .finite_or_zero();
                        }
                    },
                );
            }
        }
    }

    /// Columns that fit a chunk are read from memory once.
    #[inline(never)]
    fn short_columns(&self, task: Range<usize>) {
        let (part, rows, size) = (self.part, self.part.unit_len, size_of::<F>());
        let (mut space, mut codes, mut words) = (Workspace::new(), Scratch::new(), Scratch::new());
        let unit_bytes = part.unit_bytes();
        for range in pieces(task, CHUNK / rows * rows) {
            let (input, mut ahead) = (self.input(&range, &mut space), self.ahead(&range));
            let mut residuals = self.residual(&range).map(|all| all.chunks_mut(rows));
            let packed = self.bytes(range.start / rows, 0..range.len() / rows * unit_bytes);
            self.simd.run(
                #[cfg_attr(optimized, inline(always))]
                || {
                    for (values, packed) in input.chunks(rows).zip(packed.chunks_mut(unit_bytes)) {
                        let bounds = bounds(
                            part,
                            #[cfg_attr(optimized, inline(always))]
                            |measure| cntk::measure(values, measure, &mut ahead),
                        );
                        let residual = residuals.as_mut().and_then(Iterator::next);
                        cntk::quantize(
                            part,
                            Levels::new(part, bounds),
                            values,
                            &mut codes.0,
                            residual,
                            &mut ahead,
                        );
                        cntk::interleave::<F>(part, &mut codes.0, &mut words.0);
                        let (header, packed) = packed.split_at_mut(2 * size);
                        header.copy_from_slice(bytemuck::cast_slice(&bounds));
                        packed.copy_from_slice(&bytemuck::cast_slice(&words.0)[..packed.len()]);
                    }
                },
            );
        }
    }

    /// A taller column is read once for each measure and once for its codes.
    fn tall_column(&self, start: usize) {
        let part = self.part;
        let (column, unit) = (start..start + part.unit_len, start / part.unit_len);
        let bounds = bounds(part, |measure| {
            self.tasks.fold(
                column.clone(),
                TASK,
                &|task| self.measure(task, measure),
                Sums::merge,
            )
        });
        self.bytes(unit, 0..2 * size_of::<F>())
            .copy_from_slice(bytemuck::cast_slice(&bounds));
        let words_per_task = TASK * part.bits() / (8 * size_of::<F>());
        let levels = Levels::new(part, bounds);
        self.tasks.each(part.words(), words_per_task, &|task| {
            self.words(&column, task, levels)
        });
    }

    #[inline(never)]
    fn measure(&self, task: Range<usize>, measure: Measure<F>) -> Sums {
        let mut space = Workspace::new();
        let chunks = pieces(task, CHUNK).map(|range| {
            let values = self.input(&range, &mut space);
            self.simd.run(
                #[cfg_attr(optimized, inline(always))]
                || cntk::measure(values, measure, &mut Ahead::default()),
            )
        });
        chunks.fold(Sums::default(), Sums::merge)
    }

    #[inline(never)]
    fn words(&self, column: &Range<usize>, task: Range<usize>, levels: Levels<F>) {
        let (part, size) = (self.part, size_of::<F>());
        let (mut space, mut codes, mut words) = (Workspace::new(), Scratch::new(), Scratch::new());
        for chunk in pieces(task, CHUNK) {
            let words = &mut words.0[..chunk.len()];
            words.fill(F::Word::zeroed());
            for (field, first) in (column.start + chunk.start..column.end)
                .step_by(part.words())
                .enumerate()
            {
                let range = first..column.end.min(first + chunk.len());
                let (values, mut residual) =
                    (self.input(&range, &mut space), self.residual(&range));
                self.simd.run(
                    #[cfg_attr(optimized, inline(always))]
                    || {
                        cntk::quantize(
                            part,
                            levels,
                            values,
                            &mut codes.0,
                            residual.as_deref_mut(),
                            &mut Ahead::default(),
                        );
                        cntk::merge::<F>(words, &codes.0[..values.len()], field * part.bits());
                    },
                );
            }
            let bytes = (2 + chunk.start) * size..(2 + chunk.end) * size;
            self.bytes(column.start / part.unit_len, bytes)
                .copy_from_slice(bytemuck::cast_slice(words));
        }
    }
}
