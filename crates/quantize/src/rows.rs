//! Where the rows of a matrix fall in its blocks.

use std::ops::Range;

use crate::codec::BLOCK;

/// Values in a segment. The rows of nearly all models are whole segments, which is faster.
pub(crate) const SEGMENT: usize = 32;
pub(crate) const SEGMENTS: usize = BLOCK / SEGMENT;

/// The rows of a matrix that has row scales, seen from the start of one of its blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Rows {
    /// Values in a row; never zero.
    pub(crate) len: usize,
    /// Values of the block's first row that lie in earlier blocks.
    pub(crate) skipped: usize,
    /// Bytes of row codes in every block: one for each row that a block can touch, rounded up to
    /// whole words.
    pub(crate) bytes: usize,
}

impl Rows {
    /// The rows of a matrix of `values`, from its first block. `None` if no block holds parts of
    /// two rows, because each block's own scale is then its row's.
    pub(crate) fn new(len: usize, values: usize) -> Option<Self> {
        if values <= len || len.is_multiple_of(BLOCK) {
            return None;
        }
        // A block's offset within its first row is a multiple of gcd(len, 1024). So the largest
        // offset is `len` less that divisor.
        let most_skipped = len - (1 << len.trailing_zeros());
        Some(Self {
            len,
            skipped: 0,
            bytes: (most_skipped + BLOCK).div_ceil(len).next_multiple_of(4),
        })
    }

    /// The same rows, seen from this many blocks further on.
    #[inline]
    pub(crate) fn after(self, blocks: usize) -> Self {
        Self {
            skipped: (self.skipped + blocks * BLOCK) % self.len,
            ..self
        }
    }

    #[inline(always)]
    fn first_end(self) -> usize {
        (self.len - self.skipped).min(BLOCK)
    }

    /// Whether this block's rows are handled a [`SEGMENT`] at a time.
    #[inline(always)]
    pub(crate) fn are_whole_segments(self) -> bool {
        (self.first_end() | self.len.min(BLOCK)).is_multiple_of(SEGMENT)
    }

    /// The values of the block that each row holds. Rows go on through a last block's padding.
    #[inline(always)]
    pub(crate) fn in_block(self) -> impl Iterator<Item = Range<usize>> {
        std::iter::successors(Some(0..self.first_end()), move |row| {
            (row.end < BLOCK).then(|| row.end..(row.end + self.len).min(BLOCK))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_has_the_fewest_words_that_hold_a_code_for_each_row() {
        for rows in (1..2100).filter_map(|len| Rows::new(len, usize::MAX)) {
            let counts = (0..rows.len).map(|block| rows.after(block).in_block().count());
            let most = counts.max().unwrap();
            assert_eq!(rows.bytes, most.next_multiple_of(4), "{rows:?}");
        }
    }
}
