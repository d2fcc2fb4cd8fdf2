//! 64 matrices of 16 MiB to the host and back, against their kernels alone and their copies alone.

use std::alloc::{GlobalAlloc, System};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use anyhow::{Result, ensure};
use quantize::gpu_device::cudarc::driver::sys;
use quantize::gpu_device::{
    CudaStream, Device, DeviceBuffer, DevicePtr, DevicePtrMut, PinnedBuffer,
};
use quantize::pipeline::{Feedback, InPlace, Output, Pipeline, PipelineOptions, Started};
use quantize::{Codec, Cpu, Decode, DeviceResidual, Encode, Gpu, Layout};

const MATRICES: usize = 64;
const SHAPE: [usize; 2] = [2048, 2048];
const LEN: usize = SHAPE[0] * SHAPE[1];
const ROUNDS: usize = 15;

static HEAP_ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: std::alloc::Layout) -> *mut u8 {
        HEAP_ALLOCATIONS.fetch_add(1, Relaxed);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: std::alloc::Layout) {
        // SAFETY: the caller's promises are passed on.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

fn micros(start: Instant) -> f64 {
    start.elapsed().as_secs_f64() * 1e6
}

/// What all matrices cost through a pipeline.
struct Cost {
    total: f64,
    host_per_call: f64,
    allocations_per_call: f64,
}

/// Starts a call for each set of buffers, and then waits for them all.
fn through<B: Send + Sync + 'static>(
    buffers: &mut Vec<B>,
    start_call: impl Fn(B) -> Started<B>,
) -> Result<Cost> {
    let (mut totals, mut hosts, mut allocations) = (Vec::new(), Vec::new(), 0);
    let mut calls = Vec::with_capacity(MATRICES);
    for _ in 0..ROUNDS {
        let (before, start) = (HEAP_ALLOCATIONS.load(Relaxed), Instant::now());
        for buffers in buffers.drain(..) {
            calls.push(start_call(buffers)?);
        }
        let host = micros(start);
        for call in calls.drain(..) {
            buffers.push(call.wait()?);
        }
        let total = micros(start);
        allocations = HEAP_ALLOCATIONS.load(Relaxed) - before;
        totals.push(total);
        hosts.push(host / MATRICES as f64);
    }
    Ok(Cost {
        total: median(totals),
        host_per_call: median(hosts),
        allocations_per_call: allocations as f64 / MATRICES as f64,
    })
}

struct Bench {
    device: Device,
    gpu: Gpu,
    stream: Arc<CudaStream>,
    gradient: DeviceBuffer<f32>,
    /// Long enough for every codec.
    pinned: Vec<PinnedBuffer<u8>>,
}

/// The larger of these is the least that a pipeline could take.
#[derive(Clone, Copy)]
struct Alone {
    kernels: f64,
    copies: f64,
}

impl Bench {
    fn zeros<T: bytemuck::Pod>(&self, len: usize) -> Result<Vec<DeviceBuffer<T>>> {
        let allocate = |_| Ok(self.device.allocator().zeroed(&self.stream, len)?);
        (0..MATRICES).map(allocate).collect()
    }

    fn gradients(&self) -> Result<Vec<DeviceBuffer<f32>>> {
        let mut matrices = self.zeros(LEN)?;
        for matrix in &mut matrices {
            self.stream.memcpy_dtod(&self.gradient, matrix)?;
        }
        Ok(matrices)
    }

    fn time(&self, mut queue: impl FnMut(usize) -> Result<()>) -> Result<f64> {
        let round = |_| {
            self.stream.synchronize()?;
            let start = Instant::now();
            (0..MATRICES).try_for_each(&mut queue)?;
            self.stream.synchronize()?;
            Ok(micros(start))
        };
        (0..ROUNDS).map(round).collect::<Result<_>>().map(median)
    }

    /// Times each direction's kernels and copies on one stream, with no events between them.
    fn alone(&self, layout: &Layout, feedback: bool) -> Result<[Alone; 2]> {
        let (gpu, stream, bytes) = (&self.gpu, &self.stream, layout.packed_len());
        let (mut values, mut residuals) = (self.gradients()?, self.zeros::<f32>(LEN)?);
        let mut packed = self.zeros::<u8>(bytes)?;
        let encodes = self.time(|i| {
            let residual = if feedback {
                DeviceResidual::InPlace(&mut residuals[i])
            } else {
                DeviceResidual::None
            };
            Ok(gpu.encode(
                stream,
                Encode::new(layout),
                &values[i],
                residual,
                &mut packed[i],
            )?)
        })?;
        let decodes = self
            .time(|i| Ok(gpu.decode(stream, Decode::new(layout), &packed[i], &mut values[i])?))?;
        let ends = |i: usize| {
            (
                self.pinned[i].as_ptr().cast(),
                packed[i].device_ptr(stream).0,
            )
        };
        let fetches = self.time(|i| {
            let (host, device) = ends(i);
            // SAFETY: both hold that many bytes, and nothing else uses them until the stream is idle.
            Ok(
                unsafe { sys::cuMemcpyDtoHAsync_v2(host, device, bytes, stream.cu_stream()) }
                    .result()?,
            )
        })?;
        let assigns = self.time(|i| {
            let (host, device) = ends(i);
            // SAFETY: as above.
            Ok(
                unsafe { sys::cuMemcpyHtoDAsync_v2(device, host, bytes, stream.cu_stream()) }
                    .result()?,
            )
        })?;
        Ok([(encodes, fetches), (decodes, assigns)]
            .map(|(kernels, copies)| Alone { kernels, copies }))
    }

    /// Checks a round trip of every matrix, and then times each direction.
    fn pipelined<V, R>(
        &mut self,
        pipeline: &Pipeline<Gpu>,
        layout: &Layout,
        matrices: Vec<(V, R)>,
    ) -> Result<[Cost; 2]>
    where
        V: Output<Gpu, f32> + DevicePtr<f32> + DevicePtrMut<f32>,
        R: Feedback<Gpu, f32>,
    {
        let encode = |(values, residual, packed)| {
            pipeline.encode(Encode::new(layout), values, residual, packed)
        };
        let decode = |(packed, values)| pipeline.decode(Decode::new(layout), packed, values);
        let mut packed = self.stream.alloc_zeros(layout.packed_len())?;
        self.gpu.encode(
            &self.stream,
            Encode::new(layout),
            &self.gradient,
            DeviceResidual::None,
            &mut packed,
        )?;
        let (bytes, mut expected) = (self.stream.clone_dtoh(&packed)?, vec![0.0_f32; LEN]);
        Cpu::new().decode(Decode::new(layout), &bytes, &mut expected)?;

        let pairs = matrices.into_iter().zip(self.pinned.drain(..));
        let calls: Vec<_> = pairs.map(|((v, r), p)| encode((v, r, p))).collect();
        let mut buffers = Vec::new();
        for call in calls {
            let (values, residual, packed) = call?.wait()?;
            ensure!(
                packed.as_slice()?[..bytes.len()] == bytes,
                "an encode is wrong"
            );
            let (packed, mut values) = decode((packed, values))?.wait()?;

            ensure!(
                self.stream.clone_dtoh(&values)? == expected,
                "a decode is wrong"
            );
            self.stream.memcpy_dtod(&self.gradient, &mut values)?;
            buffers.push((values, residual, packed));
        }
        self.device.synchronize()?;

        let to_host = through(&mut buffers, encode)?;
        let mut buffers = buffers
            .into_iter()
            .map(|(values, _, packed)| (packed, values))
            .collect();
        let from_host = through(&mut buffers, decode)?;
        self.pinned
            .extend(buffers.into_iter().map(|(packed, _)| packed));
        Ok([to_host, from_host])
    }
}

fn report(codec: &str, setting: &str, alone: [Alone; 2], costs: [Cost; 2]) {
    for ((direction, alone), cost) in ["encode", "decode"].into_iter().zip(alone).zip(costs) {
        println!(
            "{codec:<15}{setting:<22}{direction:<8}{:>8.0}{:>8.0}{:>10.0}{:>7.2}{:>11.1}{:>13.1}",
            alone.kernels,
            alone.copies,
            cost.total,
            cost.total / alone.kernels.max(alone.copies),
            cost.host_per_call,
            cost.allocations_per_call,
        );
    }
}

fn main() -> Result<()> {
    let device = Device::open(0)?;
    let (gpu, stream) = (Gpu::new(device.context())?, device.stream()?);
    let gradient: Vec<f32> = (0..LEN).map(|i| (i as f32 * 0.7).sin()).collect();
    let room = Layout::new::<f32>(Codec::Rot8, &SHAPE)?.packed_len();
    let pinned = (0..MATRICES).map(|_| PinnedBuffer::zeroed(device.context(), room));
    let mut bench = Bench {
        gradient: device.allocator().copy_of(&stream, &gradient)?,
        pinned: pinned.collect::<Result<_, _>>()?,
        device: device.clone(),
        gpu: gpu.clone(),
        stream: stream.clone(),
    };
    println!(
        "{}; {MATRICES} matrices of 16 MiB; medians of {ROUNDS}, in microseconds",
        device.info()
    );
    println!(
        "{:<45} kernels  copies  pipeline  ratio  host/call  mallocs/call",
        "codec"
    );
    let make = |options: PipelineOptions| options.gpu(&gpu, device.allocator(), &stream);
    let callers = make(PipelineOptions::new())?;
    let dedicated = make(PipelineOptions::new().dedicated_stream(true))?;

    for codec in [Codec::Rot1, Codec::Rot2, Codec::Rot4, Codec::Rot8] {
        let layout = Layout::new::<f32>(codec, &SHAPE)?;
        let alone = bench.alone(&layout, false)?;
        let matrices = bench
            .gradients()?
            .into_iter()
            .map(|values| (values, ()))
            .collect();
        report(
            codec.name(),
            "",
            alone,
            bench.pipelined(&callers, &layout, matrices)?,
        );
    }
    for codec in [Codec::Cntk1, Codec::Cntk4] {
        let (layout, name) = (
            Layout::new::<f32>(codec, &SHAPE)?,
            format!("{codec}, residual"),
        );
        let alone = bench.alone(&layout, true)?;
        let residuals = bench.zeros(LEN)?.into_iter().map(InPlace);
        let matrices = bench.gradients()?.into_iter().zip(residuals).collect();
        report(
            &name,
            "",
            alone,
            bench.pipelined(&callers, &layout, matrices)?,
        );

        // cudarc's tracking and the dedicated stream each add event calls.
        let slices = (0..MATRICES).map(|_| {
            Ok((
                stream.clone_dtod(&bench.gradient)?,
                InPlace(stream.alloc_zeros(LEN)?),
            ))
        });
        let matrices = slices.collect::<Result<_>>()?;
        report(
            &name,
            " dedicated, CudaSlice",
            alone,
            bench.pipelined(&dedicated, &layout, matrices)?,
        );
    }
    Ok(())
}
