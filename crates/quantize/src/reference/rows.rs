//! Row scales, for one block of a rotated codec.
//!
//! Each row that the block touches gets a code of one byte, which stands for a factor from 0 to 1.
//! The row is divided by that factor before the rotation, and multiplied by it after decoding.

use std::array::from_fn;
use std::ops::Range;

use super::rot::{Norm, dot, power_of_two};
use crate::codec::BLOCK;
use crate::rows::{Rows, SEGMENT};

/// A [`level`] grows by this when the mean square doubles.
const DOUBLING: i32 = 1 << 23;

/// The logarithm of a row's mean square, to within a tenth of a doubling. The bits of a float are
/// nearly its logarithm, and every device subtracts them alike.
#[inline(always)]
pub(crate) fn level(squares: f32, len: usize) -> i32 {
    squares.abs().to_bits() as i32 - (len as i32 as f32).to_bits() as i32
}

/// The power of two that brings a block whose strongest row has this level to where squares
/// neither overflow nor vanish, even after every row was raised to that level.
#[inline(always)]
pub(crate) fn prescale(strongest: i32) -> f32 {
    if strongest < -60 * DOUBLING {
        power_of_two(86)
    } else if strongest > 100 * DOUBLING {
        power_of_two(-80)
    } else {
        1.0
    }
}

/// 255 for the strongest row, and 4 less for each halving of the RMS. It is 0 for a row of zeros,
/// and for every row of a block that is not finite, which no [`prescale`] brings into range.
#[inline(always)]
pub(crate) fn code(squares: f32, len: usize, strongest: i32) -> u8 {
    if squares == 0.0 || strongest > 116 * DOUBLING {
        return 0;
    }
    let steps = (strongest.abs_diff(level(squares, len)) + DOUBLING as u32 / 4) >> 22;
    255 - steps.min(254) as u8
}

/// What a code stands for: 1, 7/8, 6/8, 5/8, 1/2, 7/16 and so on down from 255, and 0 for 0.
#[inline(always)]
pub(crate) fn factor(code: u8) -> f32 {
    match code {
        0 => 0.0,
        _ => f32::from_bits((u32::from(code) + 253) << 21),
    }
}

/// What a row with this code is multiplied by before the rotation.
#[inline(always)]
pub(crate) fn multiplier(code: u8) -> f32 {
    match code {
        0 => 0.0,
        _ => 1.0 / factor(code),
    }
}

/// Adds up 32 numbers in the order that a warp does.
fn sum_of_lanes(mut sums: [f32; 32]) -> f32 {
    for distance in [16, 8, 4, 2, 1] {
        sums = from_fn(|i| sums[i] + sums[i ^ distance]);
    }
    sums[0]
}

fn squares_of_segment(segment: &[f32]) -> f32 {
    let quad = |i: usize| {
        segment[4 * i..][..4]
            .iter()
            .fold(0.0, |sum, x| x.mul_add(*x, sum))
    };
    let pair = |i: usize| quad(i) + quad(i + 4);
    (pair(0) + pair(1)) + (pair(2) + pair(3))
}

/// A row's sum of squares. The two orders differ only in their rounding.
fn squares_of(block: &[f32; BLOCK], rows: Rows, row: &Range<usize>) -> f32 {
    if rows.are_whole_segments() {
        let mut segments = block[row.clone()].chunks(SEGMENT);
        sum_of_lanes(from_fn(|_| segments.next().map_or(0.0, squares_of_segment)))
    } else {
        let alone = from_fn(|i| if row.contains(&i) { block[i] } else { 0.0 });
        dot(&alone, &alone)
    }
}

fn strongest(block: &[f32; BLOCK], rows: Rows) -> i32 {
    let levels = rows
        .in_block()
        .map(|row| level(squares_of(block, rows, &row), row.len()));
    levels.fold(i32::MIN, i32::max)
}

/// Raises every row to the size of the strongest, and writes the rows' codes.
pub(super) fn scale(block: &mut [f32; BLOCK], rows: Rows, codes: &mut [u8]) -> Norm {
    let prescale = prescale(strongest(block, rows));
    *block = block.map(|value| value * prescale);
    let (strongest, mut scaled) = (strongest(block, rows), [0.0; 32]);
    for (index, row) in rows.in_block().enumerate() {
        let squares = squares_of(block, rows, &row);
        codes[index] = code(squares, row.len(), strongest);
        let multiplier = multiplier(codes[index]);
        scaled[index % 32] = (squares * multiplier).mul_add(multiplier, scaled[index % 32]);
        block[row].iter_mut().for_each(|value| *value *= multiplier);
    }
    Norm {
        squares: sum_of_lanes(scaled),
        prescale,
    }
}

/// The scale of each value of a block: that of the block, times its row's factor.
pub(super) fn scales(scale: f32, rows: Rows, codes: &[u8]) -> [f32; BLOCK] {
    let mut scales = [0.0; BLOCK];
    for (row, &code) in rows.in_block().zip(codes) {
        scales[row].fill(scale * factor(code));
    }
    scales
}
