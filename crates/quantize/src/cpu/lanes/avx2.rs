//! Sixteen lanes in two AVX2 registers.

use std::arch::x86_64::*;

use super::{Integers, Kernel, Lanes, butterfly_signs, per_register};

#[derive(Clone, Copy, Debug)]
pub(in crate::cpu) struct Avx2(());

impl Avx2 {
    pub(super) fn detect() -> Option<Self> {
        (is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma")).then_some(Self(()))
    }

    #[inline]
    pub(super) fn run<K: Kernel>(self, kernel: K) -> K::Output {
        #[target_feature(enable = "avx2,fma")]
        fn enabled<K: Kernel>(lanes: Avx2, kernel: K) -> K::Output {
            kernel.run_with_integers(lanes)
        }
        // SAFETY: `self` proves that the processor has these features.
        unsafe { enabled(self, kernel) }
    }
}

#[inline]
#[target_feature(enable = "avx2")]
fn unzipped<const DISTANCE: usize>(a: __m256, b: __m256) -> [__m256; 2] {
    match DISTANCE {
        1 => [
            _mm256_blend_ps::<0b1010_1010>(a, _mm256_moveldup_ps(b)),
            _mm256_blend_ps::<0b1010_1010>(_mm256_movehdup_ps(a), b),
        ],
        2 => [
            _mm256_shuffle_ps::<0b01_00_01_00>(a, b),
            _mm256_shuffle_ps::<0b11_10_11_10>(a, b),
        ],
        _ => [
            _mm256_permute2f128_ps::<0x20>(a, b),
            _mm256_permute2f128_ps::<0x31>(a, b),
        ],
    }
}

impl Lanes for Avx2 {
    type Vector = [__m256; 2];
    const PARTS: usize = 2;

    per_register! { 2
        add(a, b) = _mm256_add_ps;
        sub(a, b) = _mm256_sub_ps;
        mul(a, b) = _mm256_mul_ps;
        min(a, b) = _mm256_min_ps;
        max(a, b) = _mm256_max_ps;
        mul_add(a, b, c) = _mm256_fmadd_ps;
        and(a, b) = _mm256_and_si256;
        xor(a, b) = _mm256_xor_si256;
        add_bits(a, b) = _mm256_add_epi32;
        mul_bits(a, b) = _mm256_mullo_epi32;
        shift_left(a, by) = _mm256_sllv_epi32;
        shift_right(a, by) = _mm256_srlv_epi32;
    }

    /// To load each quad into both halves of a register is free, and to swap those halves is slow.
    #[cfg_attr(optimized, inline(always))]
    fn load_butterfly(self, values: &[f32], at: usize) -> Self::Vector {
        let [a, b, c, d]: [[f32; 4]; 4] = bytemuck::cast(self.load(values, at));
        let signs = bytemuck::cast(const { butterfly_signs(4) });
        self.mul_add(
            bytemuck::cast([b, b, d, d]),
            signs,
            bytemuck::cast([a, a, c, c]),
        )
    }

    #[cfg_attr(optimized, inline(always))]
    fn unzip<const DISTANCE: usize>(self, a: Self::Vector, b: Self::Vector) -> [Self::Vector; 2] {
        if DISTANCE == 8 {
            return [[a[0], b[0]], [a[1], b[1]]];
        }
        // SAFETY: `self` proves that the processor has AVX2.
        let (low, high) = unsafe {
            (
                unzipped::<DISTANCE>(a[0], b[0]),
                unzipped::<DISTANCE>(a[1], b[1]),
            )
        };
        [[low[0], high[0]], [low[1], high[1]]]
    }

    #[cfg_attr(optimized, inline(always))]
    fn swap<const DISTANCE: usize>(self, [a, b]: Self::Vector) -> Self::Vector {
        // SAFETY: `self` proves that the processor has AVX2.
        unsafe {
            match DISTANCE {
                1 => [
                    _mm256_permute_ps::<0b10_11_00_01>(a),
                    _mm256_permute_ps::<0b10_11_00_01>(b),
                ],
                2 => [
                    _mm256_permute_ps::<0b01_00_11_10>(a),
                    _mm256_permute_ps::<0b01_00_11_10>(b),
                ],
                4 => [
                    _mm256_permute2f128_ps::<1>(a, a),
                    _mm256_permute2f128_ps::<1>(b, b),
                ],
                _ => [b, a],
            }
        }
    }
}

impl Integers for Avx2 {
    per_register! { 2
        sub_bits(a, b) = _mm256_sub_epi32;
        add_halves(a, b) = _mm256_add_epi16;
        sub_halves(a, b) = _mm256_sub_epi16;
        to_integers(a) = _mm256_cvtps_epi32;
        min_halves(a, b) = _mm256_min_epi16;
        max_halves(a, b) = _mm256_max_epi16;
        high_halves(a, b) = _mm256_mulhi_epi16;
        scale_halves(a, b) = _mm256_mulhrs_epi16;
        pack_halves(a, b) = _mm256_packs_epi32;
        zip_low_halves(a, b) = _mm256_unpacklo_epi16;
        zip_high_halves(a, b) = _mm256_unpackhi_epi16;
        negate_halves(a, signs) = _mm256_sign_epi16;
        weigh_bytes(a, weights) = _mm256_maddubs_epi16;
        weigh_halves(a, weights) = _mm256_madd_epi16;
        zip_low(a, b) = _mm256_unpacklo_ps;
        zip_high(a, b) = _mm256_unpackhi_ps;
    }
}
