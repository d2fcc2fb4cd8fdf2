//! Masks with AVX2, and the instructions on bits that came with it.

use std::arch::x86_64::*;

use super::masks::{Masks, SPAN};
use super::words::{Exponent, Word};

#[derive(Clone, Copy)]
pub(super) struct X86(());

impl X86 {
    pub(super) fn detect() -> Option<Self> {
        let has_all = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("bmi1")
            && is_x86_feature_detected!("bmi2")
            && is_x86_feature_detected!("lzcnt")
            && is_x86_feature_detected!("popcnt");
        has_all.then_some(Self(()))
    }

    /// One byte for each of 32 values. `part` gives their registers, with each value's result in
    /// its own lane as a number from -128 to 127.
    #[cfg_attr(optimized, inline(always))]
    fn narrowed<W: Word>(self, part: impl Fn(usize) -> __m256i) -> __m256i {
        // SAFETY: `self` proves that the processor has these instructions.
        unsafe {
            match size_of::<W>() {
                1 => part(0),
                2 => {
                    _mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_packs_epi16(part(0), part(1)))
                }
                _ => {
                    let low = _mm256_packs_epi32(part(0), part(1));
                    let bytes = _mm256_packs_epi16(low, _mm256_packs_epi32(part(2), part(3)));
                    _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7))
                }
            }
        }
    }
}

/// Register number `index` of one half of the values.
#[cfg_attr(optimized, inline(always))]
fn register<W: Word>(values: &[W; SPAN], half: usize, index: usize) -> __m256i {
    let start = 32 * (half * size_of::<W>() + index);
    bytemuck::pod_read_unaligned(&bytemuck::bytes_of(values)[start..start + 32])
}

impl Masks for X86 {
    #[cfg_attr(optimized, inline(always))]
    fn apart<R>(self, work: impl FnOnce() -> R) -> R {
        #[inline(never)]
        #[target_feature(enable = "avx2,bmi1,bmi2,lzcnt,popcnt")]
        fn enabled<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: `self` proves that the processor has these features.
        unsafe { enabled(work) }
    }

    #[cfg_attr(optimized, inline(always))]
    fn differing<W: Word>(self, old: &[W; SPAN], new: &[W; SPAN]) -> u64 {
        let mut equal = 0;
        for half in 0..2 {
            // SAFETY: `self` proves that the processor has these instructions.
            let bits = unsafe {
                _mm256_movemask_epi8(self.narrowed::<W>(
                    #[inline(always)]
                    |index| {
                        let (old, new) = (register(old, half, index), register(new, half, index));
                        match size_of::<W>() {
                            1 => _mm256_cmpeq_epi8(old, new),
                            2 => _mm256_cmpeq_epi16(old, new),
                            _ => _mm256_cmpeq_epi32(old, new),
                        }
                    },
                ))
            };
            equal |= u64::from(bits as u32) << (32 * half);
        }
        !equal
    }

    #[cfg_attr(optimized, inline(always))]
    fn classes<W: Word>(self, values: &[W; SPAN], exponent: Exponent, top: u8) -> [u64; 3] {
        let mut planes = [0; 3];
        for half in 0..2 {
            // SAFETY: `self` proves that the processor has these instructions.
            let bits = unsafe {
                // Each value's exponent goes to its lowest byte, and the other bytes become zeros.
                let shift = _mm256_set1_epi32(exponent.shift as i32);
                let lows = (u32::MAX / (u32::MAX >> (32 - W::BITS))) as i32;
                let each = |byte: u8| lows.wrapping_mul(byte.into());
                let mask = _mm256_set1_epi32(each(u8::MAX >> (8 - exponent.width)));
                let (top, most) = (_mm256_set1_epi32(each(top)), _mm256_set1_epi8(15));
                let below_top = self.narrowed::<W>(
                    #[inline(always)]
                    |index| {
                        let shifted = _mm256_srlv_epi32(register(values, half, index), shift);
                        let exponents = _mm256_and_si256(shifted, mask);
                        _mm256_min_epu8(_mm256_subs_epu8(top, exponents), most)
                    },
                );
                [
                    _mm256_movemask_epi8(_mm256_slli_epi16::<6>(below_top)),
                    _mm256_movemask_epi8(_mm256_slli_epi16::<5>(below_top)),
                    _mm256_movemask_epi8(_mm256_slli_epi16::<4>(below_top)),
                ]
            };
            for plane in 0..3 {
                planes[plane] |= u64::from(bits[plane] as u32) << (32 * half);
            }
        }
        planes
    }

    #[cfg_attr(optimized, inline(always))]
    fn fill(self, bytes: &mut [u8; SPAN], mask: u64, value: u8) {
        const ONES: i64 = 0x0101_0101_0101_0101;
        let mut halves: [__m256i; 2] = bytemuck::cast(*bytes);
        for (index, half) in halves.iter_mut().enumerate() {
            // SAFETY: `self` proves that the processor has these instructions.
            *half = unsafe {
                // Each byte gets the byte of the mask that has its bit, and tests that bit.
                let own = _mm256_set1_epi64x(0x8040_2010_0804_0201_u64 as i64);
                let source = _mm256_setr_epi64x(0, ONES, 2 * ONES, 3 * ONES);
                let word = _mm256_set1_epi32((mask >> (32 * index)) as i32);
                let bits = _mm256_and_si256(_mm256_shuffle_epi8(word, source), own);
                let is_set = _mm256_cmpeq_epi8(bits, own);
                _mm256_blendv_epi8(*half, _mm256_set1_epi8(value as i8), is_set)
            };
        }
        *bytes = bytemuck::cast(halves);
    }

    #[cfg_attr(optimized, inline(always))]
    fn extract(self, bits: u64, mask: u64) -> u64 {
        // SAFETY: `self` proves that the processor has this instruction.
        unsafe { _pext_u64(bits, mask) }
    }

    #[cfg_attr(optimized, inline(always))]
    fn deposit(self, bits: u64, mask: u64) -> u64 {
        // SAFETY: `self` proves that the processor has this instruction.
        unsafe { _pdep_u64(bits, mask) }
    }
}
