//! The Hadamard transform of a block of floats.
//!
//! A transform takes two kinds of pass. One goes down the 8 lines, 16 columns at a time, and covers
//! index bits 0, 1, 7, 8 and 9. The other goes along each line, and covers bits 2 to 6.
//!
//! Passes are kept short on purpose. Joining two saves loads and stores, but makes chains of
//! dependent instructions so long that the processor cannot overlap one group with the next.

use super::signs::{IN_QUAD, QUAD, Signs, flip_signs};
use crate::codec::BLOCK;
use crate::cpu::group::{Group, each, load, store};
use crate::cpu::lanes::{LANES, Lanes};
use crate::cpu::memory::Ahead;
use crate::reference::rot::LINE;

/// Butterflies on two bits of the lane's index, then on the three of the vector's.
#[inline(always)]
pub(super) fn hadamard32<L: Lanes, const NEAR: usize, const FAR: usize>(
    l: L,
    group: &mut Group<L>,
) {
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
pub(super) fn along_lines<L: Lanes>(
    l: L,
    block: &mut [f32; BLOCK],
    signs: Option<&Signs>,
    ahead: &mut Ahead,
) {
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
pub(super) fn down_strips<L: Lanes>(l: L, block: &mut [f32; BLOCK], ahead: &mut Ahead) {
    for strip in 0..LINE / LANES {
        let mut group = load(l, block, strip * LANES, LINE);
        ahead.fetch::<2>();
        hadamard32::<L, 1, 2>(l, &mut group);
        store(l, block, strip * LANES, LINE, &group);
    }
}
