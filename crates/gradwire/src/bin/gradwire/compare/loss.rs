//! How much each codec shrinks a file, and how much of it one encode loses.

use anyhow::{Context, Result};
use gradwire::quantize::{Codec, Decode, Encode, Layout};

use crate::device::Engine;
use crate::distortion::{Distortion, Measurable, Squares};
use crate::element::with_element;
use crate::files::{Tensor, TensorFile};
use crate::pieces::{Buffer, pieces};
use crate::terminal;

/// The seed is fixed, so that the same file gives the same errors each time.
const SEED: u64 = 0;

#[derive(Debug)]
pub(super) struct Loss<'a> {
    pub(super) codec: Codec,
    pub(super) packed_bytes: u64,
    pub(super) distortion: Distortion<'a>,
}

pub(super) fn measure<'a>(
    engine: &Engine,
    file: &'a TensorFile,
    codecs: &[Codec],
) -> Result<Vec<Loss<'a>>> {
    let mut losses: Vec<_> = (codecs.iter())
        .map(|&codec| Loss {
            codec,
            packed_bytes: 0,
            distortion: Distortion::default(),
        })
        .collect();
    let progress = terminal::progress("measuring errors", file.data_size() * codecs.len() as u64);
    let mut buffers = Default::default();
    // All codecs take one tensor in turn, so that a file larger than memory is read from disk once.
    for (name, tensor) in &file.tensors {
        for loss in &mut losses {
            if let Some((element, layout)) = tensor.element().zip(tensor.layout(loss.codec)?) {
                let squares = with_element!(element, T => round_trip::<T>(engine, file, tensor, &layout, &mut buffers));
                let squares = squares.with_context(|| format!("tensor {name:?}"))?;
                loss.distortion.add(name, squares);
                loss.packed_bytes += layout.packed_len() as u64;
            }
            progress.inc(tensor.size() as u64);
        }
    }
    Ok(losses)
}

fn round_trip<T: Measurable>(
    engine: &Engine,
    file: &TensorFile,
    tensor: &Tensor,
    layout: &Layout,
    [values, packed, decoded]: &mut [Buffer; 3],
) -> Result<Squares> {
    let mut total = Squares::default();
    for piece in pieces(tensor, layout) {
        let piece = piece?;
        let values = values.take::<T>(piece.layout.len())?;
        let packed = packed.take(piece.layout.packed_len())?;
        let decoded = decoded.take::<T>(values.len())?;
        file.read(
            tensor,
            piece.start * size_of::<T>(),
            bytemuck::cast_slice_mut(values),
        )?;
        engine.encode(Encode::new(&piece.layout).seed(SEED), values, None, packed)?;
        engine.decode(Decode::new(&piece.layout).seed(SEED), packed, decoded)?;
        total = total.plus(Squares::between(values, None, decoded));
    }
    Ok(total)
}
