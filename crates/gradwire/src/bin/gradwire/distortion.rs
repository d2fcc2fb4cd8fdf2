//! How far decoded values lie from those that were encoded, for `compare` and `pack`.

use gradwire::quantize::Element;
use rayon::prelude::*;

/// An element whose values can be measured and added in f64.
pub(crate) trait Measurable: Element<Wide: Into<f64>> {
    fn to_f64(self) -> f64 {
        self.widen().into()
    }
}

impl<T: Element<Wide: Into<f64>>> Measurable for T {}

/// The sums over some values from which their relative error follows.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Squares {
    error: f64,
    norm: f64,
    /// How many values came back as a NaN or an infinity that they were not, or lost their own.
    pub(crate) ruined: u64,
}

impl Squares {
    /// Compares `decoded` with `values`, plus the `residual` that the encoder added to them.
    /// The sums are made in a fixed order, so they do not depend on the number of threads.
    pub(crate) fn between<T: Measurable>(
        values: &[T],
        residual: Option<&[T::Wide]>,
        decoded: &[T],
    ) -> Self {
        const TASK: usize = 1 << 15;
        let square = |at: usize| {
            let meant = values[at].to_f64() + residual.map_or(0.0, |all| all[at].into());
            Self::of(meant, decoded[at].to_f64())
        };
        let sum_from = |start: usize| {
            let task = start..values.len().min(start + TASK);
            task.map(square).fold(Self::default(), Self::plus)
        };
        let starts = (0..values.len()).into_par_iter().step_by(TASK);
        let sums: Vec<_> = starts.map(sum_from).collect();
        sums.into_iter().fold(Self::default(), Self::plus)
    }

    fn of(meant: f64, decoded: f64) -> Self {
        let difference = meant - decoded;
        let survived =
            difference.is_finite() || meant == decoded || (meant.is_nan() && decoded.is_nan());
        Self {
            error: difference * difference,
            norm: meant * meant,
            ruined: u64::from(!survived),
        }
    }

    pub(crate) fn plus(self, other: Self) -> Self {
        Self {
            error: self.error + other.error,
            norm: self.norm + other.norm,
            ruined: self.ruined + other.ruined,
        }
    }

    /// Squared error over squared norm.
    pub(crate) fn relative(self) -> f64 {
        if self.error == 0.0 {
            0.0
        } else {
            self.error / self.norm
        }
    }
}

/// The error over the tensors of a file.
#[derive(Debug, Default)]
pub(crate) struct Distortion<'a> {
    pub(crate) total: Squares,
    /// The largest relative error of one tensor, and its name.
    pub(crate) worst: Option<(f64, &'a str)>,
    /// Tensors that hold a NaN or an infinity, and so have no error to measure.
    pub(crate) not_finite: Vec<&'a str>,
}

impl<'a> Distortion<'a> {
    pub(crate) fn add(&mut self, name: &'a str, squares: Squares) {
        if !squares.norm.is_finite() {
            self.not_finite.push(name);
            return;
        }
        self.total = self.total.plus(squares);
        let error = squares.relative();
        if self
            .worst
            .is_none_or(|(worst, _)| error > worst || error.is_nan())
        {
            self.worst = Some((error, name));
        }
    }
}
