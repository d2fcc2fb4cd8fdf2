//! Sixteen lanes in one AVX-512 register.

use std::arch::x86_64::*;

use super::{Integers, Kernel, LANES, Lanes, per_register};

#[derive(Clone, Copy, Debug)]
pub(in crate::cpu) struct Avx512(());

impl Avx512 {
    pub(super) fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl");
        present.then_some(Self(()))
    }

    #[inline]
    pub(super) fn run<K: Kernel>(self, kernel: K) -> K::Output {
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
        fn enabled<K: Kernel>(lanes: Avx512, kernel: K) -> K::Output {
            kernel.run_with_integers(lanes)
        }
        // SAFETY: `self` proves that the processor has these features.
        unsafe { enabled(self, kernel) }
    }
}

/// The lane that each lane of an unzip's two results is taken from, where those of `b` follow those of `a`.
const fn unzip_sources(distance: usize) -> [[u32; LANES]; 2] {
    let (mut sources, mut lane) = ([[0; LANES]; 2], 0);
    while lane < LANES {
        let first = if lane & distance == 0 {
            lane
        } else {
            LANES + lane - distance
        };
        (sources[0][lane], sources[1][lane]) = (first as u32, (first + distance) as u32);
        lane += 1;
    }
    sources
}

#[inline]
#[target_feature(enable = "avx512bw")]
fn negated_halves(a: __m512i, signs: __m512i) -> __m512i {
    _mm512_mask_sub_epi16(a, _mm512_movepi16_mask(signs), _mm512_setzero_si512(), a)
}

impl Lanes for Avx512 {
    type Vector = [__m512; 1];

    per_register! { 1
        add(a, b) = _mm512_add_ps;
        sub(a, b) = _mm512_sub_ps;
        mul(a, b) = _mm512_mul_ps;
        min(a, b) = _mm512_min_ps;
        max(a, b) = _mm512_max_ps;
        mul_add(a, b, c) = _mm512_fmadd_ps;
        and(a, b) = _mm512_and_si512;
        xor(a, b) = _mm512_xor_si512;
        add_bits(a, b) = _mm512_add_epi32;
        mul_bits(a, b) = _mm512_mullo_epi32;
        shift_left(a, by) = _mm512_sllv_epi32;
        shift_right(a, by) = _mm512_srlv_epi32;
    }

    #[cfg_attr(optimized, inline(always))]
    fn unzip<const DISTANCE: usize>(
        self,
        [a]: Self::Vector,
        [b]: Self::Vector,
    ) -> [Self::Vector; 2] {
        let [firsts, seconds] = bytemuck::cast(const { unzip_sources(DISTANCE) });
        // SAFETY: `self` proves that the processor has AVX-512.
        unsafe {
            if DISTANCE == 8 {
                return [
                    [_mm512_shuffle_f32x4::<0b01_00_01_00>(a, b)],
                    [_mm512_shuffle_f32x4::<0b11_10_11_10>(a, b)],
                ];
            }
            [
                [_mm512_permutex2var_ps(a, firsts, b)],
                [_mm512_permutex2var_ps(a, seconds, b)],
            ]
        }
    }

    #[cfg_attr(optimized, inline(always))]
    fn swap<const DISTANCE: usize>(self, [a]: Self::Vector) -> Self::Vector {
        // SAFETY: `self` proves that the processor has AVX-512.
        [unsafe {
            match DISTANCE {
                1 => _mm512_permute_ps::<0b10_11_00_01>(a),
                2 => _mm512_permute_ps::<0b01_00_11_10>(a),
                4 => _mm512_shuffle_f32x4::<0b10_11_00_01>(a, a),
                _ => _mm512_shuffle_f32x4::<0b01_00_11_10>(a, a),
            }
        }]
    }
}

impl Integers for Avx512 {
    per_register! { 1
        sub_bits(a, b) = _mm512_sub_epi32;
        add_halves(a, b) = _mm512_add_epi16;
        sub_halves(a, b) = _mm512_sub_epi16;
        to_integers(a) = _mm512_cvtps_epi32;
        min_halves(a, b) = _mm512_min_epi16;
        max_halves(a, b) = _mm512_max_epi16;
        high_halves(a, b) = _mm512_mulhi_epi16;
        scale_halves(a, b) = _mm512_mulhrs_epi16;
        pack_halves(a, b) = _mm512_packs_epi32;
        zip_low_halves(a, b) = _mm512_unpacklo_epi16;
        zip_high_halves(a, b) = _mm512_unpackhi_epi16;
        negate_halves(a, signs) = negated_halves;
        weigh_bytes(a, weights) = _mm512_maddubs_epi16;
        weigh_halves(a, weights) = _mm512_madd_epi16;
        zip_low(a, b) = _mm512_unpacklo_ps;
        zip_high(a, b) = _mm512_unpackhi_ps;
    }
}
