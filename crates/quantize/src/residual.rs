//! The state of error feedback.

use crate::Wide;

/// Error feedback: what an encode loses is kept, and added to the next one's input.
///
/// A residual has one [wide](crate::Element::Wide) value for each value of the layout, and starts as
/// zeros. Where a new residual would not be finite it is stored as zero, so one overflow does not
/// spoil later steps.
#[derive(Debug)]
#[non_exhaustive]
pub enum Residual<'a, R: ?Sized, W: ?Sized> {
    /// No error feedback.
    None,
    /// Reads the residual, and replaces it with the new one.
    InPlace(&'a mut W),
    /// Reads the first, and writes the new residual to the second.
    Separate(&'a R, &'a mut W),
}

/// A residual in host memory.
pub type HostResidual<'a, F> = Residual<'a, [F], [F]>;

impl<F> HostResidual<'_, F> {
    pub(crate) fn lens(&self) -> [Option<usize>; 2] {
        match self {
            Self::None => [None, None],
            Self::InPlace(both) => [Some(both.len()), None],
            Self::Separate(old, new) => [Some(old.len()), Some(new.len())],
        }
    }
}

/// Multiplies a residual by `factor`, such as a new loss scale over the old one. As in an encode,
/// a value that would not be finite becomes zero.
///
/// ```
/// let mut residual = [0.25, f32::MAX];
/// quantize::rescale_residual(&mut residual, 2.0);
/// assert_eq!(residual, [0.5, 0.0]);
/// ```
pub fn rescale_residual<F: Wide>(residual: &mut [F], factor: f64) {
    for value in residual {
        *value = (*value * F::of(factor)).finite_or_zero();
    }
}
