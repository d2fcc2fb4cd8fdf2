//! Runs a [`Coding`] on a CPU or a GPU.

use std::sync::Arc;

use gpu_device::cudarc::driver::result::memcpy_dtod_async;
use gpu_device::cudarc::driver::{DriverError, SyncOnDrop, sys};
use gpu_device::{CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, During, ForeignSlice};
use quantize::{
    ColumnScales, Cpu, Decode, DeviceResidual, Element, ElementType, Encode, Factors, Gpu,
    HostResidual, Layout, Residual, bf16, f16,
};

use super::{Action, Buffers, Coding, RawBytes, Rows, Seed, Terms};
use crate::{Error, Result, Round};

/// What runs the arithmetic of a schedule.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Processor {
    /// The CPU, on host memory.
    Cpu(Cpu),
    /// A stream of a GPU, on device memory. A step returns once it is queued.
    Gpu(Gpu, Arc<CudaStream>),
}

/// The numbers that change from call to call while the codings stay the same.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Scalars {
    pub(crate) round: Round,
    /// What the sum over ranks is multiplied by.
    pub(crate) factor: f64,
}

/// All that the codec's calls take besides their layouts and their values.
struct Options<'a> {
    scalars: Scalars,
    factors: Option<Factors<'a>>,
    steps: Option<&'a ForeignSlice<u64>>,
}

impl<'a> Options<'a> {
    fn encode(&self, layout: &'a Layout, seed: Seed) -> Encode<'a> {
        let how = Encode::new(layout).seed(seed.of(self.scalars.round));
        let how = self.factors.map_or(how, |table| how.column_factors(table));
        self.steps.map_or(how, |steps| how.steps(steps))
    }

    fn decode(&self, layout: &'a Layout, terms: Terms) -> Decode<'a> {
        let Scalars { round, factor } = self.scalars;
        let sum = Decode::new(layout)
            .inputs(terms.count)
            .table_for_each(terms.table_for_each)
            .seed(terms.seed.of(round));
        let how = sum.factor(if terms.scaled { factor } else { 1.0 });
        let how = self.factors.map_or(how, |table| how.column_factors(table));
        self.steps.map_or(how, |steps| how.steps(steps))
    }
}

impl Processor {
    /// # Safety
    /// The buffers must be memory of this processor that nothing else uses until the work is done.
    /// Only the input and the output may overlap, and only if no coding goes from one to the other.
    pub(crate) unsafe fn run(
        &self,
        coding: &Coding,
        scalars: Scalars,
        buffers: &Buffers,
    ) -> Result<()> {
        let residual = coding.residual.as_ref().map(|region| buffers.find(region));
        let call = Call {
            processor: self,
            from: buffers.find(&coding.from)?,
            to: buffers.find(&coding.to)?,
            residual: residual.transpose()?,
        };
        let table = coding.columns.as_ref().map(|region| buffers.find(region));
        let (table, has_steps) = (table.transpose()?, buffers.steps.len() > 0);
        let (device_table, device_steps);
        // SAFETY: the caller vouches for the buffers. No coding writes the table that it reads.
        let (factors, steps) = unsafe {
            match self {
                Self::Cpu(_) if has_steps => {
                    return Err(Error::engine("add steps to a round", "that needs a GPU"));
                }
                Self::Cpu(_) => (
                    table
                        .map(|table| table.read())
                        .transpose()?
                        .map(Factors::Host),
                    None,
                ),
                Self::Gpu(_, stream) => {
                    device_table = table.map(|table| table.on(stream)).transpose()?;
                    device_steps = has_steps.then(|| buffers.steps.on(stream)).transpose()?;
                    (
                        device_table.as_ref().map(|table| Factors::Device(table)),
                        device_steps.as_ref(),
                    )
                }
            }
        };
        let options = Options {
            scalars,
            factors,
            steps,
        };
        macro_rules! typed {
            ($element:expr, $method:ident($($argument:expr),*)) => {
                match $element {
                    ElementType::F16 => call.$method::<f16>($($argument),*),
                    ElementType::Bf16 => call.$method::<bf16>($($argument),*),
                    ElementType::F32 => call.$method::<f32>($($argument),*),
                    ElementType::F64 => call.$method::<f64>($($argument),*),
                    other => Err(Error::engine("reduce values of a new type", other.name())),
                }
            };
        }
        match &coding.action {
            Action::Copy(rows) => call.copy(*rows),
            Action::Measure(element, scales) => typed!(element, measure(scales)),
            Action::Merge => call.merge(),
            Action::Factors(scales, stride) => call.factors(scales, *stride),
            Action::Encode(element, layout, seed) => {
                typed!(element, encode(options.encode(layout, *seed)))
            }
            Action::Decode(element, layout, terms) => {
                typed!(element, decode(options.decode(layout, *terms)))
            }
            Action::Recode(element, old, terms, new) => {
                let (from, to) = (
                    options.decode(old, *terms),
                    options.encode(new, Seed::Gather),
                );
                typed!(element, recode(from, to))
            }
        }
    }

    /// The address of a device buffer, and a guard that must live until its uses are queued.
    pub(crate) fn lend<'a, X>(
        (gpu, stream): (&Gpu, &'a CudaStream),
        buffer: &'a (impl DevicePtr<X> + ?Sized),
    ) -> Result<(RawBytes, SyncOnDrop<'a>)> {
        let bytes = checked_bytes(gpu, buffer)?;
        let (address, guard) = buffer.device_ptr(stream);
        Ok((RawBytes::new(address, bytes), guard))
    }

    /// Like [`lend`](Self::lend), for a buffer that will be written.
    pub(crate) fn lend_mut<'a, X>(
        (gpu, stream): (&Gpu, &'a CudaStream),
        buffer: &'a mut (impl DevicePtrMut<X> + ?Sized),
    ) -> Result<(RawBytes, SyncOnDrop<'a>)> {
        let bytes = checked_bytes(gpu, buffer)?;
        let (address, guard) = buffer.device_ptr_mut(stream);
        Ok((RawBytes::new(address, bytes), guard))
    }
}

/// Returns a buffer's size in bytes, or an error if it belongs to another context than `gpu`. Later
/// the codec gets only the buffer's address, and cannot check that. So a foreign buffer's stream is
/// passed to an empty decode here, which fails with the codec's usual error.
fn checked_bytes<X>(gpu: &Gpu, buffer: &(impl DeviceSlice<X> + ?Sized)) -> Result<usize> {
    let stream = buffer.stream();
    if stream.context().cu_ctx() != gpu.context().cu_ctx() {
        // SAFETY: the slices are empty.
        let (bytes, mut values) = unsafe {
            (
                ForeignSlice::new(stream, 0, 0),
                ForeignSlice::new(stream, 0, 0),
            )
        };
        let nothing = Layout::builder::<f32>().build();
        let own = gpu.context().default_stream();
        gpu.decode::<f32>(&own, Decode::new(&nothing), &bytes, &mut values)?;
    }
    Ok(buffer.len() * size_of::<X>())
}

/// # Safety
/// The rows must be device memory whose other uses are ordered with `stream`.
unsafe fn copy_on_gpu(
    from: u64,
    to: u64,
    rows: Rows,
    stream: &CudaStream,
) -> Result<(), DriverError> {
    let on_device = sys::CUmemorytype::CU_MEMORYTYPE_DEVICE;
    let copy = sys::CUDA_MEMCPY2D {
        srcXInBytes: 0,
        srcY: 0,
        srcMemoryType: on_device,
        srcHost: std::ptr::null(),
        srcDevice: from,
        srcArray: std::ptr::null_mut(),
        srcPitch: rows.pitches[0],
        dstXInBytes: 0,
        dstY: 0,
        dstMemoryType: on_device,
        dstHost: std::ptr::null_mut(),
        dstDevice: to,
        dstArray: std::ptr::null_mut(),
        dstPitch: rows.pitches[1],
        WidthInBytes: rows.len,
        Height: rows.count,
    };
    // SAFETY: the caller vouches for the memory.
    unsafe {
        match rows.count {
            1 => memcpy_dtod_async(to, from, rows.len, stream.cu_stream()),
            _ => sys::cuMemcpy2DAsync_v2(&copy, stream.cu_stream()).result(),
        }
    }
}

/// The memory of one coding. It is made only by [`Processor::run`], whose caller vouches that the
/// three parts are apart, belong to the processor, and are this call's alone.
struct Call<'a> {
    processor: &'a Processor,
    from: RawBytes,
    to: RawBytes,
    residual: Option<RawBytes>,
}

impl Call<'_> {
    fn copy(&self, rows: Rows) -> Result<()> {
        let (from, to) = (self.from, self.to);
        // SAFETY: see `Call`. The schedule gives a copy two regions that span its rows.
        unsafe {
            match self.processor {
                Processor::Cpu(_) => {
                    let written = to.write::<u8>()?.chunks_mut(rows.pitches[1]);
                    for (from, to) in from.read::<u8>()?.chunks(rows.pitches[0]).zip(written) {
                        to[..rows.len].copy_from_slice(&from[..rows.len]);
                    }
                }
                Processor::Gpu(gpu, stream) => (gpu.context().bind_to_thread())
                    .and_then(|()| copy_on_gpu(from.address(), to.address(), rows, stream))
                    .during("copy values", gpu.context())?,
            }
        }
        Ok(())
    }

    fn measure<T: Element>(&self, scales: &ColumnScales) -> Result<()> {
        let (from, to) = (self.from, self.to.part(0..scales.levels_len())?);
        // SAFETY: see `Call`. Any bits are valid numbers.
        Ok(unsafe {
            match self.processor {
                Processor::Cpu(_) => scales.measure::<T>(from.read()?, to.write()?),
                Processor::Gpu(gpu, stream) => {
                    gpu.measure_columns::<T>(stream, scales, &from.on(stream)?, &mut to.on(stream)?)
                }
            }
        }?)
    }

    fn merge(&self) -> Result<()> {
        let (from, to) = (self.from, self.to);
        // SAFETY: see `Call`.
        Ok(unsafe {
            match self.processor {
                Processor::Cpu(_) => ColumnScales::merge(from.read()?, to.write()?),
                Processor::Gpu(gpu, stream) => {
                    gpu.merge_columns(stream, &from.on(stream)?, &mut to.on(stream)?)
                }
            }
        }?)
    }

    fn factors(&self, scales: &ColumnScales, stride: usize) -> Result<()> {
        let (from, to) = (self.from, self.to);
        // SAFETY: see `Call`. Any bits are valid numbers.
        Ok(unsafe {
            match self.processor {
                Processor::Cpu(_) => scales.factors(from.read()?, stride, to.write()?),
                Processor::Gpu(gpu, stream) => gpu.column_factors(
                    stream,
                    scales,
                    &from.on(stream)?,
                    stride,
                    &mut to.on(stream)?,
                ),
            }
        }?)
    }

    fn encode<T: Element>(&self, how: Encode<'_>) -> Result<()> {
        let (from, to) = (self.from, self.to);
        // SAFETY: see `Call`. Any bits are valid numbers.
        unsafe {
            match self.processor {
                Processor::Cpu(cpu) => {
                    cpu.encode::<T>(how, from.read()?, self.host_residual()?, to.write()?)?;
                }
                Processor::Gpu(gpu, stream) => self.with_device_residual(stream, |residual| {
                    let (from, mut to) = (from.on(stream)?, to.on(stream)?);
                    Ok(gpu.encode::<T>(stream, how, &from, residual, &mut to)?)
                })?,
            }
        }
        Ok(())
    }

    fn decode<T: Element>(&self, how: Decode<'_>) -> Result<()> {
        let (from, to) = (self.from, self.to);
        // SAFETY: see `Call`. Any bits are valid numbers.
        unsafe {
            match self.processor {
                Processor::Cpu(cpu) => cpu.decode::<T>(how, from.read()?, to.write()?)?,
                Processor::Gpu(gpu, stream) => {
                    gpu.decode::<T>(stream, how, &from.on(stream)?, &mut to.on(stream)?)?;
                }
            }
        }
        Ok(())
    }

    fn recode<T: Element>(&self, sum: Decode<'_>, how: Encode<'_>) -> Result<()> {
        let (from, to) = (self.from, self.to);
        // SAFETY: see `Call`. Any bits are valid numbers.
        unsafe {
            match self.processor {
                Processor::Cpu(cpu) => {
                    let residual = self.host_residual()?;
                    cpu.recode::<T::Wide>(sum, from.read()?, how, residual, to.write()?)?;
                }
                Processor::Gpu(gpu, stream) => self.with_device_residual(stream, |residual| {
                    let (from, mut to) = (from.on(stream)?, to.on(stream)?);
                    Ok(gpu.recode::<T::Wide>(stream, sum, &from, how, residual, &mut to)?)
                })?,
            }
        }
        Ok(())
    }

    /// # Safety
    /// The processor must be a CPU, and only one such slice may be alive.
    unsafe fn host_residual<F>(&self) -> Result<HostResidual<'_, F>> {
        Ok(match self.residual {
            // SAFETY: see `Call`.
            Some(residual) => Residual::InPlace(unsafe { residual.write()? }),
            None => Residual::None,
        })
    }

    fn with_device_residual<F>(
        &self,
        stream: &Arc<CudaStream>,
        work: impl FnOnce(DeviceResidual<'_, F>) -> Result<()>,
    ) -> Result<()> {
        match self.residual {
            // SAFETY: see `Call`.
            Some(residual) => work(Residual::InPlace(&mut unsafe { residual.on(stream)? })),
            None => work(Residual::None),
        }
    }
}
