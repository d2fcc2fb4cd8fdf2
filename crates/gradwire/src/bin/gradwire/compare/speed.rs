//! How fast each codec runs on a matrix like the file's largest tensor, but too large for a cache.

use std::time::Duration;

use anyhow::Result;
use gradwire::quantize::{
    Codec, Cpu, Decode, DeviceResidual, Element, ElementType, Encode, HostResidual, Layout,
};
use rayon::prelude::*;

use crate::device::{Backend, Engine, OnGpu};
use crate::element::with_element;
use crate::files::{Tensor, allocate};
use crate::{terminal, timing};

const MIB: usize = 1 << 20;
const CPU_RUNS: usize = 3;
const GPU_RUNS: usize = 9;
/// The shortest column that is timed. With shorter ones, CNTK's codecs would take minutes, and
/// their output would be larger than their input.
const SHORTEST_COLUMN: usize = 64;

/// What is timed.
#[derive(Debug)]
pub(super) struct Matrix {
    pub(super) element: ElementType,
    pub(super) shape: [usize; 2],
}

/// Bytes of values a second.
#[derive(Clone, Copy, Debug)]
pub(super) struct Speed {
    pub(super) encode: f64,
    pub(super) decode: f64,
}

impl Matrix {
    pub(super) fn like(
        tensor: &Tensor,
        element: ElementType,
        mib: Option<u16>,
        engine: &Engine,
    ) -> Result<Self> {
        let bytes = match &engine.backend {
            // The matrix must outgrow the caches, and a CPU with more cores has more cache.
            Backend::Cpu(cpu) => (32 * MIB * cpu.threads()).clamp(128 * MIB, 512 * MIB),
            Backend::Gpu(gpu) => {
                (gpu.device.allocator().usage()?.free_bytes() as usize / 8).clamp(MIB, 512 * MIB)
            }
        };
        let len = mib.map_or(bytes, |mib| usize::from(mib) * MIB) / element.size();
        let column = tensor.column_len().clamp(SHORTEST_COLUMN, len);
        Ok(Self {
            element,
            shape: [len / column, column],
        })
    }

    pub(super) fn bytes(&self) -> usize {
        self.shape[0] * self.shape[1] * self.element.size()
    }

    pub(super) fn time(&self, engine: &Engine, codecs: &[Codec]) -> Result<Vec<Speed>> {
        with_element!(self.element, T => self.time_as::<T>(engine, codecs))
    }

    fn time_as<T: Element<Wide: From<f32>>>(
        &self,
        engine: &Engine,
        codecs: &[Codec],
    ) -> Result<Vec<Speed>> {
        let progress = terminal::progress("measuring speeds", codecs.len() as u64);
        let mut timer = timer(engine, noise::<T>(self.shape[0] * self.shape[1])?)?;
        let speed = |&codec: &Codec| {
            let times = timer(&Layout::new::<T>(codec, &self.shape)?, codec.is_cntk())?;
            let [encode, decode] = times.map(|time| self.bytes() as f64 / time.as_secs_f64());
            progress.inc(1);
            Ok(Speed { encode, decode })
        };
        codecs.iter().map(speed).collect()
    }
}

/// Makes the values to time. The file's own may have blocks of zeros, which the codecs skip.
fn noise<T: Element<Wide: From<f32>>>(len: usize) -> Result<Vec<T>> {
    let mut values = allocate::<T>(len)?;
    values.par_iter_mut().enumerate().for_each(|(at, value)| {
        let hash = xxhash_rust::xxh3::xxh3_64(&at.to_le_bytes());
        *value = T::narrow((f32::from(hash as i16) / 32768.0).into());
    });
    Ok(values)
}

/// Times the encode of a layout, with or without a residual, and then its decode.
type Timer<'a> = Box<dyn FnMut(&Layout, bool) -> Result<[Duration; 2]> + 'a>;

fn timer<T: Element>(engine: &Engine, values: Vec<T>) -> Result<Timer<'_>> {
    match &engine.backend {
        Backend::Cpu(cpu) => cpu_timer(cpu, values),
        Backend::Gpu(gpu) => gpu_timer(gpu, &values),
    }
}

fn cpu_timer<T: Element>(cpu: &Cpu, values: Vec<T>) -> Result<Timer<'_>> {
    let mut residual = allocate::<T::Wide>(values.len())?;
    let mut decoded = allocate::<T>(values.len())?;
    Ok(Box::new(move |layout, feedback| {
        let mut packed = allocate(layout.packed_len())?;
        let encode = timing::on_cpu(CPU_RUNS, || {
            let residual = if feedback {
                HostResidual::InPlace(&mut residual[..])
            } else {
                HostResidual::None
            };
            Ok(cpu.encode(Encode::new(layout), &values, residual, &mut packed)?)
        })?;
        let decode = timing::on_cpu(CPU_RUNS, || {
            Ok(cpu.decode(Decode::new(layout), &packed, &mut decoded)?)
        })?;
        Ok([encode, decode])
    }))
}

fn gpu_timer<'a, T: Element>(gpu: &'a OnGpu, values: &[T]) -> Result<Timer<'a>> {
    let (allocator, stream) = (gpu.device.allocator(), &gpu.stream);
    let values = allocator.copy_of(stream, values)?;
    let mut residual = allocator.zeroed::<T::Wide>(stream, values.len())?;
    let mut decoded = allocator.zeroed::<T>(stream, values.len())?;
    Ok(Box::new(move |layout, feedback| {
        let mut packed = allocator.zeroed(stream, layout.packed_len())?;
        let encode = timing::on_gpu(stream, GPU_RUNS, || {
            let residual = if feedback {
                DeviceResidual::InPlace(&mut residual)
            } else {
                DeviceResidual::None
            };
            Ok(gpu
                .codecs
                .encode(stream, Encode::new(layout), &values, residual, &mut packed)?)
        })?;
        let decode = timing::on_gpu(stream, GPU_RUNS, || {
            Ok(gpu
                .codecs
                .decode(stream, Decode::new(layout), &packed, &mut decoded)?)
        })?;
        Ok([encode, decode])
    }))
}
