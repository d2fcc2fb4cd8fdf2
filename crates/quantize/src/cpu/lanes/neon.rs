//! Sixteen lanes in four NEON registers.

use std::arch::aarch64::*;

use super::{Lanes, per_register};

#[derive(Clone, Copy, Debug)]
pub(in crate::cpu) struct Neon(());

impl Neon {
    pub(super) fn detect() -> Option<Self> {
        std::arch::is_aarch64_feature_detected!("neon").then_some(Self(()))
    }
}

#[inline]
#[target_feature(enable = "neon")]
fn fused(a: float32x4_t, b: float32x4_t, c: float32x4_t) -> float32x4_t {
    vfmaq_f32(c, a, b)
}

#[inline]
#[target_feature(enable = "neon")]
fn shifted_right(a: uint32x4_t, by: int32x4_t) -> uint32x4_t {
    vshlq_u32(a, vnegq_s32(by))
}

#[inline]
#[target_feature(enable = "neon")]
fn halves_swapped(a: float32x4_t) -> float32x4_t {
    vextq_f32::<2>(a, a)
}

impl Lanes for Neon {
    type Vector = [float32x4_t; 4];

    per_register! { 4
        add(a, b) = vaddq_f32;
        sub(a, b) = vsubq_f32;
        mul(a, b) = vmulq_f32;
        min(a, b) = vminq_f32;
        max(a, b) = vmaxq_f32;
        mul_add(a, b, c) = fused;
        and(a, b) = vandq_u32;
        xor(a, b) = veorq_u32;
        add_bits(a, b) = vaddq_u32;
        mul_bits(a, b) = vmulq_u32;
        shift_left(a, by) = vshlq_u32;
        shift_right(a, by) = shifted_right;
    }

    #[inline(always)]
    fn swap<const DISTANCE: usize>(self, [a, b, c, d]: Self::Vector) -> Self::Vector {
        // SAFETY: `self` proves that the processor has NEON.
        unsafe {
            match DISTANCE {
                1 => [
                    vrev64q_f32(a),
                    vrev64q_f32(b),
                    vrev64q_f32(c),
                    vrev64q_f32(d),
                ],
                2 => [
                    halves_swapped(a),
                    halves_swapped(b),
                    halves_swapped(c),
                    halves_swapped(d),
                ],
                4 => [b, a, d, c],
                _ => [c, d, a, b],
            }
        }
    }
}
