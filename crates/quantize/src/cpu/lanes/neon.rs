//! Sixteen lanes in four NEON registers.

use std::arch::aarch64::*;

use super::{Integers, Lanes, per_register};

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

#[inline]
#[target_feature(enable = "neon")]
fn negated_halves(a: int16x8_t, signs: int16x8_t) -> int16x8_t {
    vbslq_s16(vcltzq_s16(signs), vnegq_s16(a), a)
}

#[inline]
#[target_feature(enable = "neon")]
fn high_products(a: int16x8_t, b: int16x8_t) -> int16x8_t {
    vshrq_n_s16::<1>(vqdmulhq_s16(a, b))
}

#[inline]
#[target_feature(enable = "neon")]
fn packed_halves(a: int32x4_t, b: int32x4_t) -> int16x8_t {
    vqmovn_high_s32(vqmovn_s32(a), b)
}

#[inline]
#[target_feature(enable = "neon")]
fn weighed_bytes(a: uint16x8_t, weights: int16x8_t) -> int16x8_t {
    let low = vreinterpretq_s16_u16(vandq_u16(a, vdupq_n_u16(0xff)));
    let high = vreinterpretq_s16_u16(vshrq_n_u16::<8>(a));
    let low_weights = vshrq_n_s16::<8>(vshlq_n_s16::<8>(weights));
    vmlaq_s16(vmulq_s16(low, low_weights), high, vshrq_n_s16::<8>(weights))
}

#[inline]
#[target_feature(enable = "neon")]
fn weighed_halves(a: int16x8_t, weights: int16x8_t) -> int32x4_t {
    let low = vmull_s16(vget_low_s16(a), vget_low_s16(weights));
    vpaddq_s32(low, vmull_high_s16(a, weights))
}

#[inline]
#[target_feature(enable = "neon")]
fn unzipped<const DISTANCE: usize>(a: float32x4_t, b: float32x4_t) -> [float32x4_t; 2] {
    match DISTANCE {
        1 => [vtrn1q_f32(a, b), vtrn2q_f32(a, b)],
        _ => [
            vcombine_f32(vget_low_f32(a), vget_low_f32(b)),
            vcombine_f32(vget_high_f32(a), vget_high_f32(b)),
        ],
    }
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

    #[cfg_attr(optimized, inline(always))]
    fn unzip<const DISTANCE: usize>(self, a: Self::Vector, b: Self::Vector) -> [Self::Vector; 2] {
        match DISTANCE {
            4 => [[a[0], b[0], a[2], b[2]], [a[1], b[1], a[3], b[3]]],
            8 => [[a[0], a[1], b[0], b[1]], [a[2], a[3], b[2], b[3]]],
            _ => {
                let (mut firsts, mut seconds) = (a, b);
                for at in 0..4 {
                    // SAFETY: `self` proves that the processor has NEON.
                    [firsts[at], seconds[at]] = unsafe { unzipped::<DISTANCE>(a[at], b[at]) };
                }
                [firsts, seconds]
            }
        }
    }

    #[cfg_attr(optimized, inline(always))]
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

impl Integers for Neon {
    per_register! { 4
        sub_bits(a, b) = vsubq_u32;
        add_halves(a, b) = vaddq_s16;
        sub_halves(a, b) = vsubq_s16;
        to_integers(a) = vcvtnq_s32_f32;
        min_halves(a, b) = vminq_s16;
        max_halves(a, b) = vmaxq_s16;
        high_halves(a, b) = high_products;
        scale_halves(a, b) = vqrdmulhq_s16;
        pack_halves(a, b) = packed_halves;
        zip_low_halves(a, b) = vzip1q_s16;
        zip_high_halves(a, b) = vzip2q_s16;
        negate_halves(a, signs) = negated_halves;
        weigh_bytes(a, weights) = weighed_bytes;
        weigh_halves(a, weights) = weighed_halves;
        zip_low(a, b) = vzip1q_f32;
        zip_high(a, b) = vzip2q_f32;
    }
}
