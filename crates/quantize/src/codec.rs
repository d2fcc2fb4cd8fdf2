//! The codecs, their names and their widths.

use std::{fmt, str::FromStr};

use crate::{Error, Result};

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
}

/// Codecs of one family cut a tensor at the same places and share their kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Family {
    Rot,
    Cntk,
    Exact,
}

impl Codec {
    /// Every codec.
    pub const ALL: &[Self] = &[
        Self::Rot1,
        Self::Rot2,
        Self::Rot4,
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
    const fn facts(self) -> (&'static str, Family, Option<u32>) {
        match self {
            Self::Rot1 => ("rot1", Family::Rot, Some(1)),
            Self::Rot2 => ("rot2", Family::Rot, Some(2)),
            Self::Rot4 => ("rot4", Family::Rot, Some(4)),
            Self::Rot8 => ("rot8", Family::Rot, Some(8)),
            Self::Cntk1 => ("cntk1", Family::Cntk, Some(1)),
            Self::Cntk1Mean => ("cntk1-mean", Family::Cntk, Some(1)),
            Self::Cntk2 => ("cntk2", Family::Cntk, Some(2)),
            Self::Cntk4 => ("cntk4", Family::Cntk, Some(4)),
            Self::Cntk8 => ("cntk8", Family::Cntk, Some(8)),
            Self::Cntk16 => ("cntk16", Family::Cntk, Some(16)),
            Self::Cntk32 => ("cntk32", Family::Cntk, Some(32)),
            Self::Cntk64 => ("cntk64", Family::Cntk, Some(64)),
            Self::Exact => ("exact", Family::Exact, None),
        }
    }

    /// The name that the commands and packed files use.
    pub const fn name(self) -> &'static str {
        self.facts().0
    }

    /// Bits in one code, or `None` for `exact`, whose width is that of its values.
    pub const fn bits(self) -> Option<u32> {
        self.facts().2
    }

    /// Whether this is one of the unbiased codecs, which take a seed and need no residual.
    pub const fn is_rotated(self) -> bool {
        matches!(self.family(), Family::Rot)
    }

    /// Whether this is one of CNTK's codecs, which ignore the seed and want a residual.
    pub const fn is_cntk(self) -> bool {
        matches!(self.family(), Family::Cntk)
    }

    #[inline]
    pub(crate) const fn family(self) -> Family {
        self.facts().1
    }

    /// Bits in one code, where values are computed in `word_bytes` bytes.
    #[inline]
    pub(crate) fn width(self, word_bytes: usize) -> usize {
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
