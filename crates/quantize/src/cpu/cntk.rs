//! The inner loops of CNTK's codecs, written over fixed-size arrays so that they vectorise.

use bytemuck::Zeroable;

use super::lanes::LANES;
use super::memory::Ahead;
use super::tasks::pieces;
use crate::Wide;
use crate::layout::Part;
use crate::reference::cntk::{Levels, Measure, Sums, is_lossless};

/// Independent running sums: enough to hide the latency of an addition.
const CHAINS: usize = 2 * LANES;

/// Values between one burst of prefetches and the next. Summing fetches the other half.
const RUN: usize = 128;

/// Sums `term` over values, in an order that depends only on how many there are.
#[cfg_attr(optimized, inline(always))]
fn sum<F: Wide>(values: &[F], ahead: &mut Ahead, term: impl Fn(F) -> F) -> f64 {
    let mut chains = [F::ZERO; CHAINS];
    let (whole, rest) = values.as_chunks::<CHAINS>();
    let mut lines = *ahead;
    for values in whole {
        lines.fetch::<1>();
        for i in 0..CHAINS {
            chains[i] = chains[i] + term(values[i]);
        }
    }
    *ahead = lines;
    let mut total = rest
        .iter()
        .fold(F::ZERO, |total, &value| total + term(value));
    // Read back from memory, or the compiler shapes the loop above after this reduction.
    let chains = std::hint::black_box(chains);
    let (halves, _) = chains.as_chunks::<4>();
    let mut quad = [F::ZERO; 4];
    for half in halves {
        for i in 0..4 {
            quad[i] = quad[i] + half[i];
        }
    }
    total = total + ((quad[0] + quad[2]) + (quad[1] + quad[3]));
    total.as_f64()
}

/// The sums of at most a chunk of values.
#[cfg_attr(optimized, inline(always))]
pub(super) fn measure<F: Wide>(values: &[F], measure: Measure<F>, ahead: &mut Ahead) -> Sums {
    match measure {
        Measure::Total => Sums {
            rest: sum(values, ahead, |value| value),
            ..Sums::default()
        },
        Measure::Squares => Sums {
            rest: sum(values, ahead, |value| value * value),
            ..Sums::default()
        },
        Measure::SplitAt(split) => Sums {
            below: sum(
                values,
                ahead,
                |value| if value < split { value } else { F::ZERO },
            ),
            count_below: values
                .iter()
                .map(|&value| u32::from(value < split))
                .sum::<u32>()
                .into(),
            rest: sum(
                values,
                ahead,
                |value| if value < split { F::ZERO } else { value },
            ),
        },
    }
}

/// Writes each value's code, and its new residual if one is kept.
#[cfg_attr(optimized, inline(always))]
pub(super) fn quantize<F: Wide>(
    column: &Part,
    levels: Levels<F>,
    values: &[F],
    codes: &mut [F::Word],
    residual: Option<&mut [F]>,
    ahead: &mut Ahead,
) {
    if is_lossless(column) {
        codes[..values.len()].copy_from_slice(bytemuck::cast_slice(values));
        residual
            .into_iter()
            .for_each(|residual| residual.fill(F::ZERO));
    } else if column.bits() == 1 {
        quantize_by(
            levels,
            |value| levels.side(value),
            values,
            codes,
            residual,
            ahead,
        );
    } else {
        quantize_by(
            levels,
            |value| levels.code(value),
            values,
            codes,
            residual,
            ahead,
        );
    }
}

#[cfg_attr(optimized, inline(always))]
fn quantize_by<F: Wide>(
    levels: Levels<F>,
    code: impl Fn(F) -> F,
    values: &[F],
    codes: &mut [F::Word],
    mut residual: Option<&mut [F]>,
    ahead: &mut Ahead,
) {
    let word = |code: F| (code + F::WHOLE).word() ^ F::WHOLE.word();
    for run in pieces(0..values.len(), RUN) {
        ahead.fetch::<{ RUN / LANES / 2 }>();
        let pairs = values[run.clone()].iter().zip(&mut codes[run.clone()]);
        if let Some(residual) = &mut residual {
            for ((&value, slot), new) in pairs.zip(&mut residual[run]) {
                let code = code(value);
                (*slot, *new) = (word(code), (value - levels.value(code)).finite_or_zero());
            }
        } else {
            for (&value, slot) in pairs {
                *slot = word(code(value));
            }
        }
    }
}

/// Interleaves the codes of a whole column into words. Both slices have a vector to spare.
#[cfg_attr(optimized, inline(always))]
pub(super) fn interleave<F: Wide>(column: &Part, codes: &mut [F::Word], words: &mut [F::Word]) {
    let (rows, count, bits) = (column.unit_len, column.words(), column.bits());
    codes[rows..rows + LANES].fill(F::Word::zeroed());
    for first in (0..count).step_by(LANES) {
        let mut vector = [F::Word::zeroed(); LANES];
        let (mut row, mut shift) = (first, 0);
        while row < rows {
            let field: [F::Word; LANES] =
                bytemuck::pod_read_unaligned(bytemuck::cast_slice(&codes[row..row + LANES]));
            for i in 0..LANES {
                vector[i] = vector[i] | field[i] << shift;
            }
            (row, shift) = (row + count, shift + bits);
        }
        words[first..first + LANES].copy_from_slice(&vector);
    }
}

/// Puts codes into words, at bit `shift`.
#[cfg_attr(optimized, inline(always))]
pub(super) fn merge<F: Wide>(words: &mut [F::Word], codes: &[F::Word], shift: usize) {
    for (word, &code) in words.iter_mut().zip(codes) {
        *word = *word | code << shift;
    }
}

/// Decodes `len` rows of the column at the start of `packed`, from row `first`. Up to a vector
/// more of `values` is overwritten, and of `packed` is read.
#[cfg_attr(optimized, inline(always))]
pub(super) fn decode_rows<F: Wide>(
    column: &Part,
    packed: &[u8],
    (first, len): (usize, usize),
    values: &mut [F],
    ahead: &mut Ahead,
) {
    let size = size_of::<F>();
    let (header, packed) = packed.split_at(2 * size);
    if is_lossless(column) {
        let bytes = &packed[first * size..][..len * size];
        return bytemuck::cast_slice_mut(&mut values[..len]).copy_from_slice(bytes);
    }
    let levels = Levels::new(column, bytemuck::pod_read_unaligned::<[F; 2]>(header));
    let (count, bits) = (column.words(), column.bits());
    let mask = F::Word::from(u32::MAX >> (32 - bits));
    let (mut word, mut shift, mut done) = (first % count, first / count * bits, 0);
    let mut lines = *ahead;
    while done < len {
        // Both arms give an address. If they gave the words, those would pass through the stack
        // on every turn, which makes this loop three times slower on Zen 4.
        let last: [F::Word; LANES];
        let bytes = match packed.get(word * size..(word + LANES) * size) {
            Some(bytes) => bytes,
            None => {
                last = padded(&packed[word * size..]);
                bytemuck::cast_slice(&last)
            }
        };
        let words: [F::Word; LANES] = bytemuck::pod_read_unaligned(bytes);
        lines.fetch::<1>();
        for (value, word) in values[done..done + LANES].iter_mut().zip(words) {
            *value = levels.value(F::of_word(word >> shift & mask | F::WHOLE.word()) - F::WHOLE);
        }
        let advance = LANES.min(count - word);
        (word, done) = (word + advance, done + advance);
        if word == count {
            (word, shift) = (0, shift + bits);
        }
    }
    *ahead = lines;
}

#[cold]
#[inline(never)]
fn padded<T: bytemuck::Pod>(bytes: &[u8]) -> T {
    let mut value = T::zeroed();
    bytemuck::bytes_of_mut(&mut value)[..bytes.len()].copy_from_slice(bytes);
    value
}
