//! One rank's three steps on a GPU, for 64 MiB of f32 and groups of several sizes, against one copy
//! of those values. No bytes travel: the rank's own stand in for those of the others.

#[path = "../tests/support/data.rs"]
#[allow(dead_code)]
mod data;

use std::time::Instant;

use anyhow::{Result, ensure};
use grad_reduce::quantize::Gpu;
use grad_reduce::quantize::gpu_device::{CudaStream, Device};
use grad_reduce::{Codec, Plan, Policy, Round, Tensor};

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

fn main() -> Result<()> {
    let device = Device::open(0)?;
    let (gpu, stream) = (Gpu::new(device.context())?, device.stream()?);
    let host = data::noise(0, LEN);
    let (input, mut output) = (stream.clone_htod(&host)?, stream.alloc_zeros::<f32>(LEN)?);
    let [copy, _] = time(&stream, || Ok(stream.memcpy_dtod(&input, &mut output)?))?;
    println!("a copy takes {copy:.0} us\nranks  GPU us  copies  host us");

    for ranks in [1, 2, 8, 64, 1024] {
        let plan = Plan::new::<f32>(&Policy::new(Codec::Rot4), &[Tensor::new(&[LEN])], 0, ranks)?;
        let mut packed = stream.alloc_zeros::<u8>(ranks * plan.scatter_bytes())?;
        let mut mean = stream.alloc_zeros::<u8>(plan.gather_bytes())?;
        let steps = plan.on_gpu(&gpu, &stream, Round::default());
        let [all, queued] = time(&stream, || {
            steps.encode(&input, None, &mut packed)?;
            steps.recode::<f32>(&packed, None, &mut mean)?;
            let gathered = if ranks == 1 { &mean } else { &packed };
            Ok(steps.decode(gathered, &mut output)?)
        })?;
        // Only a group of one is a whole all-reduce here.
        if ranks == 1 {
            let error = data::error(&stream.clone_dtoh(&output)?, &host);
            ensure!(error < 0.024, "the error is {error}");
        }
        println!("{ranks:5} {all:7.0} {:7.1} {queued:8.0}", all / copy);
    }
    Ok(())
}
