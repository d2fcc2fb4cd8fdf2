//! Row scales on vectors. They reach the rotation as a factor for each value of the block.

use std::ops::Range;

use super::group::{Group, add_pairs, each, load, prescaled, total};
use super::lanes::{LANES, Lanes};
use crate::codec::BLOCK;
use crate::reference::rot::{LINE, Norm};
use crate::reference::rows;
use crate::rows::{Rows, SEGMENT, SEGMENTS};

/// A factor for each value of a block.
#[repr(C, align(64))]
pub(super) struct Factors {
    /// It has room for a last vector that runs past the block's end.
    all: [f32; BLOCK + LANES],
    /// Whether the values of each segment share one entry.
    by_segment: bool,
}

impl Factors {
    pub(super) fn new() -> Self {
        Self {
            all: [0.0; BLOCK + LANES],
            by_segment: false,
        }
    }

    /// Overwrites the start of the next row too, so rows must be filled in order.
    #[cfg_attr(optimized, inline(always))]
    fn fill(&mut self, l: impl Lanes, row: Range<usize>, factor: f32) {
        if self.by_segment {
            l.store(&mut self.all, row.start / SEGMENT, l.splat(factor));
            l.store(&mut self.all, row.start / SEGMENT + LANES, l.splat(factor));
        } else {
            let mut at = row.start;
            while at < row.end {
                l.store(&mut self.all, at, l.splat(factor));
                at += LANES;
            }
        }
    }

    /// The factors of 16 columns of every line.
    #[cfg_attr(optimized, inline(always))]
    pub(super) fn of_strip<L: Lanes>(&self, l: L, strip: usize) -> Group<L> {
        if !self.by_segment {
            return load(l, &self.all, strip * LANES, LINE);
        }
        let mut group = [l.splat(0_u32); 8];
        each!(v => group[v] = l.splat(self.all[(v * LINE + strip * LANES) / SEGMENT]));
        group
    }
}

/// The sums of squares of the quads in four vectors. Lane `4 * q + v` has quad `q` of vector `v`.
#[cfg_attr(optimized, inline(always))]
fn squares_of_quads<L: Lanes>(l: L, [a, b, c, d]: [L::Vector; 4]) -> L::Vector {
    let ([ab_even, ab_odd], [cd_even, cd_odd]) = (l.unzip::<1>(a, b), l.unzip::<1>(c, d));
    let ([x0, x2], [x1, x3]) = (l.unzip::<2>(ab_even, cd_even), l.unzip::<2>(ab_odd, cd_odd));
    l.mul_add(x3, x3, l.mul_add(x2, x2, l.mul_add(x1, x1, l.mul(x0, x0))))
}

/// Each segment's sum of squares, and then zeros, so that 32 can be loaded from any segment on.
#[cfg_attr(optimized, inline(always))]
fn squares_of_segments<L: Lanes>(l: L, values: &[f32; BLOCK]) -> [f32; 2 * SEGMENTS] {
    let mut squares = [0.0; 2 * SEGMENTS];
    for half in 0..2 {
        let mut lines = [l.splat(0_u32); 4];
        each!(line => {
            let [a, b, c, d, e, f, g, h] = load(l, values, (4 * half + line) * LINE, LANES);
            lines[line] = l.add(squares_of_quads(l, [a, c, e, g]), squares_of_quads(l, [b, d, f, h]));
        }; 0 1 2 3);
        let [a, b, c, d] = lines;
        let sums = add_pairs::<L, 8>(l, add_pairs::<L, 4>(l, a, b), add_pairs::<L, 4>(l, c, d));
        l.store(&mut squares, half * LANES, sums);
    }
    squares
}

/// Adds up 32 numbers in the order that a warp does.
#[cfg_attr(optimized, inline(always))]
fn sum_of_lanes<L: Lanes>(l: L, low: L::Vector, high: L::Vector) -> f32 {
    let mut sum = l.add(low, high);
    sum = l.add(sum, l.swap::<8>(sum));
    sum = l.add(sum, l.swap::<4>(sum));
    sum = l.add(sum, l.swap::<2>(sum));
    bytemuck::cast::<_, [f32; LANES]>(l.add(sum, l.swap::<1>(sum)))[0]
}

/// A mask of 128 words, with ones in the first `count`.
#[cfg_attr(optimized, inline(always))]
fn ones_before(count: usize) -> &'static [u32] {
    static EDGE: [[u32; LINE]; 2] = [[u32::MAX; LINE], [0; LINE]];
    &EDGE.as_flattened()[LINE - count.min(LINE)..][..LINE]
}

/// A row's sum of squares, from those of the block's segments.
#[cfg_attr(optimized, inline(always))]
fn sum_of_segments(l: impl Lanes, segments: &[f32; 2 * SEGMENTS], row: &Range<usize>) -> f32 {
    let (first, inside) = (row.start / SEGMENT, ones_before(row.len() / SEGMENT));
    let low = l.and(l.load(segments, first), l.load(inside, 0));
    let high = l.and(l.load(segments, first + LANES), l.load(inside, LANES));
    sum_of_lanes(l, low, high)
}

/// Any row's sum of squares. Values outside the row count as zeros, which keeps the reference's order.
#[cfg_attr(optimized, inline(always))]
fn squares_of<L: Lanes>(l: L, values: &[f32; BLOCK], row: &Range<usize>) -> f32 {
    let mut sums: Group<L> = [l.splat(0_u32); 8];
    let mut line = row.start / LINE * LINE;
    while line < row.end {
        let mut group = load(l, &values[line..][..LINE], 0, LANES);
        if line < row.start || row.end < line + LINE {
            let before_start = ones_before(row.start.saturating_sub(line));
            let before_end = ones_before(row.end - line);
            each!(v => {
                let inside = l.xor(l.load(before_start, v * LANES), l.load(before_end, v * LANES));
                group[v] = l.and(group[v], inside);
            });
        }
        each!(v => sums[v] = l.mul_add(group[v], group[v], sums[v]));
        line += LINE;
    }
    total(l, sums)
}

/// Fills in each row's sum of squares, and returns the strongest row's level.
#[cfg_attr(optimized, inline(always))]
fn measure(l: impl Lanes, values: &[f32; BLOCK], rows: Rows, squares: &mut [f32; BLOCK]) -> i32 {
    let mut strongest = i32::MIN;
    if rows.are_whole_segments() {
        let segments = squares_of_segments(l, values);
        for (row, squares) in rows.in_block().zip(squares) {
            *squares = sum_of_segments(l, &segments, &row);
            strongest = strongest.max(rows::level(*squares, row.len()));
        }
    } else {
        for (row, squares) in rows.in_block().zip(squares) {
            *squares = squares_of(l, values, &row);
            strongest = strongest.max(rows::level(*squares, row.len()));
        }
    }
    strongest
}

/// Writes the rows' codes, and the factors that raise every row to the size of the strongest.
/// They apply to the values after the returned prescale.
#[cfg_attr(optimized, inline(always))]
pub(super) fn choose(
    l: impl Lanes,
    values: &[f32; BLOCK],
    rows: Rows,
    squares: &mut [f32; BLOCK],
    factors: &mut Factors,
    codes: &mut [u8],
) -> Norm {
    let mut strongest = measure(l, values, rows, squares);
    let prescale = rows::prescale(strongest);
    if prescale != 1.0 {
        strongest = measure(l, &prescaled(values, prescale), rows, squares);
    }
    // Blocks differ by at most one in their number of rows, so only the last word has unused bytes.
    if let Some(word) = codes.last_chunk_mut() {
        *word = [0; 4];
    }
    let mut scaled = [0.0; 2 * LANES];
    factors.by_segment = rows.are_whole_segments();
    for (index, row) in rows.in_block().enumerate() {
        codes[index] = rows::code(squares[index], row.len(), strongest);
        let multiplier = rows::multiplier(codes[index]);
        let sum = &mut scaled[index % (2 * LANES)];
        *sum = (squares[index] * multiplier).mul_add(multiplier, *sum);
        factors.fill(l, row, multiplier);
    }
    Norm {
        squares: sum_of_lanes(l, l.load(&scaled, 0), l.load(&scaled, LANES)),
        prescale,
    }
}

/// Gives each value the block's scale times its row's factor.
#[cfg_attr(optimized, inline(always))]
pub(super) fn scales(l: impl Lanes, scale: f32, rows: Rows, codes: &[u8], scales: &mut Factors) {
    scales.by_segment = rows.are_whole_segments();
    for (row, &code) in rows.in_block().zip(codes) {
        scales.fill(l, row, scale * rows::factor(code));
    }
}
