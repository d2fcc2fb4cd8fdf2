//! Encodes one tensor piece by piece, and decodes each piece again to measure what it lost.

use anyhow::{Result, ensure};
use bytemuck::{cast_slice, cast_slice_mut};
use gradwire::quantize::{Codec, Decode, Encode, Layout};

use super::feedback::Feedback;
use crate::device::Engine;
use crate::distortion::{Measurable, Squares};
use crate::files::{Checksum, Hasher, Tensor};
use crate::pieces::{Buffer, pieces};
use crate::rewrite::{Coder, Ends};

pub(super) struct Encoder<'a> {
    engine: &'a Engine,
    /// The codec of the next tensor.
    pub(super) codec: Codec,
    seed: u64,
    pub(super) feedback: Option<Feedback<'a>>,
    /// What the last tensor lost, unless it passed through.
    pub(super) lost: Option<Squares>,
    buffers: [Buffer; 5],
}

impl<'a> Encoder<'a> {
    pub(super) fn new(
        engine: &'a Engine,
        codec: Codec,
        seed: u64,
        feedback: Option<Feedback<'a>>,
    ) -> Self {
        Self {
            engine,
            codec,
            seed,
            feedback,
            lost: None,
            buffers: Default::default(),
        }
    }
}

impl Coder for Encoder<'_> {
    fn code<T: Measurable>(
        &mut self,
        ends: &Ends<'_>,
        tensor: &Tensor,
        layout: &Layout,
    ) -> Result<Checksum> {
        let [values, old_residual, new_residual, packed, decoded] = &mut self.buffers;
        let (mut hasher, mut lost) = (Hasher::default(), Squares::default());
        for piece in pieces(tensor, layout) {
            let piece = piece?;
            let len = piece.layout.len();
            let (values, decoded) = (values.take::<T>(len)?, decoded.take::<T>(len)?);
            ends.read(piece.start * size_of::<T>(), cast_slice_mut(values))?;
            let residual_start = piece.start * size_of::<T::Wide>();
            let (mut added, mut residual) = (None, None);
            if let Some(feedback) = &mut self.feedback {
                let (old, new) = (old_residual.take(len)?, new_residual.take(len)?);
                feedback.read(ends.name, residual_start, cast_slice_mut(old))?;
                new.copy_from_slice(old);
                (added, residual) = (Some(&*old), Some(new));
            }

            let (start, stored) = if self.codec == Codec::Exact {
                decoded.copy_from_slice(values);
                if let Some(residual) = &mut residual {
                    add_and_round(decoded, residual);
                }
                (piece.start * size_of::<T>(), cast_slice(decoded))
            } else {
                let packed = packed.take(piece.layout.packed_len())?;
                let how = Encode::new(&piece.layout).seed(self.seed);
                self.engine
                    .encode(how, values, residual.as_deref_mut(), packed)?;
                let how = Decode::new(&piece.layout).seed(self.seed);
                self.engine.decode(how, packed, decoded)?;
                (piece.packed_start, &*packed)
            };
            lost = lost.plus(Squares::between(values, added, decoded));
            ensure!(
                lost.ruined == 0 || self.codec == Codec::Exact,
                "{} cannot carry it, as it or its residual has a NaN, an infinity or a huge value",
                self.codec
            );
            hasher.update(stored);
            ends.write(start, stored)?;
            if let Some((feedback, residual)) = self.feedback.as_mut().zip(residual) {
                feedback.write(ends.name, residual_start, cast_slice(residual))?;
            }
        }
        if let Some(feedback) = &mut self.feedback {
            feedback.end_tensor(ends.name)?;
        }
        self.lost = Some(lost);
        Ok(hasher.checksum())
    }
}

/// Adds the residual to the values, and leaves in it what their type cannot hold.
fn add_and_round<T: Measurable>(values: &mut [T], residual: &mut [T::Wide]) {
    for (value, residual) in values.iter_mut().zip(residual) {
        let sum = value.widen() + *residual;
        if (*residual).into() != 0.0 && sum.into().is_finite() {
            *value = T::narrow(sum);
            *residual = sum - value.widen();
        }
    }
}
