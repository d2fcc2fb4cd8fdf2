//! Finds the tensors that a lossy codec would ruin. That takes a pass of its own over the input,
//! because the packed file's layout depends on it.

use anyhow::Result;
use gradwire::quantize::{Codec, Cpu, Element};
use indicatif::ProgressBar;

use crate::element::with_element;
use crate::files::{Tensor, TensorFile};
use crate::pieces::{Buffer, byte_pieces};
use crate::terminal;

pub(super) fn find(input: &TensorFile, codec: Codec) -> Result<Vec<&str>> {
    let mut names = Vec::new();
    if codec == Codec::Exact {
        return Ok(names);
    }
    let progress = terminal::progress("checking", input.data_size());
    for (name, tensor) in &input.tensors {
        if let Some(element) = tensor.element()
            && !with_element!(element, T => is_carried::<T>(input, tensor, codec, &progress))?
        {
            names.push(name.as_str());
        }
    }
    Ok(names)
}

fn is_carried<T: Element>(
    input: &TensorFile,
    tensor: &Tensor,
    codec: Codec,
    progress: &ProgressBar,
) -> Result<bool> {
    let (cpu, mut buffer, mut largest) = (Cpu::new(), Buffer::default(), 0.0_f64);
    for range in byte_pieces(tensor) {
        let values = buffer.take::<T>(range.len() / size_of::<T>())?;
        input.read(tensor, range.start, bytemuck::cast_slice_mut(values))?;
        progress.inc(range.len() as u64);
        // This order puts a NaN above all else.
        largest = std::cmp::max_by(largest, cpu.largest(values), f64::total_cmp);
    }
    Ok(codec.carries(T::TYPE, largest))
}
