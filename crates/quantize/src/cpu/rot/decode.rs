//! Rotates a block's codes back into values.

use super::passes::{along_lines, down_strips, in_strip};
use super::planes::{self, Cells};
use super::signs::{IN_QUAD, QUAD, Rounds, Signs, flip_signs};
use super::{Block, narrow};
use crate::codec::{BLOCK, Width};
use crate::cpu::group::{Group, each, store};
use crate::cpu::lanes::{Integers, Kernel, LANES, Lanes};
use crate::cpu::memory::Ahead;
use crate::cpu::parts::{Part, each_part};
use crate::cpu::rows::RowFactors;
use crate::reference::rot::{self, LINE, power_of_two};
use crate::rows::Rows;

/// Up to this scale no decoded value can overflow, even with the largest factor of a column.
const SAFE_SCALE: f32 = power_of_two(90);

pub(in crate::cpu) struct DecodeBlock<'a> {
    pub(in crate::cpu) width: Width,
    pub(in crate::cpu) rows: Rows,
    pub(in crate::cpu) keys: [u32; 2],
    pub(in crate::cpu) factors: &'a mut RowFactors,
    pub(in crate::cpu) packed: &'a [u8],
    /// The factors of the block's columns.
    pub(in crate::cpu) columns: Option<&'a [f32; BLOCK]>,
    pub(in crate::cpu) scratch: &'a mut Block,
    pub(in crate::cpu) values: &'a mut [f32; BLOCK],
    pub(in crate::cpu) ahead: &'a mut Ahead,
}

impl Kernel for DecodeBlock<'_> {
    type Output = ();

    #[cfg_attr(optimized, inline(always))]
    fn run(mut self, l: impl Lanes) {
        let (Rounds(signs), codes) = (&Rounds::new(l, self.keys), &self.packed[4..]);
        let mut ahead = *self.ahead;
        rotate_in_floats(
            l,
            self.width,
            codes,
            &signs[1],
            &mut self.scratch.0,
            &mut ahead,
        );
        self.scale(
            l,
            &signs[0],
            ahead,
            #[cfg_attr(optimized, inline(always))]
            |block, strip, part| part.load_group(block, strip * LANES, LINE),
        );
    }

    #[cfg_attr(optimized, inline(always))]
    fn run_with_integers(mut self, l: impl Integers) {
        if self.width.bits() > narrow::MAX_BITS {
            return self.run(l);
        }
        let (Rounds(signs), codes) = (&Rounds::new(l, self.keys), &self.packed[4..]);
        let mut ahead = *self.ahead;
        narrow::rotate(
            l,
            self.width,
            codes,
            &signs[1],
            &mut self.scratch.0,
            &mut ahead,
        );
        self.scale(
            l,
            &signs[0],
            ahead,
            #[cfg_attr(optimized, inline(always))]
            |block, strip, part| narrow::last_stages(l, block, strip, part),
        );
    }
}

impl DecodeBlock<'_> {
    /// Multiplies each strip by the first round's signs, by the scale of the block or of its rows, and by
    /// its columns' factors.
    #[cfg_attr(optimized, inline(always))]
    fn scale<L: Lanes>(
        &mut self,
        l: L,
        signs: &Signs,
        mut ahead: Ahead,
        mut rotated_strip: impl FnMut(&[f32; BLOCK], usize, Part<L>) -> Group<L>,
    ) {
        let (block, factors) = (&mut *self.values, &mut *self.factors);
        let scale: f32 = bytemuck::pod_read_unaligned(&self.packed[..4]);
        factors.read(
            l,
            scale,
            self.rows,
            &self.packed[self.width.block_bytes()..],
        );
        for (strip, words) in signs.iter().enumerate() {
            ahead.fetch::<2>();
            each_part!(l, part => {
                let mut group = rotated_strip(&self.scratch.0, strip, part);
                flip_signs(l, &mut group, words, [QUAD, IN_QUAD]);
                let scales = factors.of_strip(l, strip);
                each!(v => group[v] = l.mul_add(group[v], scales[v], l.splat(0_u32)));
                if let Some(columns) = self.columns {
                    each!(v => group[v] = l.mul(group[v], part.load(columns, v * LINE + strip * LANES)));
                }
                part.store_group(block, strip * LANES, LINE, &group);
            });
        }
        *self.ahead = ahead;
        if scale.is_finite() && scale.abs() > SAFE_SCALE {
            block
                .iter_mut()
                .for_each(|value| *value = value.clamp(-f32::MAX, f32::MAX));
        }
    }
}

/// A code becomes a float when it is put into the bits of `BASE`, from `CODE_BIT` up. That bit is
/// worth one step, which is 2 / 1,024, and the ten below it keep the sums of a round exact.
const BASE: f32 = 16.0;
const CODE_BIT: u32 = 10;

/// Both rounds and the signs between them, for codes of any width.
#[cfg_attr(optimized, inline(always))]
fn rotate_in_floats<L: Lanes>(
    l: L,
    width: Width,
    codes: &[u8],
    signs: &Signs,
    block: &mut [f32; BLOCK],
    ahead: &mut Ahead,
) {
    let mut cells: Cells = [[0; LINE]; 2];
    planes::read(width, codes, &mut cells);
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
        in_strip(l, &mut group);
        store(l, block, strip * LANES, LINE, &group);
    }
    along_lines(l, block, Some(signs), ahead);
    // What was added to every value has been gathered in the first, and has taken its sign.
    let mut offsets = [0.0; LANES];
    offsets[0] = (BLOCK as f32 * BASE + rot::top(width)).copysign(block[0]);
    let first = l.sub(l.load(block, 0), l.load(&offsets, 0));
    l.store(block, 0, first);
    along_lines(l, block, None, ahead);
    down_strips(l, block, ahead);
}
