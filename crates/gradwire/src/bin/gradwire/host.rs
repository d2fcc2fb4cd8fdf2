//! The codecs on any device, from and to the host's memory.

use anyhow::Result;
use gradwire::gpu_device::cudarc::driver::DeviceRepr;
use gradwire::gpu_device::{DevicePtr, During};
use gradwire::quantize::{Decode, DeviceResidual, Element, Encode, HostResidual};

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
