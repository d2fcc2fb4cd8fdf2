//! The arithmetic of a coding on a GPU, and the lending of device buffers to it.

use std::sync::Arc;

use gpu_device::cudarc::driver::result::memcpy_dtod_async;
use gpu_device::cudarc::driver::{DriverError, SyncOnDrop, sys};
use gpu_device::{CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, During, ForeignSlice};
use quantize::{
    ColumnScales, Decode, DeviceResidual, Element, Encode, Factors, Gpu, Layout, Residual,
};

use super::processor::{Arithmetic, Operands};
use super::{Processor, RawBytes, Rows};
use crate::Result;

pub(super) struct Call<'a> {
    gpu: &'a Gpu,
    stream: &'a Arc<CudaStream>,
    operands: Operands,
    table: Option<ForeignSlice<f32>>,
    steps: Option<ForeignSlice<u64>>,
}

impl<'a> Call<'a> {
    /// # Safety
    /// The operands must be memory of this GPU and apart from each other, and their other uses must
    /// be ordered with `stream`.
    pub(super) unsafe fn new(
        gpu: &'a Gpu,
        stream: &'a Arc<CudaStream>,
        operands: Operands,
    ) -> Result<Self> {
        // SAFETY: the caller vouches for the memory.
        unsafe {
            Ok(Self {
                gpu,
                stream,
                operands,
                table: operands.table.map(|table| table.on(stream)).transpose()?,
                steps: operands.steps.map(|steps| steps.on(stream)).transpose()?,
            })
        }
    }

    /// What the coding reads, and what it writes.
    fn ends<A, B>(&self) -> Result<(ForeignSlice<A>, ForeignSlice<B>)> {
        let Operands { from, to, .. } = self.operands;
        // SAFETY: see `new`.
        unsafe { Ok((from.on(self.stream)?, to.on(self.stream)?)) }
    }

    fn with_residual<F>(
        &self,
        work: impl FnOnce(DeviceResidual<'_, F>) -> quantize::Result<()>,
    ) -> Result<()> {
        Ok(match self.operands.residual {
            // SAFETY: see `new`.
            Some(residual) => work(Residual::InPlace(&mut unsafe { residual.on(self.stream)? })),
            None => work(Residual::None),
        }?)
    }

    fn encoding<'b>(&'b self, how: Encode<'b>) -> Encode<'b> {
        self.steps.as_ref().map_or(how, |steps| how.steps(steps))
    }

    fn decoding<'b>(&'b self, how: Decode<'b>) -> Decode<'b> {
        self.steps.as_ref().map_or(how, |steps| how.steps(steps))
    }
}

impl Arithmetic for Call<'_> {
    fn table(&self) -> Option<Factors<'_>> {
        self.table.as_ref().map(|table| Factors::Device(table))
    }

    fn copy(&self, rows: Rows) -> Result<()> {
        let (context, Operands { from, to, .. }) = (self.gpu.context(), self.operands);
        // SAFETY: see `new`. The schedule gives a copy two regions that span its rows.
        let copy = |()| unsafe { copy_on_gpu(from.address(), to.address(), rows, self.stream) };
        Ok((context.bind_to_thread().and_then(copy)).during("copy values", context)?)
    }

    fn measure<T: Element>(&self, scales: &ColumnScales) -> Result<()> {
        let Operands { from, to, .. } = self.operands;
        let to = to.part(0..scales.levels_len())?;
        // SAFETY: see `new`.
        let (from, mut to) = unsafe { (from.on(self.stream)?, to.on(self.stream)?) };
        Ok(self
            .gpu
            .measure_columns::<T>(self.stream, scales, &from, &mut to)?)
    }

    fn merge(&self) -> Result<()> {
        let (from, mut to) = self.ends()?;
        Ok(self.gpu.merge_columns(self.stream, &from, &mut to)?)
    }

    fn factors(&self, scales: &ColumnScales, stride: usize) -> Result<()> {
        let (from, mut to) = self.ends()?;
        Ok(self
            .gpu
            .column_factors(self.stream, scales, &from, stride, &mut to)?)
    }

    fn encode<T: Element>(&self, how: Encode<'_>) -> Result<()> {
        let (how, (from, mut to)) = (self.encoding(how), self.ends()?);
        self.with_residual(|residual| {
            self.gpu
                .encode::<T>(self.stream, how, &from, residual, &mut to)
        })
    }

    fn decode<T: Element>(&self, how: Decode<'_>) -> Result<()> {
        let (how, (from, mut to)) = (self.decoding(how), self.ends()?);
        Ok(self.gpu.decode::<T>(self.stream, how, &from, &mut to)?)
    }

    fn recode<T: Element>(&self, sum: Decode<'_>, how: Encode<'_>) -> Result<()> {
        let (sum, how, (from, mut to)) = (self.decoding(sum), self.encoding(how), self.ends()?);
        self.with_residual(|residual| {
            self.gpu
                .recode::<T::Wide>(self.stream, sum, &from, how, residual, &mut to)
        })
    }
}

impl RawBytes {
    /// # Safety
    /// This must be device memory whose other uses are ordered with `stream`.
    unsafe fn on<X>(self, stream: &Arc<CudaStream>) -> Result<ForeignSlice<X>> {
        // SAFETY: `count` checks the address, and the caller vouches for the rest.
        Ok(unsafe { ForeignSlice::new(stream, self.address(), self.count::<X>()?) })
    }
}

impl Processor {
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
