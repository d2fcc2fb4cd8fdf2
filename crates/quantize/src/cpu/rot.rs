//! The rotated codecs on vectors, a block at a time.
//!
//! A transform takes two kinds of pass. One goes down the 8 lines, 16 columns at a time, and covers
//! index bits 0, 1, 7, 8 and 9. The other goes along each line, and covers bits 2 to 6.
//!
//! Passes are kept short on purpose. Joining two saves loads and stores, but makes chains of
//! dependent instructions so long that the processor cannot overlap one group with the next.

use super::group::{Group, each, load, prescaled, store, total};
use super::lanes::{Kernel, LANES, Lanes};
use super::memory::Ahead;
use super::planes::{self, Cells};
use super::rows::{self, Factors};
use crate::codec::{BLOCK, Width};
use crate::reference::rot::{self, LINE, MIX32, Norm, SAFE_SCALE, WHOLE, WORD_STEP};
use crate::rows::Rows;

#[repr(align(64))]
pub(super) struct Block(pub(super) [f32; BLOCK]);

/// A lane's index divided by 4, and its remainder.
const QUAD: [u32; LANES] = [0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3];
const IN_QUAD: [u32; LANES] = [0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3];

/// What each word of a round's signs adds to the round's key.
const WORD_STEPS: [u32; 32] = {
    let (mut steps, mut word) = ([0_u32; 32], 1);
    while word < 32 {
        steps[word] = steps[word - 1].wrapping_add(WORD_STEP);
        word += 1;
    }
    steps
};

/// The 32 words of a round's signs.
type Signs = [[u32; 4]; 8];

#[inline(always)]
fn signs_of(l: impl Lanes, key: u32) -> Signs {
    let mut signs = Signs::default();
    for at in [0, LANES] {
        let mut x = l.add_bits(l.splat(key), l.load(&WORD_STEPS, at));
        x = l.mul_bits(
            l.xor(x, l.shift_right(x, l.splat(16_u32))),
            l.splat(MIX32[0]),
        );
        x = l.mul_bits(
            l.xor(x, l.shift_right(x, l.splat(13_u32))),
            l.splat(MIX32[1]),
        );
        l.store(
            signs.as_flattened_mut(),
            at,
            l.xor(x, l.shift_right(x, l.splat(16_u32))),
        );
    }
    signs
}

/// Negates values of a group by its four words of a round's signs. Lane `i` of vector `v` takes
/// bit `4 * v + bit[i]` of word `word[i]`.
#[inline(always)]
fn flip_signs<L: Lanes>(
    l: L,
    group: &mut Group<L>,
    words: &[u32; 4],
    [word, bit]: [[u32; LANES]; 2],
) {
    let mut of_lane = [0; LANES];
    each!(lane => of_lane[lane] = words[word[lane] as usize]; 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);
    let x = l.shift_right(l.load(&of_lane, 0), l.load(&bit, 0));
    each!(v => {
        let sign = l.and(l.shift_left(x, l.splat(31 - 4 * v as u32)), l.splat(-0.0_f32));
        group[v] = l.xor(group[v], sign);
    });
}

/// Butterflies on two bits of the lane's index, then on the three of the vector's.
#[inline(always)]
fn hadamard32<L: Lanes, const NEAR: usize, const FAR: usize>(l: L, group: &mut Group<L>) {
    each!(v => group[v] = l.butterfly::<NEAR>(group[v]));
    each!(v => group[v] = l.butterfly::<FAR>(group[v]));
    each!(v => (group[v], group[v + 1]) = sum_and_difference(l, group[v], group[v + 1]); 0 2 4 6);
    each!(v => (group[v], group[v + 2]) = sum_and_difference(l, group[v], group[v + 2]); 0 1 4 5);
    each!(v => (group[v], group[v + 4]) = sum_and_difference(l, group[v], group[v + 4]); 0 1 2 3);
}

#[inline(always)]
fn sum_and_difference<L: Lanes>(l: L, a: L::Vector, b: L::Vector) -> (L::Vector, L::Vector) {
    (l.add(a, b), l.sub(a, b))
}

/// The end of a round, or with `signs` the start of one.
#[inline(always)]
fn along_lines<L: Lanes>(l: L, block: &mut [f32; BLOCK], signs: Option<&Signs>, ahead: &mut Ahead) {
    for line in 0..BLOCK / LINE {
        let mut group = load(l, block, line * LINE, LANES);
        ahead.fetch::<2>();
        if let Some(signs) = signs {
            flip_signs(l, &mut group, &signs[line], [IN_QUAD, QUAD]);
        }
        hadamard32::<L, 4, 8>(l, &mut group);
        store(l, block, line * LINE, LANES, &group);
    }
}

/// The butterflies that go down the lines, and nothing else.
#[inline(always)]
fn down_strips<L: Lanes>(l: L, block: &mut [f32; BLOCK], ahead: &mut Ahead) {
    for strip in 0..LINE / LANES {
        let mut group = load(l, block, strip * LANES, LINE);
        ahead.fetch::<2>();
        hadamard32::<L, 1, 2>(l, &mut group);
        store(l, block, strip * LANES, LINE, &group);
    }
}

/// The signs and first butterflies of the first round. With `factors`, it multiplies the input by
/// them first. Without, it returns the input's sum of squares.
#[inline(always)]
fn begin<L: Lanes>(
    l: L,
    values: &[f32; BLOCK],
    factors: Option<&Factors>,
    block: &mut [f32; BLOCK],
    signs: &Signs,
    ahead: &mut Ahead,
) -> f32 {
    let mut squares = [l.splat(0_u32); 8];
    for (strip, squares) in squares.iter_mut().enumerate() {
        let mut group = load(l, values, strip * LANES, LINE);
        ahead.fetch::<2>();
        if let Some(factors) = factors {
            let factors = factors.of_strip(l, strip);
            each!(v => group[v] = l.mul(group[v], factors[v]));
        } else {
            each!(v => *squares = l.mul_add(group[v], group[v], *squares));
        }
        flip_signs(l, &mut group, &signs[strip], [QUAD, IN_QUAD]);
        hadamard32::<L, 1, 2>(l, &mut group);
        store(l, block, strip * LANES, LINE, &group);
    }
    total(l, squares)
}

pub(super) struct EncodeBlock<'a> {
    pub(super) width: Width,
    pub(super) rows: Option<Rows>,
    pub(super) keys: [u32; 2],
    pub(super) values: &'a [f32; BLOCK],
    pub(super) scratch: &'a mut Block,
    pub(super) factors: &'a mut Factors,
    pub(super) packed: &'a mut [u8],
    pub(super) ahead: Ahead,
}

impl Kernel for EncodeBlock<'_> {
    type Output = ();

    #[inline(always)]
    fn run(self, l: impl Lanes) {
        let Self {
            width,
            rows,
            keys,
            values,
            factors,
            scratch: Block(block),
            packed,
            mut ahead,
        } = self;
        let signs = [signs_of(l, keys[0]), signs_of(l, keys[1])];
        let (packed, row_codes) = packed.split_at_mut(width.block_bytes());
        let Norm { squares, prescale } = if let Some(rows) = rows {
            let norm = rows::choose(l, values, rows, block, factors, row_codes);
            let scaled;
            let values = if norm.prescale == 1.0 {
                values
            } else {
                scaled = prescaled(values, norm.prescale);
                &scaled
            };
            begin(l, values, Some(factors), block, &signs[0], &mut ahead);
            norm
        } else {
            let mut squares = begin(l, values, None, block, &signs[0], &mut ahead);
            let prescale = rot::prescale(squares);
            if prescale != 1.0 {
                let scaled = prescaled(values, prescale);
                squares = begin(l, &scaled, None, block, &signs[0], &mut ahead);
            }
            Norm { squares, prescale }
        };
        let (header, codes) = packed.split_at_mut(4);
        if let Some(scale) = rot::trivial_scale(squares) {
            codes.fill(0);
            return header.copy_from_slice(&scale.to_le_bytes());
        }
        let gain = rot::gain(width, squares);
        along_lines(l, block, None, &mut ahead);
        along_lines(l, block, Some(&signs[1]), &mut ahead);
        down_strips(l, block, &mut ahead);
        let mut cells: Cells = [[0; LINE]; 2];
        let dot = if width == Width::One {
            round::<_, true>(l, block, width, gain, &mut cells)
        } else {
            round::<_, false>(l, block, width, gain, &mut cells)
        };
        header.copy_from_slice(&rot::scale(squares, dot, prescale).to_le_bytes());
        planes::write(width, &cells, codes);
    }
}

/// Rounds a rotated block to its codes. Returns the dot product with the centred codes.
#[inline(always)]
fn round<L: Lanes, const ONE_BIT: bool>(
    l: L,
    block: &[f32; BLOCK],
    width: Width,
    gain: f32,
    cells: &mut Cells,
) -> f32 {
    let (zero, top, weight) = (l.splat(0_u32), rot::top(width), rot::code_weight(width));
    let (bits, overlap) = (width.bits() as u32, planes::overlap(width));
    // Rounding leaves `WHOLE` added to each code. When the bits of four codes are joined, those of
    // `WHOLE` come along, and starting from `wholes` cancels them.
    let wholes = (0..4).fold(0, |all, v| all ^ WHOLE.to_bits() << (v * bits));
    let mut dots = [zero; 8];
    for (strip, dot) in dots.iter_mut().enumerate() {
        let group = load(l, block, strip * LANES, LINE);
        let mut halves = [l.splat(wholes); 2];
        each!(v => {
            let place = l.mul_add(group[v], l.splat(gain), l.splat(0.5_f32));
            let place = l.min(l.max(place, zero), l.splat(1.0_f32));
            let code = l.mul_add(place, l.splat(top), l.splat(WHOLE));
            let centred = if ONE_BIT {
                l.sub(l.sub(code, l.splat(WHOLE)), l.splat(0.5_f32))
            } else {
                l.mul_add(code, l.splat(weight), l.splat(-(WHOLE * weight + 0.5 * top)))
            };
            *dot = l.mul_add(group[v], centred, *dot);
            halves[v / 4] = l.xor(halves[v / 4], l.shift_left(code, l.splat(v as u32 % 4 * bits)));
        });
        if overlap > 0 {
            halves[0] = l.xor(halves[0], l.shift_left(halves[1], l.splat(4 * bits)));
        }
        l.store(&mut cells[0], strip * LANES, halves[0]);
        l.store(
            &mut cells[1],
            strip * LANES,
            l.shift_right(halves[1], l.splat(overlap)),
        );
    }
    total(l, dots)
}

/// A code becomes a float when it is put into the bits of `BASE`, from `CODE_BIT` up. That bit is
/// worth one step, which is 2 / 1,024, and the ten below it keep the sums of a round exact.
const BASE: f32 = 16.0;
const CODE_BIT: u32 = 10;

pub(super) struct DecodeBlock<'a> {
    pub(super) width: Width,
    pub(super) rows: Option<Rows>,
    pub(super) keys: [u32; 2],
    pub(super) factors: &'a mut Factors,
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
        width,
        rows,
        keys,
        factors,
        packed,
        values: block,
        ..
    } = job;
    let mut ahead = std::mem::take(job.ahead);
    let (header, codes) = packed.split_at(4);
    let scale: f32 = bytemuck::pod_read_unaligned(header);
    if let Some(rows) = rows {
        rows::scales(l, scale, rows, &packed[width.block_bytes()..], factors);
    }
    let mut cells: Cells = [[0; LINE]; 2];
    planes::read(width, codes, &mut cells);
    let signs = [signs_of(l, keys[0]), signs_of(l, keys[1])];
    let (bits, overlap) = (width.bits() as u32, planes::overlap(width));
    let mask = ((1_u32 << bits) - 1) << CODE_BIT;
    for strip in 0..LINE / LANES {
        let low = l.load(&cells[0], strip * LANES);
        let mut high = l.shift_left(l.load(&cells[1], strip * LANES), l.splat(overlap));
        if overlap > 0 {
            high = l.xor(high, l.shift_right(low, l.splat(4 * bits)));
        }
        let two_codes = l.splat(2 * bits);
        let pairs = [
            low,
            l.shift_right(low, two_codes),
            high,
            l.shift_right(high, two_codes),
        ];
        let mut group = [low; 8];
        ahead.fetch::<2>();
        each!(v => {
            let code = l.shift_left(pairs[v / 2], l.splat(CODE_BIT - v as u32 % 2 * bits));
            group[v] = l.xor(l.and(code, l.splat(mask)), l.splat(BASE));
        });
        hadamard32::<L, 1, 2>(l, &mut group);
        store(l, block, strip * LANES, LINE, &group);
    }
    along_lines(l, block, None, &mut ahead);
    // What was added to every value has been gathered in the first.
    let mut offsets = [0.0; LANES];
    offsets[0] = BLOCK as f32 * BASE + rot::top(width);
    let first = l.sub(l.load(block, 0), l.load(&offsets, 0));
    l.store(block, 0, first);
    along_lines(l, block, Some(&signs[1]), &mut ahead);
    down_strips(l, block, &mut ahead);
    for (strip, words) in signs[0].iter().enumerate() {
        let mut group = load(l, block, strip * LANES, LINE);
        flip_signs(l, &mut group, words, [QUAD, IN_QUAD]);
        let scales = match rows {
            Some(_) => factors.of_strip(l, strip),
            None => [l.splat(scale); 8],
        };
        each!(v => group[v] = l.mul_add(group[v], scales[v], l.splat(0_u32)));
        store(l, block, strip * LANES, LINE, &group);
    }
    if scale.is_finite() && scale.abs() > SAFE_SCALE {
        block
            .iter_mut()
            .for_each(|value| *value = value.clamp(-f32::MAX, f32::MAX));
    }
    *job.ahead = ahead;
}
