//! Sixteen lanes in an array, for processors with none of the other sets.

use std::array::from_fn;

use super::{Kernel, LANES, Lanes};

#[derive(Clone, Copy)]
struct Portable;

/// Not inlined, to keep this rarely used copy of each kernel out of its caller.
#[inline(never)]
pub(super) fn run<K: Kernel>(kernel: K) -> K::Output {
    kernel.run(Portable)
}

macro_rules! per_lane {
    ($($name:ident($($arg:ident),+): $lane:ty = $operation:expr;)+) => {$(
        #[inline]
        fn $name(self, $($arg: Self::Vector),+) -> Self::Vector {
            from_fn(|lane| bytemuck::cast($operation($(bytemuck::cast::<u32, $lane>($arg[lane])),+)))
        }
    )+};
}

impl Lanes for Portable {
    type Vector = [u32; LANES];

    per_lane! {
        add(a, b): f32 = std::ops::Add::add;
        sub(a, b): f32 = std::ops::Sub::sub;
        mul(a, b): f32 = std::ops::Mul::mul;
        min(a, b): f32 = f32::min;
        max(a, b): f32 = f32::max;
        mul_add(a, b, c): f32 = crate::element::fused_multiply_add;
        and(a, b): u32 = std::ops::BitAnd::bitand;
        xor(a, b): u32 = std::ops::BitXor::bitxor;
        add_bits(a, b): u32 = u32::wrapping_add;
        mul_bits(a, b): u32 = u32::wrapping_mul;
        shift_left(a, by): u32 = u32::wrapping_shl;
        shift_right(a, by): u32 = u32::wrapping_shr;
    }

    #[inline]
    fn swap<const DISTANCE: usize>(self, a: Self::Vector) -> Self::Vector {
        from_fn(|lane| a[lane ^ DISTANCE])
    }

    #[inline]
    fn unzip<const DISTANCE: usize>(self, a: Self::Vector, b: Self::Vector) -> [Self::Vector; 2] {
        let source = |lane: usize| if lane & DISTANCE == 0 { &a } else { &b };
        [
            from_fn(|lane| source(lane)[lane & !DISTANCE]),
            from_fn(|lane| source(lane)[lane | DISTANCE]),
        ]
    }
}
