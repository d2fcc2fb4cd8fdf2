//! Eight vectors at a time, which is what the passes over a rotated block keep in registers.

use super::lanes::{LANES, Lanes};
use crate::codec::BLOCK;

/// Eight vectors: 16 columns of every line, or one whole line.
pub(super) type Group<L> = [<L as Lanes>::Vector; 8];

/// Repeats a statement with an index from 0 to 7, so that a group stays in registers.
macro_rules! each {
    ($i:ident => $body:expr) => {
        each!($i => $body; 0 1 2 3 4 5 6 7)
    };
    ($i:ident => $body:expr; $($index:literal)+) => {
        {$({
            let $i: usize = $index;
            $body;
        })+}
    };
}
pub(super) use each;

#[cfg_attr(optimized, inline(always))]
pub(super) fn load<L: Lanes>(l: L, block: &[f32], start: usize, stride: usize) -> Group<L> {
    let mut group = [l.splat(0_u32); 8];
    each!(v => group[v] = l.load(block, start + v * stride));
    group
}

#[cfg_attr(optimized, inline(always))]
pub(super) fn store<L: Lanes>(
    l: L,
    block: &mut [f32],
    start: usize,
    stride: usize,
    group: &Group<L>,
) {
    each!(v => l.store(block, start + v * stride, group[v]));
}

/// Adds up the pairs of lanes of two vectors into one; see [`Lanes::unzip`].
#[cfg_attr(optimized, inline(always))]
pub(super) fn add_pairs<L: Lanes, const DISTANCE: usize>(
    l: L,
    a: L::Vector,
    b: L::Vector,
) -> L::Vector {
    let [firsts, seconds] = l.unzip::<DISTANCE>(a, b);
    l.add(firsts, seconds)
}

/// Adds up 128 column sums in the reference's order.
#[cfg_attr(optimized, inline(always))]
pub(super) fn total<L: Lanes>(l: L, [a, b, c, d, e, f, g, h]: Group<L>) -> f32 {
    // Lane `4 * q + v` of each half has the sum of quad `q` of its vector `v`.
    let low = add_pairs::<L, 2>(l, add_pairs::<L, 1>(l, a, b), add_pairs::<L, 1>(l, c, d));
    let high = add_pairs::<L, 2>(l, add_pairs::<L, 1>(l, e, f), add_pairs::<L, 1>(l, g, h));
    let mut sum = l.add(low, high);
    sum = l.add(sum, l.swap::<2>(sum));
    sum = l.add(sum, l.swap::<1>(sum));
    sum = l.add(sum, l.swap::<8>(sum));
    bytemuck::cast::<_, [f32; LANES]>(l.add(sum, l.swap::<4>(sum)))[0]
}

/// A copy of a block that is too small or too large to square, brought into range.
#[cfg_attr(optimized, inline(always))]
pub(super) fn prescaled(values: &[f32; BLOCK], prescale: f32) -> [f32; BLOCK] {
    let mut scaled = *values;
    scaled.iter_mut().for_each(|value| *value *= prescale);
    scaled
}
