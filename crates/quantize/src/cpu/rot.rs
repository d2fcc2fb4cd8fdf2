//! The rotated codecs on vectors, a block at a time.
//!
//! A transform takes two kinds of pass. One goes down the 8 rows, 16 columns at a time, and covers
//! index bits 0, 1, 7, 8 and 9. The other goes along a row, and covers bits 2 to 6 of both rounds.

use super::lanes::{Kernel, LANES, Lanes};
use super::memory::Ahead;
use crate::codec::BLOCK;
use crate::reference::rot::{self, MIX32, ROW, ROWS, SAFE_SCALE, WHOLE, WORD_STEP};

/// Eight vectors: 16 columns of every row, or one whole row.
type Group<L> = [<L as Lanes>::Vector; 8];

/// Repeats a statement with an index from 0 to 7, so that a group stays in registers.
macro_rules! each {
    ($i:ident => $body:expr) => {
        each!($i => $body; 0 1 2 3 4 5 6 7)
    };
    ($i:ident => $body:expr; $($index:literal)+) => {
        $({
            let $i: usize = $index;
            $body;
        })+
    };
}

#[repr(align(64))]
pub(super) struct Block(pub(super) [f32; BLOCK]);

/// A lane's index divided by 4, and its remainder.
const QUAD: [u32; LANES] = [0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3];
const IN_QUAD: [u32; LANES] = [0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3];

/// Negates values of group number `index` by a round's signs. Lane `i` of vector `v` takes bit
/// `4 * v + bit[i]` of word `4 * index + word[i]`.
#[inline(always)]
fn flip_signs<L: Lanes>(
    l: L,
    group: &mut Group<L>,
    key: u32,
    index: usize,
    [word, bit]: [[u32; LANES]; 2],
) {
    let first = key.wrapping_add((4 * index as u32).wrapping_mul(WORD_STEP));
    let mut x = l.add_bits(
        l.splat(first),
        l.mul_bits(l.load(&word, 0), l.splat(WORD_STEP)),
    );
    x = l.mul_bits(
        l.xor(x, l.shift_right(x, l.splat(16_u32))),
        l.splat(MIX32[0]),
    );
    x = l.mul_bits(
        l.xor(x, l.shift_right(x, l.splat(13_u32))),
        l.splat(MIX32[1]),
    );
    x = l.shift_right(l.xor(x, l.shift_right(x, l.splat(16_u32))), l.load(&bit, 0));
    each!(v => {
        let sign = l.and(l.shift_left(x, l.splat(31 - 4 * v as u32)), l.splat(-0.0_f32));
        group[v] = l.xor(group[v], sign);
    });
}

/// Butterflies on two bits of the lane's index, then on the three of the vector's.
#[inline(always)]
fn hadamard32<L: Lanes, const NEAR: usize, const FAR: usize>(l: L, group: &mut Group<L>) {
    each!(v => group[v] = l.butterfly::<FAR>(l.butterfly::<NEAR>(group[v])));
    each!(v => (group[v], group[v + 1]) = sum_and_difference(l, group[v], group[v + 1]); 0 2 4 6);
    each!(v => (group[v], group[v + 2]) = sum_and_difference(l, group[v], group[v + 2]); 0 1 4 5);
    each!(v => (group[v], group[v + 4]) = sum_and_difference(l, group[v], group[v + 4]); 0 1 2 3);
}

#[inline(always)]
fn sum_and_difference<L: Lanes>(l: L, a: L::Vector, b: L::Vector) -> (L::Vector, L::Vector) {
    (l.add(a, b), l.sub(a, b))
}

#[inline(always)]
fn load<L: Lanes>(l: L, block: &[f32; BLOCK], start: usize, stride: usize) -> Group<L> {
    let mut group = [l.splat(0_u32); 8];
    each!(v => group[v] = l.load(block, start + v * stride));
    group
}

#[inline(always)]
fn store<L: Lanes>(l: L, block: &mut [f32; BLOCK], start: usize, stride: usize, group: &Group<L>) {
    each!(v => l.store(block, start + v * stride, group[v]));
}

/// The end of one round, the signs of the next, and its start.
#[inline(always)]
fn along_rows<L: Lanes>(l: L, block: &mut [f32; BLOCK], key: u32, ahead: &mut Ahead) {
    for row in 0..ROWS {
        let mut group = load(l, block, row * ROW, LANES);
        ahead.fetch::<2>();
        hadamard32::<L, 4, 8>(l, &mut group);
        flip_signs(l, &mut group, key, row, [IN_QUAD, QUAD]);
        ahead.fetch::<2>();
        hadamard32::<L, 4, 8>(l, &mut group);
        store(l, block, row * ROW, LANES, &group);
    }
}

/// Adds up 128 column sums in the reference's order.
#[inline(always)]
fn total<L: Lanes>(l: L, mut sums: Group<L>) -> f32 {
    each!(v => sums[v] = l.add(sums[v], l.swap::<1>(sums[v])));
    each!(v => sums[v] = l.add(sums[v], l.swap::<2>(sums[v])));
    each!(v => sums[v] = l.add(sums[v], sums[v + 4]); 0 1 2 3);
    let sum = l.add(l.add(sums[0], sums[2]), l.add(sums[1], sums[3]));
    let sum = l.add(sum, l.swap::<8>(sum));
    bytemuck::cast::<_, [f32; LANES]>(l.add(sum, l.swap::<4>(sum)))[0]
}

/// The signs and first butterflies of the first round. Returns the input's sum of squares.
#[inline(always)]
fn begin<L: Lanes>(
    l: L,
    values: &[f32; BLOCK],
    block: &mut [f32; BLOCK],
    key: u32,
    ahead: &mut Ahead,
) -> f32 {
    let mut squares = [l.splat(0_u32); 8];
    for (strip, squares) in squares.iter_mut().enumerate() {
        let mut group = load(l, values, strip * LANES, ROW);
        ahead.fetch::<2>();
        each!(v => *squares = l.mul_add(group[v], group[v], *squares));
        flip_signs(l, &mut group, key, strip, [QUAD, IN_QUAD]);
        hadamard32::<L, 1, 2>(l, &mut group);
        store(l, block, strip * LANES, ROW, &group);
    }
    total(l, squares)
}

/// The codes of a block: a word for each column, and at 8 bits a second for rows 4 to 7.
type Cells = [u32; 2 * ROW];

pub(super) struct EncodeBlock<'a> {
    pub(super) bits: usize,
    pub(super) keys: [u32; 2],
    pub(super) values: &'a [f32; BLOCK],
    pub(super) scratch: &'a mut Block,
    pub(super) packed: &'a mut [u8],
    pub(super) ahead: Ahead,
}

impl Kernel for EncodeBlock<'_> {
    type Output = ();

    #[inline(always)]
    fn run(self, l: impl Lanes) {
        let Self {
            bits,
            keys,
            values,
            scratch: Block(block),
            packed,
            mut ahead,
        } = self;
        let mut squares = begin(l, values, block, keys[0], &mut ahead);
        let prescale = rot::prescale(squares);
        if prescale != 1.0 {
            let mut scaled = *values;
            scaled.iter_mut().for_each(|value| *value *= prescale);
            squares = begin(l, &scaled, block, keys[0], &mut ahead);
        }
        let (header, codes) = packed.split_at_mut(4);
        if let Some(scale) = rot::trivial_scale(squares) {
            codes.fill(0);
            return header.copy_from_slice(&scale.to_le_bytes());
        }
        along_rows(l, block, keys[1], &mut ahead);
        let mut cells: Cells = [0; 2 * ROW];
        let dot = finish(
            l,
            block,
            bits,
            rot::gain(bits, squares),
            &mut cells,
            &mut ahead,
        );
        header.copy_from_slice(&rot::scale(squares, dot, prescale).to_le_bytes());
        match bits {
            1 => codes
                .iter_mut()
                .zip(&cells[..ROW])
                .for_each(|(byte, &cell)| *byte = cell as u8),
            2 => {
                for (pair, &cell) in codes.as_chunks_mut().0.iter_mut().zip(&cells[..ROW]) {
                    *pair = (cell as u16).to_le_bytes();
                }
            }
            _ => codes.copy_from_slice(&bytemuck::cast_slice(&cells)[..codes.len()]),
        }
    }
}

/// The last butterflies, and rounding. Returns the dot product with the centred codes.
#[inline(always)]
fn finish<L: Lanes>(
    l: L,
    block: &[f32; BLOCK],
    bits: usize,
    gain: f32,
    cells: &mut Cells,
    ahead: &mut Ahead,
) -> f32 {
    let (zero, top) = (l.splat(0_u32), rot::top(bits));
    let mut dots = [zero; 8];
    for (strip, dot) in dots.iter_mut().enumerate() {
        let mut group = load(l, block, strip * LANES, ROW);
        ahead.fetch::<2>();
        hadamard32::<L, 1, 2>(l, &mut group);
        let mut halves = [zero; 2];
        each!(v => {
            let place = l.mul_add(group[v], l.splat(gain), l.splat(0.5_f32));
            let place = l.min(l.max(place, zero), l.splat(1.0_f32));
            let code = l.sub(l.mul_add(place, l.splat(top), l.splat(WHOLE)), l.splat(WHOLE));
            let centred = l.mul_add(code, l.splat(rot::code_weight(bits)), l.splat(-0.5 * top));
            *dot = l.mul_add(group[v], centred, *dot);
            group[v] = code;
        });
        // Two codes at a time are joined as floats, where that is one exact operation.
        each!(v => {
            let pair = l.mul_add(group[v + 1], l.splat(top + 1.0), l.add(group[v], l.splat(WHOLE)));
            let pair = l.shift_left(l.and(pair, l.splat(0xffff_u32)), l.splat((v % 4 * bits) as u32));
            halves[v / 4] = l.xor(halves[v / 4], pair);
        }; 0 2 4 6);
        if bits == 8 {
            l.store(cells, ROW + strip * LANES, halves[1]);
        } else {
            halves[0] = l.xor(halves[0], l.shift_left(halves[1], l.splat(4 * bits as u32)));
        }
        l.store(cells, strip * LANES, halves[0]);
    }
    total(l, dots)
}

pub(super) struct DecodeBlock<'a> {
    pub(super) bits: usize,
    pub(super) keys: [u32; 2],
    pub(super) packed: &'a [u8],
    pub(super) values: &'a mut [f32; BLOCK],
    pub(super) ahead: &'a mut Ahead,
}

impl Kernel for DecodeBlock<'_> {
    type Output = ();

    #[inline(always)]
    fn run(self, l: impl Lanes) {
        decode(l, self);
    }
}

#[inline(always)]
fn decode<L: Lanes>(l: L, job: DecodeBlock<'_>) {
    let DecodeBlock {
        bits,
        keys,
        packed,
        values: block,
        ..
    } = job;
    let mut ahead = std::mem::take(job.ahead);
    let (header, codes) = packed.split_at(4);
    let scale: f32 = bytemuck::pod_read_unaligned(header);
    let mut cells: Cells = [0; 2 * ROW];
    match bits {
        1 => cells[..ROW]
            .iter_mut()
            .zip(codes)
            .for_each(|(cell, &byte)| *cell = byte.into()),
        2 => {
            for (cell, &pair) in cells[..ROW].iter_mut().zip(codes.as_chunks().0) {
                *cell = u16::from_le_bytes(pair).into();
            }
        }
        _ => bytemuck::cast_slice_mut(&mut cells)[..codes.len()].copy_from_slice(codes),
    }
    // The last place of this float is worth one step, which is 2 / 1,024.
    let base = WHOLE / 512.0;
    let (mask, centre) = ((1_u32 << bits) - 1, rot::top(bits) / 1024.0);
    for strip in 0..ROW / LANES {
        let low = l.load(&cells, strip * LANES);
        let high = match bits {
            8 => l.load(&cells, ROW + strip * LANES),
            _ => l.shift_right(low, l.splat(4 * bits as u32)),
        };
        let mut group = [low, low, low, low, high, high, high, high];
        ahead.fetch::<2>();
        each!(v => {
            let code = l.and(l.shift_right(group[v], l.splat((v % 4 * bits) as u32)), l.splat(mask));
            group[v] = l.sub(l.sub(l.xor(code, l.splat(base)), l.splat(base)), l.splat(centre));
        });
        hadamard32::<L, 1, 2>(l, &mut group);
        store(l, block, strip * LANES, ROW, &group);
    }
    along_rows(l, block, keys[1], &mut ahead);
    for strip in 0..ROW / LANES {
        let mut group = load(l, block, strip * LANES, ROW);
        ahead.fetch::<2>();
        hadamard32::<L, 1, 2>(l, &mut group);
        flip_signs(l, &mut group, keys[0], strip, [QUAD, IN_QUAD]);
        each!(v => group[v] = l.mul_add(group[v], l.splat(scale), l.splat(0_u32)));
        store(l, block, strip * LANES, ROW, &group);
    }
    if scale.is_finite() && scale.abs() > SAFE_SCALE {
        block
            .iter_mut()
            .for_each(|value| *value = value.clamp(-f32::MAX, f32::MAX));
    }
    *job.ahead = ahead;
}
