//! The rotated codecs, for one block (after DRIVE and EDEN; Vargaftik and others, 2021 and 2022).
//!
//! A block is 8 lines of 128 values. The order of the butterflies and of the sums below is the one
//! that a warp and a 16-lane vector can both follow, so every path encodes to the same bytes.

use crate::codec::{BLOCK, Width};
use crate::rows::Rows;

pub(crate) const LINE: usize = 128;

/// Steps between the words of a round's signs.
pub(crate) const WORD_STEP: u32 = 0x9e37_79b9;
/// The multipliers of MurmurHash3's finaliser.
pub(crate) const MIX32: [u32; 2] = [0x85eb_ca6b, 0xc2b2_ae35];

/// Adding this rounds to a whole number, which is then in the low bits of the sum.
pub(crate) const WHOLE: f32 = power_of_two(23);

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

fn flip_signs(block: &mut [f32; BLOCK], keys: [u32; 2], round: usize) {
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

const FIRST_ROUND: [usize; 10] = [0, 1, 7, 8, 9, 2, 3, 4, 5, 6];
const SECOND_ROUND: [usize; 10] = [2, 3, 4, 5, 6, 0, 1, 7, 8, 9];

/// The Hadamard transform, not normalised, over the bits of the index in the order given.
fn hadamard(block: &mut [f32; BLOCK], order: [usize; 10]) {
    for distance in order.map(|bit| 1 << bit) {
        for i in (0..BLOCK).filter(|i| i & distance == 0) {
            let (a, b) = (block[i], block[i + distance]);
            (block[i], block[i + distance]) = (a + b, a - b);
        }
    }
}

pub(super) fn dot(a: &[f32; BLOCK], b: &[f32; BLOCK]) -> f32 {
    let down = |i: usize| {
        (i..BLOCK)
            .step_by(LINE)
            .fold(0.0, |sum, i| a[i].mul_add(b[i], sum))
    };
    let mut sums: [f32; LINE] = std::array::from_fn(down);
    for distance in [1, 2, 64, 32, 16, 8, 4] {
        sums = std::array::from_fn(|i| sums[i] + sums[i ^ distance]);
    }
    sums[0]
}

/// A block as it is rotated: its sum of squares, and the power of two that it was multiplied by.
pub(crate) struct Norm {
    pub(crate) squares: f32,
    pub(crate) prescale: f32,
}

/// The power of two that brings a block with this sum of squares to where squares neither
/// overflow nor vanish.
#[inline(always)]
pub(crate) fn prescale(squares: f32) -> f32 {
    if squares < power_of_two(-60) {
        power_of_two(90)
    } else if squares > power_of_two(60) {
        power_of_two(-80)
    } else {
        1.0
    }
}

/// The largest code.
#[inline(always)]
pub(crate) fn top(width: Width) -> f32 {
    ((1 << width.bits()) - 1) as f32
}

/// Approximates `1 / sqrt(x)` by two of Newton's steps from the well-known first guess. The result
/// is within 5e-6 and the same on every device, and takes a GPU a third of the instructions of an
/// exact root and division.
#[inline(always)]
fn reciprocal_root(x: f32) -> f32 {
    let guess = f32::from_bits(0x5f37_59df - (x.to_bits() >> 1));
    let guess = guess * (-0.5 * x * guess).mul_add(guess, 1.5);
    guess * (-0.5 * x * guess).mul_add(guess, 1.5)
}

/// The factor that maps the outermost levels of a rotated block to -0.5 and 0.5.
#[inline(always)]
pub(crate) fn gain(width: Width, squares: f32) -> f32 {
    // One bit keeps only the sign. Its gain is huge, so that every value but zero is pushed out to
    // one of the two levels.
    gain_at_unit_norm(width).map_or(power_of_two(127), |gain| gain * reciprocal_root(squares))
}

/// The [`gain`] of a block whose sum of squares is 1, for the widths that have a step.
#[inline(always)]
pub(crate) fn gain_at_unit_norm(width: Width) -> Option<f32> {
    // Two rounds multiply the norm by 1,024, so the rotated RMS is 32 times the input's norm.
    width.step().map(|step| 1.0 / (32.0 * step * top(width)))
}

/// A code's weight in the dot product. Above one bit it is the largest f32 below 1. With that
/// weight, a GPU can centre a code that still has `WHOLE` added to it in a single operation.
#[inline(always)]
pub(crate) fn code_weight(width: Width) -> f32 {
    if width == Width::One {
        1.0
    } else {
        const { 1.0_f32.next_down() }
    }
}

/// The scale that makes a block unbiased, from its dot product with the centred codes.
#[inline(always)]
pub(crate) fn scale(squares: f32, dot: f32, prescale: f32) -> f32 {
    (squares / dot * 512.0 / prescale).min(f32::MAX)
}

/// The scale of a block that needs no codes: all zeros, or not finite.
#[inline(always)]
pub(crate) fn trivial_scale(squares: f32) -> Option<f32> {
    if squares == 0.0 {
        Some(0.0)
    } else {
        (!squares.is_finite()).then_some(f32::NAN)
    }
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

/// Brings a block without row scales into range.
fn scale_whole(block: &mut [f32; BLOCK]) -> Norm {
    let prescale = prescale(dot(block, block));
    *block = block.map(|value| value * prescale);
    Norm {
        squares: dot(block, block),
        prescale,
    }
}

pub(super) fn encode(
    width: Width,
    rows: Option<Rows>,
    keys: [u32; 2],
    mut block: [f32; BLOCK],
    packed: &mut [u8],
) {
    packed.fill(0);
    let Norm { squares, prescale } = match rows {
        Some(rows) => super::rows::scale(&mut block, rows, &mut packed[width.block_bytes()..]),
        None => scale_whole(&mut block),
    };
    let scale = trivial_scale(squares).unwrap_or_else(|| {
        flip_signs(&mut block, keys, 0);
        hadamard(&mut block, FIRST_ROUND);
        flip_signs(&mut block, keys, 1);
        hadamard(&mut block, SECOND_ROUND);
        let (gain, top) = (gain(width, squares), top(width));
        let codes = block.map(|y| y.mul_add(gain, 0.5).clamp(0.0, 1.0).mul_add(top, WHOLE) - WHOLE);
        for (i, &code) in codes.iter().enumerate() {
            for bit in 0..width.bits() {
                super::write_bits(packed, position(width, i, bit), 1, code as u64 >> bit);
            }
        }
        scale(
            squares,
            dot(
                &block,
                &codes.map(|code| code.mul_add(code_weight(width), -0.5 * top)),
            ),
            prescale,
        )
    });
    packed[..4].copy_from_slice(&scale.to_le_bytes());
}

/// Up to this scale no decoded value can overflow.
pub(crate) const SAFE_SCALE: f32 = power_of_two(114);

/// Every sum here is a whole number below 2^23 over 1,024, so it is exact in any order.
pub(super) fn decode(
    width: Width,
    rows: Option<Rows>,
    keys: [u32; 2],
    packed: &[u8],
) -> [f32; BLOCK] {
    let bit = |i, bit| super::read_bits(packed, position(width, i, bit), 1) << bit;
    let code = |i| (0..width.bits()).map(|b| bit(i, b)).sum::<u64>() as f32;
    let mut block = std::array::from_fn(|i| (2.0 * code(i) - top(width)) / 1024.0);
    hadamard(&mut block, FIRST_ROUND);
    flip_signs(&mut block, keys, 1);
    hadamard(&mut block, SECOND_ROUND);
    flip_signs(&mut block, keys, 0);
    let scale: f32 = bytemuck::pod_read_unaligned(&packed[..4]);
    let limit = if scale.is_finite() {
        f32::MAX
    } else {
        f32::INFINITY
    };
    let scales = match rows {
        Some(rows) => super::rows::scales(scale, rows, &packed[width.block_bytes()..]),
        None => [scale; BLOCK],
    };
    // Adding zero turns the negative zeros of an empty block into plain ones.
    std::array::from_fn(|i| block[i].mul_add(scales[i], 0.0).clamp(-limit, limit))
}
