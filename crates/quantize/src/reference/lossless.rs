//! The lossless format, which its decoder defines. It predicts a change from the old exponent.

use crate::lossless::{BLOCK, Block, CLASSES, COUNT_ORDER, Mode, blocks, class, damaged, gap_bits};
use crate::{Result, ValueType};

/// Unpacks what [`Cpu::encode_lossless`](crate::Cpu::encode_lossless) made. `values` must hold
/// the base, if there was one.
///
/// # Errors
/// If the bytes are not those of so many values.
pub fn apply_lossless(kind: ValueType, packed: &[u8], values: &mut [u8]) -> Result<()> {
    kind.check(values.len())?;
    let (size, blocks) = (kind.size(), blocks(kind, packed, values.len(), true)?);
    for (block, bytes) in blocks.into_iter().zip(values.chunks_mut(BLOCK * size)) {
        let (mode, mut codes) = match block {
            Block::Unchanged => continue,
            Block::Plain(plain) => {
                bytes.copy_from_slice(plain);
                continue;
            }
            Block::Coded {
                mode,
                unary,
                fields,
            } => (mode, Codes([(unary, 0), (fields, 0)])),
        };
        let word = |bytes: &[u8]| {
            bytes
                .iter()
                .rfold(0, |high, &low| high << 8 | u64::from(low))
        };
        let mut words: Vec<u64> = bytes.chunks(size).map(word).collect();
        if mode != Mode::FromBase {
            words.fill(0);
        }
        match mode {
            Mode::Alone => alone(kind, &mut codes, &mut words)?,
            Mode::FromBase | Mode::FromZeros => changes(kind, &mut codes, &mut words)?,
        }
        for (bytes, word) in bytes.chunks_mut(size).zip(words) {
            bytes.copy_from_slice(&word.to_le_bytes()[..size]);
        }
    }
    Ok(())
}

/// Which values of each class have changed, and then the step of each in units of its last place.
fn changes(kind: ValueType, codes: &mut Codes<'_>, words: &mut [u64]) -> Result<()> {
    let ((shift, width), top) = (kind.exponent(), codes.field(8)? as u8);
    let class_of = |word: u64| class(top, (word >> shift & ((1 << width) - 1)) as u8) as usize;
    let mut changed = Vec::new();
    for class in 0..CLASSES {
        let members: Vec<_> = (0..words.len())
            .filter(|&index| class_of(words[index]) == class)
            .collect();
        let chosen = codes.subset(&members)?;
        let order = codes.field(if chosen.is_empty() { 0 } else { 5 })? as u32;
        changed.extend(chosen.into_iter().map(|index| (index, order)));
    }
    changed.sort_unstable();
    for (index, order) in changed {
        let is_down = codes.field(1)? == 1;
        let step = 1 + order.checked_sub(1).map_or(Ok(0), |k| codes.golomb(k))?;
        words[index] = words[index].wrapping_add(if is_down { step.wrapping_neg() } else { step });
    }
    Ok(())
}

/// Which values have each usual exponent, then the other exponents, then the signs and mantissas.
fn alone(kind: ValueType, codes: &mut Codes<'_>, words: &mut [u64]) -> Result<()> {
    let (shift, width) = kind.exponent();
    let mut left: Vec<_> = (0..words.len()).collect();
    for _ in 0..codes.field(4)? {
        let exponent = codes.field(width)?;
        let chosen = codes.subset(&left)?;
        left.retain(|index| chosen.binary_search(index).is_err());
        for index in chosen {
            words[index] = exponent << shift;
        }
    }
    for index in left {
        words[index] = codes.field(width)? << shift;
    }
    codes.0[FIELDS].1 = codes.0[FIELDS].1.next_multiple_of(8);
    for word in words {
        *word |= codes.field(shift)?;
        *word |= codes.field(8 * kind.size() as u32 - shift - width)? << (shift + width);
    }
    Ok(())
}

const UNARY: usize = 0;
const FIELDS: usize = 1;

/// A block's two streams of bits, each with the number of bits that were read from it.
struct Codes<'a>([(&'a [u8], usize); 2]);

impl Codes<'_> {
    fn bit(&mut self, stream: usize) -> Result<u64> {
        let (bytes, at) = &mut self.0[stream];
        let byte = bytes.get(*at / 8).ok_or(damaged("a block is cut short"))?;
        *at += 1;
        Ok(u64::from(byte >> ((*at - 1) % 8) & 1))
    }

    fn field(&mut self, width: u32) -> Result<u64> {
        (0..width).try_fold(0, |low, place| Ok(low | self.bit(FIELDS)? << place))
    }

    fn unary(&mut self) -> Result<u32> {
        let mut zeros = 0;
        while self.bit(UNARY)? == 0 {
            zeros += 1;
        }
        Ok(zeros)
    }

    fn golomb(&mut self, order: u32) -> Result<u64> {
        match order + self.unary()? {
            width @ 0..32 => Ok((1 << width) + self.field(width)? - (1 << order)),
            _ => Err(damaged("a number is too large")),
        }
    }

    fn subset(&mut self, members: &[usize]) -> Result<Vec<usize>> {
        let (all, too_many) = (members.len(), || damaged("a subset does not fit"));
        if all == 0 {
            return Ok(Vec::new());
        }
        let count = self.golomb(COUNT_ORDER)? as usize;
        let few = count.min(all.checked_sub(count).ok_or_else(too_many)?);
        let mut is_chosen = vec![few < count; all];
        match gap_bits(few, all) {
            None => {
                for each in &mut is_chosen {
                    *each = self.field(1)? == 1;
                }
            }
            // The gaps lie between those that are chosen, or the others if those are fewer.
            Some(width) => {
                let mut at = 0;
                for _ in 0..few {
                    at += (self.unary()? as usize) << width | self.field(width)? as usize;
                    *is_chosen.get_mut(at).ok_or_else(too_many)? ^= true;
                    at += 1;
                }
            }
        }
        let chosen = members.iter().zip(is_chosen).filter(|(_, is)| *is);
        let chosen: Vec<_> = chosen.map(|(&member, _)| member).collect();
        (chosen.len() == count)
            .then_some(chosen)
            .ok_or_else(too_many)
    }
}
