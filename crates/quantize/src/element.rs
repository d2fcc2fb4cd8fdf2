//! The types that can be packed, and the two that arithmetic is done in.

use std::fmt::{self, Debug};
use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Shl, Shr, Sub};

use bytemuck::Pod;
use half::{bf16, f16, slice::HalfFloatSliceExt};

use crate::cuda_traits::{DeviceRepr, ValidAsZeroBits};

/// `a * b + c`, rounded once. On Windows `f32::mul_add` calls the C library, and MinGW's rounds
/// more than once, which would give other decoded bits than on any other system.
#[inline]
pub(crate) fn fused_multiply_add(a: f32, b: f32, c: f32) -> f32 {
    #[cfg(windows)]
    return libm::fmaf(a, b, c);
    #[cfg(not(windows))]
    return a.mul_add(b, c);
}

/// An [`Element`] as a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ElementType {
    /// IEEE half precision.
    F16,
    /// bfloat16.
    Bf16,
    /// IEEE single precision.
    F32,
    /// IEEE double precision.
    F64,
}

impl ElementType {
    /// Bytes in one value.
    pub const fn size(self) -> usize {
        match self {
            Self::F16 | Self::Bf16 => 2,
            Self::F32 => 4,
            Self::F64 => 8,
        }
    }

    /// Its name in Rust.
    pub const fn name(self) -> &'static str {
        match self {
            Self::F16 => "f16",
            Self::Bf16 => "bf16",
            Self::F32 => "f32",
            Self::F64 => "f64",
        }
    }
}

impl fmt::Display for ElementType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A type whose values can be packed: `f32`, `f64`, [`f16`](struct@f16) or [`bf16`].
///
/// It is sealed. The methods of its unlisted supertraits are no part of the interface.
pub trait Element:
    Pod + Debug + Default + PartialOrd + Send + Sync + DeviceRepr + ValidAsZeroBits + Convert
{
    /// The type of its residuals and sums: f64 for f64, and f32 for the others.
    type Wide: Wide;
    /// The type as a value.
    const TYPE: ElementType;

    /// The same number in the wide type.
    fn widen(self) -> Self::Wide;

    /// The nearest value of this type. A finite number stays finite.
    fn narrow(wide: Self::Wide) -> Self;
}

/// A type that residuals and sums are kept in: `f32` or `f64`. It is sealed, as [`Element`] is.
pub trait Wide: Element<Wide = Self> + Float {}

impl Wide for f32 {}
impl Wide for f64 {}

/// Seals [`Element`], and lets a type convert slices faster than one value at a time.
pub trait Convert: Sized {
    #[inline(always)]
    fn widen_all(values: &[Self], wide: &mut [Self::Wide])
    where
        Self: Element,
    {
        for (wide, value) in wide.iter_mut().zip(values) {
            *wide = value.widen();
        }
    }

    /// May overwrite `wide`.
    #[inline(always)]
    fn narrow_all(wide: &mut [Self::Wide], values: &mut [Self])
    where
        Self: Element,
    {
        for (value, &wide) in values.iter_mut().zip(&*wide) {
            *value = Self::narrow(wide);
        }
    }
}

impl Convert for f32 {}
impl Convert for f64 {}
impl Convert for bf16 {}

impl Convert for f16 {
    #[inline(always)]
    fn widen_all(values: &[Self], wide: &mut [f32]) {
        values.convert_to_f32_slice(wide);
    }

    #[inline(always)]
    fn narrow_all(wide: &mut [f32], values: &mut [Self]) {
        for wide in &mut *wide {
            *wide = saturate(*wide, Self::MAX.to_f32_const());
        }
        values.convert_from_f32_slice(wide);
    }
}

/// Clamps a finite value to `limit`. An infinity or a NaN passes through, so that an overflow in
/// the caller's own arithmetic stays visible.
#[inline(always)]
fn saturate(value: f32, limit: f32) -> f32 {
    let beyond = (value.abs() > limit) & (value.abs() < f32::INFINITY);
    if beyond { limit.copysign(value) } else { value }
}

impl Element for f16 {
    type Wide = f32;
    const TYPE: ElementType = ElementType::F16;

    fn widen(self) -> f32 {
        self.to_f32()
    }

    fn narrow(wide: f32) -> Self {
        Self::from_f32(saturate(wide, Self::MAX.to_f32_const()))
    }
}

// Written without branches, unlike half's conversions, so that loops over them vectorise.
impl Element for bf16 {
    type Wide = f32;
    const TYPE: ElementType = ElementType::Bf16;

    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }

    #[inline(always)]
    fn narrow(wide: f32) -> Self {
        let bits = saturate(wide, Self::MAX.widen()).to_bits();
        let nearest_even = bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16;
        Self::from_bits(if wide.is_nan() {
            0x7fc0
        } else {
            nearest_even as u16
        })
    }
}

/// The arithmetic that CNTK's codecs do in either precision.
pub trait Float:
    Pod + PartialOrd + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    /// An unsigned integer of the same size, which holds codes.
    type Word: Pod
        + Send
        + Sync
        + From<u32>
        + BitAnd<Output = Self::Word>
        + BitOr<Output = Self::Word>
        + BitXor<Output = Self::Word>
        + Shl<usize, Output = Self::Word>
        + Shr<usize, Output = Self::Word>;
    const ZERO: Self;
    /// The power of two from which floats are 1 apart. Adding it to a small number rounds that to
    /// a whole one, which can then be read from the low bits of the sum.
    const WHOLE: Self;

    fn of(value: f64) -> Self;
    fn as_f64(self) -> f64;
    fn root(self) -> Self;
    fn round_down(self) -> Self;
    fn finite(self) -> bool;
    /// The product, or the largest number if a finite one would overflow.
    fn saturating_mul(self, factor: f32) -> Self;

    #[inline(always)]
    fn finite_or_zero(self) -> Self {
        if self.finite() { self } else { Self::ZERO }
    }

    #[inline(always)]
    fn word(self) -> Self::Word {
        bytemuck::cast(self)
    }

    #[inline(always)]
    fn of_word(word: Self::Word) -> Self {
        bytemuck::cast(word)
    }
}

macro_rules! wide {
    ($float:ty, $word:ty, $type:ident) => {
        impl Element for $float {
            type Wide = Self;
            const TYPE: ElementType = ElementType::$type;

            #[inline(always)]
            fn widen(self) -> Self {
                self
            }

            #[inline(always)]
            fn narrow(wide: Self) -> Self {
                wide
            }
        }

        impl Float for $float {
            type Word = $word;
            const ZERO: Self = 0.0;
            const WHOLE: Self = 1.0 / Self::EPSILON;

            #[inline(always)]
            fn of(value: f64) -> Self {
                value as Self
            }

            #[inline(always)]
            fn as_f64(self) -> f64 {
                self.into()
            }

            #[inline(always)]
            fn root(self) -> Self {
                self.sqrt()
            }

            #[inline(always)]
            fn round_down(self) -> Self {
                self.floor()
            }

            #[inline(always)]
            fn finite(self) -> bool {
                self.abs() < Self::INFINITY
            }

            #[inline(always)]
            fn saturating_mul(self, factor: f32) -> Self {
                let product = self * Self::from(factor);
                // Just below the bits of an infinity are those of the largest number.
                let overflows = (product.abs() == Self::INFINITY) & (product != self);
                Self::from_bits(product.to_bits() - <$word>::from(overflows))
            }
        }
    };
}

wide!(f32, u32, F32);
wide!(f64, u64, F64);

#[cfg(target_endian = "big")]
compile_error!("packed buffers are little-endian, and are read and written in place");
