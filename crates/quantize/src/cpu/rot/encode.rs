//! Rotates a block and rounds it to its codes.

use super::Block;
use super::passes::{along_lines, down_strips, in_strip};
use super::planes::{self, Cells};
use super::signs::{IN_QUAD, QUAD, Rounds, Signs, flip_signs};
use crate::codec::{BLOCK, Width};
use crate::cpu::group::{each, load, prescaled, total};
use crate::cpu::lanes::{Kernel, LANES, Lanes};
use crate::cpu::memory::Ahead;
use crate::cpu::parts::each_part;
use crate::cpu::rows::{self, Factors};
use crate::reference::rot::{self, LINE, Norm, WHOLE};
use crate::rows::Rows;

/// The signs and first butterflies of the first round. With `factors`, it multiplies the input by
/// them first. Without, it returns the input's sum of squares.
#[cfg_attr(optimized, inline(always))]
fn begin<L: Lanes>(
    l: L,
    values: &[f32; BLOCK],
    factors: Option<&Factors>,
    block: &mut [f32; BLOCK],
    signs: &Signs,
    ahead: &mut Ahead,
) -> f32 {
    let mut squares = [0.0; LINE];
    for (strip, words) in signs.iter().enumerate() {
        ahead.fetch::<2>();
        each_part!(l, part => {
            let mut group = part.load_group(values, strip * LANES, LINE);
            if let Some(factors) = factors {
                let factors = factors.of_strip(l, strip);
                each!(v => group[v] = l.mul(group[v], factors[v]));
            } else {
                let mut sum = l.splat(0_u32);
                each!(v => sum = l.mul_add(group[v], group[v], sum));
                part.store(&mut squares, strip * LANES, sum);
            }
            flip_signs(l, &mut group, words, [QUAD, IN_QUAD]);
            in_strip(l, &mut group);
            part.store_group(block, strip * LANES, LINE, &group);
        });
    }
    total(l, load(l, &squares, 0, LANES))
}

pub(in crate::cpu) struct EncodeBlock<'a> {
    pub(in crate::cpu) width: Width,
    pub(in crate::cpu) rows: Option<Rows>,
    pub(in crate::cpu) keys: [u32; 2],
    pub(in crate::cpu) values: &'a [f32; BLOCK],
    pub(in crate::cpu) scratch: &'a mut Block,
    pub(in crate::cpu) factors: &'a mut Factors,
    pub(in crate::cpu) packed: &'a mut [u8],
    pub(in crate::cpu) ahead: Ahead,
}

impl Kernel for EncodeBlock<'_> {
    type Output = ();

    #[cfg_attr(optimized, inline(always))]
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
        let Rounds(signs) = &Rounds::new(l, keys);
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
        along_lines(l, block, Some(&signs[1]), &mut ahead);
        along_lines(l, block, None, &mut ahead);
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
#[cfg_attr(optimized, inline(always))]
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
    let mut dots = [0.0; LINE];
    for strip in 0..LINE / LANES {
        each_part!(l, part => {
            let mut dot = zero;
            let group = part.load_group(block, strip * LANES, LINE);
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
                dot = l.mul_add(group[v], centred, dot);
                halves[v / 4] = l.xor(halves[v / 4], l.shift_left(code, l.splat(v as u32 % 4 * bits)));
            });
            if overlap > 0 {
                halves[0] = l.xor(halves[0], l.shift_left(halves[1], l.splat(4 * bits)));
            }
            let high = l.shift_right(halves[1], l.splat(overlap));
            part.store(&mut cells[0], strip * LANES, halves[0]);
            part.store(&mut cells[1], strip * LANES, high);
            part.store(&mut dots, strip * LANES, dot);
        });
    }
    total(l, load(l, &dots, 0, LANES))
}
