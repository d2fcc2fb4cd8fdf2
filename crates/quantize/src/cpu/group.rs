//! Eight vectors at a time, which is what the passes over a rotated block keep in registers.

use super::lanes::{LANES, Lanes};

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

/// For each distance, a stage of butterflies between the vectors that are so far apart in an array
/// of up to 16.
macro_rules! butterflies {
    ($l:ident, $add:ident, $sub:ident, $vectors:ident; $($distance:literal)+) => {$(
        each!(v => if v & $distance == 0 && v < $vectors.len() {
            let (low, high) = (v % $vectors.len(), (v | $distance) % $vectors.len());
            let (a, b) = ($vectors[low], $vectors[high]);
            ($vectors[low], $vectors[high]) = ($l.$add(a, b), $l.$sub(a, b));
        }; 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14);
    )+};
}
pub(super) use butterflies;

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

#[cfg_attr(optimized, inline(always))]
pub(super) fn sum_of_lanes<L: Lanes>(l: L, mut sum: L::Vector) -> f32 {
    sum = l.add(sum, l.swap::<8>(sum));
    sum = l.add(sum, l.swap::<4>(sum));
    sum = l.add(sum, l.swap::<2>(sum));
    bytemuck::cast::<_, [f32; LANES]>(l.add(sum, l.swap::<1>(sum)))[0]
}
