//! What the lossless codec's paths share: the types of its values, and the frame around its blocks.

use crate::{Error, Result};

/// Values in a block. Blocks are coded apart from each other.
pub(crate) const BLOCK: usize = 1 << 16;
/// A changed value is coded with others whose old exponents are alike, in one of these classes.
pub(crate) const CLASSES: usize = 8;
/// The order of the Exp-Golomb code for the size of a subset.
pub(crate) const COUNT_ORDER: u32 = 4;

/// What the bytes of a tensor hold, for [`Cpu::encode_lossless`](crate::Cpu::encode_lossless).
///
/// Any bit pattern comes back whole with any of these. The right one makes the result smaller.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ValueType {
    /// Anything that is none of the others.
    Bytes,
    /// Floats of 8 bits with 4 for the exponent.
    F8E4M3,
    /// Floats of 8 bits with 5 for the exponent.
    F8E5M2,
    /// IEEE half precision.
    F16,
    /// bfloat16.
    Bf16,
    /// IEEE single precision.
    F32,
}

impl ValueType {
    /// The bytes of one value.
    pub fn size(self) -> usize {
        match self {
            Self::Bytes | Self::F8E4M3 | Self::F8E5M2 => 1,
            Self::F16 | Self::Bf16 => 2,
            Self::F32 => 4,
        }
    }

    /// The bytes of a block, before it is packed. A packed tensor starts with the size of each of
    /// its blocks, in 4 bytes, so stretches of whole blocks can be coded one after the other.
    pub fn block_bytes(self) -> usize {
        BLOCK * self.size()
    }

    /// The lowest bit of the exponent, and its number of bits. A plain byte is all exponent.
    pub(crate) fn exponent(self) -> (u32, u32) {
        match self {
            Self::Bytes => (0, 8),
            Self::F8E4M3 => (3, 4),
            Self::F8E5M2 => (2, 5),
            Self::F16 => (10, 5),
            Self::Bf16 => (7, 8),
            Self::F32 => (23, 8),
        }
    }

    pub(crate) fn check(self, bytes: usize) -> Result<()> {
        crate::operation::check_len("the tensor", bytes.next_multiple_of(self.size()), bytes)
    }
}

/// How a block is coded, if it is neither unchanged nor stored plainly.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mode {
    Alone = 0,
    FromBase = 1,
    FromZeros = 2,
}

/// One block of a packed tensor.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Block<'a> {
    Unchanged,
    Plain(&'a [u8]),
    Coded {
        mode: Mode,
        unary: &'a [u8],
        fields: &'a [u8],
    },
}

pub(crate) fn damaged(reason: &'static str) -> Error {
    Error::Damaged { reason }
}

/// Finds the blocks of a packed tensor that has `len` bytes when it is unpacked.
pub(crate) fn blocks(
    kind: ValueType,
    packed: &[u8],
    len: usize,
    has_base: bool,
) -> Result<Vec<Block<'_>>> {
    let cut_short = || damaged("they are cut short");
    let full = kind.block_bytes();
    let (sizes, mut rest) =
        (packed.split_at_checked(4 * len.div_ceil(full))).ok_or_else(cut_short)?;
    let mut blocks = Vec::with_capacity(sizes.len() / 4);
    for (index, size) in sizes.as_chunks().0.iter().enumerate() {
        let bytes;
        (bytes, rest) =
            (rest.split_at_checked(u32::from_le_bytes(*size) as usize)).ok_or_else(cut_short)?;
        let block = match *bytes {
            [] => Block::Unchanged,
            _ if bytes.len() == full.min(len - index * full) => Block::Plain(bytes),
            [a, b, c, ref streams @ ..] => {
                let head = u32::from_le_bytes([a, b, c, 0]) as usize;
                let modes = [Mode::Alone, Mode::FromBase, Mode::FromZeros];
                let mode = *modes.get(head & 3).ok_or(damaged("a mode is unknown"))?;
                let (unary, fields) = streams.split_at_checked(head >> 2).ok_or_else(cut_short)?;
                Block::Coded {
                    mode,
                    unary,
                    fields,
                }
            }
            _ => return Err(cut_short()),
        };
        let needs_base = match block {
            Block::Coded { mode, .. } => mode == Mode::FromBase,
            _ => bytes.is_empty(),
        };
        if needs_base && !has_base {
            return Err(Error::NeedsBase);
        }
        blocks.push(block);
    }
    match rest {
        [] => Ok(blocks),
        _ => Err(damaged("more bytes follow the last block")),
    }
}

/// The class of a value with this exponent. A step of training changes the values of each class
/// about four times as often as those of the class before it.
#[inline(always)]
pub(crate) fn class(top: u8, exponent: u8) -> u8 {
    top.saturating_sub(exponent).min(2 * CLASSES as u8 - 1) / 2
}

/// The Rice parameter for the gaps between `few` of `all` members, or `None` if they are so many
/// that each member gets a bit instead.
#[inline(always)]
pub(crate) fn gap_bits(few: usize, all: usize) -> Option<u32> {
    (4 * few < all).then(|| ((all - few) / few.max(1)).ilog2())
}
