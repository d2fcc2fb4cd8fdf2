//! The options of an encode and a decode, and the checks that every device makes first.

use std::fmt;

use crate::cuda_traits::DevicePtr;
use crate::{Element, Error, Layout, Result};

/// How far a seed advances with each of [`Encode::steps`]. The seeds in between are for the inputs of a sum.
pub const SEEDS_IN_A_STEP: u64 = 1 << 24;

/// A table from [`ColumnScales::factors`](crate::ColumnScales::factors), in the memory of the device
/// that runs the call.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub enum Factors<'a> {
    /// For a CPU.
    Host(&'a [f32]),
    /// For a GPU.
    Device(&'a (dyn DevicePtr<f32> + Sync)),
}

impl fmt::Debug for Factors<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host(table) => write!(f, "{} factors on the host", table.len()),
            Self::Device(table) => write!(f, "{} factors on a GPU", table.len()),
        }
    }
}

/// The buffers that a call reads besides its input.
#[derive(Clone, Copy, Default)]
pub(crate) struct Extras<'a> {
    pub(crate) factors: Option<Factors<'a>>,
    pub(crate) steps: Option<&'a (dyn DevicePtr<u64> + Sync)>,
}

impl fmt::Debug for Extras<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Extras")
            .field("factors", &self.factors)
            .field("has_steps", &self.steps.is_some())
            .finish()
    }
}

impl<'a> Extras<'a> {
    fn factors_len(self) -> Option<usize> {
        self.factors.map(|factors| match factors {
            Factors::Host(table) => table.len(),
            Factors::Device(table) => table.len(),
        })
    }

    /// The factors must be so many tables that each fit the layout.
    fn check(self, layout: &Layout, tables: usize) -> Result<()> {
        let Some(given) = self.factors_len().map(|len| len / tables) else {
            return Ok(());
        };
        let ends = layout.parts().iter().map(|part| part.rows.factors_end());
        let needed = ends.max().unwrap_or(0);
        check_len("the column factors", needed, given.min(needed))
    }

    /// The table of column factors, for a call on a CPU.
    pub(crate) fn on_host(self) -> Result<Option<&'a [f32]>> {
        match (self.factors, self.steps) {
            (None, None) => Ok(None),
            (Some(Factors::Host(table)), None) => Ok(Some(table)),
            _ => Err(Error::InvalidOption {
                reason: "a CPU cannot read column factors or steps that are on a GPU",
            }),
        }
    }

    /// For calls that outlive their borrows.
    pub(crate) fn refuse(self) -> Result<()> {
        match (self.factors, self.steps) {
            (None, None) => Ok(()),
            _ => Err(Error::InvalidOption {
                reason: "a pipeline takes no column factors and no steps; use Cpu or Gpu",
            }),
        }
    }
}

/// How to encode.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Encode<'a> {
    pub(crate) layout: &'a Layout,
    pub(crate) seed: u64,
    pub(crate) extras: Extras<'a>,
}

impl<'a> Encode<'a> {
    /// Encodes into this layout, with seed 0.
    pub fn new(layout: &'a Layout) -> Self {
        Self {
            layout,
            seed: 0,
            extras: Extras::default(),
        }
    }

    /// Sets the seed of the rotated codecs. Their errors average out only over different seeds.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Advances the seed by [`SEEDS_IN_A_STEP`] times the one number in `steps`, which is read when the
    /// kernel runs. So each replay of a CUDA graph can have a seed of its own. It is for a GPU only.
    pub fn steps(mut self, steps: &'a (dyn DevicePtr<u64> + Sync)) -> Self {
        self.extras.steps = Some(steps);
        self
    }

    /// Divides the columns of the layout's matrices by these factors; see
    /// [`ColumnScales`](crate::ColumnScales). A residual is not scaled, so they may change between calls.
    pub fn column_factors(mut self, factors: Factors<'a>) -> Self {
        self.extras.factors = Some(factors);
        self
    }

    pub(crate) fn check<T: Element>(
        &self,
        residual: [Option<usize>; 2],
        packed: usize,
    ) -> Result<()> {
        self.layout.check_type::<T>()?;
        self.extras.check(self.layout, 1)?;
        for len in residual.into_iter().flatten() {
            check_len("the residual", self.layout.len(), len)?;
        }
        check_len("the packed buffer", self.layout.packed_len(), packed)
    }
}

/// How to decode: `values = factor * (input 0 + input 1 + ...)`, summed in that order.
///
/// ```
/// # use quantize::{Codec, Decode, Layout};
/// # let layout = Layout::new::<f32>(Codec::Rot4, &[4096])?;
/// // Adds the mean of four buffers, which were encoded with seeds 100 to 103.
/// let mean = Decode::new(&layout).seed(100).inputs(4).factor(0.25).accumulate(true);
/// # Ok::<(), quantize::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Decode<'a> {
    pub(crate) layout: &'a Layout,
    pub(crate) seed: u64,
    pub(crate) extras: Extras<'a>,
    pub(crate) inputs: usize,
    pub(crate) factor: f64,
    pub(crate) accumulate: bool,
    table_for_each: bool,
}

impl<'a> Decode<'a> {
    /// Decodes one buffer of this layout, with seed 0, and overwrites the values.
    pub fn new(layout: &'a Layout) -> Self {
        Self {
            layout,
            seed: 0,
            extras: Extras::default(),
            inputs: 1,
            factor: 1.0,
            accumulate: false,
            table_for_each: false,
        }
    }

    /// Sets the seed that the first input was encoded with.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Advances the seed as [`Encode::steps`] does.
    pub fn steps(mut self, steps: &'a (dyn DevicePtr<u64> + Sync)) -> Self {
        self.extras.steps = Some(steps);
        self
    }

    /// Sets the column factors that all inputs were encoded with.
    pub fn column_factors(mut self, factors: Factors<'a>) -> Self {
        self.extras.factors = Some(factors);
        self
    }

    /// With this, the column factors are one table for each input. Those have one length, and
    /// follow each other.
    pub fn table_for_each(self, table_for_each: bool) -> Self {
        Self {
            table_for_each,
            ..self
        }
    }

    /// How many factors lie between two inputs' tables. It is 0 if they share one.
    pub(crate) fn table_stride(&self) -> usize {
        let are_several = self.table_for_each && self.inputs > 1;
        let len = self.extras.factors_len().filter(|_| are_several);
        len.map_or(0, |len| len / self.inputs)
    }

    /// Sums this many packed buffers, which follow each other in one slice. Input `i` must have
    /// been encoded with the seed plus `i`, wrapping.
    pub fn inputs(self, inputs: usize) -> Self {
        Self { inputs, ..self }
    }

    /// Multiplies the sum by `factor`, rounded to the wide type.
    pub fn factor(self, factor: f64) -> Self {
        Self { factor, ..self }
    }

    /// Adds to the values instead of overwriting them.
    pub fn accumulate(self, accumulate: bool) -> Self {
        Self { accumulate, ..self }
    }

    pub(crate) fn check<T: Element>(&self, packed: usize) -> Result<()> {
        self.layout.check_type::<T>()?;
        if self.inputs == 0 || u32::try_from(self.inputs).is_err() {
            return Err(Error::InvalidOption {
                reason: "a decode takes 1 to 2^32 - 1 inputs",
            });
        }
        let tables = if self.table_for_each { self.inputs } else { 1 };
        self.extras.check(self.layout, tables)?;
        let expected = self.layout.packed_len().checked_mul(self.inputs);
        let too_large = || Error::TooLarge {
            what: format!("a sum of {} inputs", self.inputs),
        };
        check_len("the packed input", expected.ok_or_else(too_large)?, packed)
    }

    /// Checks that this sum can be encoded as `to`.
    pub(crate) fn check_recode(&self, to: Encode<'_>) -> Result<()> {
        if self.accumulate {
            return Err(Error::InvalidOption {
                reason: "a recode has no values to accumulate into",
            });
        }
        let (from, to) = (self.layout.parts(), to.layout.parts());
        let alike = from.iter().zip(to).take_while(|(a, b)| {
            a.codec.family().is_like(b.codec.family()) && (a.unit_len, a.len) == (b.unit_len, b.len)
        });
        match alike.count() {
            tensor if tensor < from.len().max(to.len()) => Err(Error::LayoutsDiffer { tensor }),
            _ => Ok(()),
        }
    }
}

pub(crate) fn check_len(what: &'static str, expected: usize, actual: usize) -> Result<()> {
    if expected == actual {
        Ok(())
    } else {
        Err(Error::Length {
            what,
            expected,
            actual,
        })
    }
}

/// Checks that there is one buffer of the right length for each tensor.
pub(crate) fn check_list(
    layout: &Layout,
    lens: impl ExactSizeIterator<Item = usize>,
) -> Result<()> {
    check_len("the list of tensors", layout.parts().len(), lens.len())?;
    let mut pairs = layout.parts().iter().zip(lens);
    pairs.try_for_each(|(part, len)| check_len("a tensor of the list", part.len, len))
}
