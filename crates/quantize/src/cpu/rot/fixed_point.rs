//! Rotates a block and rounds it to codes of up to 4 bits, in halves of 16 bits.
//!
//! A round multiplies the RMS by 32, so the block starts each at an RMS of about 114, and ends it
//! with room for nine times its RMS. No sum on the way is larger. The two roundings add 0.2% to
//! `rot4`'s error.
//!
//! A vector is four quads of eight halves, and the block is four groups of eight vectors. Butterflies
//! go only between vectors, so each round brings the other five bits of a value's index there: three
//! by a transpose of a group's halves, and two by one of the groups' quads.

use super::encode::Scaled;
use super::planes::{self, Cells};
use super::signs::{IN_QUAD, QUAD, Rounds, bits_of_lanes};
use crate::codec::{BLOCK, Width};
use crate::cpu::group::{Group, butterflies, each};
use crate::cpu::lanes::{Integers, LANES};
use crate::cpu::memory::Ahead;
use crate::cpu::parts::each_part;
use crate::reference::rot::{self, LINE};

pub(super) const MAX_BITS: usize = 4;

const BOTH_HALVES: u32 = 0x0001_0001;
/// The lanes of a group.
const GROUP: usize = 8 * LANES;

/// A rotated value times this, over 2^16, counts steps.
#[cfg_attr(optimized, inline(always))]
fn gain(width: Width) -> i16 {
    (65_536.0 / (3640.0 * width.step().unwrap_or(1.0)) + 0.5) as i16
}

/// The norm that a block must come with. It is also the RMS that a round leaves.
#[cfg_attr(optimized, inline(always))]
pub(super) fn norm(width: Width) -> f32 {
    65_536.0 / (f32::from(gain(width)) * width.step().unwrap_or(1.0))
}

/// Writes the codes. Returns the dot product of their levels with the block's normalised rotation.
#[cfg_attr(optimized, inline(always))]
pub(super) fn rotate_and_round(l: impl Integers, mut scaled: Scaled<'_>) -> f32 {
    let Rounds(signs) = &Rounds::by_columns(l, scaled.keys);
    match scaled.factors.is_by_vector() {
        true => begin::<true>(l, &mut scaled, &signs[0]),
        false => begin::<false>(l, &mut scaled, &signs[0]),
    }
    let Scaled {
        width,
        scratch: block,
        codes,
        mut ahead,
        ..
    } = scaled;
    let first = turn(l, block, &signs[1], &mut ahead);
    let dot = finish(l, block, width, codes, &mut ahead);
    // The results of a round add up to 1,024 times its first input, which centres the codes.
    (dot - 512 * rot::top(width) as i32 * first) as f32 / 16.0
}

/// The stages on the lines, and on the three bits of the column that pick a half within its quad.
/// It takes a group from one of those two orders to the other.
#[cfg_attr(optimized, inline(always))]
fn six_stages<L: Integers>(l: L, group: &mut Group<L>) {
    butterflies!(l, add_halves, sub_halves, group; 1 2 4);
    butterflies!(l, zip_low_halves, zip_high_halves, group; 4 2 1);
    butterflies!(l, add_halves, sub_halves, group; 1 2 4);
}

/// Rounds the values to integers, and starts the first round. A group is 32 columns of every line.
#[cfg_attr(optimized, inline(always))]
fn begin<const BY_VECTOR: bool>(l: impl Integers, scaled: &mut Scaled<'_>, signs: &[[u32; 4]; 8]) {
    // With this added first, the errors of rounding average out over seeds too.
    let dither = l.splat((scaled.keys[0] >> 16) as f32 / 65_536.0 - 0.5);
    for index in 0..4 {
        let words = [&signs[2 * index], &signs[2 * index + 1]];
        let (left, right) = (
            bits_of_lanes(l, words[0], [QUAD, IN_QUAD]),
            bits_of_lanes(l, words[1], [QUAD, IN_QUAD]),
        );
        // Each half has the signs of four lines, 4 bits apart. Its last bit keeps it from being zero.
        let (mut fours, mask) = ([left; 2], l.splat(0x1111_u32));
        each!(half => {
            let by = l.splat(16 * half as u32);
            let bits = l.pack_halves(l.and(l.shift_right(left, by), mask), l.and(l.shift_right(right, by), mask));
            fours[half] = l.xor(l.shift_left(bits, l.splat(3_u32)), l.splat(BOTH_HALVES));
        }; 0 1);
        each_part!(l, part => {
            scaled.ahead.fetch::<2>();
            let mut group = [dither; 8];
            each!(line => {
                let mut integers = [dither; 2];
                each!(side => {
                    let at = line * LINE + (2 * index + side) * LANES;
                    let factors = scaled.factors.at(l, at, BY_VECTOR);
                    integers[side] = l.to_integers(l.mul_add(part.load(scaled.values, at), factors, dither));
                }; 0 1);
                let signs = l.shift_left(fours[line / 4], l.splat(12 - line as u32 % 4 * 4));
                group[line] = l.negate_halves(l.pack_halves(integers[0], integers[1]), signs);
            });
            six_stages(l, &mut group);
            part.store_group(scaled.scratch, index * GROUP, LANES, &group);
        });
    }
}

/// Ends the first round and starts the second, on the bits that pick a group and a quad. Returns the
/// second round's first input.
#[cfg_attr(optimized, inline(always))]
fn turn<L: Integers>(
    l: L,
    block: &mut [f32; BLOCK],
    signs: &[[u32; 4]; 8],
    ahead: &mut Ahead,
) -> i32 {
    const BYTE_OF_QUAD: [u32; LANES] = [0, 0, 0, 0, 8, 8, 8, 8, 16, 16, 16, 16, 24, 24, 24, 24];
    let mut first = 0;
    for column in 0..4 {
        // Each half has one byte of its line's word, and a last bit that keeps it from being zero.
        let mut bytes = [l.splat(0_u32); 2];
        each!(half => {
            let words: L::Vector = bytemuck::cast([signs[2 * column + half]; 4]);
            bytes[half] = l.and(l.shift_right(words, l.load(&BYTE_OF_QUAD, 0)), l.splat(0xff_u32));
        }; 0 1);
        let bytes = l.xor(
            l.shift_left(l.pack_halves(bytes[0], bytes[1]), l.splat(8_u32)),
            l.splat(BOTH_HALVES),
        );
        each!(side => {
            ahead.fetch::<3>();
            let (at, mut four) = ((4 * side + column) * LANES, [bytes; 4]);
            each!(v => four[v] = l.load(block, v * GROUP + at); 0 1 2 3);
            four_stages(l, &mut four);
            each!(v => {
                let signs = l.shift_left(bytes, l.splat(7 - (4 * side + v) as u32));
                four[v] = l.scale_halves(four[v], l.negate_halves(l.splat(1024 * BOTH_HALVES), signs));
            }; 0 1 2 3);
            if at == 0 {
                first = bytemuck::cast::<_, [i16; 2 * LANES]>(four[0])[0].into();
            }
            four_stages(l, &mut four);
            each!(v => l.store(block, v * GROUP + at, four[v]); 0 1 2 3);
        }; 0 1);
    }
    first
}

/// The stages between four vectors and between their quads, which change places.
#[cfg_attr(optimized, inline(always))]
fn four_stages<L: Integers>(l: L, four: &mut [L::Vector; 4]) {
    butterflies!(l, add_halves, sub_halves, four; 1 2);
    each!(v => [four[v], four[v + 1]] = l.unzip::<4>(four[v], four[v + 1]); 0 2);
    each!(v => [four[v], four[v + 2]] = l.unzip::<8>(four[v], four[v + 2]); 0 1);
    butterflies!(l, add_halves, sub_halves, four; 1 2);
}

/// Ends the second round, and writes the codes. Returns their dot product with the rotated block.
#[cfg_attr(optimized, inline(always))]
fn finish<L: Integers>(
    l: L,
    block: &[f32; BLOCK],
    width: Width,
    codes: &mut [u8],
    ahead: &mut Ahead,
) -> i32 {
    let (bits, zero) = (width.bits() as u32, l.splat(0_u32));
    let (gain, top) = (
        l.splat([gain(width); 2]),
        l.splat(((1 << bits) - 1) * BOTH_HALVES),
    );
    let (mut cells, mut dots): (Cells, _) = ([[0; LINE]; 2], [0_i32; 4 * LANES]);
    for index in 0..4 {
        each_part!(l, part => {
            ahead.fetch::<3>();
            let mut group = part.load_group(block, index * GROUP, LANES);
            six_stages(l, &mut group);
            let (mut dot, mut fours) = (zero, [zero; 2]);
            each!(line => {
                let steps = l.add_halves(l.high_halves(group[line], gain), l.splat(BOTH_HALVES << (bits - 1)));
                let code = l.min_halves(l.max_halves(steps, zero), top);
                dot = l.add_bits(dot, l.weigh_halves(group[line], code));
                fours[line / 4] = l.xor(l.shift_left(fours[line / 4], l.splat(bits)), code);
            }; 3 7 2 6 1 5 0 4);
            part.store(&mut dots, index * LANES, dot);
            part.store(&mut cells[0], 2 * index * LANES, l.zip_low_halves(fours[0], fours[1]));
            part.store(&mut cells[0], (2 * index + 1) * LANES, l.zip_high_halves(fours[0], fours[1]));
        });
    }
    if bits < 4 {
        let [low, high] = &mut cells;
        for (low, high) in low.iter_mut().zip(high) {
            *low = *low & 0xffff | *low >> 16 << (4 * bits);
            *high = *low >> 16;
        }
    }
    planes::write(width, &cells, codes);
    dots.iter().sum()
}
