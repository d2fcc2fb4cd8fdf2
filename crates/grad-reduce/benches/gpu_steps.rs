//! One rank's codings of an all-reduce on a GPU, for 64 MiB of f32 and groups of several sizes,
//! against one copy of those values. No bytes travel: the rank decodes what its scratch holds.

#[path = "../tests/support/data.rs"]
#[allow(dead_code)]
mod data;

use std::time::Instant;

use anyhow::{Result, ensure};
use grad_reduce::quantize::Gpu;
use grad_reduce::quantize::gpu_device::{CudaSlice, CudaStream, Device, DevicePtr};
use grad_reduce::schedule::{Buffers, Processor, RawBytes, Recipe, Schedule, Step, Topology};
use grad_reduce::{GpuReducer, Group, Policy, Round, Setup, Tensor};

const LEN: usize = 1 << 24;
const REPEATS: u32 = 50;

/// Microseconds for one run: until the GPU has finished it, and until the host has queued it.
fn time(stream: &CudaStream, mut run: impl FnMut() -> Result<()>) -> Result<[f64; 2]> {
    run()?;
    stream.synchronize()?;
    let began = Instant::now();
    (0..REPEATS).try_for_each(|_| run())?;
    let queued = began.elapsed();
    stream.synchronize()?;
    Ok([began.elapsed(), queued].map(|total| (total / REPEATS).as_secs_f64() * 1e6))
}

fn raw<T>(slice: &CudaSlice<T>) -> RawBytes {
    RawBytes::new(slice.device_ptr(slice.stream()).0, slice.num_bytes())
}

fn main() -> Result<()> {
    let device = Device::open(0)?;
    let (gpu, stream) = (Gpu::new(device.context())?, device.stream()?);
    let (host, tensors) = (data::noise(0, LEN), [Tensor::new(&[LEN])]);
    let (input, mut output) = (stream.clone_htod(&host)?, stream.alloc_zeros::<f32>(LEN)?);
    let [copy, _] = time(&stream, || Ok(stream.memcpy_dtod(&input, &mut output)?))?;

    let (setup, alone) = (Setup::new(tensors.clone()), Group::threads(1).remove(0));
    GpuReducer::new(&setup, alone, &gpu)?.all_reduce(&stream, &mut output)?;
    let error = data::error(&stream.clone_dtoh(&output)?, &host);
    ensure!(error < 0.024, "the error is {error}");

    println!("a copy takes {copy:.0} us\nranks  GPU us  copies  host us");
    let recipe = Recipe::new::<f32>(&Policy::default(), &tensors)?;
    let processor = Processor::Gpu(gpu, stream.clone());
    for ranks in [2, 8, 64, 1024] {
        let schedule = Schedule::new(&recipe, &Topology::new(0..ranks), 0)?;
        let scratch = stream.alloc_zeros::<u8>(schedule.scratch_bytes())?;
        let mut buffers = Buffers::default();
        (buffers.input, buffers.output) = (raw(&input), raw(&output));
        buffers.scratch = raw(&scratch);
        let [all, queued] = time(&stream, || {
            for step in schedule.steps() {
                if let Step::Code(coding) = step {
                    // SAFETY: the buffers are apart, and all their uses are on this stream.
                    unsafe { schedule.code(coding, &processor, Round::default(), &buffers) }?;
                }
            }
            Ok(())
        })?;
        println!("{ranks:5} {all:7.0} {:7.1} {queued:8.0}", all / copy);
    }
    Ok(())
}
