//! Scales a block, rotates it, and rounds it to its codes.

use super::passes::{along_lines, down_strips, in_strip};
use super::planes::{self, Cells};
use super::signs::{IN_QUAD, QUAD, Rounds, flip_signs};
use super::{Block, fixed_point};
use crate::codec::{BLOCK, Width};
use crate::cpu::group::{each, sum_of_lanes};
use crate::cpu::lanes::{Integers, Kernel, LANES, Lanes};
use crate::cpu::memory::Ahead;
use crate::cpu::parts::each_part;
use crate::cpu::rows::{Chosen, RowFactors};
use crate::reference::rot::{self, LINE, power_of_two};
use crate::rows::Rows;

pub(in crate::cpu) struct EncodeBlock<'a> {
    pub(in crate::cpu) width: Width,
    pub(in crate::cpu) rows: Rows,
    pub(in crate::cpu) keys: [u32; 2],
    pub(in crate::cpu) values: &'a [f32; BLOCK],
    /// The reciprocals of the columns' factors.
    pub(in crate::cpu) columns: Option<&'a [f32; BLOCK]>,
    pub(in crate::cpu) scratch: &'a mut [Block; 2],
    pub(in crate::cpu) factors: &'a mut RowFactors,
    pub(in crate::cpu) packed: &'a mut [u8],
    pub(in crate::cpu) ahead: Ahead,
}

/// A block that is ready to be rotated, once its values are multiplied by their factors.
pub(super) struct Scaled<'a> {
    pub(super) width: Width,
    pub(super) keys: [u32; 2],
    pub(super) values: &'a [f32; BLOCK],
    pub(super) factors: &'a RowFactors,
    pub(super) scratch: &'a mut [f32; BLOCK],
    pub(super) codes: &'a mut [u8],
    pub(super) ahead: Ahead,
}

impl Kernel for EncodeBlock<'_> {
    type Output = ();

    #[cfg_attr(optimized, inline(always))]
    fn run(self, l: impl Lanes) {
        self.encode(
            l,
            1.0,
            #[cfg_attr(optimized, inline(always))]
            |scaled| rotate_and_round(l, scaled),
        );
    }

    #[cfg_attr(optimized, inline(always))]
    fn run_with_integers(self, l: impl Integers) {
        let is_narrow = self.width.bits() <= fixed_point::MAX_BITS;
        let norm = if is_narrow {
            fixed_point::norm(self.width)
        } else {
            1.0
        };
        self.encode(
            l,
            norm,
            #[cfg_attr(optimized, inline(always))]
            |scaled| match is_narrow {
                true => fixed_point::rotate_and_round(l, scaled),
                false => rotate_and_round(l, scaled),
            },
        );
    }
}

impl EncodeBlock<'_> {
    /// `round` takes the block with this norm, writes its codes, and returns the dot product of their
    /// levels with the block's normalised rotation.
    #[cfg_attr(optimized, inline(always))]
    fn encode(self, l: impl Lanes, norm: f32, round: impl FnOnce(Scaled<'_>) -> f32) {
        let ([Block(copy), Block(scratch)], mut ahead) = (self.scratch, self.ahead);
        let (packed, row_codes) = self.packed.split_at_mut(self.width.block_bytes());
        let (header, codes) = packed.split_at_mut(4);
        if let Some(columns) = self.columns {
            for line in (0..BLOCK).step_by(LINE) {
                ahead.fetch::<2>();
                each!(v => {
                    let at = line + v * LANES;
                    l.store(copy, at, l.mul(l.load(self.values, at), l.load(columns, at)));
                });
            }
        }
        let (mut is_copied, mut prescale) = (self.columns.is_some(), 1.0);
        let unit = loop {
            let block = (
                if is_copied { &*copy } else { self.values },
                prescale != 1.0,
            );
            let (trivial, factor) = match self.factors.choose(l, block, self.rows, norm, row_codes)
            {
                Chosen::Unit(unit) => break unit,
                Chosen::Tiny => (0.0, power_of_two(86)),
                Chosen::Huge => (f32::NAN, power_of_two(-80)),
            };
            // What a power of two does not bring into range is all zeros, or not finite.
            if prescale != 1.0 {
                codes.fill(0);
                row_codes.fill(0);
                return header.copy_from_slice(&f32::to_le_bytes(trivial));
            }
            if !is_copied {
                *copy = *self.values;
            }
            copy.iter_mut().for_each(|value| *value *= factor);
            (is_copied, prescale) = (true, factor);
        };
        let dot = round(Scaled {
            width: self.width,
            keys: self.keys,
            values: if is_copied { copy } else { self.values },
            factors: self.factors,
            scratch,
            codes,
            ahead,
        });
        let scale = (norm * norm / dot * unit / prescale).min(f32::MAX);
        header.copy_from_slice(&scale.to_le_bytes());
    }
}

/// In floats, for codes of any width and a block of norm 1.
#[cfg_attr(optimized, inline(always))]
fn rotate_and_round<L: Lanes>(l: L, scaled: Scaled<'_>) -> f32 {
    let (block, mut ahead) = (scaled.scratch, scaled.ahead);
    let Rounds(signs) = &Rounds::new(l, scaled.keys);
    for (strip, words) in signs[0].iter().enumerate() {
        ahead.fetch::<2>();
        each_part!(l, part => {
            let mut group = part.load_group(scaled.values, strip * LANES, LINE);
            let factors = scaled.factors.of_strip(l, strip);
            each!(v => group[v] = l.mul(group[v], factors[v]));
            flip_signs(l, &mut group, words, [QUAD, IN_QUAD]);
            in_strip(l, &mut group);
            part.store_group(block, strip * LANES, LINE, &group);
        });
    }
    along_lines(l, block, Some(&signs[1]), &mut ahead);
    along_lines(l, block, None, &mut ahead);
    down_strips(l, block, &mut ahead);
    let mut cells: Cells = [[0; LINE]; 2];
    let dot = round(l, block, scaled.width, &mut cells);
    planes::write(scaled.width, &cells, scaled.codes);
    dot / 512.0
}

/// Rounds a rotated block of norm 1,024 to its codes. Returns the dot product with the centred codes.
#[cfg_attr(optimized, inline(always))]
fn round<L: Lanes>(l: L, block: &[f32; BLOCK], width: Width, cells: &mut Cells) -> f32 {
    /// Adding this rounds to a whole number, which is then in the low bits of the sum.
    const WHOLE: f32 = power_of_two(23);
    let (zero, top) = (l.splat(0_u32), rot::top(width));
    // This maps the outermost levels to -0.5 and 0.5. One bit keeps only the sign.
    let gain = width
        .step()
        .map_or(power_of_two(60), |step| 1.0 / (32.0 * step * top));
    let (bits, overlap) = (width.bits() as u32, planes::overlap(width));
    // When the bits of four codes are joined, those of `WHOLE` come along, and starting from `wholes`
    // cancels them.
    let wholes = (0..4).fold(0, |all, v| all ^ WHOLE.to_bits() << (v * bits));
    let mut dots = [0.0_f32; LINE];
    for strip in 0..LINE / LANES {
        each_part!(l, part => {
            let mut dot = zero;
            let group = part.load_group(block, strip * LANES, LINE);
            let mut halves = [l.splat(wholes); 2];
            each!(v => {
                let place = l.mul_add(group[v], l.splat(gain), l.splat(0.5_f32));
                let place = l.min(l.max(place, zero), l.splat(1.0_f32));
                let code = l.mul_add(place, l.splat(top), l.splat(WHOLE));
                let centred = l.sub(l.sub(code, l.splat(WHOLE)), l.splat(0.5 * top));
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
    let mut sums = zero;
    each!(strip => sums = l.add(sums, l.load(&dots, strip * LANES)));
    sum_of_lanes(l, sums)
}
