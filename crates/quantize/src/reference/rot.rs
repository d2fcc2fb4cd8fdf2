//! The rotated codecs, for one block (after DRIVE and EDEN; Vargaftik and others, 2021 and 2022).
//!
//! A block is 8 lines of 128 values. The decoder defines the format. The encoder here works in f64,
//! and the others are held to its error.

use crate::codec::{BLOCK, Width};
use crate::element::fused_multiply_add;
use crate::rows::Rows;

pub(crate) const LINE: usize = 128;

/// Steps between the words of a round's signs.
pub(crate) const WORD_STEP: u32 = 0x9e37_79b9;
/// The multipliers of MurmurHash3's finaliser.
pub(crate) const MIX32: [u32; 2] = [0x85eb_ca6b, 0xc2b2_ae35];

#[inline(always)]
pub(crate) const fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits(((127 + exponent) as u32) << 23)
}

/// SplitMix64's finaliser.
pub(crate) fn mix64(mut x: u64) -> u64 {
    x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ x >> 31
}

fn mix32(mut x: u32) -> u32 {
    x = (x ^ x >> 16).wrapping_mul(MIX32[0]);
    x = (x ^ x >> 13).wrapping_mul(MIX32[1]);
    x ^ x >> 16
}

/// The keys of a block's first and second round.
pub(crate) fn block_key(seed: u64, block: u64) -> [u32; 2] {
    let step = block.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let key = mix64(mix64(seed).wrapping_add(step));
    [key as u32, (key >> 32) as u32]
}

fn flip_signs(block: &mut [f64; BLOCK], keys: [u32; 2], round: usize) {
    for (i, value) in (0_u32..).zip(block) {
        let (inner, outer) = (i >> 2 & 31, i >> 7 << 2 | i & 3);
        let (word, bit) = if round == 0 {
            (inner, outer)
        } else {
            (outer, inner)
        };
        if mix32(keys[round].wrapping_add(word.wrapping_mul(WORD_STEP))) >> bit & 1 == 1 {
            *value = -*value;
        }
    }
}

/// The Hadamard transform, which keeps the norm.
fn hadamard(block: &mut [f64; BLOCK]) {
    for distance in (0..BLOCK.ilog2()).map(|bit| 1 << bit) {
        for i in (0..BLOCK).filter(|i| i & distance == 0) {
            let (a, b) = (block[i], block[i + distance]);
            (block[i], block[i + distance]) = (a + b, a - b);
        }
    }
    *block = block.map(|value| value / 32.0);
}

fn dot(a: &[f64; BLOCK], b: &[f64; BLOCK]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// The largest code.
#[inline(always)]
pub(crate) fn top(width: Width) -> f32 {
    ((1 << width.bits()) - 1) as f32
}

/// The bit of the packed block that holds a bit of code `i`.
fn position(width: Width, i: usize, bit: usize) -> usize {
    let (column, bit) = (i % LINE, i / LINE * width.bits() + bit);
    let [low, high] = width.plane_bytes().map(|bytes| 8 * bytes);
    if bit < low {
        32 + column * low + bit
    } else {
        32 + LINE * low + column * high + (bit - low)
    }
}

pub(super) fn encode(
    width: Width,
    rows: Rows,
    keys: [u32; 2],
    block: [f32; BLOCK],
    packed: &mut [u8],
) {
    packed.fill(0);
    let mut block = block.map(f64::from);
    if !block.iter().all(|value| value.is_finite()) {
        return packed[..4].copy_from_slice(&f32::NAN.to_le_bytes());
    }
    super::rows::scale(&mut block, rows, &mut packed[width.block_bytes()..]);
    let squares = dot(&block, &block);
    if squares == 0.0 {
        return;
    }
    for round in 0..2 {
        flip_signs(&mut block, keys, round);
        hadamard(&mut block);
    }
    // One bit keeps only the sign, whatever its step.
    let step = f64::from(width.step().unwrap_or(1.0)) * squares.sqrt() / 32.0;
    let top = f64::from(top(width));
    let codes = block.map(|y| (y / step + top / 2.0).round().clamp(0.0, top));
    for (i, &code) in codes.iter().enumerate() {
        for bit in 0..width.bits() {
            super::write_bits(packed, position(width, i, bit), 1, code as u64 >> bit);
        }
    }
    // This scale makes the block unbiased.
    let scale = squares / dot(&block, &codes.map(|code| 2.0 * code - top));
    packed[..4].copy_from_slice(&(scale as f32).min(f32::MAX).to_le_bytes());
}

/// Every sum here is a whole number below 2^23 over 1,024, so it is exact in f32 in any order.
pub(super) fn decode(width: Width, rows: Rows, keys: [u32; 2], packed: &[u8]) -> [f32; BLOCK] {
    let bit = |i, bit| super::read_bits(packed, position(width, i, bit), 1) << bit;
    let code = |i| (0..width.bits()).map(|b| bit(i, b)).sum::<u64>() as f64;
    let mut block = std::array::from_fn(|i| 2.0 * code(i) - f64::from(top(width)));
    for round in [1, 0] {
        hadamard(&mut block);
        flip_signs(&mut block, keys, round);
    }
    let scale: f32 = bytemuck::pod_read_unaligned(&packed[..4]);
    let limit = if scale.is_finite() {
        f32::MAX
    } else {
        f32::INFINITY
    };
    let scales = super::rows::scales(scale, rows, &packed[width.block_bytes()..]);
    // Adding zero turns the negative zeros of an empty block into plain ones.
    std::array::from_fn(|i| {
        fused_multiply_add(block[i] as f32, scales[i], 0.0).clamp(-limit, limit)
    })
}
