//! Finds a tensor's largest magnitude.

use bytemuck::{Pod, cast_slice, pod_read_unaligned};

use super::lanes::Simd;
use super::tasks::{TASK, Tasks};
use crate::Element;
use crate::element::Float;

/// Without its sign, a float's bits have the order of its magnitude, and those of a NaN come last.
pub(super) fn largest<T: Element>(on: (Simd, Tasks), values: &[T]) -> f64 {
    let value: T = match size_of::<T>() {
        2 => largest_bits(on, values, |bits: u16| bits << 1 >> 1),
        4 => largest_bits(on, values, |bits: u32| bits << 1 >> 1),
        _ => largest_bits(on, values, |bits: u64| bits << 1 >> 1),
    };
    value.widen().as_f64()
}

fn largest_bits<T: Pod, B: Pod + Ord + Send + Sync>(
    (simd, tasks): (Simd, Tasks),
    values: &[T],
    without_sign: impl Fn(B) -> B + Sync,
) -> T {
    let bits: &[B] = cast_slice(values);
    let task = |range: std::ops::Range<usize>| {
        simd.run(
            #[cfg_attr(optimized, inline(always))]
            || {
                let mut largest = B::zeroed();
                for &bits in &bits[range.clone()] {
                    largest = largest.max(without_sign(bits));
                }
                largest
            },
        )
    };
    let largest = tasks.fold(0..bits.len(), TASK, &task, B::max);
    pod_read_unaligned(bytemuck::bytes_of(&largest))
}
