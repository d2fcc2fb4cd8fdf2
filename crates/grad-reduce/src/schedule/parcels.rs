//! How the pieces of an all-gather or a broadcast lie in their slots.
//!
//! Nothing is summed there, so exact tensors and plain bytes are copied as they are. A codec would
//! widen 16-bit values, and might change the bits of a NaN.

use std::ops::Range;

use super::{Collective, Recipe};
use crate::Result;
use crate::coding::{self, Buffer, Coding, Copied, Region, Run, Runs, Seed, Terms, Values};

/// The codecs read and write packed bytes as 4-byte words.
const WORD: usize = 4;

/// Consecutive values of a piece that are all copied, or all coded.
struct Stretch {
    values: Range<usize>,
    is_copied: bool,
    /// Its first byte, counted from the start of its slot.
    at: usize,
}

pub(super) struct Parcels<'a> {
    recipe: &'a Recipe,
    /// The stretches of each slot's piece.
    slots: Vec<Vec<Stretch>>,
    /// Where each slot starts, and where the last one ends.
    pub(super) bounds: Vec<usize>,
}

impl<'a> Parcels<'a> {
    pub(super) fn new(recipe: &'a Recipe, pieces: &[Range<usize>]) -> Result<Self> {
        let filled = pieces.iter().map(|piece| fill_slot(recipe, piece));
        let (slots, mut sizes): (_, Vec<_>) = filled.collect::<Result<_>>()?;
        // The pieces of tensors differ by a block at most, and slots of one size let an engine use
        // its own all-gather. Byte strings may differ by any length, so they are not padded.
        if recipe.collective == Collective::AllGather && recipe.byte_ends.is_none() {
            let largest = sizes.iter().copied().max().unwrap_or(0);
            sizes.fill(largest);
        }
        let mut bounds = vec![0];
        for size in sizes {
            bounds.push(bounds[bounds.len() - 1] + size);
        }
        Ok(Self {
            recipe,
            slots,
            bounds,
        })
    }

    /// The codings that encode or copy these slots' pieces from `from` into `to`.
    pub(super) fn pack(
        &self,
        slots: Range<usize>,
        from: &Values,
        to: Buffer,
    ) -> Result<Vec<Coding>> {
        let (runs, ranges, packed) = self.calls(slots, from, to)?;
        let mut codings = coding::encode(&runs, Seed::Gather, from, None, &packed);
        codings.extend(coding::copies([from.buffer, to], ranges));
        Ok(codings)
    }

    /// The codings that decode or copy every slot of `from` into `to`.
    pub(super) fn unpack(&self, from: Buffer, to: &Values) -> Result<Vec<Coding>> {
        let (runs, mut ranges, packed) = self.calls(0..self.slots.len(), to, from)?;
        let mut codings = coding::decode(&runs, Terms::GATHERED, &packed, to);
        ranges.iter_mut().for_each(|range| range.starts.reverse());
        codings.extend(coding::copies([from, to.buffer], ranges));
        Ok(codings)
    }

    /// Lists the work of filling some slots of `buffer` from `values`: the runs to encode, the ranges
    /// to copy, and the region of those slots. Unpacking does the same work in reverse.
    fn calls(
        &self,
        slots: Range<usize>,
        values: &Values,
        buffer: Buffer,
    ) -> Result<(Vec<Run>, Vec<Copied>, Region)> {
        let (bucket, first) = (&*self.recipe.bucket, self.bounds[slots.start]);
        let region = buffer.at(first, self.bounds[slots.end] - first);
        let (mut runs, mut ranges) = (Runs::new(bucket, &bucket.gather, values), Vec::new());
        for slot in slots {
            for stretch in &self.slots[slot] {
                let at = self.bounds[slot] + stretch.at;
                if stretch.is_copied {
                    let bytes = values.region(&stretch.values).bytes;
                    let (starts, len) = ([bytes.start, at], bytes.len());
                    ranges.push((stretch.at, Copied { starts, len }));
                } else {
                    runs.add(stretch.values.clone(), at - first, false)?;
                }
            }
        }
        // Ranges at the same offset in their slots are each rank's shard of one tensor. Sorted to be
        // neighbours, they become the rows of one strided copy.
        ranges.sort_by_key(|&(at, _)| at);
        let ranges = ranges.into_iter().map(|(_, range)| range).collect();
        Ok((runs.finish(region.bytes.len())?, ranges, region))
    }
}

/// The stretches of one piece, and the bytes that they take.
fn fill_slot(recipe: &Recipe, piece: &Range<usize>) -> Result<(Vec<Stretch>, usize)> {
    if recipe.byte_ends.is_some() {
        let whole = Stretch {
            values: piece.clone(),
            is_copied: true,
            at: 0,
        };
        return Ok((vec![whole], piece.len()));
    }
    let (bucket, mut stretches) = (&recipe.bucket, Vec::new());
    let (mut start, mut at) = (piece.start, 0);
    while start < piece.end {
        let next_exact = bucket.exact.partition_point(|exact| exact.end <= start);
        let (end, is_copied) = match bucket.exact.get(next_exact) {
            Some(exact) if exact.start <= start => (exact.end, true),
            Some(exact) => (exact.start, false),
            None => (piece.end, false),
        };
        let values = start..end.min(piece.end);
        let bytes = match is_copied {
            true => (values.len() * bucket.element.size()).next_multiple_of(WORD),
            false => bucket.gather.packed_range(values.clone())?.len(),
        };
        start = values.end;
        stretches.push(Stretch {
            values,
            is_copied,
            at,
        });
        at += bytes;
    }
    Ok((stretches, at))
}
