//! Encodes one tensor piece by piece, and decodes each piece again to measure what it lost.

use anyhow::{Result, bail};
use bytemuck::{cast_slice, cast_slice_mut};
use gradwire::quantize::{Codec, Decode, ElementType, Encode, Layout};

use super::feedback::Feedback;
use crate::device::Engine;
use crate::distortion::{Measurable, Squares};
use crate::files::packed::Manifest;
use crate::files::{Checksum, Hasher, Tensor};
use crate::pieces::{Buffer, pieces};
use crate::rewrite::{Coder, Ends};

pub(super) struct Encoder<'a> {
    engine: &'a Engine,
    codec: Codec,
    seed: u64,
    pub(super) feedback: Option<Feedback<'a>>,
    /// What the last tensor lost, unless it passed through.
    pub(super) lost: Option<Squares>,
    buffers: [Buffer; 5],
}

impl<'a> Encoder<'a> {
    pub(super) fn new(
        engine: &'a Engine,
        manifest: &Manifest,
        feedback: Option<Feedback<'a>>,
    ) -> Self {
        Self {
            engine,
            codec: manifest.codec,
            seed: manifest.seed,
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
            if T::TYPE == ElementType::F64 && self.codec.is_rotated() {
                check_range(cast_slice(values), self.codec)?;
            }
            let residual_start = piece.start * size_of::<T::Wide>();
            let (mut added, mut residual) = (None, None);
            if let Some(feedback) = &mut self.feedback {
                let (old, new) = (old_residual.take(len)?, new_residual.take(len)?);
                feedback.read(ends.name, residual_start, cast_slice_mut(old))?;
                new.copy_from_slice(old);
                (added, residual) = (Some(&*old), Some(new));
            }

            let (start, stored) = if tensor.stays_narrow_under(self.codec) {
                decoded.copy_from_slice(values);
                if let Some(residual) = &mut residual {
                    add_and_round(decoded, cast_slice_mut(residual));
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

/// Refuses a finite f64 value that is beyond the range of f32. The rotated codecs compute in f32,
/// so it would turn its whole block into NaN.
fn check_range(values: &[f64], codec: Codec) -> Result<()> {
    let overflows = |value: &&f64| value.is_finite() && (**value as f32).is_infinite();
    if let Some(value) = values.iter().find(overflows) {
        bail!("{value:e} is too large for {codec}, which computes in f32; CNTK's codecs take f64");
    }
    Ok(())
}

/// Adds the residual to values of 16 bits, and leaves in it what their type cannot hold.
fn add_and_round<T: Measurable>(values: &mut [T], residual: &mut [f32]) {
    for (value, residual) in values.iter_mut().zip(residual) {
        let sum = value.to_f64() as f32 + *residual;
        let rounded = T::narrow(bytemuck::cast(sum));
        if *residual != 0.0 && sum.is_finite() && rounded.to_f64().is_finite() {
            (*value, *residual) = (rounded, sum - rounded.to_f64() as f32);
        }
    }
}
