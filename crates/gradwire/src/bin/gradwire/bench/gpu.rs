//! The cases on a GPU. The ceiling is the time that an operation's unavoidable bytes take at the
//! rate of a device-to-device copy.

use std::ops::Range;

use anyhow::Result;
use gradwire::gpu_device::{CudaSlice, DevicePtr, ForeignSlice};
use gradwire::quantize::{Decode, DeviceResidual, Element, Encode, Factors, bf16, f16};

use super::Section;
use super::case::{self, CNTK, COLUMNS_ROOM, Case, Measured, Operation, ROTATED, Rig, Time};
use crate::device::OnGpu;
use crate::timing;

const RUNS: usize = 9;
const ROWS: [usize; 10] = [
    64, 256, 768, 1100, 2048, 5000, 8192, 16_384, 50_257, 1_000_003,
];

pub(super) fn measure(gpu: &OnGpu, len: usize) -> Result<Vec<Section>> {
    let mut rig = GpuRig::<f32>::new(gpu, len)?;
    let copy = timing::on_gpu(&gpu.stream, 5 * RUNS, || {
        Ok(gpu.stream.memcpy_dtod(&rig.values, &mut rig.decoded)?)
    })?;
    rig.bytes_per_second = 8.0 * len as f64 / copy.as_secs_f64();
    let rate = rig.bytes_per_second;

    let mut cases = rig.rotated()?;
    for rows in ROWS.into_iter().filter(|&rows| rows < len).chain([len]) {
        for codec in CNTK {
            cases.push(case::measure(&mut rig, codec, len, Some(rows))?);
        }
    }
    drop(rig);
    let f16_cases = GpuRig::<f16> {
        bytes_per_second: rate,
        ..GpuRig::new(gpu, len)?
    }
    .rotated()?;
    let bf16_cases = GpuRig::<bf16> {
        bytes_per_second: rate,
        ..GpuRig::new(gpu, len)?
    }
    .rotated()?;
    cases.splice(
        ROTATED.len()..ROTATED.len(),
        f16_cases.into_iter().chain(bf16_cases),
    );
    let title = format!(
        "2^{} values; a copy moves {:.0} GB/s",
        len.ilog2(),
        rate / 1e9
    );
    Ok(vec![Section { title, cases }])
}

/// The start of a buffer, as a framework's tensor would be handed over: with no events of cudarc's
/// between one launch and the next.
///
/// # Safety
/// The result must not outlive the buffer, which must be used on its own stream alone.
pub(super) unsafe fn untracked<T>(buffer: &CudaSlice<T>, len: usize) -> ForeignSlice<T> {
    let address = buffer.device_ptr(buffer.stream()).0;
    // SAFETY: the range is inside the buffer, and the caller vouches for the rest.
    unsafe { ForeignSlice::new(buffer.stream(), address, len.min(buffer.len())) }
}

struct GpuRig<'a, T> {
    gpu: &'a OnGpu,
    bytes_per_second: f64,
    values: CudaSlice<T>,
    decoded: CudaSlice<T>,
    residual: CudaSlice<f32>,
    packed: CudaSlice<u8>,
    levels: CudaSlice<u8>,
    table: CudaSlice<f32>,
}

impl<'a, T: Element<Wide = f32>> GpuRig<'a, T> {
    fn new(gpu: &'a OnGpu, len: usize) -> Result<Self> {
        let values = case::inputs::<T>(len)?;
        Ok(Self {
            gpu,
            bytes_per_second: 0.0,
            values: gpu.stream.clone_htod(&values)?,
            decoded: gpu.stream.alloc_zeros(len)?,
            residual: gpu.stream.alloc_zeros(len)?,
            packed: gpu.stream.alloc_zeros(len + len / 4)?,
            levels: gpu.stream.alloc_zeros(COLUMNS_ROOM)?,
            table: gpu.stream.alloc_zeros(COLUMNS_ROOM)?,
        })
    }

    fn rotated(&mut self) -> Result<Vec<Measured>> {
        let len = self.values.len();
        ROTATED
            .iter()
            .map(|&(codec, rows)| case::measure(self, codec, len, rows))
            .collect()
    }

    fn work(&self, operation: Operation, case: &Case) -> impl FnMut() -> Result<()> {
        let OnGpu { codecs, stream, .. } = self.gpu;
        let (Case { layout, scales }, len) = (case, case.layout.len());
        // SAFETY: the closure borrows the buffers, which only this stream ever uses.
        let (values, mut decoded, mut residual, mut packed, mut levels, mut table) = unsafe {
            (
                untracked(&self.values, len),
                untracked(&self.decoded, len),
                untracked(&self.residual, len),
                untracked(&self.packed, layout.packed_len()),
                untracked(&self.levels, scales.levels_len()),
                untracked(&self.table, scales.factors_len()),
            )
        };
        move || {
            if operation.encodes() {
                codecs.measure_columns(stream, scales, &values, &mut levels)?;
                codecs.column_factors(stream, scales, &levels, scales.levels_len(), &mut table)?;
            }
            let encode = Encode::new(layout).column_factors(Factors::Device(&table));
            let decode = Decode::new(layout).column_factors(Factors::Device(&table));
            Ok(match operation {
                Operation::EncodeWithResidual => codecs.encode(
                    stream,
                    encode,
                    &values,
                    DeviceResidual::InPlace(&mut residual),
                    &mut packed,
                ),
                Operation::Encode => {
                    codecs.encode(stream, encode, &values, DeviceResidual::None, &mut packed)
                }
                Operation::Decode => codecs.decode(stream, decode, &packed, &mut decoded),
                Operation::DecodeAndAdd => {
                    codecs.decode(stream, decode.accumulate(true), &packed, &mut decoded)
                }
            }?)
        }
    }
}

impl<T: Element<Wide = f32>> Rig for GpuRig<'_, T> {
    type Element = T;

    fn clear_residual(&mut self) -> Result<()> {
        Ok(self.gpu.stream.memset_zeros(&mut self.residual)?)
    }

    fn run(&mut self, operation: Operation, case: &Case) -> Result<()> {
        self.work(operation, case)()
    }

    fn time(&mut self, operation: Operation, case: &Case) -> Result<Time> {
        let bytes_a_value = match operation {
            Operation::EncodeWithResidual => size_of::<T>() + 2 * size_of::<f32>(),
            Operation::Encode | Operation::Decode => size_of::<T>(),
            Operation::DecodeAndAdd => 2 * size_of::<T>(),
        };
        let bytes = bytes_a_value * case.layout.len() + case.layout.packed_len();
        Ok(Time {
            taken: timing::on_gpu(&self.gpu.stream, RUNS, self.work(operation, case))?,
            ceiling: std::time::Duration::try_from_secs_f64(bytes as f64 / self.bytes_per_second)?,
        })
    }

    fn read(&self, range: Range<usize>) -> Result<(Vec<T>, Vec<f32>)> {
        let stream = &self.gpu.stream;
        Ok((
            stream.clone_dtoh(&self.decoded.slice(range.clone()))?,
            stream.clone_dtoh(&self.residual.slice(range))?,
        ))
    }
}
