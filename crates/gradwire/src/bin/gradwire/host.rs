//! The codecs on any device, from and to the host's memory.

use anyhow::{Result, ensure};
use gradwire::gpu_device::cudarc::driver::DeviceRepr;
use gradwire::gpu_device::{DevicePtr, During};
use gradwire::quantize::{
    Decode, DeviceResidual, Element, Encode, Gpu, HostResidual, Lossless, ValueType,
};

use crate::device::{Backend, Engine, OnGpu};

impl Engine {
    /// Updates the residual if there is one.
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

    pub(crate) fn encode_lossless(
        &self,
        kind: ValueType,
        values: &[u8],
        base: Option<&[u8]>,
    ) -> Result<Vec<u8>> {
        let gpu = match &self.backend {
            Backend::Gpu(gpu) => gpu,
            Backend::Cpu(cpu) => return Ok(cpu.encode_lossless(kind, values, base)?),
        };
        let (allocator, stream) = (gpu.device.allocator(), &gpu.stream);
        let mut plan = vec![0; Gpu::lossless_plan_len(kind, values.len())];
        let mut planned = allocator.zeroed(stream, plan.len())?;
        let values = allocator.copy_of(stream, values)?;
        let base = base
            .map(|base| allocator.copy_of(stream, base))
            .transpose()?;
        let tensor = (base.iter()).fold(Lossless::new(kind, &values), |own, base| own.base(base));
        gpu.codecs.plan_lossless(stream, tensor, &mut planned)?;
        gpu.fetch(&planned, &mut plan)?;
        let mut packed = vec![0; (plan[0] as usize).next_multiple_of(4)];
        let mut output = allocator.zeroed(stream, packed.len())?;
        gpu.codecs
            .encode_lossless(stream, tensor, &planned, &mut output)?;
        gpu.fetch(&output, &mut packed)?;
        packed.truncate(plan[0] as usize);
        Ok(packed)
    }

    /// `values` hold the base, or zeros if there is none.
    pub(crate) fn apply_lossless(
        &self,
        kind: ValueType,
        packed: &[u8],
        values: &mut [u8],
    ) -> Result<()> {
        let gpu = match &self.backend {
            Backend::Gpu(gpu) => gpu,
            Backend::Cpu(cpu) => return Ok(cpu.apply_lossless(kind, packed, values)?),
        };
        let (allocator, stream, mut count) = (gpu.device.allocator(), &gpu.stream, [0]);
        let (packed, mut output) = (
            allocator.copy_of(stream, packed)?,
            allocator.copy_of(stream, values)?,
        );
        let mut refused = allocator.zeroed(stream, 1)?;
        gpu.codecs
            .apply_lossless(stream, kind, &packed, &mut output, &mut refused)?;
        gpu.fetch(&refused, &mut count)?;
        ensure!(count == [0], "the packed bytes are damaged");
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
