//! Column scales, for one matrix. All of it is arithmetic on integers, which every device does alike.
//!
//! A column's size is the mean logarithm of its sampled values. The rows' own sizes add the same to
//! every column's, and a lone spike hardly moves it.

use super::rot::power_of_two;
use crate::Element;
use crate::element::Float;

/// Each level's factor is 2 to this power. A weak column is raised 8 times at most, which bounds the
/// harm if it is strong in a row that was not sampled.
const EXPONENTS: [i32; 16] = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 11, 13, 15, 17, 20, 23];
/// The level of a column that is like most, or of which too little is known.
const USUAL_LEVEL: u8 = 3;
const FEWEST_IN_A_HALF: i32 = 4;
/// All columns are compared with 8 runs of 32 columns, which are spread evenly over a row.
const RUNS: usize = 8;
const RUN: usize = 32;

pub(crate) fn factor(level: u8) -> f32 {
    power_of_two(EXPONENTS[usize::from(level)])
}

/// The highest level whose exponent passes a test, or else the lowest.
fn highest_level(passes: impl Fn(i32) -> bool) -> u8 {
    EXPONENTS[1..].iter().filter(|&&each| passes(each)).count() as u8
}

/// For each column, the mean logarithm of its values in these rows, in 128ths of a doubling. The upper
/// bits of a float are nearly that. Zeros and what is not finite are left out.
fn mean_logarithms<'a, T: Element>(
    rows: impl Iterator<Item = &'a &'a [T]>,
    len: usize,
) -> impl Iterator<Item = Option<i64>> {
    let (mut sums, mut counts) = (vec![0; len], vec![0; len]);
    let mut wide = vec![T::Wide::ZERO; len];
    for row in rows {
        T::widen_all(row, &mut wide);
        for ((sum, count), value) in sums.iter_mut().zip(&mut counts).zip(&wide) {
            let logarithm = ((value.as_f64() as f32).to_bits() >> 16 & 0x7fff) as i32;
            let is_usable = (logarithm > 0) & (logarithm < 0x7f80);
            *sum += if is_usable { logarithm } else { 0 };
            *count += i32::from(is_usable);
        }
    }
    let mean = |(sum, count): (i32, i32)| (count >= FEWEST_IN_A_HALF).then(|| (sum / count).into());
    sums.into_iter().zip(counts).map(mean)
}

/// Writes a level for each column of the sampled rows, two to a byte.
pub(crate) fn measure<T: Element>(rows: &[&[T]], levels: &mut [u8]) {
    // The even and the odd rows each give an estimate. Their difference shows how much of it is chance.
    let len = rows[0].len();
    let [even, odd] = [0, 1].map(|half| mean_logarithms(rows[half..].iter().step_by(2), len));
    let estimates = Vec::from_iter(even.zip(odd).map(|(even, odd)| even.zip(odd)));

    let references = estimates.chunks((len / RUNS).max(RUN)).take(RUNS);
    let (mut count, mut total, mut differences, mut squares) = (0, 0, 0, 0);
    for (even, odd) in references.flat_map(|run| run.iter().take(RUN).flatten()) {
        (count, total) = (count + 1, total + even + odd);
        (differences, squares) = (differences + even - odd, squares + (even - odd).pow(2));
    }
    // Both this variance and the squared distance below are times the square of `count`.
    let variance = count * squares - differences * differences;

    let level = |column: usize| {
        let estimate = estimates.get(column).copied().flatten();
        let distance = estimate.map_or(0, |(even, odd)| count * (even + odd) - total);
        // A column must stand out by four standard errors, and is moved by whole doublings, never too far.
        if distance * distance <= 16 * variance {
            return USUAL_LEVEL;
        }
        let exponent = (distance / (256 * count)) as i32 + i32::from(USUAL_LEVEL);
        highest_level(|each| each <= exponent)
    };
    for (index, both) in levels.iter_mut().enumerate() {
        *both = level(2 * index) | level(2 * index + 1) << 4;
    }
}

/// The level nearest to the RMS of a column's factors in all inputs, which have `stride` bytes each.
pub(crate) fn merged_level(inputs: &[u8], stride: usize, column: usize) -> u8 {
    let bytes = inputs[column / 2..].iter().step_by(stride);
    let levels = bytes.map(|both| usize::from(both >> (column % 2 * 4) & 15));
    let (count, squares) = levels.fold((0_u64, 0_u64), |(count, squares), level| {
        (count + 1, squares + (1 << (2 * EXPONENTS[level])))
    });
    highest_level(|exponent| count << (2 * exponent) <= 2 * squares)
}
