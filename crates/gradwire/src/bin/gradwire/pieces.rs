//! Takes a tensor through the codecs a piece at a time, so that memory does not grow with it.

use std::ops::Range;

use anyhow::Result;
use bytemuck::Pod;
use gradwire::gpu_device::cudarc::driver::DeviceRepr;
use gradwire::gpu_device::{DevicePtr, During};
use gradwire::quantize::{Decode, DeviceResidual, Element, Encode, HostResidual, Layout};
use indicatif::ProgressBar;

use crate::device::{Backend, Engine, OnGpu};
use crate::files::{Hasher, Tensor, TensorFile, allocate};
use crate::output::Output;

/// Values in a piece: enough for many threads, and few enough to stay in the cache between steps.
const PIECE: usize = 1 << 20;

/// Runs `$body` with `$T` as the type that an `ElementType` names.
macro_rules! with_element {
    ($element:expr, $T:ident => $body:expr) => {{
        use gradwire::quantize::{ElementType, bf16, f16};
        match $element {
            ElementType::F16 => {
                type $T = f16;
                $body
            }
            ElementType::Bf16 => {
                type $T = bf16;
                $body
            }
            ElementType::F32 => {
                type $T = f32;
                $body
            }
            ElementType::F64 => {
                type $T = f64;
                $body
            }
            other => Err(anyhow::anyhow!("{other} values are not supported")),
        }
    }};
}
pub(crate) use with_element;

/// Whole blocks or columns of a tensor.
pub(crate) struct Piece {
    pub(crate) layout: Layout,
    /// The index of its first value in the tensor.
    pub(crate) start: usize,
    /// The index of its first byte in the packed tensor.
    pub(crate) packed_start: usize,
}

/// Cuts a tensor into pieces. A column that is longer than a piece stays whole.
pub(crate) fn pieces<'a>(
    tensor: &'a Tensor,
    layout: &'a Layout,
) -> impl Iterator<Item = Result<Piece>> + 'a {
    let step = match layout.boundary(PIECE) {
        0 => tensor.column_len().max(1),
        step => step,
    };
    ranges(layout.len(), step).map(|values| {
        Ok(Piece {
            start: values.start,
            packed_start: layout.packed_range(values.clone())?.start,
            layout: layout.slice(values)?,
        })
    })
}

/// Copies a tensor that the codecs do not take, and hashes its bytes.
pub(crate) fn pass_through(
    input: &TensorFile,
    name: &str,
    output: &Output,
    progress: &ProgressBar,
) -> Result<Hasher> {
    let tensor = &input.tensors[name];
    let (mut buffer, mut hasher) = (Buffer::default(), Hasher::default());
    for range in ranges(tensor.size(), PIECE) {
        let bytes = buffer.take(range.len())?;
        input.read(tensor, range.start, bytes)?;
        hasher.update(bytes);
        output.write(name, range.start, bytes)?;
        progress.inc(bytes.len() as u64);
    }
    Ok(hasher)
}

fn ranges(len: usize, step: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len)
        .step_by(step)
        .map(move |start| start..len.min(start + step))
}

/// Memory that is used again for each piece, whatever its type.
#[derive(Default)]
pub(crate) struct Buffer(Vec<u64>);

impl Buffer {
    /// Room for `len` values, which are arbitrary.
    pub(crate) fn take<T: Pod>(&mut self, len: usize) -> Result<&mut [T]> {
        let words = (len * size_of::<T>()).div_ceil(size_of::<u64>());
        if self.0.len() < words {
            self.0 = Vec::new();
            self.0 = allocate(words)?;
        }
        Ok(&mut bytemuck::cast_slice_mut(&mut self.0)[..len])
    }
}

impl Engine {
    /// Encodes from and to host memory, and updates the residual if there is one.
    pub(crate) fn encode<T: Element>(
        &self,
        how: Encode<'_>,
        values: &[T],
        residual: Option<&mut [T::Wide]>,
        packed: &mut [u8],
    ) -> Result<()> {
        let gpu = match &self.backend {
            Backend::Gpu(gpu) => gpu,
            Backend::Cpu(cpu) => {
                let residual = residual.map_or(HostResidual::None, HostResidual::InPlace);
                return Ok(cpu.encode(how, values, residual, packed)?);
            }
        };
        let (allocator, stream) = (gpu.device.allocator(), &gpu.stream);
        let values = allocator.copy_of(stream, values)?;
        let mut output = allocator.zeroed(stream, packed.len())?;
        match residual {
            None => gpu
                .codecs
                .encode(stream, how, &values, DeviceResidual::None, &mut output)?,
            Some(residual) => {
                let mut kept = allocator.copy_of(stream, residual)?;
                gpu.codecs.encode(
                    stream,
                    how,
                    &values,
                    DeviceResidual::InPlace(&mut kept),
                    &mut output,
                )?;
                gpu.fetch(&kept, residual)?;
            }
        }
        gpu.fetch(&output, packed)
    }

    /// Decodes from and to host memory.
    pub(crate) fn decode<T: Element>(
        &self,
        how: Decode<'_>,
        packed: &[u8],
        values: &mut [T],
    ) -> Result<()> {
        let gpu = match &self.backend {
            Backend::Gpu(gpu) => gpu,
            Backend::Cpu(cpu) => return Ok(cpu.decode(how, packed, values)?),
        };
        let (allocator, stream) = (gpu.device.allocator(), &gpu.stream);
        let packed = allocator.copy_of(stream, packed)?;
        let mut output = allocator.zeroed::<T>(stream, values.len())?;
        gpu.codecs.decode(stream, how, &packed, &mut output)?;
        gpu.fetch(&output, values)
    }
}

impl OnGpu {
    fn fetch<T: DeviceRepr>(&self, from: &impl DevicePtr<T>, to: &mut [T]) -> Result<()> {
        let copied = self
            .stream
            .memcpy_dtoh(from, to)
            .and_then(|()| self.stream.synchronize());
        Ok(copied.during("copy from the GPU", self.stream.context())?)
    }
}
