//! Values of 1, 2 or 4 bytes as they lie in memory, and their exponents.

use bytemuck::Pod;

use super::masks::SPAN;
use crate::ValueType;

/// A little-endian value at any address.
pub(super) trait Word: Pod + PartialEq {
    const BITS: u32 = 8 * size_of::<Self>() as u32;

    fn get(self) -> u32;
    /// Keeps the lowest bits.
    fn new(bits: u32) -> Self;
    /// The lowest byte after a shift. A shift in the value's own width fills vectors best.
    fn byte_at(self, shift: u32) -> u8;
}

macro_rules! word {
    ($($integer:ty),+) => {$(
        impl Word for [u8; size_of::<$integer>()] {
            #[inline(always)]
            fn get(self) -> u32 {
                <$integer>::from_le_bytes(self).into()
            }

            #[inline(always)]
            fn new(bits: u32) -> Self {
                (bits as $integer).to_le_bytes()
            }

            #[inline(always)]
            fn byte_at(self, shift: u32) -> u8 {
                <$integer>::from_le_bytes(self).wrapping_shr(shift) as u8
            }
        }
    )+};
}
word!(u8, u16, u32);

/// Where a value has its exponent.
#[derive(Clone, Copy)]
pub(super) struct Exponent {
    pub(super) shift: u32,
    pub(super) width: u32,
}

impl Exponent {
    pub(super) fn new(kind: ValueType) -> Self {
        let (shift, width) = kind.exponent();
        Self { shift, width }
    }

    #[inline(always)]
    pub(super) fn of(self, value: impl Word) -> u8 {
        value.byte_at(self.shift) & (u8::MAX >> (8 - self.width))
    }

    /// How often each exponent occurs among a few hundred of the values.
    pub(super) fn sample(self, values: &[impl Word]) -> [u16; 256] {
        let mut counts = [0; 256];
        for &value in sample(values) {
            counts[usize::from(self.of(value))] += 1;
        }
        counts
    }
}

/// An odd stride meets every column of the usual matrices.
pub(super) fn sample<W>(values: &[W]) -> impl Iterator<Item = &W> {
    values.iter().step_by((values.len() / 256) | 1)
}

/// The values of mask number `index`, filled up with zeros, and which of them there are.
#[cfg_attr(optimized, inline(always))]
pub(super) fn span<'a, W: Word>(
    values: &'a [W],
    index: usize,
    spare: &'a mut [W; SPAN],
) -> (&'a [W; SPAN], u64) {
    let rest = &values[index * SPAN..];
    if let Some(whole) = rest.first_chunk() {
        return (whole, u64::MAX);
    }
    spare[..rest.len()].copy_from_slice(rest);
    (spare, (1 << rest.len()) - 1)
}
