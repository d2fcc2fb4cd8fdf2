//! Places the chunks' named buffers in one block of memory. Buffers that are never in use at the same
//! time may share bytes.

use std::collections::HashMap;
use std::ops::Range;

use super::Step;
use super::exchange::Transfer;
use crate::coding::{Buffer, Region};

/// Kernels load aligned values fastest.
pub(super) const ALIGNMENT: usize = 256;

struct Lifetime {
    len: usize,
    last_step: usize,
}

/// Moves every region of scratch to its place, and returns the number of bytes that all need.
pub(super) fn place(steps: &mut [Step]) -> usize {
    let finishes = steps
        .iter()
        .enumerate()
        .filter(|(_, step)| matches!(step, Step::Finish));
    let mut finishes = finishes
        .map(|(index, _)| index)
        .collect::<Vec<_>>()
        .into_iter();
    let mut lifetimes = HashMap::<Buffer, Lifetime>::new();
    for (index, step) in steps.iter_mut().enumerate() {
        // An exchange uses its buffers until it is finished.
        let end = matches!(step, Step::Start(_))
            .then(|| finishes.next())
            .flatten();
        for region in scratch_regions(step) {
            let (len, last_step) = (0, 0);
            let known = lifetimes
                .entry(region.buffer)
                .or_insert(Lifetime { len, last_step });
            known.len = known.len.max(region.bytes.end.next_multiple_of(ALIGNMENT));
            known.last_step = known.last_step.max(end.unwrap_or(index));
        }
    }

    let (mut live, mut total) = (Vec::<(Buffer, Range<usize>)>::new(), 0);
    for (index, step) in steps.iter_mut().enumerate() {
        live.retain(|(buffer, _)| lifetimes[buffer].last_step >= index);
        for region in scratch_regions(step) {
            let start = match live.iter().find(|(buffer, _)| *buffer == region.buffer) {
                Some((_, bytes)) => bytes.start,
                None => take_first_gap(&mut live, region.buffer, lifetimes[&region.buffer].len),
            };
            region.bytes = start + region.bytes.start..start + region.bytes.end;
            total = total.max(region.bytes.end);
        }
    }
    total
}

/// Gives `buffer` the lowest `len` bytes that no live buffer uses, and returns their start. `live`
/// is kept sorted by address.
fn take_first_gap(live: &mut Vec<(Buffer, Range<usize>)>, buffer: Buffer, len: usize) -> usize {
    let (mut start, mut index) = (0, 0);
    while let Some((_, taken)) = live
        .get(index)
        .filter(|(_, taken)| taken.start < start + len)
    {
        (start, index) = (taken.end, index + 1);
    }
    live.insert(index, (buffer, start..start + len));
    start
}

fn scratch_regions(step: &mut Step) -> Vec<&mut Region> {
    let mut regions = match step {
        Step::Code(coding) => {
            let ends = [&mut coding.from, &mut coding.to];
            ends.into_iter().chain(&mut coding.columns).collect()
        }
        Step::Start(exchange) => exchange
            .transfers
            .iter_mut()
            .flat_map(Transfer::regions_mut)
            .collect(),
        Step::Finish => Vec::new(),
    };
    regions.retain(|region| matches!(region.buffer, Buffer::Scratch { .. }));
    regions
}
