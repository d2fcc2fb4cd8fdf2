//! Sets of 64 values as the bits of a word, on each instruction set.

use super::words::{Exponent, Word};
use crate::lossless::class;

/// Values in a mask.
pub(super) const SPAN: usize = 64;

/// A value of an implementing type proves that the processor has its instructions.
pub(super) trait Masks: Copy {
    /// Runs `work` as a function of its own, so that its loops have the registers to themselves.
    /// `work` and all that it calls must be inlined, or they are compiled for no instruction set.
    fn apart<R>(self, work: impl FnOnce() -> R) -> R;
    /// The values that differ.
    fn differing<W: Word>(self, old: &[W; SPAN], new: &[W; SPAN]) -> u64;
    /// The three bits of each value's class, lowest first.
    fn classes<W: Word>(self, values: &[W; SPAN], exponent: Exponent, top: u8) -> [u64; 3];
    /// Sets the bytes of `mask` to `value`.
    fn fill(self, bytes: &mut [u8; SPAN], mask: u64, value: u8);
    /// The bits of `bits` that `mask` has, moved together.
    fn extract(self, bits: u64, mask: u64) -> u64;
    /// The lowest bits of `bits`, moved to those that `mask` has.
    fn deposit(self, bits: u64, mask: u64) -> u64;
}

/// Runs a block of code with [`Masks::apart`].
macro_rules! apart {
    ($masks:expr, $work:expr) => {
        $masks.apart(
            #[inline(always)]
            || $work,
        )
    };
}
pub(super) use apart;

/// The places of a mask's bits, lowest first.
#[cfg_attr(optimized, inline(always))]
pub(super) fn places(mut mask: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let place = (mask != 0).then_some(mask.trailing_zeros() as usize % SPAN);
        mask &= mask.wrapping_sub(1);
        place
    })
}

#[derive(Clone, Copy)]
pub(super) struct Portable;

/// One bit of each byte.
#[cfg_attr(optimized, inline(always))]
fn plane(bytes: &[u8; SPAN], bit: usize) -> u64 {
    bytes.as_chunks().0.iter().rfold(0, |high, &eight| {
        let bits = u64::from_le_bytes(eight) >> bit & 0x0101_0101_0101_0101;
        // The product has byte i's bit at place 56 + i.
        high << 8 | bits.wrapping_mul(0x0102_0408_1020_4080) >> 56
    })
}

impl Masks for Portable {
    #[inline(never)]
    fn apart<R>(self, work: impl FnOnce() -> R) -> R {
        work()
    }

    #[cfg_attr(optimized, inline(always))]
    fn differing<W: Word>(self, old: &[W; SPAN], new: &[W; SPAN]) -> u64 {
        plane(
            &std::array::from_fn(|at| u8::from(old[at].get() != new[at].get())),
            0,
        )
    }

    #[cfg_attr(optimized, inline(always))]
    fn classes<W: Word>(self, values: &[W; SPAN], exponent: Exponent, top: u8) -> [u64; 3] {
        let classes = std::array::from_fn(|at| class(top, exponent.of(values[at])));
        [plane(&classes, 0), plane(&classes, 1), plane(&classes, 2)]
    }

    #[cfg_attr(optimized, inline(always))]
    fn fill(self, bytes: &mut [u8; SPAN], mask: u64, value: u8) {
        places(mask).for_each(|place| bytes[place] = value);
    }

    #[cfg_attr(optimized, inline(always))]
    fn extract(self, bits: u64, mask: u64) -> u64 {
        (places(mask).enumerate()).fold(0, |low, (to, from)| low | (bits >> from & 1) << to)
    }

    #[cfg_attr(optimized, inline(always))]
    fn deposit(self, bits: u64, mask: u64) -> u64 {
        (places(mask).enumerate()).fold(0, |low, (from, to)| low | (bits >> from & 1) << to)
    }
}
