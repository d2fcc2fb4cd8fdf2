//! How much each codec shrinks a file, and how much of it one encode loses.

use anyhow::{Context, Result};
use gradwire::quantize::{Codec, Decode, Element, Encode, Layout};
use rayon::prelude::*;

use crate::device::Engine;
use crate::element::with_element;
use crate::files::{Tensor, TensorFile};
use crate::pieces::{Buffer, pieces};
use crate::terminal;

/// The same file gives the same errors each time.
const SEED: u64 = 0;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Squares {
    error: f64,
    norm: f64,
}

impl Squares {
    /// Squared error over squared norm.
    pub(super) fn relative(self) -> f64 {
        if self.error == 0.0 {
            0.0
        } else {
            self.error / self.norm
        }
    }

    fn plus(self, other: Self) -> Self {
        Self {
            error: self.error + other.error,
            norm: self.norm + other.norm,
        }
    }
}

#[derive(Debug)]
pub(super) struct Loss<'a> {
    pub(super) codec: Codec,
    pub(super) packed_bytes: u64,
    pub(super) total: Squares,
    /// The largest relative error of one tensor, and its name.
    pub(super) worst: Option<(f64, &'a str)>,
    /// Tensors that hold a NaN or an infinity, and so have no error to measure.
    pub(super) not_finite: Vec<&'a str>,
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
            total: Squares::default(),
            worst: None,
            not_finite: Vec::new(),
        })
        .collect();
    let progress = terminal::progress("measuring errors", file.data_size() * codecs.len() as u64);
    let mut buffers = Default::default();
    // All codecs take one tensor in turn, so that a file larger than memory is read from disk once.
    for (name, tensor) in &file.tensors {
        for loss in &mut losses {
            if let Some((element, layout)) = tensor.element().zip(tensor.layout(loss.codec)?) {
                let squares = with_element!(element, T => round_trip::<T>(engine, file, tensor, &layout, &mut buffers));
                loss.add(
                    name,
                    &layout,
                    squares.with_context(|| format!("tensor {name:?}"))?,
                );
            }
            progress.inc(tensor.size() as u64);
        }
    }
    Ok(losses)
}

impl<'a> Loss<'a> {
    fn add(&mut self, name: &'a str, layout: &Layout, squares: Squares) {
        self.packed_bytes += layout.packed_len() as u64;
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

fn round_trip<T: Element<Wide: Into<f64>>>(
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
        total = total.plus(squares(values, decoded));
    }
    Ok(total)
}

/// Summed in a fixed order, whatever the number of threads.
fn squares<T: Element<Wide: Into<f64>>>(values: &[T], decoded: &[T]) -> Squares {
    const TASK: usize = 1 << 15;
    let square = |(value, decoded): (&T, &T)| {
        let [value, decoded]: [f64; 2] = [value, decoded].map(|x| x.widen().into());
        Squares {
            error: (value - decoded).powi(2),
            norm: value.powi(2),
        }
    };
    let tasks = values.par_chunks(TASK).zip(decoded.par_chunks(TASK));
    let sums: Vec<_> = tasks
        .map(|(values, decoded)| {
            values
                .iter()
                .zip(decoded)
                .map(square)
                .fold(Squares::default(), Squares::plus)
        })
        .collect();
    sums.into_iter().fold(Squares::default(), Squares::plus)
}
