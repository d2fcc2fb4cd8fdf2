//! Where the rows of a matrix fall in its blocks.

use std::ops::Range;

use crate::codec::BLOCK;
use crate::columns::Columns;

/// The rows of a rotated tensor, seen from the start of one of its blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Rows {
    /// Values in a row; never zero.
    pub(crate) len: usize,
    /// Values of the block's first row that lie in earlier blocks.
    pub(crate) skipped: usize,
    /// Bytes of row codes in every block: one for each row that a block can touch, rounded up to
    /// whole words. Without row scales it is 0, and a block counts as one row.
    pub(crate) bytes: usize,
    /// Where the matrix starts in the table of column factors, if it has column scales.
    pub(crate) first_factor: Option<u32>,
}

impl Rows {
    /// Those of a tensor without any scales.
    pub(crate) const NONE: Self = Self {
        len: BLOCK,
        skipped: 0,
        bytes: 0,
        first_factor: None,
    };

    /// The rows of a matrix of `values`, from its first block. They need no codes if no block holds
    /// parts of two rows, because each block's own scale is then its row's.
    pub(crate) fn new(len: usize, values: usize, columns: Option<Columns>) -> Self {
        let has_codes = values > len && !len.is_multiple_of(BLOCK);
        if !has_codes && columns.is_none() {
            return Self::NONE;
        }
        // A block's offset within its first row is a multiple of gcd(len, 1024). So the largest
        // offset is `len` less that divisor.
        let most_skipped = len - (1 << len.trailing_zeros());
        let most_rows = (most_skipped + BLOCK).div_ceil(len);
        Self {
            len,
            skipped: 0,
            bytes: usize::from(has_codes) * most_rows.next_multiple_of(4),
            first_factor: columns.map(|columns| columns.first_factor),
        }
    }

    /// The same rows, seen from this many blocks further on.
    #[inline]
    pub(crate) fn after(self, blocks: usize) -> Self {
        Self {
            skipped: (self.skipped + blocks * BLOCK) % self.len,
            ..self
        }
    }

    /// Where this block's first row ends, or the block if that is sooner.
    #[inline(always)]
    pub(crate) fn first_end(self) -> usize {
        match self.bytes {
            0 => BLOCK,
            _ => (self.len - self.skipped).min(BLOCK),
        }
    }

    /// The values of the block that each row holds. Rows go on through a last block's padding.
    #[inline(always)]
    pub(crate) fn in_block(self) -> impl Iterator<Item = Range<usize>> {
        std::iter::successors(Some(0..self.first_end()), move |row| {
            (row.end < BLOCK).then(|| row.end..(row.end + self.len).min(BLOCK))
        })
    }

    /// This block's entries in a table of column factors: the reciprocals, and the factors.
    #[inline]
    pub(crate) fn columns(self, table: Option<&[f32]>) -> Option<[&[f32; BLOCK]; 2]> {
        let entries = table?.get(self.first_factor? as usize + self.skipped..)?;
        let factors = entries.get(Columns::entries(self.len)..)?;
        Some([entries.first_chunk()?, factors.first_chunk()?])
    }

    /// The length of the shortest table of column factors that has this matrix's.
    pub(crate) fn factors_end(self) -> usize {
        let end = |first: u32| first as usize + 2 * Columns::entries(self.len);
        self.first_factor.map_or(0, end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_has_the_fewest_words_that_hold_a_code_for_each_row() {
        let all = (1..2100).map(|len| Rows::new(len, usize::MAX, None));
        for rows in all.filter(|&rows| rows != Rows::NONE) {
            let counts = (0..rows.len).map(|block| rows.after(block).in_block().count());
            let most = counts.max().unwrap();
            assert_eq!(rows.bytes, most.next_multiple_of(4), "{rows:?}");
        }
    }
}
