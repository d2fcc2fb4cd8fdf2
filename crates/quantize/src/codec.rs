//! The codecs, their names and their widths.

use std::{fmt, mem::discriminant, str::FromStr};

use crate::{ElementType, Error, Result};

/// Values in a block of the rotated codecs. `exact` is cut into blocks of this size too.
pub(crate) const BLOCK: usize = 1024;

/// A way to pack values. Its name parses in any letter case.
///
/// ```
/// use quantize::Codec;
/// assert_eq!("CNTK1-mean".parse::<Codec>()?, Codec::Cntk1Mean);
/// assert_eq!(Codec::default().to_string(), "rot4");
/// # Ok::<(), quantize::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Codec {
    /// Rotated and unbiased, 1 bit a value.
    Rot1,
    /// Rotated and unbiased, 2 bits a value.
    Rot2,
    /// Rotated and unbiased, 4 bits a value.
    #[default]
    Rot4,
    /// Rotated and unbiased, 8 bits a value.
    Rot8,
    /// CNTK's 1 bit, split at zero.
    Cntk1,
    /// CNTK's 1 bit, split at the column's mean.
    Cntk1Mean,
    /// CNTK's 2 bits.
    Cntk2,
    /// CNTK's 4 bits.
    Cntk4,
    /// CNTK's 8 bits.
    Cntk8,
    /// CNTK's 16 bits.
    Cntk16,
    /// CNTK's 32 bits, which is lossless except for f64.
    Cntk32,
    /// CNTK's 64 bits: lossless, and for f64 only.
    Cntk64,
    /// The values unchanged, as f32 or f64.
    Exact,
    // New variants go last, because callers can see the discriminants.
    /// Rotated and unbiased, 3 bits a value.
    Rot3,
    /// Rotated and unbiased, 5 bits a value.
    Rot5,
    /// Rotated and unbiased, 6 bits a value.
    Rot6,
}

/// Codecs of one family cut a tensor at the same places and share their kernels.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Family {
    Rot(Width),
    Cntk { bits: u32 },
    Exact,
}

impl Family {
    /// Whether the two are the same family, whatever their widths.
    pub(crate) fn is_like(self, other: Self) -> bool {
        discriminant(&self) == discriminant(&other)
    }

    /// Whether a tensor is cut into blocks. Otherwise it is cut into columns.
    pub(crate) fn has_blocks(self) -> bool {
        match self {
            Self::Rot(_) | Self::Exact => true,
            Self::Cntk { .. } => false,
        }
    }
}

/// The width of a rotated codec. Match it without a wildcard, so that the compiler finds every
/// place that a new width must be added to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Width {
    One = 1,
    Two = 2,
    Three = 3,
    Four = 4,
    Five = 5,
    Six = 6,
    Eight = 8,
}

impl Width {
    #[inline(always)]
    pub(crate) const fn bits(self) -> usize {
        self as usize
    }

    /// The distance between even levels that loses least on a Gaussian of RMS 1. One bit has
    /// none, because it keeps only the sign.
    ///
    /// Five and six bits are a little off their best steps, 0.1881 and 0.1041. A block with one
    /// spike rotates to points that are 1/8 apart. Those steps are close to 3/2 and 5/6 of that,
    /// so the same few rounding errors would repeat, and bias the block's small values.
    #[inline(always)]
    pub(crate) const fn step(self) -> Option<f32> {
        match self {
            Self::One => None,
            Self::Two => Some(0.9957),
            Self::Three => Some(0.586),
            Self::Four => Some(0.3352),
            Self::Five => Some(0.195),
            Self::Six => Some(0.105),
            Self::Eight => Some(0.0308),
        }
    }

    /// How many bytes of each column lie in a block's first plane, and how many in its second. The
    /// 8 codes of a column make one integer, which is split into two parts of sizes that vectors
    /// can load. Its low bytes go to the first plane.
    #[inline(always)]
    pub(crate) const fn plane_bytes(self) -> [usize; 2] {
        match self {
            Self::One => [1, 0],
            Self::Two => [2, 0],
            Self::Three => [2, 1],
            Self::Four => [4, 0],
            Self::Five => [4, 1],
            Self::Six => [4, 2],
            Self::Eight => [4, 4],
        }
    }

    /// Bytes in a block's scale and codes.
    #[inline(always)]
    pub(crate) const fn block_bytes(self) -> usize {
        size_of::<f32>() + BLOCK / 8 * self.bits()
    }
}

impl Codec {
    /// Every codec.
    pub const ALL: &[Self] = &[
        Self::Rot1,
        Self::Rot2,
        Self::Rot3,
        Self::Rot4,
        Self::Rot5,
        Self::Rot6,
        Self::Rot8,
        Self::Cntk1,
        Self::Cntk1Mean,
        Self::Cntk2,
        Self::Cntk4,
        Self::Cntk8,
        Self::Cntk16,
        Self::Cntk32,
        Self::Cntk64,
        Self::Exact,
    ];

    #[inline]
    const fn facts(self) -> (&'static str, Family) {
        match self {
            Self::Rot1 => ("rot1", Family::Rot(Width::One)),
            Self::Rot2 => ("rot2", Family::Rot(Width::Two)),
            Self::Rot3 => ("rot3", Family::Rot(Width::Three)),
            Self::Rot4 => ("rot4", Family::Rot(Width::Four)),
            Self::Rot5 => ("rot5", Family::Rot(Width::Five)),
            Self::Rot6 => ("rot6", Family::Rot(Width::Six)),
            Self::Rot8 => ("rot8", Family::Rot(Width::Eight)),
            Self::Cntk1 => ("cntk1", Family::Cntk { bits: 1 }),
            Self::Cntk1Mean => ("cntk1-mean", Family::Cntk { bits: 1 }),
            Self::Cntk2 => ("cntk2", Family::Cntk { bits: 2 }),
            Self::Cntk4 => ("cntk4", Family::Cntk { bits: 4 }),
            Self::Cntk8 => ("cntk8", Family::Cntk { bits: 8 }),
            Self::Cntk16 => ("cntk16", Family::Cntk { bits: 16 }),
            Self::Cntk32 => ("cntk32", Family::Cntk { bits: 32 }),
            Self::Cntk64 => ("cntk64", Family::Cntk { bits: 64 }),
            Self::Exact => ("exact", Family::Exact),
        }
    }

    /// The name that the commands and packed files use.
    pub const fn name(self) -> &'static str {
        self.facts().0
    }

    /// Bits in one code, or `None` for `exact`, whose width is that of its values.
    pub const fn bits(self) -> Option<u32> {
        match self.family() {
            Family::Rot(width) => Some(width.bits() as u32),
            Family::Cntk { bits } => Some(bits),
            Family::Exact => None,
        }
    }

    /// Whether this is one of the unbiased codecs, which take a seed and need no residual.
    pub const fn is_rotated(self) -> bool {
        matches!(self.family(), Family::Rot(_))
    }

    /// Whether this is one of CNTK's codecs, which ignore the seed and want a residual.
    pub const fn is_cntk(self) -> bool {
        matches!(self.family(), Family::Cntk { .. })
    }

    /// Whether a tensor whose largest magnitude is `largest` comes back with no more than the
    /// codec's usual error. [`Cpu::largest`](crate::Cpu::largest) finds that magnitude.
    ///
    /// A lossy codec cannot carry a NaN, an infinity, or the type's own limit, which masks use in
    /// place of an infinity. Nor can it carry values whose arithmetic would overflow or vanish.
    pub fn carries(self, element: ElementType, largest: f64) -> bool {
        let powers_of_two = |low: i32, high: i32| 2_f64.powi(low)..2_f64.powi(high);
        let range = match (self.family(), element) {
            (Family::Exact, _) => return true,
            (_, ElementType::F16) => 0.0..half::f16::MAX.to_f64(),
            // These compute in f32, whatever the type.
            (Family::Rot(_), _) => powers_of_two(-110, 120),
            // These sum squares in the wide type, and take a span under 1e-36 for none.
            (Family::Cntk { .. }, ElementType::F64) => powers_of_two(-110, 480),
            (Family::Cntk { .. }, _) => powers_of_two(-56, 48),
        };
        largest == 0.0 || range.contains(&largest)
    }

    #[inline]
    pub(crate) const fn family(self) -> Family {
        self.facts().1
    }

    /// Bits in one code, where values are computed in `word_bytes` bytes.
    #[inline]
    pub(crate) fn code_bits(self, word_bytes: usize) -> usize {
        self.bits().map_or(8 * word_bytes, |bits| bits as usize)
    }
}

impl fmt::Display for Codec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Codec {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let found = Self::ALL
            .iter()
            .find(|codec| codec.name().eq_ignore_ascii_case(name.trim()));
        found.copied().ok_or_else(|| Error::UnknownCodec {
            name: name.to_owned(),
        })
    }
}
