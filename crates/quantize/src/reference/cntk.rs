//! CNTK's quantizer, for one column (Seide and others, 2014).

use crate::layout::Part;
use crate::{Codec, Wide};

/// What a column's bounds are computed from.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Sums {
    /// The sum of the values below the split.
    pub(crate) below: f64,
    /// How many those are.
    pub(crate) count_below: u64,
    /// The sum of the others, of all values, or of all squares.
    pub(crate) rest: f64,
}

impl Sums {
    pub(crate) fn merge(self, other: Self) -> Self {
        Self {
            below: self.below + other.below,
            count_below: self.count_below + other.count_below,
            rest: self.rest + other.rest,
        }
    }
}

/// Which [`Sums`] to take.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Measure<F> {
    SplitAt(F),
    Total,
    Squares,
}

/// A column's lower and upper bound, or two NaNs if it holds a value that is not finite.
#[inline(always)]
pub(crate) fn bounds<F: Wide>(column: &Part, mut sums: impl FnMut(Measure<F>) -> Sums) -> [F; 2] {
    let rows = column.unit_len as u64;
    let (n, two) = (F::of(rows as f64), F::of(2.0));
    let split =
        |Sums {
             below,
             count_below,
             rest,
         }| { [below, count_below as f64, rest, (rows - count_below) as f64].map(F::of) };
    let (centre, radius) = match column.codec {
        Codec::Cntk1 => {
            let [s0, n0, s1, n1] = split(sums(Measure::SplitAt(F::ZERO)));
            let mean = |sum: F, count: F| {
                if count > F::ZERO {
                    sum / count
                } else {
                    F::ZERO
                }
            };
            let centre = F::of(0.5) * (mean(s0, n0) + mean(s1, n1));
            (centre, two * (mean(s1, n1) - centre))
        }
        Codec::Cntk1Mean => {
            let centre = F::of(sums(Measure::Total).rest) / n;
            let [s0, n0, s1, n1] = split(sums(Measure::SplitAt(centre)));
            (
                centre,
                two * (((n0 * centre - s0) + (s1 - n1 * centre)) / n),
            )
        }
        _ => (
            F::ZERO,
            F::of(4.0) * (F::of(sums(Measure::Squares).rest) / n).root(),
        ),
    };
    let (lower, upper) = (centre - radius, centre + radius);
    if (upper - lower).finite() {
        [lower, upper]
    } else {
        [F::of(f64::NAN); 2]
    }
}

/// The levels between a column's bounds.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Levels<F> {
    lower: F,
    upper: F,
    /// The largest code.
    top: F,
    /// Where one bit splits.
    threshold: F,
    steps_per_unit: F,
    step: F,
}

impl<F: Wide> Levels<F> {
    #[inline(always)]
    pub(crate) fn new(column: &Part, [lower, upper]: [F; 2]) -> Self {
        let top = F::of((u64::MAX >> (64 - column.bits())) as f64);
        let steps = if column.bits() == 1 { F::of(2.0) } else { top };
        let span = upper - lower;
        let flat = span < F::of(1e-36);
        Self {
            lower,
            upper,
            top,
            threshold: match column.codec {
                Codec::Cntk1 => F::ZERO,
                _ => F::of(0.5) * (upper + lower),
            },
            steps_per_unit: if flat { F::ZERO } else { steps / span },
            step: if flat { F::ZERO } else { span / steps },
        }
    }

    /// The code at one bit.
    #[inline(always)]
    pub(crate) fn side(&self, value: F) -> F {
        if value >= self.threshold {
            self.top
        } else {
            F::ZERO
        }
    }

    /// The code at more than one bit.
    #[inline(always)]
    pub(crate) fn code(&self, value: F) -> F {
        let between = ((value - self.lower) * self.steps_per_unit).round_down();
        let above_lower = if value >= self.upper {
            self.top
        } else {
            between
        };
        if value > self.lower {
            above_lower
        } else {
            F::ZERO
        }
    }

    #[inline(always)]
    pub(crate) fn value(&self, code: F) -> F {
        (code + F::of(0.5)) * self.step + self.lower
    }
}

/// Whether a code is the value's own bit pattern.
#[inline]
pub(crate) fn is_lossless(column: &Part) -> bool {
    column.bits() == 8 * column.word_bytes
}

/// The bit of the packed column at which the code of `row` starts.
fn position(column: &Part, row: usize) -> usize {
    (2 + row % column.words()) * 8 * column.word_bytes + row / column.words() * column.bits()
}

pub(super) fn encode<F: Wide>(column: &Part, values: &[F], packed: &mut [u8]) {
    let bounds = bounds(column, |measure| {
        let mut sums = Sums::default();
        for &value in values {
            match measure {
                Measure::SplitAt(split) if value < split => {
                    sums.below += value.as_f64();
                    sums.count_below += 1;
                }
                Measure::SplitAt(_) | Measure::Total => sums.rest += value.as_f64(),
                Measure::Squares => sums.rest += (value * value).as_f64(),
            }
        }
        sums
    });
    packed.fill(0);
    let (header, words) = packed.split_at_mut(2 * size_of::<F>());
    header.copy_from_slice(bytemuck::cast_slice(&bounds));
    if is_lossless(column) {
        return words.copy_from_slice(bytemuck::cast_slice(values));
    }
    let levels = Levels::new(column, bounds);
    for (row, &value) in values.iter().enumerate() {
        let code = if column.bits() == 1 {
            levels.side(value)
        } else {
            levels.code(value)
        };
        super::write_bits(
            packed,
            position(column, row),
            column.bits(),
            code.as_f64() as u64,
        );
    }
}

pub(super) fn decode<F: Wide>(column: &Part, packed: &[u8]) -> Vec<F> {
    let mut numbers = packed
        .chunks(size_of::<F>())
        .map(bytemuck::pod_read_unaligned::<F>);
    let bounds = [(); 2].map(|()| numbers.next().unwrap_or(F::ZERO));
    if is_lossless(column) {
        return numbers.collect();
    }
    let levels = Levels::new(column, bounds);
    let code = |row| super::read_bits(packed, position(column, row), column.bits());
    (0..column.len)
        .map(|row| levels.value(F::of(code(row) as f64)))
        .collect()
}
