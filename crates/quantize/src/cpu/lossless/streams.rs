//! A block's two streams of bits, and the codes that lie in them.

use super::masks::{Masks, places};
use crate::Result;
use crate::lossless::{COUNT_ORDER, damaged, gap_bits};

/// Writes bits, lowest first, into memory that is long enough for them and eight bytes more.
#[derive(Default)]
pub(super) struct Writer<'a> {
    bytes: &'a mut [u8],
    at: usize,
    /// The bits of the byte at `at`, which is not full yet.
    pending: u64,
    pending_len: u32,
}

impl<'a> Writer<'a> {
    pub(super) fn new(bytes: &'a mut [u8]) -> Self {
        Self {
            bytes,
            at: 0,
            pending: 0,
            pending_len: 0,
        }
    }

    /// `value` must fit in `width` bits, which may be 56 at most.
    #[cfg_attr(optimized, inline(always))]
    pub(super) fn put(&mut self, value: u64, width: u32) {
        self.pending |= value << self.pending_len;
        self.bytes[self.at..self.at + 8].copy_from_slice(&self.pending.to_le_bytes());
        let len = self.pending_len + width;
        self.at += len as usize / 8;
        (self.pending, self.pending_len) = (self.pending >> (len & !7), len % 8);
    }

    #[cfg_attr(optimized, inline(always))]
    pub(super) fn put_unary(&mut self, mut zeros: usize) {
        while zeros > 48 {
            self.put(0, 48);
            zeros -= 48;
        }
        self.put(1 << zeros, zeros as u32 + 1);
    }

    /// Fills the last byte up with zeros, and gives the next `len` bytes to write.
    #[cfg_attr(optimized, inline(always))]
    pub(super) fn whole_bytes(&mut self, len: usize) -> &mut [u8] {
        self.put(0, (8 - self.pending_len) % 8);
        self.at += len;
        &mut self.bytes[self.at - len..self.at]
    }

    #[cfg_attr(optimized, inline(always))]
    pub(super) fn finish(mut self) -> usize {
        self.whole_bytes(0);
        self.at
    }
}

/// Reads bits, lowest first. Past its end they are zeros, and `check` then fails.
#[derive(Default)]
pub(super) struct Reader<'a> {
    bytes: &'a [u8],
    at: usize,
}

impl<'a> Reader<'a> {
    pub(super) fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, at: 0 }
    }

    /// The next 56 bits or more.
    #[cfg_attr(optimized, inline(always))]
    fn peek(&self) -> u64 {
        #[cold]
        fn near_the_end(rest: &[u8]) -> u64 {
            (rest.iter()).rfold(0, |high, &low| high << 8 | u64::from(low))
        }
        let rest = self.bytes.get(self.at / 8..).unwrap_or_default();
        let word = match rest.first_chunk() {
            Some(&eight) => u64::from_le_bytes(eight),
            None => near_the_end(rest),
        };
        word >> (self.at % 8)
    }

    /// `width` may be 56 at most.
    #[cfg_attr(optimized, inline(always))]
    pub(super) fn take(&mut self, width: u32) -> u64 {
        let value = self.peek() & ((1 << width) - 1);
        self.at += width as usize;
        value
    }

    /// The zeros before the next one, of which there may be 55 at most. It takes nothing.
    #[cfg_attr(optimized, inline(always))]
    pub(super) fn short_unary(&self) -> u32 {
        (self.peek() | 1 << 55).trailing_zeros()
    }

    #[cfg_attr(optimized, inline(always))]
    pub(super) fn skip(&mut self, bits: u32) {
        self.at += bits as usize;
    }

    #[cfg_attr(optimized, inline(always))]
    fn take_unary(&mut self) -> Result<usize> {
        let start = self.at;
        while self.short_unary() == 55 {
            self.skip(55);
            self.check()?;
        }
        self.skip(self.short_unary() + 1);
        Ok(self.at - start - 1)
    }

    /// Skips the rest of a byte, and takes the next `len` bytes.
    pub(super) fn whole_bytes(&mut self, len: usize) -> Result<&'a [u8]> {
        let start = self.at.div_ceil(8);
        self.at = 8 * (start + len);
        self.check().map(|()| &self.bytes[start..start + len])
    }

    #[cfg_attr(optimized, inline(always))]
    pub(super) fn check(&self) -> Result<()> {
        match self.at <= 8 * self.bytes.len() {
            true => Ok(()),
            false => Err(damaged("a block is cut short")),
        }
    }
}

/// A GPU can find all the codes of a block at once, because their unary parts lie together.
#[derive(Default)]
pub(super) struct Streams<S> {
    pub(super) unary: S,
    pub(super) fields: S,
}

impl Streams<Writer<'_>> {
    /// Writes which of `all` members are among the `count` that `chosen` has.
    #[cfg_attr(optimized, inline(always))]
    pub(super) fn put_subset(
        &mut self,
        masks: impl Masks,
        (members, all): (&[u64], usize),
        (chosen, count): (&[u64], usize),
    ) {
        if all == 0 {
            return;
        }
        let shifted = count as u64 + (1 << COUNT_ORDER);
        let width = shifted.ilog2();
        self.unary.put_unary((width - COUNT_ORDER) as usize);
        self.fields.put(shifted - (1 << width), width);

        let few = count.min(all - count);
        match gap_bits(few, all) {
            None => {
                for (&members, &chosen) in members.iter().zip(chosen) {
                    let (bits, len) = (masks.extract(chosen, members), members.count_ones());
                    self.fields.put(bits & 0xffff_ffff, len.min(32));
                    self.fields.put(bits >> 32, len.saturating_sub(32));
                }
            }
            Some(_) if few == 0 => {}
            Some(width) => {
                let flip = if few < count { u64::MAX } else { 0 };
                let (mut before, mut next) = (0, 0);
                for (&members, &chosen) in members.iter().zip(chosen) {
                    for place in places((chosen ^ flip) & members) {
                        let rank = before + (members & ((1 << place) - 1)).count_ones() as usize;
                        let gap = rank - std::mem::replace(&mut next, rank + 1);
                        self.unary.put_unary(gap >> width);
                        self.fields.put(gap as u64 & ((1 << width) - 1), width);
                    }
                    before += members.count_ones() as usize;
                }
            }
        }
    }
}

impl Streams<Reader<'_>> {
    /// Adds a subset of `all` members to `chosen`, which has none of them yet. Returns its size.
    #[cfg_attr(optimized, inline(always))]
    pub(super) fn take_subset(
        &mut self,
        masks: impl Masks,
        (members, all): (&[u64], usize),
        chosen: &mut [u64],
    ) -> Result<usize> {
        let misfit = || damaged("a subset does not fit");
        if all == 0 {
            return Ok(0);
        }
        let width = COUNT_ORDER + self.unary.take_unary()?.min(24) as u32;
        let count = ((1 << width) + self.fields.take(width) - (1 << COUNT_ORDER)) as usize;
        let few = count.min(all.checked_sub(count).ok_or_else(misfit)?);

        let Some(width) = gap_bits(few, all) else {
            let mut found = 0;
            for (&members, chosen) in members.iter().zip(chosen) {
                let len = members.count_ones();
                let low = self.fields.take(len.min(32));
                let bits = low | self.fields.take(len.saturating_sub(32)) << 32;
                *chosen |= masks.deposit(bits, members);
                found += bits.count_ones() as usize;
            }
            return (found == count).then_some(count).ok_or_else(misfit);
        };
        if few < count {
            (members.iter().zip(&mut *chosen)).for_each(|(members, chosen)| *chosen |= members);
        }
        let (mut word, mut rank) = (0, 0);
        for _ in 0..few {
            rank += self.unary.take_unary()? << width | self.fields.take(width) as usize;
            let mask = loop {
                let mask = *members.get(word).ok_or_else(misfit)?;
                match rank.checked_sub(mask.count_ones() as usize) {
                    Some(later) => (word, rank) = (word + 1, later),
                    None => break mask,
                }
            };
            chosen[word] ^= masks.deposit(1 << rank, mask);
            rank += 1;
        }
        Ok(count)
    }
}
