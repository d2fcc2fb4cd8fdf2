//! Row scales, for one block of a rotated codec.
//!
//! Each row that the block touches gets a code of one byte, which stands for a factor from 0 to 1.
//! The row is divided by that factor before the rotation, and multiplied by it after decoding.

use crate::codec::BLOCK;
use crate::rows::Rows;

/// What a code stands for: 1, 7/8, 6/8, 5/8, 1/2, 7/16 and so on down from 255, and 0 for 0.
#[inline(always)]
pub(crate) fn factor(code: u8) -> f32 {
    match code {
        0 => 0.0,
        _ => f32::from_bits((u32::from(code) + 253) << 21),
    }
}

/// The logarithm of a row's mean square, in 2^52nds of a doubling. The bits of a float are nearly
/// that, and every path takes them for it, so that all choose alike.
fn level(row: &[f64]) -> Option<i64> {
    let squares: f64 = row.iter().map(|value| value * value).sum();
    (squares > 0.0).then_some(squares.to_bits() as i64 - (row.len() as f64).to_bits() as i64)
}

/// Raises the rows of a finite block to the size of the strongest, and writes their codes: 255 for
/// that one, and 4 less for each halving of the RMS.
pub(super) fn scale(block: &mut [f64; BLOCK], rows: Rows, codes: &mut [u8]) {
    let strongest = rows.in_block().filter_map(|row| level(&block[row])).max();
    for (row, code) in rows.in_block().zip(codes) {
        if let Some((level, strongest)) = level(&block[row.clone()]).zip(strongest) {
            *code = 255 - ((strongest - level + (1 << 50)) >> 51).min(254) as u8;
            let factor = f64::from(factor(*code));
            block[row].iter_mut().for_each(|value| *value /= factor);
        }
    }
}

/// The scale of each value of a block: that of the block, times its row's factor if it has one.
pub(super) fn scales(scale: f32, rows: Rows, codes: &[u8]) -> [f32; BLOCK] {
    let mut scales = [scale; BLOCK];
    for (row, &code) in rows.in_block().zip(codes) {
        scales[row].fill(scale * factor(code));
    }
    scales
}
