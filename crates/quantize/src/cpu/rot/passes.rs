//! The Hadamard transform of a block of floats.
//!
//! A transform takes two kinds of pass. One goes down the 8 lines, 16 columns at a time, and covers
//! index bits 0, 1, 7, 8 and 9. The other goes along each line, and covers bits 2 to 6.
//!
//! Passes are kept short on purpose. Joining two saves loads and stores, but makes chains of
//! dependent instructions so long that the processor cannot overlap one group with the next.

use super::signs::{IN_QUAD, QUAD, Signs, flip_signs};
use crate::codec::BLOCK;
use crate::cpu::group::{Group, each, store};
use crate::cpu::lanes::{LANES, Lanes};
use crate::cpu::memory::Ahead;
use crate::cpu::parts::each_part;
use crate::reference::rot::LINE;

/// The butterflies of a strip: on the two low bits of the lane's index, then down the lines.
#[cfg_attr(optimized, inline(always))]
pub(super) fn in_strip<L: Lanes>(l: L, group: &mut Group<L>) {
    each!(v => group[v] = l.butterfly::<1>(group[v]));
    each!(v => group[v] = l.butterfly::<2>(group[v]));
    between_vectors(l, group);
}

#[cfg_attr(optimized, inline(always))]
fn between_vectors<L: Lanes>(l: L, group: &mut Group<L>) {
    each!(v => (group[v], group[v + 1]) = sum_and_difference(l, group[v], group[v + 1]); 0 2 4 6);
    each!(v => (group[v], group[v + 2]) = sum_and_difference(l, group[v], group[v + 2]); 0 1 4 5);
    each!(v => (group[v], group[v + 4]) = sum_and_difference(l, group[v], group[v + 4]); 0 1 2 3);
}

#[cfg_attr(optimized, inline(always))]
fn sum_and_difference<L: Lanes>(l: L, a: L::Vector, b: L::Vector) -> (L::Vector, L::Vector) {
    (l.add(a, b), l.sub(a, b))
}

/// The butterflies along each line, and then any `signs`.
#[cfg_attr(optimized, inline(always))]
pub(super) fn along_lines<L: Lanes>(
    l: L,
    block: &mut [f32; BLOCK],
    signs: Option<&Signs>,
    ahead: &mut Ahead,
) {
    for line in 0..BLOCK / LINE {
        ahead.fetch::<2>();
        let mut group = [l.splat(0_u32); 8];
        each!(v => group[v] = l.butterfly::<8>(l.load_butterfly(block, line * LINE + v * LANES)));
        between_vectors(l, &mut group);
        if let Some(signs) = signs {
            flip_signs(l, &mut group, &signs[line], [IN_QUAD, QUAD]);
        }
        store(l, block, line * LINE, LANES, &group);
    }
}

/// The butterflies that go down the lines, and nothing else.
#[cfg_attr(optimized, inline(always))]
pub(super) fn down_strips<L: Lanes>(l: L, block: &mut [f32; BLOCK], ahead: &mut Ahead) {
    for strip in 0..LINE / LANES {
        ahead.fetch::<2>();
        each_part!(l, part => {
            let mut group = part.load_group(block, strip * LANES, LINE);
            in_strip(l, &mut group);
            part.store_group(block, strip * LANES, LINE, &group);
        });
    }
}
