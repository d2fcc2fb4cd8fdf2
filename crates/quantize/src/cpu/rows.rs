//! Row scales on vectors. They reach the rotation as a factor for each value of the block.

use std::ops::Range;

use super::group::{Group, add_pairs, each, load, sum_of_lanes};
use super::lanes::{LANES, Lanes};
use crate::codec::BLOCK;
use crate::reference::rot::LINE;
use crate::reference::rows;
use crate::rows::Rows;

/// Space for a block's rows. Each array has room for a last vector that runs past its end.
#[repr(C, align(64))]
pub(super) struct RowFactors {
    /// A factor for each value, or for each vector.
    all: [f32; BLOCK + LANES],
    /// A number for each row: its sum of squares, and then its multiplier.
    numbers: [f32; BLOCK + LANES],
    /// Another: its length, then its level, and then its sum of squares once it is raised.
    others: [f32; BLOCK + LANES],
    /// Whether rows are whole vectors, as those of nearly all models are.
    by_vector: bool,
}

/// A row's level grows by this when its mean square doubles.
const DOUBLING: i32 = 1 << 23;

/// The reference's level, from the bits of an f32. None is so low that squares which vanish would
/// matter once the row is raised.
#[cfg_attr(optimized, inline(always))]
fn level_of(squares: f32, len: f32) -> i32 {
    (squares.abs().to_bits() as i32 - len.to_bits() as i32).max(-124 * DOUBLING)
}

/// The outcome of [`RowFactors::choose`].
pub(super) enum Chosen {
    /// The scaled block times this, and times its rows' factors, is the block as it came.
    Unit(f32),
    /// The squares may vanish, as those of a block of zeros do.
    Tiny,
    /// The squares may overflow, or a value is not finite.
    Huge,
}

impl RowFactors {
    pub(super) fn new() -> Self {
        Self {
            all: [0.0; BLOCK + LANES],
            numbers: [0.0; BLOCK + LANES],
            others: [0.0; BLOCK + LANES],
            by_vector: false,
        }
    }

    /// The factors of the vector at `at`.
    #[cfg_attr(optimized, inline(always))]
    pub(super) fn at<L: Lanes>(&self, l: L, at: usize, by_vector: bool) -> L::Vector {
        match by_vector {
            true => l.splat(self.all[at / LANES]),
            false => l.load(&self.all, at),
        }
    }

    /// For loops that take a copy for each answer.
    #[cfg_attr(optimized, inline(always))]
    pub(super) fn is_by_vector(&self) -> bool {
        self.by_vector
    }

    /// The factors of 16 columns of every line.
    #[cfg_attr(optimized, inline(always))]
    pub(super) fn of_strip<L: Lanes>(&self, l: L, strip: usize) -> Group<L> {
        if !self.by_vector {
            return load(l, &self.all, strip * LANES, LINE);
        }
        let mut group = [l.splat(0_u32); 8];
        each!(v => group[v] = self.at(l, v * LINE + strip * LANES, true));
        group
    }

    /// Gives each value its row's number, times `gain`.
    #[cfg_attr(optimized, inline(always))]
    fn spread(&mut self, l: impl Lanes, rows: Rows, gain: f32) {
        self.by_vector = are_whole_vectors(rows);
        if is_one_vector(rows) {
            let pairs = self.all[..BLOCK / LANES].iter_mut().zip(&self.numbers);
            return pairs.for_each(|(factor, number)| *factor = number * gain);
        }
        let shift = if self.by_vector { LANES.ilog2() } else { 0 };
        // Each row overwrites the start of the next, so they are filled in order.
        for (row, number) in rows.in_block().zip(&self.numbers) {
            let mut at = row.start >> shift;
            while at < row.end >> shift {
                l.store(&mut self.all, at, l.splat(number * gain));
                at += LANES;
            }
        }
    }

    /// Finds each row's sum of squares and its length. Returns the number of rows.
    #[cfg_attr(optimized, inline(always))]
    fn measure(&mut self, l: impl Lanes, values: &[f32; BLOCK], rows: Rows) -> usize {
        if is_one_vector(rows) {
            self.numbers[..BLOCK / LANES].copy_from_slice(&squares_of_vectors(l, values));
            self.others[..BLOCK / LANES].fill(LANES as f32);
            return BLOCK / LANES;
        }
        let mut count = 0;
        for row in rows.in_block() {
            self.numbers[count] = squares_of(l, values, &row);
            self.others[count] = row.len() as i32 as f32;
            count += 1;
        }
        count
    }

    /// Chooses the factors that bring all rows to about one size and the block to this `norm`, and
    /// writes the rows' codes. A block that was brought into range need not be in the usual one.
    #[cfg_attr(optimized, inline(always))]
    pub(super) fn choose(
        &mut self,
        l: impl Lanes,
        (values, is_rescaled): (&[f32; BLOCK], bool),
        rows: Rows,
        norm: f32,
        codes: &mut [u8],
    ) -> Chosen {
        let count = self.measure(l, values, rows);
        let mut strongest = i32::MIN;
        for (&squares, other) in self.numbers[..count].iter().zip(&mut self.others) {
            let level = level_of(squares, *other);
            (strongest, *other) = (strongest.max(level), f32::from_bits(level as u32));
        }
        // After a power of two, only a row that is not finite has so high a level.
        if strongest > if is_rescaled { 116 } else { 100 } * DOUBLING {
            return Chosen::Huge;
        } else if strongest < -60 * DOUBLING && !is_rescaled {
            return Chosen::Tiny;
        }
        let unwritten = &mut [0; 4];
        let codes = if codes.is_empty() { unwritten } else { codes };
        // Blocks differ by at most one in their number of rows, so only the last word has unused bytes.
        if let Some(word) = codes.last_chunk_mut() {
            *word = [0; 4];
        }
        let each = self.numbers[..count].iter_mut().zip(&mut self.others);
        for ((number, other), code) in each.zip(codes) {
            let below = strongest.wrapping_sub(other.to_bits() as i32) as u32;
            let (own, squares) = (
                255 - ((below + DOUBLING as u32 / 4) >> 22).min(254) as u8,
                *number,
            );
            let multiplier = 1.0 / rows::factor(own);
            *code = if squares > 0.0 { own } else { 0 };
            *number = if squares > 0.0 { multiplier } else { 0.0 };
            *other = squares * multiplier * multiplier;
        }
        let raised: f32 = if count <= 4 {
            self.others[..count].iter().sum()
        } else {
            l.store(&mut self.others, count, l.splat(0_u32));
            let mut sums = l.splat(0_u32);
            for at in (0..count).step_by(LANES) {
                sums = l.add(sums, l.load(&self.others, at));
            }
            sum_of_lanes(l, sums)
        };
        if raised == 0.0 {
            return Chosen::Tiny;
        }
        let gain = norm / raised.sqrt();
        self.spread(l, rows, gain);
        Chosen::Unit(gain.recip())
    }

    /// Gives each value the block's scale, times its row's factor if it has one.
    #[cfg_attr(optimized, inline(always))]
    pub(super) fn read(&mut self, l: impl Lanes, scale: f32, rows: Rows, codes: &[u8]) {
        self.numbers[0] = 1.0;
        for (number, &code) in self.numbers.iter_mut().zip(codes) {
            *number = rows::factor(code);
        }
        self.spread(l, rows, scale);
    }
}

#[cfg_attr(optimized, inline(always))]
fn are_whole_vectors(rows: Rows) -> bool {
    (rows.first_end() | rows.len.min(BLOCK)).is_multiple_of(LANES) || rows.bytes == 0
}

#[cfg_attr(optimized, inline(always))]
fn is_one_vector(rows: Rows) -> bool {
    rows.len == LANES && rows.bytes > 0
}

/// Each vector's sum of squares.
#[cfg_attr(optimized, inline(always))]
fn squares_of_vectors<L: Lanes>(l: L, values: &[f32; BLOCK]) -> [f32; BLOCK / LANES] {
    let mut sums = [0.0; BLOCK / LANES];
    for first in (0..BLOCK / LANES).step_by(LANES) {
        let mut quads = [l.splat(0_u32); 4];
        each!(quad => {
            let mut squares = [l.splat(0_u32); 4];
            each!(v => {
                let vector = l.load(values, (first + 4 * quad + v) * LANES);
                squares[v] = l.mul(vector, vector);
            }; 0 1 2 3);
            let [a, b, c, d] = squares;
            quads[quad] = add_pairs::<L, 2>(l, add_pairs::<L, 1>(l, a, b), add_pairs::<L, 1>(l, c, d));
        }; 0 1 2 3);
        let [a, b, c, d] = quads;
        let all = add_pairs::<L, 8>(l, add_pairs::<L, 4>(l, a, b), add_pairs::<L, 4>(l, c, d));
        l.store(&mut sums, first, all);
    }
    sums
}

/// A vector with ones in its first `count` lanes.
#[cfg_attr(optimized, inline(always))]
fn ones_before<L: Lanes>(l: L, count: usize) -> L::Vector {
    static EDGE: [[u32; LANES]; 2] = [[u32::MAX; LANES], [0; LANES]];
    l.load(EDGE.as_flattened(), LANES - count.min(LANES))
}

#[cfg_attr(optimized, inline(always))]
fn squares_of<L: Lanes>(l: L, values: &[f32; BLOCK], row: &Range<usize>) -> f32 {
    let (first, last) = (row.start / LANES * LANES, (row.end - 1) / LANES * LANES);
    let inside = l.xor(
        ones_before(l, row.start - first),
        ones_before(l, row.end - first),
    );
    let head = l.and(l.load(values, first), inside);
    let mut sums = [
        l.mul(head, head),
        l.splat(0_u32),
        l.splat(0_u32),
        l.splat(0_u32),
    ];
    if last > first {
        let tail = l.and(l.load(values, last), ones_before(l, row.end - last));
        sums[1] = l.mul(tail, tail);
        let (fours, rest) = values[first + LANES..last].as_chunks::<{ 4 * LANES }>();
        for four in fours {
            each!(v => sums[v] = l.mul_add(l.load(four, v * LANES), l.load(four, v * LANES), sums[v]); 0 1 2 3);
        }
        for one in rest.as_chunks::<LANES>().0 {
            sums[2] = l.mul_add(l.load(one, 0), l.load(one, 0), sums[2]);
        }
        sums[0] = l.add(l.add(sums[0], sums[1]), l.add(sums[2], sums[3]));
    }
    sum_of_lanes(l, sums[0])
}
