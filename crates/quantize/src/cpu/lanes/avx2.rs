//! Sixteen lanes in two AVX2 registers.

use std::arch::x86_64::*;

use super::{Kernel, Lanes, per_register};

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
            kernel.run(lanes)
        }
        // SAFETY: `self` proves that the processor has these features.
        unsafe { enabled(self, kernel) }
    }
}

impl Lanes for Avx2 {
    type Vector = [__m256; 2];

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

    #[inline(always)]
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
