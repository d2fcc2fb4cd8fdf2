//! The options of an encode and a decode, and the checks that every device makes first.

use crate::{Element, Error, Layout, Result};

/// How to encode.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Encode<'a> {
    pub(crate) layout: &'a Layout,
    pub(crate) seed: u64,
}

impl<'a> Encode<'a> {
    /// Encodes into this layout, with seed 0.
    pub fn new(layout: &'a Layout) -> Self {
        Self { layout, seed: 0 }
    }

    /// Sets the seed of the rotated codecs. Their errors average out only over different seeds.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    pub(crate) fn check<T: Element>(
        &self,
        residual: [Option<usize>; 2],
        packed: usize,
    ) -> Result<()> {
        self.layout.check_type::<T>()?;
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
    pub(crate) inputs: usize,
    pub(crate) factor: f64,
    pub(crate) accumulate: bool,
}

impl<'a> Decode<'a> {
    /// Decodes one buffer of this layout, with seed 0, and overwrites the values.
    pub fn new(layout: &'a Layout) -> Self {
        Self {
            layout,
            seed: 0,
            inputs: 1,
            factor: 1.0,
            accumulate: false,
        }
    }

    /// Sets the seed that the first input was encoded with.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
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
